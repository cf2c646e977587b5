//! The requests that are under way, for operators to list and cancel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures::task::AtomicWaker;

use crate::sync::lock;
use crate::tenant::ConcurrencyPermit;

/// A request as it stands.
#[derive(Clone, Debug)]
pub struct RequestStatus {
    pub request_id: String,
    pub model: String,
    /// The last that accepted it; empty before that.
    pub worker: String,
    pub prompt_tokens: u32,
    pub completion_tokens: u32,
    /// How often it has moved to another worker.
    pub failovers: u32,
    pub age: Duration,
}

/// What one request shares with the list of active requests.
pub struct Entry {
    pub request_id: String,
    pub arrived: Instant,
    model: String,
    prompt_tokens: u32,
    completion_tokens: AtomicU32,
    /// Its worker, and how many it has had before.
    location: Mutex<Option<(String, u32)>>,
    cancelled: AtomicBool,
    reader: AtomicWaker,
}

impl Entry {
    pub fn new(request_id: String, arrived: Instant, model: String, prompt_tokens: u32) -> Self {
        Self {
            request_id,
            arrived,
            model,
            prompt_tokens,
            completion_tokens: AtomicU32::new(0),
            location: Mutex::default(),
            cancelled: AtomicBool::new(false),
            reader: AtomicWaker::new(),
        }
    }

    pub fn set_completion_tokens(&self, tokens: usize) {
        self.completion_tokens.store(tokens as u32, Ordering::Relaxed);
    }

    pub fn placed_on(&self, worker: &str) {
        worker.clone_into(&mut lock(&self.location).get_or_insert_default().0);
    }

    pub fn failed_over(&self) {
        lock(&self.location).get_or_insert_default().1 += 1;
    }

    pub fn poll_cancelled(&self, context: &mut Context<'_>) -> Poll<()> {
        self.reader.register(context.waker());
        if self.cancelled.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn status(&self) -> RequestStatus {
        let (worker, failovers) = lock(&self.location).clone().unwrap_or_default();
        RequestStatus {
            request_id: self.request_id.clone(),
            model: self.model.clone(),
            worker,
            prompt_tokens: self.prompt_tokens,
            completion_tokens: self.completion_tokens.load(Ordering::Relaxed),
            failovers,
            age: self.arrived.elapsed(),
        }
    }
}

#[derive(Default)]
pub struct ActiveRequests {
    entries: Mutex<BTreeMap<u64, Arc<Entry>>>,
    arrivals: AtomicU64,
}

impl ActiveRequests {
    pub fn insert(self: &Arc<Self>, entry: Arc<Entry>, permit: ConcurrencyPermit) -> RequestGuard {
        let place = self.arrivals.fetch_add(1, Ordering::Relaxed);
        lock(&self.entries).insert(place, entry);
        RequestGuard { active: self.clone(), place, _permit: permit }
    }

    /// Oldest first.
    pub fn statuses(&self) -> Vec<RequestStatus> {
        lock(&self.entries).values().map(|entry| entry.status()).collect()
    }

    pub fn has_any_for(&self, model: &str) -> bool {
        lock(&self.entries).values().any(|entry| entry.model == model)
    }

    /// Clients choose their ids, so several requests may have the same. Returns how many did.
    pub fn cancel(&self, request_id: &str) -> usize {
        let mut cancelled = 0;
        for entry in lock(&self.entries).values().filter(|entry| entry.request_id == request_id) {
            entry.cancelled.store(true, Ordering::Release);
            entry.reader.wake();
            cancelled += 1;
        }
        cancelled
    }
}

/// Keeps a request listed, and in its tenant's count, until it is dropped.
pub struct RequestGuard {
    active: Arc<ActiveRequests>,
    place: u64,
    _permit: ConcurrencyPermit,
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        lock(&self.active.entries).remove(&self.place);
    }
}
