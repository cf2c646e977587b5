//! KV pages in and out of the pool, beside the steps.
//!
//! Host copies use no kernel, so they take nothing from a step. They share one stream for each
//! direction: that fills the bus, and many would share the device's few queues with the step's own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::PageId;
use baton_engine::{DeviceError, HostPage, HostPages, PageLayout, PageStore, Pairing};

use super::{Checksum, Pages, copier::Copier, host, strided::Direction};
use crate::{
    error::Result,
    runtime::{Address, Gpu, Pinned, libraries::Nccl},
};

/// The memory that exports and imports pass through.
type Lanes = Arc<Mutex<Vec<Pinned>>>;

pub struct Store {
    /// The first shard's.
    pub(super) gpu: Gpu,
    pub(super) shards: Vec<Arc<Pages>>,
    pub(super) checksum: Checksum,
    /// By [`Direction`].
    copiers: [Copier; 2],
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
    /// `checksum` is loaded on the first shard's GPU.
    pub fn new(shards: Vec<Arc<Pages>>, checksum: Checksum) -> Result<Self> {
        let copiers = [Copier::new(&shards, Direction::Out)?, Copier::new(&shards, Direction::In)?];
        Ok(Self {
            gpu: shards[0].gpu().clone(),
            shards,
            checksum,
            copiers,
            lanes: Lanes::default(),
        })
    }

    fn lend(&self, pages: usize) -> Result<Lent> {
        self.gpu.bind()?;
        let bytes = pages * self.layout().page_bytes();
        let words = bytes.div_ceil(size_of::<u32>());
        let mut lanes = lock(&self.lanes);
        let fitting = lanes.iter().rposition(|lane| lane.words().len() >= words);
        let spare = fitting.map(|at| lanes.swap_remove(at));
        drop(lanes);
        let lane = spare.map_or_else(|| Pinned::new(&self.gpu, words), Ok)?;
        Ok(Lent { lane: Some(lane), bytes, home: self.lanes.clone() })
    }

    fn copy_lane(&self, pages: &[PageId], lent: &Lent, direction: Direction) -> Result<()> {
        let copier = &self.copiers[direction as usize];
        // SAFETY: the lane was lent for this many pages, and nothing has borrowed its bytes.
        unsafe { copier.copy(&copier.end_to_end(pages, lent.lane().address())) }
    }

    fn address(&self, page: &[u8]) -> Address {
        assert_eq!(page.len(), self.layout().page_bytes());
        Address::of_host(page.as_ptr())
    }
}

impl PageStore for Store {
    fn layout(&self) -> PageLayout {
        self.shards[0].layout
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
        Ok(host::allocate(&self.gpu, pages, self.layout().page_bytes())?)
    }

    fn export_to(&self, pages: &[PageId], to: &mut [HostPage]) -> Result<(), DeviceError> {
        let places = pages.iter().zip(to).map(|(&page, to)| (page, self.address(to)));
        // SAFETY: `address` checks each size, and the borrow is exclusive.
        Ok(unsafe { self.copiers[Direction::Out as usize].copy(&Vec::from_iter(places)) }?)
    }

    fn import_from(&self, pages: &[(PageId, &HostPage)]) -> Result<(), DeviceError> {
        let places = pages.iter().map(|&(page, from)| (page, self.address(from)));
        // SAFETY: `address` checks each size, and the memory is only read.
        Ok(unsafe { self.copiers[Direction::In as usize].copy(&Vec::from_iter(places)) }?)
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
