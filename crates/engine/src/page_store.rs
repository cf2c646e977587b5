//! The contract for copying KV pages in and out of a device, beside its steps.

use std::ops::DerefMut;

use baton_core::PageId;

use crate::{Abort, DeviceError};

/// The target model's part of a page, which is all that is copied: one block in each plane of
/// the [`CacheLayout`](baton_core::CacheLayout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageLayout {
    pub planes: usize,
    pub plane_bytes: usize,
}

impl PageLayout {
    pub fn page_bytes(self) -> usize {
        self.planes * self.plane_bytes
    }
}

/// Pages end to end in host memory. Dropping it frees that memory for another copy.
pub type HostPages = Box<dyn AsRef<[u8]> + Send>;

/// Room for one page in host memory, which the device reads and writes in place.
pub type HostPage = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// Any thread may call it, and no step waits for a call. Each call blocks until its copy is over,
/// on an error too. Bytes mean the same to every store of a numerics class.
///
/// Nothing orders a copy with the steps. So only full pages whose step has been collected may be
/// read, and only pages that no step touches may be written, as the scheduler's holds ensure.
pub trait PageStore: Send + Sync {
    fn layout(&self) -> PageLayout;

    /// Sets aside what `copies` at once, of up to `pages` each, need. The caller keeps within both;
    /// an export counts until its result is dropped.
    fn prepare(&self, _copies: usize, _pages: usize) -> Result<(), DeviceError> {
        Ok(())
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError>;

    /// `bytes` has exactly the size of `pages`.
    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError>;

    /// The memory is taken from the system at once, and may go back only when all of it is dropped.
    fn allocate(&self, pages: usize) -> Result<Vec<HostPage>, DeviceError> {
        // Zeros would be left to the first write.
        Ok((0..pages).map(|_| Box::new(vec![1_u8; self.layout().page_bytes()]) as _).collect())
    }

    /// `to` has a page for each of `pages`.
    fn export_to(&self, pages: &[PageId], to: &mut [HostPage]) -> Result<(), DeviceError> {
        for (&page, to) in pages.iter().zip(to) {
            to.copy_from_slice((*self.export(&[page])?).as_ref());
        }
        Ok(())
    }

    fn import_from(&self, pages: &[(PageId, &HostPage)]) -> Result<(), DeviceError> {
        pages.iter().try_for_each(|&(page, from)| self.import(&[page], from))
    }

    /// The way past host memory, or why this store has none.
    fn pairing(&self) -> Result<&dyn Pairing, DeviceError> {
        Err(DeviceError("only GPUs can be paired".into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Sender,
    Receiver,
}

/// Joins two devices, so that pages go straight from one to the other.
pub trait Pairing {
    /// Made by the sender, and good for one pair.
    fn ticket(&self) -> Result<Vec<u8>, DeviceError>;

    /// Blocks until the other side has called it too, which may be for ever. The pair moves up to
    /// `pages` at a time. `abort` ends it, and must fire before it is dropped.
    fn pair(
        &self,
        ticket: &[u8],
        side: Side,
        pages: usize,
        abort: &Abort,
    ) -> Result<Box<dyn DevicePair>, DeviceError>;
}

pub trait DevicePair: Send {
    /// Sends or receives, by this end's side, with as many pages as the other end's call. Blocks
    /// until that is over or the abort fires, and then touches the pages no more.
    ///
    /// Returns a checksum of the bytes as this end had them. What was received is valid only if the
    /// sender's call has returned the same.
    fn transfer(&mut self, pages: &[PageId]) -> Result<u64, DeviceError>;
}
