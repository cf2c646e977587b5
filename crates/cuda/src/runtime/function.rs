//! Loading and launching one kernel.

use std::{ffi::CString, mem, ptr};

use cudarc::driver::{
    result,
    sys::{self, CUfunction_attribute::*, CUlaunchAttributeID::*},
};

use super::{Gpu, Stream};
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Launch {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub blocks_per_cluster: usize,
}

impl Launch {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0, blocks_per_cluster: 1 }
    }

    /// Enough blocks of `threads` to give each of `count` things a thread.
    pub fn covering(count: usize, threads: usize) -> Self {
        Self::new(count.div_ceil(threads), threads)
    }
}

/// A loaded kernel, whose one parameter is a struct.
pub struct Function {
    gpu: Gpu,
    module: sys::CUmodule,
    function: sys::CUfunction,
    args_bytes: usize,
    overlaps: bool,
}

// SAFETY: a module belongs to its context, not to a thread.
unsafe impl Send for Function {}

// SAFETY: the driver lets several threads launch one function at once.
unsafe impl Sync for Function {}

impl Function {
    /// With `overlaps`, it may start before the kernel ahead of it in the stream has ended.
    pub fn load(gpu: &Gpu, cubin: &[u8], name: &str, overlaps: bool) -> Result<Self> {
        let name = CString::new(name).expect("kernel names are identifiers");
        let shared_max =
            sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
        let shared_max = gpu.context.attribute(shared_max)?;
        // SAFETY: `cubin` is a whole image from NVRTC, which the driver copies. The function is
        // used only while its module is loaded, and the out-pointers outlive their calls.
        unsafe {
            let module = result::module::load_data(cubin.as_ptr().cast())?;
            let function = ptr::null_mut();
            let mut kernel = Self { gpu: gpu.clone(), module, function, args_bytes: 0, overlaps };
            let function = result::module::get_function(module, name)?;
            kernel.function = function;
            sys::cuFuncGetParamInfo(function, 0, &mut 0, &mut kernel.args_bytes).result()?;

            let set =
                |attribute, to| result::function::set_function_attribute(function, attribute, to);
            let fixed = result::function::get_function_attribute(
                function,
                CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )?;
            set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_max - fixed)?;
            // Kernels can share a multiprocessor only if they split its memory the same way.
            set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(kernel)
        }
    }

    /// `args` must be the kernel's own struct. Wrong addresses or sizes in it
    /// fault the device, not the host: a kernel reaches only device memory and `Pinned` words.
    pub fn launch<Args>(&self, stream: &Stream, launch: Launch, args: &Args) -> Result<()> {
        assert_eq!(size_of::<Args>(), self.args_bytes, "{}", std::any::type_name::<Args>());
        // SAFETY: all zeros is a valid attribute, the one that is ignored.
        let [mut overlap, mut cluster]: [sys::CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        if self.overlaps {
            overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
        }
        if launch.blocks_per_cluster > 1 {
            cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let x = launch.blocks_per_cluster as u32;
            cluster.value.clusterDim =
                sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y: 1, z: 1 };
        }
        let mut attributes = [overlap, cluster];
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: stream.raw(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let mut parameter = ptr::from_ref(args).cast_mut().cast();
        // SAFETY: the driver copies `args_bytes` from `args`, which has that size, before it returns.
        let status = unsafe {
            sys::cuLaunchKernelEx(&config, self.function, &mut parameter, ptr::null_mut())
        };
        Ok(status.result()?)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this is the module's one owner, and the call waits for its running kernels.
        self.gpu.release(|| unsafe { result::module::unload(self.module) });
    }
}
