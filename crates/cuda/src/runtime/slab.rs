//! Host memory that is pinned while steps run.
//!
//! The driver holds up other calls while it pins. So the memory is first mapped and filled without
//! the driver, in huge pages, which leaves it little to do.

use cudarc::driver::sys;
use memmap2::{MmapMut, MmapRaw};

use super::Gpu;
use crate::{CudaError, error::Result};

const SMALL_PAGE_BYTES: usize = 4096;

/// Every GPU can copy to and from it. It must outlive those copies.
pub struct Slab {
    gpu: Gpu,
    memory: MmapRaw,
}

impl Slab {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let mut memory = MmapMut::map_anon(bytes).map_err(CudaError::HostMemory)?;
        // Only hints. A child process would otherwise get its own copy of pinned memory.
        #[cfg(target_os = "linux")]
        for advice in [memmap2::Advice::HugePage, memmap2::Advice::DontFork] {
            memory.advise(advice).ok();
        }
        memory.iter_mut().step_by(SMALL_PAGE_BYTES).for_each(|byte| *byte = 1);
        gpu.bind()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the range is this mapping, which is unregistered before it is unmapped.
        unsafe { sys::cuMemHostRegister_v2(memory.as_mut_ptr().cast(), memory.len(), flags) }
            .result()?;
        Ok(Self { gpu: gpu.clone(), memory: memory.into() })
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the memory is registered, and no copy uses it any more.
        self.gpu.release(|| unsafe { sys::cuMemHostUnregister(self.memory.as_mut_ptr().cast()) });
    }
}
