//! Which worker holds each sequence of a repository's model, so that any gateway can continue it.
//!
//! Hashing the id would need no record, but it would move live sequences whenever a worker joins,
//! and could lead a sequence that has been started again back to the state of its former run.

use std::time::Duration;

use etcd_client::PutOptions;
use serde::{Deserialize, Serialize};

use crate::etcd::{Etcd, EtcdError};
use crate::members::Record;

const SEQUENCES: &str = "sequences";
/// etcd grants no longer lease.
const TTL_SECONDS_MAX: u64 = 9_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Its address.
    pub worker: String,
    /// Tells that worker from a later one at the same address.
    pub incarnation: u64,
    /// Tells this sequence from an earlier one with the same id, which the worker may still hold.
    pub nonce: u64,
}

impl Record for Placement {}

/// A placement as etcd has it.
pub struct Stored {
    pub placement: Placement,
    lease: i64,
}

/// Each record has a lease of its own, so that an abandoned sequence leaves nothing behind.
pub struct Placements(pub Etcd);

impl Placements {
    /// A record that this release cannot read counts as absent.
    pub async fn find(&self, sequence: &str) -> Result<Option<Stored>, EtcdError> {
        let key = self.0.key(&[SEQUENCES, sequence]);
        let found = self.0.call(|mut etcd| async move { etcd.get(key, None).await }).await?;
        Ok(found.kvs().first().and_then(|record| {
            let placement = Placement::decode(record.value()).ok()?;
            Some(Stored { placement, lease: record.lease() })
        }))
    }

    /// Replaces any earlier record. This one lasts for `ttl` after its last renewal.
    pub async fn put(
        &self,
        sequence: &str,
        placement: &Placement,
        ttl: Duration,
    ) -> Result<(), EtcdError> {
        let (key, record) = (self.0.key(&[SEQUENCES, sequence]), placement.encode());
        let put = |mut etcd: etcd_client::Client| async move {
            let lease = etcd.lease_grant(ttl.as_secs().min(TTL_SECONDS_MAX) as i64, None).await?;
            etcd.put(key, record, Some(PutOptions::new().with_lease(lease.id()))).await.map(drop)
        };
        self.0.call(put).await
    }

    pub async fn renew(&self, &Stored { lease, .. }: &Stored) -> Result<(), EtcdError> {
        self.0.call(|mut etcd| async move { etcd.lease_keep_alive(lease).await.map(drop) }).await
    }

    /// Leaves a record that has replaced this one.
    pub async fn remove(&self, &Stored { lease, .. }: &Stored) -> Result<(), EtcdError> {
        self.0.call(|mut etcd| async move { etcd.lease_revoke(lease).await.map(drop) }).await
    }
}
