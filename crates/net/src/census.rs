//! Counts the connections that a process has accepted, and makes room for new ones.
//!
//! At a limit, the connection that has been idle for longest is closed. One that is still sending its
//! request counts as idle, so neither silent clients nor slow ones can lock out the rest.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::task::Context;

use futures::task::AtomicWaker;
use rlimit::Resource;

/// On all ports together.
const CONNECTIONS_MAX: usize = 65_536;
const IDLE_CONNECTIONS_MAX: usize = 10_000;
/// An eighth of the open files, and at least this many, are kept for links, stores and children.
const RESERVED_FILES_MIN: usize = 64;

/// File descriptors belong to the process, so its ports share one census.
pub(crate) static CENSUS: LazyLock<Census> = LazyLock::new(|| {
    let files = Resource::NOFILE.get().map_or(usize::MAX, |(soft, _)| soft as usize);
    let reserved = (files / 8).max(RESERVED_FILES_MIN).min(files / 2);
    Census::new(CONNECTIONS_MAX.min(files - reserved), IDLE_CONNECTIONS_MAX)
});

#[derive(Debug)]
pub(crate) struct Census {
    open_max: usize,
    idle_max: usize,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Gives each connection its id, and each idle spell its place in the order.
    clock: u64,
    open: HashMap<u64, Entry>,
    /// The ids of the idle connections, by when they became idle.
    idle: BTreeMap<u64, u64>,
}

#[derive(Debug)]
struct Entry {
    requests: usize,
    idle_since: u64,
    eviction: Arc<Eviction>,
}

#[derive(Debug, Default)]
struct Eviction {
    has_happened: AtomicBool,
    waker: AtomicWaker,
}

/// Names one connection in its census.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key {
    census: &'static Census,
    id: u64,
}

/// Counts a connection until it is dropped.
pub(crate) struct Registration {
    pub key: Key,
    eviction: Arc<Eviction>,
}

/// Keeps a connection from being closed as idle, until it is dropped.
pub struct InUse(Key);

impl Census {
    fn new(open_max: usize, idle_max: usize) -> Self {
        Self { open_max, idle_max, state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If every other connection is in use, the new one is the one to go.
    pub fn register(&'static self) -> Registration {
        let (mut state, eviction) = (self.lock(), Arc::<Eviction>::default());
        state.clock += 1;
        let id = state.clock;
        state.open.insert(id, Entry { requests: 0, idle_since: id, eviction: eviction.clone() });
        state.idle.insert(id, id);
        if state.open.len() > self.open_max || state.idle.len() > self.idle_max {
            let (_, oldest) = state.idle.pop_first().expect("the new connection is idle");
            let evicted = state.open.remove(&oldest).expect("an idle connection is open").eviction;
            evicted.has_happened.store(true, Ordering::Release);
            evicted.waker.wake();
        }
        Registration { key: Key { census: self, id }, eviction }
    }
}

impl Registration {
    /// Fails once the connection has to close, and wakes the task when that happens.
    pub fn check(&self, context: &Context<'_>) -> io::Result<()> {
        self.eviction.waker.register(context.waker());
        if self.eviction.has_happened.load(Ordering::Acquire) {
            return Err(io::Error::other("closed to make room for other connections"));
        }
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = self.key.census.lock();
        if let Some(entry) = state.open.remove(&self.key.id) {
            state.idle.remove(&entry.idle_since);
        }
    }
}

impl Key {
    pub fn in_use(self) -> InUse {
        let State { open, idle, .. } = &mut *self.census.lock();
        if let Some(entry) = open.get_mut(&self.id) {
            entry.requests += 1;
            idle.remove(&entry.idle_since);
        }
        InUse(self)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let State { clock, open, idle } = &mut *self.0.census.lock();
        let Some(entry) = open.get_mut(&self.0.id) else { return };
        entry.requests -= 1;
        if entry.requests == 0 {
            *clock += 1;
            entry.idle_since = *clock;
            idle.insert(*clock, self.0.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn the_connection_that_is_idle_for_longest_makes_room() {
        let census: &Census = Box::leak(Box::new(Census::new(3, 2)));
        let is_open = |it: &Registration| it.check(&Context::from_waker(Waker::noop())).is_ok();
        let [a, b] = [census.register(), census.register()];
        drop(a.key.in_use());
        let c = census.register();
        assert_eq!([&a, &b, &c].map(is_open), [true, false, true]);

        let _requests = [a.key.in_use(), c.key.in_use()];
        let d = census.register();
        let _request = d.key.in_use();
        let e = census.register();
        assert_eq!([&a, &c, &d, &e].map(is_open), [true, true, true, false]);
        drop(a);
        assert!(is_open(&census.register()));
    }
}
