//! A list of the device memory that some constructors took, in their order.
//!
//! It lets them run again for new weights, into the same memory, and lets that memory sleep. They need not
//! know of it: while they run, the ledger is their thread's, and [`Buffer`](super::Buffer) asks it.

use std::{
    any::Any,
    cell::RefCell,
    sync::{Arc, Weak},
    thread,
};

use rayon::prelude::*;

use super::{
    Gpu, Stream,
    allocation::{Allocation, Asleep},
};
use crate::{CudaError, error::Result};

#[derive(Clone)]
enum Entry {
    /// With its bytes. The memory is gone if the constructor only needed it for a while.
    Memory(usize, Weak<Allocation>),
    /// See [`Ledger::once`].
    Value(String, Arc<dyn Any + Send + Sync>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Record,
    Replay,
    Rehearse,
}

struct Run {
    mode: Mode,
    /// Those that were recorded so far, or those still to be replayed, from the last to the next.
    entries: Vec<Entry>,
}

thread_local! {
    static RUN: RefCell<Option<Run>> = const { RefCell::new(None) };
}

/// Gives the thread back the run that it had, on a panic too.
struct Outer(Option<Run>);

impl Drop for Outer {
    fn drop(&mut self) {
        RUN.set(self.0.take());
    }
}

fn within<T>(run: Option<Run>, build: impl FnOnce() -> T) -> (T, Vec<Entry>) {
    let _outer = Outer(RUN.replace(run));
    let built = build();
    (built, RUN.take().map(|run| run.entries).unwrap_or_default())
}

fn mode() -> Option<Mode> {
    RUN.with_borrow(|run| Some(run.as_ref()?.mode))
}

fn push(entry: Entry) {
    RUN.with_borrow_mut(|run| run.as_mut().expect("it is recording").entries.push(entry));
}

fn pop() -> Option<Entry> {
    RUN.with_borrow_mut(|run| run.as_mut()?.entries.pop())
}

#[derive(Default)]
pub struct Ledger(Vec<Entry>);

impl Ledger {
    /// Adds the buffers that `build` makes on this thread.
    pub fn record<T>(&mut self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let (built, entries) = within(Some(Run { mode: Mode::Record, entries: Vec::new() }), build);
        self.0.extend(entries);
        built
    }

    /// Gives the buffers of `build` the memory of the recorded ones, which must be alive and awake.
    pub fn replay<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.again(Mode::Replay, build)
    }

    /// Fails if [`Self::replay`] would find that the buffers differ. Nothing is written or launched, and the
    /// buffers of the result have no memory.
    pub fn rehearse<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.again(Mode::Rehearse, build)
    }

    fn again<T>(&self, mode: Mode, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let entries = self.0.iter().rev().cloned().collect();
        let (built, left) = within(Some(Run { mode, entries }), build);
        built.and_then(|built| left.is_empty().then_some(built).ok_or(CudaError::OtherLayout))
    }

    pub fn is_rehearsing() -> bool {
        mode() == Some(Mode::Rehearse)
    }

    /// For what has no weights and is slow to make. A replay gets the recorded value, and must have
    /// the same `needs`. Its buffers do not sleep.
    pub fn once<T: Any + Send + Sync>(
        needs: String,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        match mode() {
            None => make().map(Arc::new),
            Some(Mode::Record) => {
                let value = Arc::new(within(None, make).0?);
                push(Entry::Value(needs, value.clone()));
                Ok(value)
            }
            Some(_) => match pop() {
                Some(Entry::Value(met, value)) if met == needs => value.downcast().ok(),
                _ => None,
            }
            .ok_or(CudaError::OtherLayout),
        }
    }

    /// `None` in a rehearsal.
    pub(super) fn allocate(
        gpu: &Gpu,
        bytes: usize,
        asleep: Asleep,
    ) -> Result<Option<Arc<Allocation>>> {
        let fresh = |asleep| Allocation::new(gpu, bytes, asleep).map(Arc::new);
        let allocation = match mode() {
            None => fresh(Asleep::Resident)?,
            Some(Mode::Record) => {
                fresh(asleep).inspect(|it| push(Entry::Memory(bytes, Arc::downgrade(it))))?
            }
            Some(mode) => match pop() {
                Some(Entry::Memory(had, _)) if had == bytes && mode == Mode::Rehearse => {
                    return Ok(None);
                }
                Some(Entry::Memory(had, memory)) if had == bytes => {
                    memory.upgrade().map_or_else(|| fresh(Asleep::Resident), Ok)?
                }
                _ => return Err(CudaError::OtherLayout),
            },
        };
        Ok(Some(allocation))
    }

    fn allocations(&self) -> Vec<Arc<Allocation>> {
        let alive = |entry: &Entry| match entry {
            Entry::Memory(_, memory) => memory.upgrade(),
            Entry::Value(..) => None,
        };
        self.0.iter().filter_map(alive).collect()
    }

    /// What [`Self::sleep`] saves.
    pub fn saved_bytes(&self) -> usize {
        self.allocations().iter().map(|allocation| allocation.saved_bytes()).sum()
    }

    /// Gives the memory back to the driver. With `saves`, its contents wait in host memory. Only `stream`
    /// may have work that uses it.
    pub fn sleep(&self, stream: &Stream, saves: bool) -> Result<()> {
        let all = self.allocations();
        stream.wait()?;
        if saves {
            // Most of the time goes into faulting the host's memory in.
            all.par_iter().with_max_len(1).try_for_each(|allocation| allocation.save())?;
        } else {
            all.iter().for_each(|allocation| drop(allocation.take_saved()));
        }
        all.iter().try_for_each(|allocation| allocation.free_memory())
    }

    /// Takes the memory back, at the same addresses. If the GPU has no room for all of it, it stays asleep.
    pub fn wake(&self, stream: &Stream) -> Result<()> {
        let mut woken = Vec::new();
        for allocation in self.allocations() {
            match allocation.take_memory() {
                Ok(was_asleep) => woken.extend(was_asleep.then_some(allocation)),
                Err(error) => {
                    woken.iter().try_for_each(|allocation| allocation.free_memory())?;
                    let is_full = matches!(error, CudaError::OutOfMemory { .. });
                    let free_mib = stream.gpu().memory()?.0 >> 20;
                    return Err(if is_full { CudaError::NoRoomToWake { free_mib } } else { error });
                }
            }
        }
        woken.iter().try_for_each(|allocation| allocation.restore(stream)).and(stream.wait())?;
        let saved = Vec::from_iter(woken.iter().filter_map(|allocation| allocation.take_saved()));
        // Unpinning takes longer than the copies did.
        thread::spawn(|| drop(saved));
        Ok(())
    }
}
