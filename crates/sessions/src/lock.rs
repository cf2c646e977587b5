//! The lock that a running turn holds on its session: a key under a lease of its own.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::kv::{ABSENT, Lease, Op, Revision, Txn, revision_of};
use crate::{Error, Store};

/// How long a session stays busy after its gateway has died.
const LOCK_LIFETIME: Duration = Duration::from_secs(8);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
/// Between attempts to watch a store that cannot be reached.
const WATCH_PAUSE: Duration = Duration::from_millis(500);
/// How long a reset or a close waits for the running turn to end.
const EVICTION_GRACE: Duration = Duration::from_secs(3);

/// A lock keeps a clone of this until its session is free, however its turn ends.
#[derive(Clone, Default)]
pub struct Witness {
    _alive: Option<watch::Receiver<()>>,
}

impl Witness {
    /// With a future that resolves once it and all its clones are gone.
    pub fn new() -> (Self, impl Future<Output = ()> + Send) {
        let (sender, alive) = watch::channel(());
        (Self { _alive: Some(alive) }, async move { sender.closed().await })
    }
}

/// Dropping it lets go of the session a moment later.
pub struct Lock {
    pub revision: Revision,
    keeper: Keeper,
    /// Why the turn has to stop.
    lost: oneshot::Receiver<Error>,
}

/// A task that revokes a lease once `done` is dropped.
struct Keeper {
    done: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Lock {
    /// Takes the lock, if it is free and the head still has that revision.
    pub async fn take(
        store: &Arc<Store>,
        path: &str,
        head: Revision,
        witness: Witness,
    ) -> Result<Option<Self>, Error> {
        let (store, path) = (store.clone(), path.to_owned());
        let (report, taken) = oneshot::channel();
        let (done, is_done) = oneshot::channel();
        // A task, so that a caller who leaves half-way does not leave the session locked.
        let task = tokio::spawn(async move {
            store.keep_lock(&path, head, report, is_done).await;
            drop(witness);
        });
        let taken = taken.await.expect("the keeper reports")?;
        Ok(taken.map(|(revision, lost)| Self { revision, keeper: Keeper { done, task }, lost }))
    }

    /// Resolves, once, when the turn can no longer be committed.
    pub async fn lost(&mut self) -> Error {
        (&mut self.lost).await.unwrap_or(Error::LockLost)
    }

    /// Returns once the session is free, or the store has failed to answer.
    pub async fn release(self) {
        drop(self.keeper.done);
        self.keeper.task.await.ok();
    }
}

type Taken = Result<Option<(Revision, oneshot::Receiver<Error>)>, Error>;

impl Store {
    /// Takes a lock, and keeps it until `done`.
    async fn keep_lock(
        &self,
        path: &str,
        head: Revision,
        report: oneshot::Sender<Taken>,
        mut done: oneshot::Receiver<()>,
    ) {
        let lease = match self.kv.grant(LOCK_LIFETIME).await {
            Ok(lease) => lease,
            Err(error) => return drop(report.send(Err(error))),
        };
        let key = self.keys.lock(path);
        // A turn that will have no space for its commit had better not begin.
        let txn = Txn::adding_bytes().when(self.keys.head(path), head).when(key.clone(), ABSENT);
        match self.write(txn.mark(key, lease)).await {
            Ok(Some(lock)) => {
                let (tell, lost) = oneshot::channel();
                report.send(Ok(Some((lock, lost)))).ok();
                tokio::select! {
                    _ = &mut done => {}
                    () = self.renew_until_ended(lease) => drop(tell.send(Error::LockLost)),
                    () = self.await_change(path, head) => {
                        tell.send(self.why_lost(path, lock).await).ok();
                        done.await.ok();
                    }
                }
            }
            Ok(None) => drop(report.send(Ok(None))),
            // Whatever became of the lock, the turn has not begun.
            Err(Error::OutcomeUnknown(cause)) => drop(report.send(Err(Error::Unavailable(cause)))),
            Err(error) => drop(report.send(Err(error))),
        }
        // If this fails, the lease runs out.
        self.kv.revoke(lease).await.ok();
    }

    /// An outage is no reason to stop: the lease may outlive it, and the commit will tell.
    async fn renew_until_ended(&self, lease: Lease) {
        loop {
            sleep(RENEW_INTERVAL).await;
            if self.kv.renew(lease).await == Ok(false) {
                return;
            }
        }
    }

    async fn await_change(&self, path: &str, head: Revision) {
        while self.kv.changed(&self.keys.head(path), head).await.is_err() {
            sleep(WATCH_PAUSE).await;
        }
    }

    /// Why a turn cannot be committed. Only a reset or a close changes the head of a locked session.
    pub(crate) async fn why_lost(&self, path: &str, lock: Revision) -> Error {
        match self.kv.get(&[self.keys.lock(path)]).await {
            Ok(found) if revision_of(found[0].as_ref()) == lock => Error::Cancelled,
            _ => Error::LockLost,
        }
    }

    /// Waits for the holder of a lock to see that the head has changed and let go. One that is dead
    /// or frozen has the lock taken away; it cannot commit in any case.
    pub(crate) async fn evict_holder(&self, path: &str, lock: Revision) {
        let key = self.keys.lock(path);
        if timeout(EVICTION_GRACE, self.kv.changed(&key, lock)).await != Ok(Ok(())) {
            let txn = Txn::default().when(key.clone(), lock).then(Op::Delete(key));
            // If this fails, the lease runs out.
            self.kv.txn(&txn).await.ok();
        }
    }
}
