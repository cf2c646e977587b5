//! Device memory as the driver hands it out. A large allocation can give its memory back and keep its addresses.

use std::{
    mem, ptr,
    sync::{Mutex, MutexGuard, PoisonError, atomic::Ordering},
};

use cudarc::driver::{DriverError, result, sys};

use super::{Address, Gpu, Slab, Stream};
use crate::{CudaError, error::Result};

/// The driver maps memory in multiples of 2 MiB, and packs smaller allocations together itself.
const MAPPED_BYTES_MIN: usize = 1 << 20;

/// What sleep does to an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asleep {
    /// Its memory is freed, and its contents wait on the host if that is asked for.
    Saved,
    /// Its memory is freed, and it wakes as zeros.
    Zeroed,
    /// Nothing.
    Resident,
}

pub(super) struct Allocation {
    gpu: Gpu,
    pub address: Address,
    bytes: usize,
    asleep: Asleep,
    /// `None` if it cannot sleep.
    mapping: Option<Mutex<Mapping>>,
}

struct Mapping {
    reserved_bytes: usize,
    has_memory: bool,
    saved: Option<Slab>,
}

impl Allocation {
    pub fn new(gpu: &Gpu, bytes: usize, asleep: Asleep) -> Result<Self> {
        let (address, mapping) = if asleep == Asleep::Resident || bytes < MAPPED_BYTES_MIN {
            // SAFETY: the contents are only ever read as plain bytes.
            let allocated = unsafe { result::malloc_sync(bytes.max(1)) };
            (allocated.map_err(|error| explain(gpu, bytes, error))?, None)
        } else {
            let (address, reserved_bytes) = reserve(gpu, bytes)?;
            (address, Some(Mapping { reserved_bytes, has_memory: false, saved: None }.into()))
        };
        gpu.allocated.fetch_add(bytes, Ordering::Relaxed);
        let made =
            Self { gpu: gpu.clone(), address: Address::new(address), bytes, asleep, mapping };
        made.take_memory().map(|_| made)
    }

    fn mapping(&self) -> Option<MutexGuard<'_, Mapping>> {
        Some(self.mapping.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn saved_bytes(&self) -> usize {
        if self.mapping.is_some() && self.asleep == Asleep::Saved { self.bytes } else { 0 }
    }

    /// Copies the contents to the host, if they are worth it and not there already.
    pub fn save(&self) -> Result<()> {
        let is_due = |it: &MutexGuard<Mapping>| it.has_memory && self.saved_bytes() > 0;
        let Some(mut mapping) = self.mapping().filter(is_due) else { return Ok(()) };
        let (slab, stream) = (Slab::new(&self.gpu, self.bytes)?, Stream::new(&self.gpu)?);
        let (to, from) = (slab.as_mut_ptr().cast(), self.address.raw());
        // SAFETY: both sides have that many bytes, and the copy is waited for.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to, from, self.bytes, stream.raw()) }.result()?;
        stream.wait().map(|()| mapping.saved = Some(slab))
    }

    /// Starts bringing back what [`Asleep`] promises.
    pub fn restore(&self, stream: &Stream) -> Result<()> {
        let (to, bytes, stream) = (self.address.raw(), self.bytes, stream.raw());
        // SAFETY: both sides have that many bytes, and the slab stays until the stream has passed.
        let status = unsafe {
            match self.mapping().as_ref().and_then(|mapping| mapping.saved.as_ref()) {
                Some(slab) => {
                    sys::cuMemcpyHtoDAsync_v2(to, slab.as_mut_ptr().cast(), bytes, stream)
                }
                None if self.asleep == Asleep::Zeroed => sys::cuMemsetD8Async(to, 0, bytes, stream),
                None => return Ok(()),
            }
        };
        Ok(status.result()?)
    }

    /// No copy to or from it may be under way.
    pub fn take_saved(&self) -> Option<Slab> {
        self.mapping()?.saved.take()
    }

    /// Returns whether it had none.
    pub fn take_memory(&self) -> Result<bool> {
        let Some(mut mapping) = self.mapping().filter(|it| !it.has_memory) else {
            return Ok(false);
        };
        let (address, bytes) = (self.address.raw(), mapping.reserved_bytes);
        let (properties, mut handle) = (properties(&self.gpu), 0);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: properties.location, flags };
        // SAFETY: the range is this reservation, which has no memory. The driver keeps memory whose
        // handle has been released for as long as it is mapped.
        unsafe {
            let created = sys::cuMemCreate(&mut handle, bytes, &properties, 0).result();
            created.map_err(|error| explain(&self.gpu, bytes, error))?;
            let mapped = sys::cuMemMap(address, bytes, 0, handle, 0).result();
            mapping.has_memory = mapped.is_ok();
            sys::cuMemRelease(handle).result().and(mapped)?;
            sys::cuMemSetAccess(address, bytes, &access, 1).result()?;
        }
        Ok(true)
    }

    /// No work that uses it may be under way.
    pub fn free_memory(&self) -> Result<()> {
        let Some(mut mapping) = self.mapping().filter(|it| it.has_memory) else { return Ok(()) };
        // SAFETY: the range is mapped as a whole, and the host never follows its addresses.
        unsafe { sys::cuMemUnmap(self.address.raw(), mapping.reserved_bytes) }.result()?;
        mapping.has_memory = false;
        Ok(())
    }

    fn free(&self) -> Result<()> {
        let reserved_bytes = self.mapping().map(|mapping| mapping.reserved_bytes);
        // SAFETY: this is the allocation's one owner, and freeing waits for work that uses it.
        unsafe {
            let Some(bytes) = reserved_bytes else {
                return Ok(result::free_sync(self.address.raw())?);
            };
            // Unmapping does not wait, and waiting for the context would break another thread's capture.
            result::free_sync(result::malloc_sync(1)?)?;
            self.free_memory()?;
            Ok(sys::cuMemAddressFree(self.address.raw(), bytes).result()?)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.gpu.allocated.fetch_sub(self.bytes, Ordering::Relaxed);
        self.gpu.release(|| self.free());
    }
}

fn properties(gpu: &Gpu) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location: sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: gpu.context.cu_device(),
        },
        win32HandleMetaData: ptr::null_mut(),
        // SAFETY: these are integers, whose zeros ask for nothing.
        allocFlags: unsafe { mem::zeroed() },
    }
}

/// Returns the first address, and how many there are.
fn reserve(gpu: &Gpu, bytes: usize) -> Result<(u64, usize)> {
    if bytes > gpu.total_bytes {
        return Err(explain(gpu, bytes, DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
    }
    let kind = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let (mut unit, mut address) = (0, 0);
    // SAFETY: every pointer outlives its call.
    unsafe {
        sys::cuMemGetAllocationGranularity(&mut unit, &properties(gpu), kind).result()?;
        let reserved = bytes.next_multiple_of(unit);
        sys::cuMemAddressReserve(&mut address, reserved, 0, 0, 0).result()?;
        Ok((address, reserved))
    }
}

fn explain(gpu: &Gpu, bytes: usize, error: DriverError) -> CudaError {
    match gpu.memory() {
        Ok((free, _)) if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            CudaError::OutOfMemory { needed_mib: bytes.div_ceil(1 << 20), free_mib: free >> 20 }
        }
        _ => error.into(),
    }
}
