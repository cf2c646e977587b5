//! Transactions whose outcome is known even if their reply is lost.
//!
//! Each one also puts a receipt, a key of its own, and requires that key to be absent. So it can be
//! sent again without taking effect twice, and the receipt tells a transaction that failed from one
//! that had already succeeded, whatever has been written over it since.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::keys::random_name;
use crate::kv::{ABSENT, Lease, Revision, Txn};
use crate::{Error, Store};

const RECEIPT_LIFETIME: Duration = Duration::from_secs(60);
/// How long one lease takes new receipts.
const LEASE_REUSE: Duration = Duration::from_secs(10);
/// How long a write is tried again while the store is away. Outlasts an election in etcd.
pub const PATIENCE: Duration = Duration::from_secs(5);
pub const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// How often a change is planned anew because another one came first.
const CONFLICTS_MAX: u32 = 40;
/// The longest pause before a new plan grows by this with each conflict.
const CONFLICT_PAUSE: Duration = Duration::from_millis(5);

/// The revision at which a transaction took effect, or `None` if it did not and never will.
pub type Written = Result<Option<Revision>, Error>;

/// The lease that receipts are put under, and when it was asked for.
#[derive(Default)]
pub struct ReceiptLease(Mutex<Option<(Lease, Instant)>>);

impl ReceiptLease {
    fn current(&self) -> MutexGuard<'_, Option<(Lease, Instant)>> {
        self.0.lock().expect("no holder panics")
    }
}

impl Store {
    pub(crate) async fn write(&self, txn: Txn) -> Written {
        let (lease, receipt) = (self.receipt_lease().await?, self.keys.receipt(&random_name()));
        let txn = txn.when(receipt.clone(), ABSENT).mark(receipt.clone(), lease);
        match self.kv.txn(&txn).await {
            Err(Error::Unavailable(_)) => self.resolve(&txn, &receipt, lease).await,
            // etcd may apply the very transaction that it blames for filling it, and a disk may
            // have taken a write that it reports as failed.
            Err(error @ (Error::NoSpace | Error::File { .. })) => {
                self.find_receipt(&receipt, lease).await.map_err(unknown)?.ok_or(error).map(Some)
            }
            Ok(None) if !self.kv.renew(lease).await? => {
                // The lease was the reason, as after etcd is restored from a backup.
                self.receipts.current().take();
                Ok(None)
            }
            outcome => outcome,
        }
    }

    /// Sends a transaction that got no reply until it gets one. Only reading the receipt would not
    /// do, since the first copy may still be on its way.
    async fn resolve(&self, txn: &Txn, receipt: &str, lease: Lease) -> Written {
        let give_up = Instant::now() + PATIENCE;
        loop {
            sleep(RETRY_PAUSE).await;
            let outcome = match self.kv.txn(txn).await {
                Ok(None) => self.find_receipt(receipt, lease).await,
                outcome => outcome,
            };
            if !matches!(outcome, Err(Error::Unavailable(_))) || Instant::now() >= give_up {
                return outcome.map_err(unknown);
            }
        }
    }

    async fn find_receipt(&self, receipt: &str, lease: Lease) -> Written {
        match self.kv.get(&[receipt.to_owned()]).await?.remove(0) {
            Some(receipt) => Ok(Some(receipt.revision)),
            // A missing receipt proves something only if it cannot have expired.
            None if self.kv.renew(lease).await? => Ok(None),
            None => Err(Error::OutcomeUnknown("its receipt has expired".into())),
        }
    }

    async fn receipt_lease(&self) -> Result<Lease, Error> {
        let current = *self.receipts.current();
        if let Some((lease, _)) = current.filter(|(_, since)| since.elapsed() < LEASE_REUSE) {
            return Ok(lease);
        }
        let since = Instant::now();
        let lease = self.kv.grant(RECEIPT_LIFETIME).await?;
        *self.receipts.current() = Some((lease, since));
        Ok(lease)
    }
}

fn unknown(error: Error) -> Error {
    match error {
        Error::Unavailable(cause) | Error::OutcomeUnknown(cause) => Error::OutcomeUnknown(cause),
        other => Error::OutcomeUnknown(other.to_string()),
    }
}

/// Bounds a loop that reads, plans a transaction and starts over if that fails.
#[derive(Default)]
pub struct Conflicts(u32);

impl Conflicts {
    /// Pauses for a random time, so that rivals do not collide again.
    pub async fn pause(&mut self) -> Result<(), Error> {
        self.0 += 1;
        if self.0 > CONFLICTS_MAX {
            return Err(Error::Contended);
        }
        sleep((CONFLICT_PAUSE * self.0).mul_f64(rand::random())).await;
        Ok(())
    }
}
