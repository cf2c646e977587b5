//! The KV pool's memory: how much of it there is, and where a layer's pages lie.

use std::sync::Arc;

use baton_core::{CacheLayout, LayerPlace, PlaneSlice};

use crate::{
    CudaError,
    error::Result,
    runtime::{Address, Buffer, Gpu},
};

/// What the process holds outside its buffers: the context, libraries' code and captured graphs.
const UNTRACKED_BYTES: usize = 1 << 30;
/// The part of that which is taken after the pool has been sized.
const GRAPH_BYTES: usize = 512 << 20;

/// The planes of a [`CacheLayout`], and then one plane's worth of each fork page, which every layer
/// uses in its turn. `kv.cuh` lays out a layer's part of a page. Pages start with arbitrary contents.
pub struct Pool {
    /// Shared with the copies of a hand-off.
    pub buffer: Arc<Buffer>,
    pub planes: usize,
    pub pages: usize,
    /// Of one page in one plane.
    pub plane_bytes: usize,
    pub slice: PlaneSlice,
}

impl Pool {
    pub fn new(gpu: &Gpu, layout: &CacheLayout, pages: usize, fork_pages: usize) -> Result<Self> {
        let &CacheLayout { planes, plane_bytes, .. } = layout;
        let all_pages = planes.saturating_mul(pages).saturating_add(fork_pages);
        let buffer = Arc::new(Buffer::new(gpu, plane_bytes.saturating_mul(all_pages))?);
        Ok(Self { buffer, planes, pages, plane_bytes, slice: layout.slice.clone() })
    }

    /// The pages of `bytes_each` that fit beside `reserved` bytes, if this process is to hold at
    /// most `share` of the GPU's memory.
    pub fn pages_that_fit(
        gpu: &Gpu,
        bytes_each: usize,
        reserved: usize,
        share: f64,
    ) -> Result<usize> {
        let (free, total) = gpu.memory()?;
        let used = gpu.allocated() + UNTRACKED_BYTES;
        let allowed =
            ((total as f64 * share) as usize).min((used + free).saturating_sub(GRAPH_BYTES));
        match allowed.saturating_sub(used + reserved) / bytes_each {
            0 => Err(CudaError::NoRoomForKv { used_mib: used >> 20, allowed_mib: allowed >> 20 }),
            pages => Ok(pages),
        }
    }

    pub fn offset(&self, plane: usize, page: usize) -> usize {
        assert!(plane < self.planes);
        (plane * self.pages + page) * self.plane_bytes
    }

    /// A layer's part of page 0. Its part of the next page is `plane_bytes` further.
    pub fn layer(&self, place: LayerPlace) -> Address {
        self.buffer.address().offset(self.offset(place.plane, 0) + place.offset)
    }

    /// Counted from [`Self::layer`].
    pub fn first_fork_page(&self, place: LayerPlace) -> u32 {
        ((self.planes - place.plane) * self.pages) as u32
    }
}
