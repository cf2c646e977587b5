//! The KV pool's memory: how much of it there is, and where a layer's pages lie.

use std::sync::Arc;

use baton_core::PAGE_TOKENS;

use crate::{
    CudaError,
    driver::{Address, Buffer, Gpu},
    error::Result,
    kernels::Shape,
};

/// What the process holds outside its buffers: the context, libraries' code and captured graphs.
const UNTRACKED_BYTES: usize = 1 << 30;
/// The part of that which is taken after the pool has been sized.
const GRAPH_BYTES: usize = 512 << 20;

/// Layer by layer, each laid out as `kv.cuh` says, and then the fork pages, which every layer uses in
/// its turn. Pages start with arbitrary contents.
pub struct Pool {
    /// Shared with the copies of a hand-off.
    pub buffer: Arc<Buffer>,
    pub layers: usize,
    pub pages: usize,
    /// Of one page in one layer.
    pub page_bytes: usize,
}

impl Pool {
    pub fn new(
        gpu: &Gpu,
        shape: Shape,
        layers: usize,
        pages: usize,
        fork_pages: usize,
    ) -> Result<Self> {
        let page_bytes = page_bytes(shape);
        let all_pages = layers.saturating_mul(pages).saturating_add(fork_pages);
        let buffer = Arc::new(Buffer::new(gpu, page_bytes.saturating_mul(all_pages))?);
        Ok(Self { buffer, layers, pages, page_bytes })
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

    pub fn offset(&self, layer: usize, page: usize) -> usize {
        assert!(layer < self.layers);
        (layer * self.pages + page) * self.page_bytes
    }

    /// Counted from the start of `layer`.
    pub fn first_fork_page(&self, layer: usize) -> u32 {
        ((self.layers - layer) * self.pages) as u32
    }

    pub fn layer(&self, layer: usize) -> Address {
        self.buffer.address().offset(self.offset(layer, 0))
    }
}

/// Of one page in one layer.
pub fn page_bytes(shape: Shape) -> usize {
    shape.kv_heads * 2 * PAGE_TOKENS * shape.kv_bytes()
}
