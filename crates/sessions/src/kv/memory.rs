//! A store in the process's memory, which refuses what etcd would.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::{
    ABSENT, Entry, Kv, Lease, OPS_MAX, Op, REPLY_BYTES_MAX, REQUEST_BYTES_MAX, Revision, Txn, below,
};
use crate::Error;

#[derive(Default)]
pub struct Memory(Mutex<State>);

#[derive(Default)]
struct State {
    slots: BTreeMap<String, Slot>,
    leases: HashMap<Lease, Term>,
    revision: Revision,
    leases_granted: i64,
}

struct Slot {
    value: Vec<u8>,
    revision: Revision,
    lease: Option<Lease>,
    /// Never sent on. Watchers wake when it is dropped, which every write of the key does.
    watchers: Option<watch::Sender<()>>,
}

struct Term {
    lifetime: Duration,
    ends: Instant,
    /// Every key that was ever put under the lease.
    keys: Vec<String>,
}

impl Memory {
    /// The state, with no lease in it that has run out.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().expect("no holder panics");
        let now = Instant::now();
        let ended = state.leases.iter().filter(|(_, term)| term.ends <= now);
        for lease in ended.map(|(&lease, _)| lease).collect::<Vec<_>>() {
            state.revoke(lease);
        }
        state
    }
}

impl State {
    fn revoke(&mut self, lease: Lease) {
        for key in self.leases.remove(&lease).into_iter().flat_map(|term| term.keys) {
            if self.slots.get(&key).is_some_and(|slot| slot.lease == Some(lease)) {
                self.slots.remove(&key);
            }
        }
    }

    fn allows(&self, txn: &Txn) -> bool {
        let revision = |key| self.slots.get(key).map_or(ABSENT, |slot| slot.revision);
        let has_ended = |op: &Op| match op {
            Op::Put { lease: Some(lease), .. } => !self.leases.contains_key(lease),
            _ => false,
        };
        txn.when.iter().all(|(key, want)| revision(key) == *want) && !txn.then.iter().any(has_ended)
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Put { key, value, lease } => {
                if let Some(term) = lease.and_then(|lease| self.leases.get_mut(&lease)) {
                    term.keys.push(key.clone());
                }
                let slot = Slot { value, revision: self.revision, lease, watchers: None };
                self.slots.insert(key, slot);
            }
            Op::Delete(key) => drop(self.slots.remove(&key)),
            Op::DeletePrefix(prefix) => {
                self.slots.extract_if(below(&prefix), |_, _| true).for_each(drop);
            }
        }
    }
}

#[async_trait::async_trait]
impl Kv for Memory {
    async fn get(&self, keys: &[String]) -> Result<Vec<Option<Entry>>, Error> {
        check("operations", keys.len(), OPS_MAX)?;
        let state = self.state();
        Ok(keys.iter().map(|key| state.slots.get_key_value(key).map(entry)).collect())
    }

    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        let entries: Vec<_> = self.state().slots.range(keys).take(limit).map(entry).collect();
        let bytes = entries.iter().map(|entry| entry.key.len() + entry.value.len());
        check("bytes in a reply", bytes.sum(), REPLY_BYTES_MAX)?;
        Ok(entries)
    }

    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error> {
        check("operations", txn.when.len().max(txn.then.len()), OPS_MAX)?;
        check("bytes in a request", request_bytes(txn), REQUEST_BYTES_MAX)?;
        let mut state = self.state();
        if !state.allows(txn) {
            return Ok(None);
        }
        state.revision += 1;
        txn.then.iter().for_each(|op| state.apply(op.clone()));
        Ok(Some(state.revision))
    }

    async fn changed(&self, key: &str, revision: Revision) -> Result<(), Error> {
        let mut watcher = match self.state().slots.get_mut(key) {
            Some(slot) if slot.revision == revision => {
                slot.watchers.get_or_insert_default().subscribe()
            }
            _ => return Ok(()),
        };
        watcher.changed().await.ok();
        Ok(())
    }

    async fn grant(&self, lifetime: Duration) -> Result<Lease, Error> {
        let mut state = self.state();
        state.leases_granted += 1;
        let lease = Lease(state.leases_granted);
        let term = Term { lifetime, ends: Instant::now() + lifetime, keys: Vec::new() };
        state.leases.insert(lease, term);
        Ok(lease)
    }

    async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        let restart = |term: &mut Term| term.ends = Instant::now() + term.lifetime;
        Ok(self.state().leases.get_mut(&lease).map(restart).is_some())
    }

    async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        self.state().revoke(lease);
        Ok(())
    }
}

fn entry((key, slot): (&String, &Slot)) -> Entry {
    Entry { key: key.clone(), value: slot.value.clone(), revision: slot.revision }
}

fn request_bytes(txn: &Txn) -> usize {
    let operations = txn.then.iter().map(|op| match op {
        Op::Put { key, value, .. } => key.len() + value.len(),
        Op::Delete(key) | Op::DeletePrefix(key) => key.len(),
    });
    operations.chain(txn.when.iter().map(|(key, _)| key.len())).sum()
}

fn check(what: &str, count: usize, limit: usize) -> Result<(), Error> {
    if count > limit {
        return Err(Error::Refused(format!("{count} {what} are more than {limit}")));
    }
    Ok(())
}
