//! Against a real etcd.

mod connection;
mod groups;
mod members;

use baton_cluster::etcd::{Etcd, EtcdConfig};

fn connect(urls: &[&str]) -> Etcd {
    Etcd::new(EtcdConfig::new(urls.iter().copied(), "test")).unwrap()
}
