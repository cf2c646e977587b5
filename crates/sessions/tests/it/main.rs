//! The session store. Each behaviour that needs no fault of etcd's own is shown in memory and on a
//! real etcd.

/// Makes a test in memory and one on etcd of each `async fn(Rig)` named.
macro_rules! on_both_stores {
    ($($name:ident),* $(,)?) => {
        mod in_memory {
            $(#[tokio::test]
            async fn $name() {
                super::$name($crate::rig::Rig::in_memory()).await;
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
mod format;
mod lifecycle;
mod rig;
mod size;
