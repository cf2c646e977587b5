//! Where the ranks of a data-parallel group meet. Each posts a bid, and rank 0 turns a full set of
//! matching bids into the next epoch. A group that has formed has no more use for the store.

mod ledger;
mod store;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::ledger::Turn;
pub use self::ledger::{Bid, Formation, Obstacle, Seat};
use self::store::{BID_TTL, Store};
use crate::etcd::Etcd;

/// How often a rank that waits looks at the store.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// One group's meeting place. Clones are the same place.
#[derive(Clone)]
pub struct Rendezvous(Store);

impl Rendezvous {
    pub fn in_etcd(etcd: Etcd, group: &str) -> Self {
        Self(Store::Etcd { etcd, group: group.to_owned() })
    }

    /// For ranks in one process.
    pub fn in_memory() -> Self {
        Self(Store::Memory(Arc::default()))
    }

    /// Resolves with an epoch in which `bid` has the seat `rank`, however long that takes, and
    /// tells `waiting` of each new reason for the delay. Only rank 0 is asked for a `ticket`.
    pub async fn meet<F: Future<Output = Vec<u8>>>(
        &self,
        (rank, size): (u32, u32),
        bid: &Bid,
        ticket: impl Fn() -> F,
        waiting: impl Fn(&Obstacle),
    ) -> Formation {
        let mut attempt = Attempt { store: &self.0, rank, size, bid, posted: None };
        let mut told = None;
        loop {
            match attempt.advance(&ticket).await {
                Ok(Some(formation)) => return formation,
                Ok(None) => told = None,
                Err(obstacle) => {
                    if told.as_ref() != Some(&obstacle) {
                        waiting(told.insert(obstacle));
                    }
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
    }
}

struct Attempt<'a> {
    store: &'a Store,
    rank: u32,
    size: u32,
    bid: &'a Bid,
    posted: Option<Instant>,
}

impl Attempt<'_> {
    /// `None` after declaring an epoch, which the next look shows to have been stored or not.
    async fn advance<F: Future<Output = Vec<u8>>>(
        &mut self,
        ticket: impl Fn() -> F,
    ) -> Result<Option<Formation>, Obstacle> {
        let ledger = self.store.read().await?;
        match ledger.turn(self.rank, self.size, self.bid) {
            Turn::Join(formation) => Ok(Some(formation)),
            Turn::Declare(formation) => {
                let formation = Formation { ticket: ticket().await, ..formation };
                self.store.declare(formation, ledger.revision).await?;
                Ok(None)
            }
            Turn::Wait(obstacle) => {
                let is_recent = self.posted.is_some_and(|posted| posted.elapsed() < BID_TTL / 2);
                if !is_recent || ledger.bids.get(&self.rank) != Some(self.bid) {
                    self.store.post(self.rank, self.bid).await?;
                    self.posted = Some(Instant::now());
                }
                Err(obstacle)
            }
        }
    }
}
