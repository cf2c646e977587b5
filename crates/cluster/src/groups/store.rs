//! Where a group's ledger is kept.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, PutOptions, Txn, TxnOp};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

use super::ledger::{Bid, Formation, Ledger};
use crate::etcd::{Etcd, EtcdError};

/// How long etcd keeps a bid that is not posted again.
pub(super) const BID_TTL: Duration = Duration::from_secs(10);

/// A group's keys are `groups/NAME/formation` and `groups/NAME/RANK`.
const GROUPS: &str = "groups";
const FORMATION: &str = "formation";

#[derive(Clone)]
pub(super) enum Store {
    Etcd { etcd: Etcd, group: String },
    Memory(Arc<Mutex<Ledger>>),
}

impl Store {
    pub async fn read(&self) -> Result<Ledger, EtcdError> {
        let (etcd, prefix) = match self {
            Self::Etcd { etcd, group } => (etcd, etcd.prefix(&[GROUPS, group])),
            Self::Memory(ledger) => return Ok(ledger.lock().await.clone()),
        };
        let (key, options) = (prefix.as_str(), Some(GetOptions::new().with_prefix()));
        let records = etcd.call(|mut etcd| async move { etcd.get(key, options).await }).await?;
        let mut ledger = Ledger::default();
        for record in records.kvs() {
            let name = String::from_utf8_lossy(&record.key()[prefix.len()..]);
            if name == FORMATION {
                (ledger.formation, ledger.revision) = (decode(record), record.mod_revision());
            } else {
                ledger.bids.extend(name.parse().ok().zip(decode(record)));
            }
        }
        Ok(ledger)
    }

    pub async fn post(&self, rank: u32, bid: &Bid) -> Result<(), EtcdError> {
        match self {
            Self::Etcd { etcd, group } => {
                let key = etcd.key(&[GROUPS, group, &rank.to_string()]);
                let post = |mut etcd: etcd_client::Client| async move {
                    let lease = etcd.lease_grant(BID_TTL.as_secs() as i64, None).await?.id();
                    etcd.put(key, encode(bid), Some(PutOptions::new().with_lease(lease))).await
                };
                etcd.call(post).await?;
            }
            Self::Memory(ledger) => drop(ledger.lock().await.bids.insert(rank, bid.clone())),
        }
        Ok(())
    }

    /// Stores `formation` if the one before is still at `revision`. The next read tells.
    pub async fn declare(&self, formation: Formation, revision: i64) -> Result<(), EtcdError> {
        match self {
            Self::Etcd { etcd, group } => {
                let key = etcd.key(&[GROUPS, group, FORMATION]);
                let swap = Txn::new()
                    .when([Compare::mod_revision(key.as_str(), CompareOp::Equal, revision)])
                    .and_then([TxnOp::put(key, encode(&formation), None)]);
                etcd.call(|mut etcd| async move { etcd.txn(swap).await }).await?;
            }
            Self::Memory(ledger) => {
                let mut ledger = ledger.lock().await;
                if ledger.revision == revision {
                    (ledger.formation, ledger.revision) = (Some(formation), revision + 1);
                }
            }
        }
        Ok(())
    }
}

fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("a record has only text and numbers")
}

/// A record that cannot be read counts as absent, and the next one written replaces it.
fn decode<T: DeserializeOwned>(record: &KeyValue) -> Option<T> {
    serde_json::from_slice(record.value()).ok()
}
