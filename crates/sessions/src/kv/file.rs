//! A store in a file, which one process holds at a time.
//!
//! A transaction is on disk when it returns, unless all that it puts is under leases, which end with
//! the process anyway. A call that finds the file closed opens it, and a failure closes it. So a
//! full disk, or another process that holds the file, fails calls only for as long as it lasts.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::Duration;

use redb::{Database, Durability};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::leases::Leases;
use super::tables::{self, Tables};
use super::{Entry, Kv, Lease, Op, Revision, Txn, limits, revision_of};
use crate::Error;

pub struct FileKv(Arc<Shared>);

struct Shared {
    path: PathBuf,
    database: RwLock<Option<Database>>,
    /// Writers queue for this, so that they do not each block a thread. The file's own count may go
    /// back when it is opened again, since not every commit is durable.
    last_revision: Arc<tokio::sync::Mutex<Revision>>,
    leases: Mutex<Leases>,
    /// Never sent on. A key's watchers wake when its sender is dropped.
    watchers: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl FileKv {
    /// The first call opens the file.
    pub fn new(path: PathBuf) -> Self {
        let (database, last_revision, leases, watchers) = Default::default();
        Self(Arc::new(Shared { path, database, last_revision, leases, watchers }))
    }

    /// Opens the file now.
    pub async fn check(&self) -> Result<(), Error> {
        self.run(|_, _| Ok(())).await
    }

    /// Runs `job` on a thread that may wait for the disk, to its end even if the caller leaves.
    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Shared, &Database) -> tables::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let shared = self.0.clone();
        let problem = match spawn_blocking(move || shared.with_database(job)).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(redb::Error::DatabaseAlreadyOpen)) => {
                return Err(Error::FileInUse(self.0.path.clone()));
            }
            Ok(Err(error)) => error.to_string(),
            Err(panic) => panic.to_string(),
        };
        Err(Error::File { path: self.0.path.clone(), problem })
    }

    /// Deletes the keys of the leases that have ended.
    async fn delete_expired(&self) -> Result<(), Error> {
        if !lock(&self.0.leases).any_has_ended() {
            return Ok(());
        }
        let writer = self.0.last_revision.clone().lock_owned().await;
        self.run(move |shared, database| {
            let (_writer, ended) = (writer, lock(&shared.leases).take_ended());
            shared.write(database, Durability::None, |tables| tables.delete_leased(ended))
        })
        .await
    }
}

impl Shared {
    fn with_database<T>(
        &self,
        job: impl FnOnce(&Self, &Database) -> tables::Result<T>,
    ) -> tables::Result<T> {
        let exclusive = || self.database.write().unwrap_or_else(PoisonError::into_inner);
        let outcome = loop {
            if let Some(database) = &*self.database.read().unwrap_or_else(PoisonError::into_inner) {
                break job(self, database);
            }
            if let closed @ None = &mut *exclusive() {
                *closed = Some(self.open()?);
            }
        };
        outcome.inspect_err(|_| *exclusive() = None)
    }

    /// Also drops the locks and receipts that an earlier process has left.
    fn open(&self) -> tables::Result<Database> {
        let database = tables::open(&self.path)?;
        let mut txn = database.begin_write()?;
        txn.set_durability(Durability::None)?;
        let mut tables = Tables::open(&txn)?;
        let mut left = tables.leased_keys()?;
        left.retain(|&(lease, _)| !lock(&self.leases).is_running(lease));
        tables.delete_leased(left)?;
        drop(tables);
        txn.commit()?;
        Ok(database)
    }

    /// Commits what `change` has changed, if anything, and wakes the watchers of those keys.
    fn write<T>(
        &self,
        database: &Database,
        durability: Durability,
        change: impl FnOnce(&mut Tables<'_>) -> tables::Result<T>,
    ) -> tables::Result<T> {
        let mut txn = database.begin_write()?;
        txn.set_durability(durability)?;
        let (outcome, changed) = {
            let mut tables = Tables::open(&txn)?;
            (change(&mut tables)?, tables.changed)
        };
        if changed.is_empty() {
            txn.abort()?;
        } else {
            txn.commit()?;
        }
        changed.iter().for_each(|key| drop(lock(&self.watchers).remove(key)));
        Ok(outcome)
    }
}

#[async_trait::async_trait]
impl Kv for FileKv {
    async fn get(&self, keys: &[String]) -> Result<Vec<Option<Entry>>, Error> {
        limits::check_keys(keys)?;
        self.delete_expired().await?;
        let keys = keys.to_vec();
        self.run(move |_, database| tables::get(database, keys)).await
    }

    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        self.delete_expired().await?;
        let entries = self.run(move |_, database| tables::range(database, keys, limit)).await?;
        limits::check_reply(&entries).map(|()| entries)
    }

    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error> {
        limits::check_txn(txn)?;
        self.delete_expired().await?;
        let is_transient = txn.then.iter().all(|op| matches!(op, Op::Put { lease: Some(_), .. }));
        let durability = if is_transient { Durability::None } else { Durability::Immediate };
        let (txn, mut last) = (txn.clone(), self.0.last_revision.clone().lock_owned().await);
        self.run(move |shared, database| {
            shared.write(database, durability, |tables| {
                for (key, revision) in &txn.when {
                    if tables.revision_of(key)? != *revision {
                        return Ok(None);
                    }
                }
                if !lock(&shared.leases).attach(&txn) {
                    return Ok(None);
                }
                *last = tables.next_revision(*last)?;
                txn.then.into_iter().try_for_each(|op| tables.apply(op, *last))?;
                Ok(Some(*last))
            })
        })
        .await
    }

    async fn changed(&self, key: &str, revision: Revision) -> Result<(), Error> {
        loop {
            let mut watcher = lock(&self.0.watchers).entry(key.to_owned()).or_default().subscribe();
            if revision_of(self.get(&[key.to_owned()]).await?[0].as_ref()) != revision {
                // The key may be gone for good. Its other watchers look again.
                lock(&self.0.watchers).remove(key);
                return Ok(());
            }
            watcher.changed().await.ok();
        }
    }

    async fn grant(&self, lifetime: Duration) -> Result<Lease, Error> {
        Ok(lock(&self.0.leases).grant(lifetime))
    }

    async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        Ok(lock(&self.0.leases).renew(lease))
    }

    async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        lock(&self.0.leases).revoke(lease);
        self.delete_expired().await
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}
