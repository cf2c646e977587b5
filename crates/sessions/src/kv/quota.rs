//! Keeps sessions from filling etcd, which would then refuse the workers' registrations too.
//!
//! The budget cannot do that: etcd keeps old revisions and closed sessions until somebody compacts
//! it, and its quota may be smaller than the budget. So a gateway asks etcd how full it is, writes a
//! part of the room that is left, and asks again.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use baton_cluster::etcd::{Etcd, Space};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::{Txn, limits};
use crate::Error;

/// How much of the quota may be in use after a write that adds to sessions.
const GROWTH_PERCENT: u64 = 75;
/// And after any other, such as a close.
const OTHER_PERCENT: u64 = 90;
/// etcd holds its file to the quota, free pages and all.
const FILE_PERCENT: u64 = 95;
/// One measurement is good for this fraction of the room, since other gateways write too.
const ROOM_PARTS: u64 = 8;
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(5);
/// etcd counts a write when it commits its batch, which it does every 100 ms.
const BATCH_DELAY: Duration = Duration::from_millis(150);
/// Roughly etcd's own record of a key that is put or deleted.
const OP_BYTES: usize = 128;

#[derive(Default)]
pub struct Quota {
    last: Mutex<Option<Measurement>>,
    /// The bytes of the writes that etcd has not answered yet.
    in_flight: AtomicU64,
}

struct Measurement {
    at: Instant,
    /// `None` while etcd has not told.
    space: Option<Space>,
    /// The bytes that have been written, and that `space` may not include.
    written: u64,
}

/// Counts a write as in flight until it is dropped.
pub struct Permit<'a> {
    in_flight: &'a AtomicU64,
    bytes: u64,
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.in_flight.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Quota {
    pub async fn admit(&self, etcd: &Etcd, txn: &Txn) -> Result<Permit<'_>, Error> {
        let bytes = (limits::request_bytes(txn) + OP_BYTES * txn.then.len()) as u64;
        let mut last = self.last.lock().await;
        let is_fresh = |known: &Measurement| known.at.elapsed() < MEASUREMENT_LIFETIME;
        let known = match last.as_mut() {
            Some(known) if is_fresh(known) && known.decides(txn, bytes) => known,
            _ => {
                let next = self.measure(etcd, last.as_ref(), last.as_ref().is_some_and(is_fresh));
                let next = next.await;
                last.insert(next)
            }
        };
        if known.written.saturating_add(bytes) > known.room(txn) {
            return Err(Error::NoSpace);
        }
        known.written += bytes;
        self.in_flight.fetch_add(bytes, Ordering::Relaxed);
        Ok(Permit { in_flight: &self.in_flight, bytes })
    }

    /// After a burst, first waits until etcd has counted it.
    async fn measure(&self, etcd: &Etcd, last: Option<&Measurement>, burst: bool) -> Measurement {
        let in_flight = self.in_flight.load(Ordering::Relaxed);
        if burst {
            sleep(BATCH_DELAY).await;
        }
        let (space, written) = match (etcd.space().await, last) {
            (Ok(space), _) => (Some(space), in_flight),
            (Err(_), Some(last)) => (last.estimate(), 0),
            (Err(error), None) => {
                tracing::warn!(%error, "sessions are not held to etcd's quota until it can be read");
                (None, 0)
            }
        };
        Measurement { at: Instant::now(), space, written }
    }
}

impl Measurement {
    /// The bytes that transactions like `txn` could write when this was measured.
    fn room(&self, txn: &Txn) -> u64 {
        let Some(Space { in_use, file, quota }) = self.space else { return u64::MAX };
        let percent = if txn.adds_bytes { GROWTH_PERCENT } else { OTHER_PERCENT };
        let up_to = |percent: u64, used| (quota / 100 * percent).saturating_sub(used);
        up_to(percent, in_use).min(up_to(FILE_PERCENT, file))
    }

    /// The space after what has been written since.
    fn estimate(&self) -> Option<Space> {
        let Space { in_use, file, quota } = self.space?;
        Some(Space { in_use: in_use + self.written, file: file + self.written, quota })
    }

    /// Whether `bytes` fit by far or not at all, so that there is no need to measure again.
    fn decides(&self, txn: &Txn, bytes: u64) -> bool {
        let room = self.room(txn);
        self.written + bytes <= room / ROOM_PARTS || bytes > room
    }
}
