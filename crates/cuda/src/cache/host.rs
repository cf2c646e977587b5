//! The host tier's memory, which is pinned while steps run.
//!
//! The driver holds up other calls while it pins. So the memory is first mapped and filled without
//! the driver, in huge pages, which leaves it little to do.

use std::{
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use baton_engine::HostPage;
use cudarc::driver::sys;
use memmap2::{MmapMut, MmapRaw};

use crate::{CudaError, error::Result, runtime::Gpu};

const SMALL_PAGE_BYTES: usize = 4096;

struct Slab {
    gpu: Gpu,
    memory: MmapRaw,
}

/// The only way to its part of a slab.
struct Part {
    slab: Arc<Slab>,
    start: usize,
    len: usize,
}

pub(super) fn allocate(gpu: &Gpu, pages: usize, len: usize) -> Result<Vec<HostPage>> {
    let mut memory = MmapMut::map_anon(pages * len).map_err(CudaError::HostMemory)?;
    // Only hints. A child process would otherwise get its own copy of pinned memory.
    #[cfg(target_os = "linux")]
    for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontFork] {
        memory.advise(advice).ok();
    }
    memory.iter_mut().step_by(SMALL_PAGE_BYTES).for_each(|byte| *byte = 1);
    gpu.bind()?;
    // Every shard's GPU copies to it.
    let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
    // SAFETY: the range is this mapping, which the slab unregisters before it is unmapped.
    unsafe { sys::cuMemHostRegister_v2(memory.as_mut_ptr().cast(), memory.len(), flags) }
        .result()?;
    let slab = Arc::new(Slab { gpu: gpu.clone(), memory: memory.into() });
    let part = |page| Box::new(Part { slab: slab.clone(), start: page * len, len }) as HostPage;
    Ok((0..pages).map(part).collect())
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the memory is registered, and a copy borrows its parts until it is over.
        self.gpu.release(|| unsafe { sys::cuMemHostUnregister(self.memory.as_mut_ptr().cast()) });
    }
}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is within the slab, which this keeps alive, and no other part has it.
        unsafe { slice::from_raw_parts(self.slab.memory.as_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.slab.memory.as_mut_ptr();
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(start.add(self.start), self.len) }
    }
}
