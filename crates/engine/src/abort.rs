//! The two signals between a group's watchdog and the thread that it watches.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{mem, thread};

use crate::DeviceError;

type Hook = Box<dyn FnOnce() + Send>;

/// Ends one epoch of a group, from any thread. It fires once, and its clones fire with it.
#[derive(Clone, Default)]
pub struct Abort(Arc<Shared>);

#[derive(Default)]
struct Shared {
    cause: OnceLock<String>,
    hooks: Mutex<Vec<Hook>>,
}

impl Abort {
    /// Never blocks. The first cause stands.
    pub fn fire(&self, cause: impl Into<String>) {
        self.0.cause.get_or_init(|| cause.into());
        self.run_hooks();
    }

    /// Fails with the cause once it has fired. It is cheap enough for a polling loop.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.0.cause.get().map_or(Ok(()), |cause| Err(DeviceError(cause.clone())))
    }

    /// Runs `hook` once this has fired, on a thread of its own, so it may block.
    pub fn on_fire(&self, hook: impl FnOnce() + Send + 'static) {
        self.0.hooks.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(hook));
        if self.check().is_err() {
            self.run_hooks();
        }
    }

    fn run_hooks(&self) {
        let hooks = mem::take(&mut *self.0.hooks.lock().unwrap_or_else(PoisonError::into_inner));
        hooks.into_iter().for_each(|hook| drop(thread::spawn(hook)));
    }
}

/// Tells a long step from a stuck one: it counts pieces of work as they finish.
#[derive(Clone, Debug, Default)]
pub struct ProgressCounter(Arc<AtomicU64>);

impl ProgressCounter {
    pub fn advance(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
