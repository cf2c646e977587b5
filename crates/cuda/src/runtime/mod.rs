//! What every kernel stands on: the driver, NVIDIA's libraries, compiling, graphs and scratch memory.
//!
//! The driver's wrappers own the calls that cudarc's safe layer lacks: dependent launch, clusters,
//! cubins and readable pinned memory.

mod allocation;
mod compile;
mod function;
pub mod kernels;
mod ledger;
pub mod libraries;
mod loader;
mod memory;
mod probe;
mod report;
mod scratch;
mod slab;
mod stream;
mod tensor_map;
mod wgmma;
mod wheels;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

pub use allocation::Asleep;
pub use compile::{Source, default_cache};
use cudarc::driver::{CudaContext, result, sys, sys::CUdevice_attribute};
pub use function::Launch;
pub use ledger::Ledger;
pub use loader::{Kernel, KernelSet, Loader};
pub use memory::{Address, Buffer, Pinned};
pub use probe::{Probe, probe};
pub use report::report;
pub use scratch::{Region, Scratch};
pub use slab::Slab;
pub use stream::{Event, Graph, Stream};

use crate::{CudaError, error::Result};

/// Ampere, the first to have bf16 tensor cores.
const CAPABILITY_MIN: u32 = 80;

/// One GPU. Cloning shares it, and everything made on it keeps it alive.
#[derive(Clone)]
pub struct Gpu {
    context: Arc<CudaContext>,
    allocated: Arc<AtomicUsize>,
    total_bytes: usize,
    /// Ten times the major version, plus the minor.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The peak rate of its memory.
    pub bytes_per_second: f64,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Self> {
        match probe() {
            Probe::Present { devices } if ordinal < devices => {}
            Probe::Present { devices } => {
                let why = format!("there is no cuda:{ordinal}; this host has {devices} GPU(s)");
                return Err(CudaError::Unavailable(why));
            }
            Probe::Absent(why) | Probe::Unusable(why) => return Err(CudaError::Unavailable(why)),
        }
        let context = CudaContext::new(ordinal)?;
        let (major, minor) = context.compute_capability()?;
        let capability = (10 * major + minor) as u32;
        if capability < CAPABILITY_MIN {
            return Err(CudaError::Unavailable(format!(
                "cuda:{ordinal} has compute capability {major}.{minor}, and 8.0 is needed"
            )));
        }
        let multiprocessors = context
            .attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            as usize;
        let kilohertz =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        let bus_bits =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
        // The bus carries data twice in a cycle.
        let bytes_per_second = 2e3 * f64::from(kilohertz) * f64::from(bus_bits) / 8.0;
        let (allocated, (_, total_bytes)) = (Arc::default(), result::mem_get_info()?);
        Ok(Self { context, allocated, total_bytes, capability, multiprocessors, bytes_per_second })
    }

    pub fn name(&self) -> Result<String> {
        Ok(self.context.name()?)
    }

    /// Every thread must do this before it uses anything made on this GPU.
    pub fn bind(&self) -> Result<()> {
        Ok(self.context.bind_to_thread()?)
    }

    /// Whether its kernels can store into the memory of `other`.
    pub fn can_access(&self, other: &Self) -> Result<bool> {
        let (own, other, mut can) = (self.context.cu_device(), other.context.cu_device(), 1);
        if own != other {
            // SAFETY: both devices exist, and the integer outlives the call.
            unsafe { sys::cuDeviceCanAccessPeer(&mut can, own, other) }.result()?;
        }
        Ok(can != 0)
    }

    pub fn enable_access_to(&self, other: &Self) -> Result<()> {
        if self.context.cu_device() == other.context.cu_device() {
            return Ok(());
        }
        self.bind()?;
        // SAFETY: both contexts are live.
        match unsafe { sys::cuCtxEnablePeerAccess(other.context.cu_ctx(), 0) } {
            sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => Ok(status.result()?),
        }
    }

    /// Free and total bytes, whoever holds the rest.
    pub fn memory(&self) -> Result<(usize, usize)> {
        Ok(result::mem_get_info()?)
    }

    /// Bytes in live [`Buffer`]s.
    pub fn allocated(&self) -> usize {
        self.allocated.load(Ordering::Relaxed)
    }

    /// Runs a destructor's driver call. It can only fail once the device has, which the call that
    /// met the failure has reported.
    pub fn release<T>(&self, call: impl FnOnce() -> T) {
        if self.bind().is_ok() {
            call();
        }
    }
}
