//! Blocks in host memory, which the device reads and writes in place.
//!
//! No processor passes over the bytes, so they have no checksum. A block is found only once its copy
//! has succeeded, and its memory is used again only when the last load has let go of it.

mod growth;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use baton_core::{BlockPages, PageHash};
use baton_engine::{HostPage, PageStore};

pub use self::growth::HostBudget;
pub(crate) use self::growth::{Growth, GrowthThread};
use crate::{BlockStore, Import, lock, pages_in};

/// While one waits for its piece, the other queues the next, so the bus is never idle.
const LOAD_THREADS: usize = 2;
/// A step's own small copy may have to wait for one of these.
const PIECE_BYTES: usize = 8 << 20;
/// How long a save waits for the tier to grow.
const PATIENCE: Duration = Duration::from_secs(5);

/// Only the holder of the last reference has its pages back.
type Block = Arc<Vec<HostPage>>;

#[derive(Default)]
struct State {
    blocks: HashMap<PageHash, Block>,
    free: Vec<HostPage>,
    /// Whether it can get no more memory for now.
    is_short: bool,
    /// Whether its engine has gone.
    is_closed: bool,
}

pub(crate) struct Host {
    pool: Arc<dyn PageStore>,
    state: Mutex<State>,
    /// For all of the state but `blocks`.
    changed: Condvar,
}

impl Host {
    /// It has no memory until a [`Growth`] gives it some.
    pub fn new(pool: Arc<dyn PageStore>) -> Self {
        Self { pool, state: Mutex::default(), changed: Condvar::new() }
    }

    fn take(&self, count: usize) -> io::Result<Vec<HostPage>> {
        let may_come = |state: &mut State| state.free.len() < count && !state.is_short;
        let woken = self.changed.wait_timeout_while(lock(&self.state), PATIENCE, may_come);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        let full = || io::Error::new(ErrorKind::StorageFull, "the host has no memory to spare");
        let left = state.free.len().checked_sub(count).ok_or_else(full)?;
        self.changed.notify_all();
        Ok(state.free.split_off(left))
    }

    fn give(&self, pages: impl IntoIterator<Item = HostPage>) {
        lock(&self.state).free.extend(pages);
        self.changed.notify_all();
    }

    fn let_go(&self, blocks: Vec<Block>) {
        self.give(blocks.into_iter().filter_map(Arc::into_inner).flatten());
    }

    fn put(&self, blocks: &[BlockPages]) -> Result<()> {
        let from: Vec<_> = blocks.iter().flat_map(|block| &block.pages).copied().collect();
        let (mut to, piece) = (self.take(from.len())?, self.piece_pages());
        let mut pieces = from.chunks(piece).zip(to.chunks_mut(piece));
        if let Err(error) = pieces.try_for_each(|(from, to)| self.pool.export_to(from, to)) {
            self.give(to);
            return Err(error.into());
        }
        let (mut filled, mut state) = (to.into_iter(), lock(&self.state));
        for BlockPages { name, pages } in blocks {
            state.blocks.insert(*name, Arc::new(filled.by_ref().take(pages.len()).collect()));
        }
        Ok(())
    }
}

impl BlockStore for Host {
    fn load_threads(&self) -> usize {
        LOAD_THREADS
    }

    fn piece_pages(&self) -> usize {
        pages_in(PIECE_BYTES, &*self.pool)
    }

    fn save(
        &self,
        evicted: Vec<PageHash>,
        blocks: &[BlockPages],
        exported: &dyn Fn(),
    ) -> (usize, Result<()>) {
        let remove = |name| lock(&self.state).blocks.remove(&name);
        self.let_go(evicted.into_iter().filter_map(remove).collect());
        let outcome = self.put(blocks);
        exported();
        (if outcome.is_ok() { blocks.len() } else { 0 }, outcome)
    }

    fn find<'a>(&'a self, blocks: &'a [BlockPages]) -> Result<Import<'a>> {
        // Nothing here can hang, so the blocks are looked up only once they may be written.
        Ok(Box::new(move || {
            let state = lock(&self.state);
            let find = |BlockPages { name, pages }: &BlockPages| {
                state.blocks.get(name).filter(|stored| stored.len() == pages.len()).cloned()
            };
            let found: Vec<_> =
                blocks.iter().map(find).collect::<Option<_>>().context("it is gone")?;
            drop(state);
            let to = blocks.iter().flat_map(|block| &block.pages).copied();
            let pages: Vec<_> = to.zip(found.iter().flat_map(|block| block.iter())).collect();
            let outcome =
                pages.chunks(self.piece_pages()).try_for_each(|it| self.pool.import_from(it));
            self.let_go(found);
            Ok(outcome?)
        }))
    }
}

#[cfg(test)]
mod tests;
