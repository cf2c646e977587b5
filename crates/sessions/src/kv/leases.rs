//! The leases of a store that only one process uses. They end with that process.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{Lease, Op, Txn};

#[derive(Default)]
pub struct Leases(HashMap<Lease, Term>);

struct Term {
    lifetime: Duration,
    ends: Instant,
    /// Every key that was ever put under the lease.
    keys: Vec<String>,
}

impl Leases {
    /// Its id is random, so that it is not that of a lease which an earlier process left in a file.
    pub fn grant(&mut self, lifetime: Duration) -> Lease {
        let lease = Lease(rand::random());
        self.0.insert(lease, Term { lifetime, ends: Instant::now() + lifetime, keys: Vec::new() });
        lease
    }

    pub fn renew(&mut self, lease: Lease) -> bool {
        self.running(lease).map(|term| term.ends = Instant::now() + term.lifetime).is_some()
    }

    pub fn revoke(&mut self, lease: Lease) {
        if let Some(term) = self.running(lease) {
            term.ends = Instant::now();
        }
    }

    pub fn is_running(&mut self, lease: Lease) -> bool {
        self.running(lease).is_some()
    }

    /// Notes the keys that `txn` puts under leases. False if one of those has ended.
    pub fn attach(&mut self, txn: &Txn) -> bool {
        txn.then.iter().all(|op| match op {
            Op::Put { key, lease: Some(lease), .. } => {
                self.running(*lease).map(|term| term.keys.push(key.clone())).is_some()
            }
            _ => true,
        })
    }

    pub fn any_has_ended(&self) -> bool {
        let now = Instant::now();
        self.0.values().any(|term| term.ends <= now)
    }

    /// Forgets the leases that have ended, and returns the keys that may still be under each.
    pub fn take_ended(&mut self) -> Vec<(Lease, String)> {
        let now = Instant::now();
        let ended = self.0.extract_if(|_, term| term.ends <= now);
        ended.flat_map(|(lease, term)| term.keys.into_iter().map(move |key| (lease, key))).collect()
    }

    fn running(&mut self, lease: Lease) -> Option<&mut Term> {
        self.0.get_mut(&lease).filter(|term| term.ends > Instant::now())
    }
}
