//! A store in the process's memory, which refuses what etcd would.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::watch;

use super::leases::Leases;
use super::{ABSENT, Entry, Kv, Lease, Op, Revision, Txn, below, limits};
use crate::Error;

#[derive(Default)]
pub struct Memory(Mutex<State>);

#[derive(Default)]
struct State {
    slots: BTreeMap<String, Slot>,
    leases: Leases,
    revision: Revision,
}

struct Slot {
    value: Vec<u8>,
    revision: Revision,
    lease: Option<Lease>,
    /// Never sent on. Watchers wake when it is dropped, which every write of the key does.
    watchers: Option<watch::Sender<()>>,
}

impl Memory {
    /// The state, with no key in it whose lease has ended.
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock().expect("no holder panics");
        state.delete_expired();
        state
    }
}

impl State {
    fn delete_expired(&mut self) {
        for (lease, key) in self.leases.take_ended() {
            if self.slots.get(&key).is_some_and(|slot| slot.lease == Some(lease)) {
                self.slots.remove(&key);
            }
        }
    }

    fn meets_conditions(&self, txn: &Txn) -> bool {
        let revision = |key| self.slots.get(key).map_or(ABSENT, |slot| slot.revision);
        txn.when.iter().all(|(key, want)| revision(key) == *want)
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Put { key, value, lease } => {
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
        limits::check_keys(keys)?;
        let state = self.state();
        Ok(keys.iter().map(|key| state.slots.get_key_value(key).map(entry)).collect())
    }

    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        let entries: Vec<_> = self.state().slots.range(keys).take(limit).map(entry).collect();
        limits::check_reply(&entries).map(|()| entries)
    }

    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error> {
        limits::check_txn(txn)?;
        let mut state = self.state();
        if !(state.meets_conditions(txn) && state.leases.attach(txn)) {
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
        Ok(self.state().leases.grant(lifetime))
    }

    async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        Ok(self.state().leases.renew(lease))
    }

    async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        let mut state = self.state();
        state.leases.revoke(lease);
        state.delete_expired();
        Ok(())
    }
}

fn entry((key, slot): (&String, &Slot)) -> Entry {
    Entry { key: key.clone(), value: slot.value.clone(), revision: slot.revision }
}
