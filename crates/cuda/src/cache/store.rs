//! KV pages in and out of the pool for a hand-off, beside the steps.
//!
//! Host copies use no kernel, so they take nothing from a step. They share one stream: that fills
//! the bus, and many would share the device's few queues with the step's own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::PageId;
use baton_engine::{DeviceError, HostPages, PageLayout, PageStore, Pairing};

use super::{Pages, strided::Direction};
use crate::{
    error::Result,
    runtime::{Event, Gpu, Pinned, Stream, libraries::Nccl},
};

/// What one copy needs on the host.
struct Lane {
    memory: Pinned,
    done: Event,
}

type Lanes = Arc<Mutex<Vec<Lane>>>;

pub struct Store {
    pub(super) gpu: Gpu,
    pub(super) pages: Pages,
    stream: Mutex<Stream>,
    /// Those not in use. None is freed before the store, since that would wait for the device.
    lanes: Lanes,
}

/// Gives its lane back when dropped.
struct Lent {
    lane: Option<Lane>,
    bytes: usize,
    home: Lanes,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    pub fn new(gpu: &Gpu, pages: Pages) -> Result<Self> {
        let stream = Mutex::new(Stream::new(gpu)?);
        Ok(Self { gpu: gpu.clone(), pages, stream, lanes: Lanes::default() })
    }

    fn lend(&self, pages: usize) -> Result<Lent> {
        self.gpu.bind()?;
        let bytes = pages * self.pages.layout.page_bytes();
        let words = bytes.div_ceil(size_of::<u32>());
        let mut lanes = lock(&self.lanes);
        let fitting = lanes.iter().rposition(|lane| lane.memory.words().len() >= words);
        let spare = fitting.map(|at| lanes.swap_remove(at));
        drop(lanes);
        let lane = match spare {
            Some(lane) => lane,
            None => Lane { memory: Pinned::new(&self.gpu, words)?, done: Event::new(&self.gpu)? },
        };
        Ok(Lent { lane: Some(lane), bytes, home: self.lanes.clone() })
    }

    fn copy(&self, pages: &[PageId], lent: &Lent, direction: Direction) -> Result<()> {
        let Lane { memory, done } = lent.lane();
        let stream = lock(&self.stream);
        // SAFETY: the lane was lent for this many pages, and this waits for the copies, on an error too.
        let started = unsafe { self.pages.copy(&stream, pages, memory.address(), direction) };
        if let Err(error) = started.and_then(|()| done.record(&stream)) {
            return stream.wait().and(Err(error));
        }
        drop(stream);
        done.wait()
    }
}

impl PageStore for Store {
    fn layout(&self) -> PageLayout {
        self.pages.layout
    }

    fn prepare(&self, copies: usize, pages: usize) -> Result<(), DeviceError> {
        let lent: Result<Vec<_>> = (0..copies).map(|_| self.lend(pages)).collect();
        Ok(lent.map(drop)?)
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError> {
        let lent = self.lend(pages.len())?;
        self.copy(pages, &lent, Direction::Out)?;
        Ok(Box::new(lent))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        let mut lent = self.lend(pages.len())?;
        lent.bytes_mut().copy_from_slice(bytes);
        Ok(self.copy(pages, &lent, Direction::In)?)
    }

    fn pairing(&self) -> Result<&dyn Pairing, DeviceError> {
        Nccl::get()?;
        Ok(self)
    }
}

impl Lent {
    fn lane(&self) -> &Lane {
        self.lane.as_ref().expect("only drop takes it")
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let lane = self.lane.as_mut().expect("only drop takes it");
        &mut bytemuck::cast_slice_mut(lane.memory.words_mut())[..self.bytes]
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(self.lane().memory.words())[..self.bytes]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        lock(&self.home).extend(self.lane.take());
    }
}
