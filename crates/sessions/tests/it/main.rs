//! The session store. Each behaviour that needs no fault of etcd's own is shown in memory, in a
//! file and on a real etcd.

/// Makes a test on each kind of store of each `async fn(Rig)` named.
macro_rules! on_every_store {
    ($($name:ident),* $(,)?) => {
        mod in_memory {
            $(#[tokio::test]
            async fn $name() {
                super::$name($crate::rig::Rig::in_memory()).await;
            })*
        }
        mod in_file {
            $(#[tokio::test]
            async fn $name() {
                let folder = tempfile::TempDir::new().unwrap();
                super::$name($crate::rig::Rig::in_file(&folder.path().join("sessions"))).await;
            })*
        }
        mod on_etcd {
            $(#[tokio::test]
            async fn $name() {
                let server = baton_testkit::EtcdServer::start().await;
                super::$name($crate::rig::Rig::on(&server.url())).await;
            })*
        }
    };
}

mod budget;
mod faults;
mod file;
mod format;
mod history;
mod lifecycle;
mod responses;
mod rig;
mod shares;
mod size;
