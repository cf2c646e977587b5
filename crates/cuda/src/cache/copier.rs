//! Copies whole pages to and from the pools of all shards, each on a stream of its own GPU.

use std::sync::{Arc, Mutex, PoisonError};

use baton_core::PageId;
use baton_engine::PageLayout;

use super::{Pages, strided::Direction};
use crate::{
    error::Result,
    runtime::{Address, Event, Stream},
};

pub struct Copier {
    shards: Vec<(Arc<Pages>, Mutex<Stream>)>,
    direction: Direction,
    layout: PageLayout,
}

impl Copier {
    /// Like a copy, this leaves the thread bound to the first shard's GPU.
    pub fn new(shards: &[Arc<Pages>], direction: Direction) -> Result<Self> {
        let with_stream = |pages: &Arc<Pages>| {
            pages.gpu().bind()?;
            Ok((pages.clone(), Mutex::new(Stream::new(pages.gpu())?)))
        };
        let layout = shards[0].layout;
        Ok(Self {
            shards: shards.iter().rev().map(with_stream).collect::<Result<_>>()?,
            direction,
            layout,
        })
    }

    /// Gives each page its place in memory that has them all from `start` on.
    pub fn end_to_end(&self, pages: &[PageId], start: Address) -> Vec<(PageId, Address)> {
        let offsets = (0..).step_by(self.layout.page_bytes());
        pages.iter().zip(offsets).map(|(&page, offset)| (page, start.offset(offset))).collect()
    }

    /// Blocks until the copies are over, on an error too.
    ///
    /// # Safety
    /// Each address has room for a page, which the caller has borrowed as the direction needs it.
    pub unsafe fn copy(&self, places: &[(PageId, Address)]) -> Result<()> {
        let start = |(pages, stream): &(Arc<Pages>, Mutex<Stream>)| {
            pages.gpu().bind()?;
            let done = Event::new(pages.gpu())?;
            let stream = stream.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the memory is as promised, and every copy that has started is waited for.
            let started = unsafe { pages.copy(&stream, places.iter().copied(), self.direction) };
            match started.and_then(|()| done.record(&stream)) {
                Ok(()) => Ok(done),
                Err(error) => stream.wait().and(Err(error)),
            }
        };
        let started: Vec<_> = self.shards.iter().map(start).collect();
        let ended: Vec<_> = started.into_iter().map(|done| done?.wait()).collect();
        ended.into_iter().collect()
    }
}
