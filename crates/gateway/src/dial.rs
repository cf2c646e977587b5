//! Keeps a link to every worker on a changing list.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::{Duration, Instant};

use baton_router::Backoff;

use crate::connection::{self, Peer};
use crate::fleet::Fleet;
use crate::link::LinkError;
use crate::text::Texts;

const REDIAL: Backoff = Backoff { first: Duration::from_millis(100), last: Duration::from_secs(2) };
/// A link that lived this long starts the back-off over.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// About one warning a minute for a worker that stays out of reach.
const FAILURES_PER_WARNING: u32 = 40;

/// Each address that has a task, and whether it is still on the list.
type Listed = Mutex<HashMap<String, bool>>;

pub struct Dialer {
    fleet: Arc<Fleet>,
    texts: Arc<Texts>,
    network: baton_net::Dialer,
    listed: OnceLock<Listed>,
    first_workers: Once,
}

impl Dialer {
    pub fn new(fleet: Arc<Fleet>, texts: Arc<Texts>, network: baton_net::Dialer) -> Self {
        Self { fleet, texts, network, listed: OnceLock::new(), first_workers: Once::new() }
    }

    /// Whether a lost worker may have a successor.
    pub fn is_in_use(&self) -> bool {
        self.listed.get().is_some()
    }

    pub fn set_workers(self: &Arc<Self>, mut addresses: BTreeSet<String>) {
        self.first_workers.call_once(|| self.fleet.wait_for(addresses.clone()));
        let mut tasks = self.listed.get_or_init(Listed::default).lock().expect("not poisoned");
        for (address, listed) in tasks.iter_mut() {
            *listed = addresses.remove(address);
        }
        for address in addresses {
            tasks.insert(address.clone(), true);
            tokio::spawn(self.clone().keep_linked(address));
        }
    }

    /// A link outlives its listing: a worker that has lost its lease is as good as before, and one
    /// that means to leave closes the link itself.
    async fn keep_linked(self: Arc<Self>, address: String) {
        let mut failures = 0;
        while self.keep_if_listed(&address) {
            let began = Instant::now();
            let error = match self.network.connect(&address).await {
                Ok(channel) => {
                    let peer = Peer { name: &address, channel, is_remote: true };
                    connection::run(peer, &self.fleet, &self.texts).await
                }
                Err(error) => LinkError::Unreachable(error.to_string()),
            };
            self.fleet.tried(&address);
            if began.elapsed() >= STEADY_AFTER {
                failures = 0;
            }
            if failures % FAILURES_PER_WARNING == 0 {
                tracing::warn!(worker = address, %error, "no link to a worker");
            }
            tokio::time::sleep(REDIAL.delay(failures, rand::random())).await;
            failures += 1;
        }
        // It may have left the list before it was dialled.
        self.fleet.tried(&address);
    }

    /// Forgets the address's task unless the address is on the list.
    fn keep_if_listed(&self, address: &str) -> bool {
        let mut tasks = self.listed.get_or_init(Listed::default).lock().expect("not poisoned");
        let listed = tasks[address];
        if !listed {
            tasks.remove(address);
        }
        listed
    }
}
