//! What the processes of a cluster share: who the workers are, and the way to etcd.
//! Invariant: every wait for etcd is bounded, and losing etcd ends no process.

pub mod etcd;
pub mod groups;
pub mod members;
pub mod placements;
