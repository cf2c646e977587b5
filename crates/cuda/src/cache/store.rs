//! KV pages in and out of the pool, beside the steps.
//!
//! Host copies use no kernel, so they take nothing from a step. They share one stream for each
//! direction: that fills the bus, and many would share the device's few queues with the step's own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::PageId;
use baton_engine::{DeviceError, HostPage, HostPages, PageLayout, PageStore, Pairing};

use super::{Checksum, Pages, host, strided::Direction};
use crate::{
    error::Result,
    runtime::{Address, Event, Gpu, Pinned, Stream, libraries::Nccl},
};

/// The memory that exports and imports pass through.
type Lanes = Arc<Mutex<Vec<Pinned>>>;

pub struct Store {
    pub(super) gpu: Gpu,
    pub(super) pages: Pages,
    pub(super) checksum: Checksum,
    /// By [`Direction`].
    streams: [Mutex<Stream>; 2],
    /// Those not in use. None is freed before the store, since that would wait for the device.
    lanes: Lanes,
}

/// Gives its lane back when dropped.
struct Lent {
    lane: Option<Pinned>,
    bytes: usize,
    home: Lanes,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Store {
    pub fn new(gpu: &Gpu, pages: Pages, checksum: Checksum) -> Result<Self> {
        let streams = [Stream::new(gpu)?, Stream::new(gpu)?].map(Mutex::new);
        Ok(Self { gpu: gpu.clone(), pages, checksum, streams, lanes: Lanes::default() })
    }

    fn lend(&self, pages: usize) -> Result<Lent> {
        self.gpu.bind()?;
        let bytes = pages * self.pages.layout.page_bytes();
        let words = bytes.div_ceil(size_of::<u32>());
        let mut lanes = lock(&self.lanes);
        let fitting = lanes.iter().rposition(|lane| lane.words().len() >= words);
        let spare = fitting.map(|at| lanes.swap_remove(at));
        drop(lanes);
        let lane = spare.map_or_else(|| Pinned::new(&self.gpu, words), Ok)?;
        Ok(Lent { lane: Some(lane), bytes, home: self.lanes.clone() })
    }

    /// # Safety
    /// Each address has room for a page, which the caller has borrowed as `direction` needs it.
    unsafe fn copy(
        &self,
        places: impl Iterator<Item = (PageId, Address)>,
        direction: Direction,
    ) -> Result<()> {
        self.gpu.bind()?;
        let (done, stream) = (Event::new(&self.gpu)?, lock(&self.streams[direction as usize]));
        // SAFETY: the memory is as promised, and this waits for the copies, on an error too.
        let started = unsafe { self.pages.copy(&stream, places, direction) };
        if let Err(error) = started.and_then(|()| done.record(&stream)) {
            return stream.wait().and(Err(error));
        }
        drop(stream);
        done.wait()
    }

    fn copy_lane(&self, pages: &[PageId], lent: &Lent, direction: Direction) -> Result<()> {
        // SAFETY: the lane was lent for this many pages, and nothing has borrowed its bytes.
        unsafe { self.copy(self.pages.end_to_end(pages, lent.lane().address()), direction) }
    }

    fn address(&self, page: &[u8]) -> Address {
        assert_eq!(page.len(), self.pages.layout.page_bytes());
        Address::of_host(page.as_ptr())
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
        self.copy_lane(pages, &lent, Direction::Out)?;
        Ok(Box::new(lent))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        let mut lent = self.lend(pages.len())?;
        lent.bytes_mut().copy_from_slice(bytes);
        Ok(self.copy_lane(pages, &lent, Direction::In)?)
    }

    fn allocate(&self, pages: usize) -> Result<Vec<HostPage>, DeviceError> {
        Ok(host::allocate(&self.gpu, pages, self.pages.layout.page_bytes())?)
    }

    fn export_to(&self, pages: &[PageId], to: &mut [HostPage]) -> Result<(), DeviceError> {
        let places = pages.iter().zip(to).map(|(&page, to)| (page, self.address(to)));
        // SAFETY: `address` checks each size, and the borrow is exclusive.
        Ok(unsafe { self.copy(places, Direction::Out) }?)
    }

    fn import_from(&self, pages: &[(PageId, &HostPage)]) -> Result<(), DeviceError> {
        let places = pages.iter().map(|&(page, from)| (page, self.address(from)));
        // SAFETY: `address` checks each size, and the memory is only read.
        Ok(unsafe { self.copy(places, Direction::In) }?)
    }

    fn pairing(&self) -> Result<&dyn Pairing, DeviceError> {
        Nccl::get()?;
        Ok(self)
    }
}

impl Lent {
    fn lane(&self) -> &Pinned {
        self.lane.as_ref().expect("only drop takes it")
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let lane = self.lane.as_mut().expect("only drop takes it");
        &mut bytemuck::cast_slice_mut(lane.words_mut())[..self.bytes]
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &bytemuck::cast_slice(self.lane().words())[..self.bytes]
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        lock(&self.home).extend(self.lane.take());
    }
}
