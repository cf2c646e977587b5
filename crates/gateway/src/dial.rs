//! Keeps a link to every worker on a changing list.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::{Duration, Instant};

use baton_router::Backoff;

use crate::connection::{self, Peer};
use crate::fleet::Fleet;
use crate::link::LinkError;
use crate::tensors;
use crate::text::Texts;

const REDIAL: Backoff = Backoff { first: Duration::from_millis(100), last: Duration::from_secs(2) };
/// A link that lived this long starts the back-off over.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// About one warning a minute for a worker that stays out of reach.
const FAILURES_PER_WARNING: u32 = 40;

/// What to link to at a worker's address. A worker that has both gets two connections, so that no
/// token waits behind a tensor.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    LanguageModel(String),
    Repository(String),
}

impl Target {
    fn address(&self) -> &str {
        let (Self::LanguageModel(address) | Self::Repository(address)) = self;
        address
    }

    fn link_name(&self) -> String {
        match self {
            Self::LanguageModel(address) => address.clone(),
            Self::Repository(address) => tensors::link_name(address),
        }
    }
}

/// Each target that has a task, and whether it is still on the list.
type Listed = Mutex<HashMap<Target, bool>>;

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

    pub fn set_targets(self: &Arc<Self>, mut targets: BTreeSet<Target>) {
        self.first_workers.call_once(|| self.fleet.wait_for(targets.iter().map(Target::link_name)));
        let mut tasks = self.listed.get_or_init(Listed::default).lock().expect("not poisoned");
        for (target, listed) in tasks.iter_mut() {
            *listed = targets.remove(target);
        }
        for target in targets {
            tasks.insert(target.clone(), true);
            tokio::spawn(self.clone().keep_linked(target));
        }
    }

    /// A link outlives its listing: a worker that has lost its lease is as good as before, and one
    /// that means to leave closes the link itself.
    async fn keep_linked(self: Arc<Self>, target: Target) {
        let mut failures = 0;
        while self.keep_if_listed(&target) {
            let began = Instant::now();
            let error = self.link(&target).await;
            self.fleet.tried(&target.link_name());
            if began.elapsed() >= STEADY_AFTER {
                failures = 0;
            }
            if failures % FAILURES_PER_WARNING == 0 {
                tracing::warn!(worker = target.address(), %error, "no link to a worker");
            }
            tokio::time::sleep(REDIAL.delay(failures, rand::random())).await;
            failures += 1;
        }
        // It may have left the list before it was dialled.
        self.fleet.tried(&target.link_name());
    }

    async fn link(&self, target: &Target) -> LinkError {
        match (self.network.connect(target.address()).await, target) {
            (Ok(channel), Target::LanguageModel(name)) => {
                let peer = Peer { name, channel, is_remote: true };
                connection::run(peer, &self.fleet, &self.texts).await
            }
            (Ok(channel), Target::Repository(name)) => {
                tensors::run_remote(name, channel, &self.fleet).await
            }
            (Err(error), _) => LinkError::Unreachable(error.to_string()),
        }
    }

    /// Forgets the target's task unless the target is on the list.
    fn keep_if_listed(&self, target: &Target) -> bool {
        let mut tasks = self.listed.get_or_init(Listed::default).lock().expect("not poisoned");
        let listed = tasks[target];
        if !listed {
            tasks.remove(target);
        }
        listed
    }
}
