//! Takes the host tier's memory shortly before it is needed, and gives it back if the system runs out.
//!
//! Pinned memory cannot be swapped or reclaimed, and other workers may count on the same free memory.
//! So what is free is read again before each slab, and all along.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use baton_core::{CopyEvent, Tier};

use super::{Host, State};
use crate::{lock, pages_in};

/// Steps may not launch while the driver pins one.
const SLAB_BYTES: usize = 32 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// The memory that the host tiers of a process may have.
#[derive(Clone, Copy, Debug)]
pub struct HostBudget {
    pub bytes: u64,
    /// A tier grows only while this much stays available. Below half of it, the tier is emptied.
    pub margin: u64,
    pub available: fn() -> u64,
}

/// Sizes are in pages.
pub(crate) struct Growth {
    host: Arc<Host>,
    budget: HostBudget,
    events: Sender<CopyEvent>,
    limit: usize,
    /// How many it keeps free, so that a save need not wait.
    ahead: usize,
    owned: usize,
    /// What the scheduler has been told.
    capacity: usize,
}

/// Dropping it waits for the thread, which must not be in the driver as the process exits.
pub(crate) struct GrowthThread {
    host: Arc<Host>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for GrowthThread {
    fn drop(&mut self) {
        lock(&self.host.state).is_closed = true;
        self.host.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Growth {
    pub fn new(
        host: Arc<Host>,
        budget: HostBudget,
        events: Sender<CopyEvent>,
        limit: usize,
        ahead: usize,
    ) -> Self {
        Self { host, budget, events, limit, ahead, owned: 0, capacity: limit }
    }

    pub fn start(mut self) -> io::Result<GrowthThread> {
        let host = self.host.clone();
        let run = move || {
            while !lock(&self.host.state).is_closed {
                self.adjust();
                let rests = |state: &mut State| {
                    !state.is_closed && (state.is_short || !self.wants_more(state))
                };
                let state = lock(&self.host.state);
                drop(self.host.changed.wait_timeout_while(state, CHECK_INTERVAL, rests));
            }
        };
        let thread = thread::Builder::new().name("baton-kv-memory".into()).spawn(run)?;
        Ok(GrowthThread { host, thread: Some(thread) })
    }

    fn wants_more(&self, state: &State) -> bool {
        state.free.len() < self.ahead && self.owned < self.limit
    }

    pub(super) fn adjust(&mut self) {
        let (available, margin) = ((self.budget.available)(), self.budget.margin);
        if available < margin / 2 && self.owned > 0 {
            self.empty();
        } else if available < margin + SLAB_BYTES as u64 {
            self.resize(Some(self.owned));
        } else if self.wants_more(&lock(&self.host.state)) {
            self.grow();
        }
    }

    fn grow(&mut self) {
        let pages = pages_in(SLAB_BYTES, &*self.host.pool).min(self.limit - self.owned);
        match self.host.pool.allocate(pages) {
            Ok(slab) => {
                self.owned += pages;
                self.host.give(slab);
                self.resize(None);
            }
            Err(error) => {
                tracing::warn!(%error, "the KV cache's host tier cannot grow");
                self.limit = self.owned;
                self.resize(Some(self.owned));
            }
        }
    }

    /// Blocks lie all over the slabs, so keeping some of them would free little.
    fn empty(&mut self) {
        self.resize(Some(0));
        let mut state = lock(&self.host.state);
        let (blocks, mut pages) = (mem::take(&mut state.blocks), mem::take(&mut state.free));
        drop(state);
        if !blocks.is_empty() {
            tracing::warn!("memory is running out, so the KV cache's host tier is emptied");
        }
        pages.extend(blocks.into_values().filter_map(Arc::into_inner).flatten());
        self.owned -= pages.len();
    }

    /// `short` is all that the tier can have for now, if it cannot grow.
    fn resize(&mut self, short: Option<usize>) {
        let capacity = short.unwrap_or(self.limit);
        if mem::replace(&mut self.capacity, capacity) != capacity {
            let event = CopyEvent::Resized { tier: Tier::Host, capacity: capacity as u64 };
            // An error only says that the engine has gone.
            self.events.send(event).ok();
        }
        lock(&self.host.state).is_short = short.is_some();
        self.host.changed.notify_all();
    }
}
