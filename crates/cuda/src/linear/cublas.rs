//! Matmuls through cuBLASLt.

use std::{ffi::c_void, mem, ptr};

use cudarc::cublaslt::sys::{
    self, cublasLtMatmulPreferenceAttributes_t::*, cublasStatus_t, cudaDataType::*,
};

use super::{Operands, Output, Problem};
use crate::{
    error::Result,
    runtime::{Buffer, Gpu, Stream, libraries::CublasLt},
};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES_MAX: usize = 4;

/// A cuBLASLt object, with the call that destroys it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> cublasStatus_t);

impl<T> Owned<T> {
    /// `create` writes the new object through its argument.
    fn new(
        create: impl FnOnce(&mut *mut T) -> cublasStatus_t,
        destroy: unsafe extern "C" fn(*mut T) -> cublasStatus_t,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        create(&mut raw).result()?;
        Ok(Self(raw, destroy))
    }
}

// SAFETY: cuBLASLt's handles and descriptors belong to no thread.
unsafe impl<T> Send for Owned<T> {}

// SAFETY: a shared one is only read.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's one owner.
        let _ = unsafe { self.1(self.0) };
    }
}

fn raw<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

/// One problem's descriptors. cuBLASLt is column-major, so it computes the transposed result.
struct Layouts {
    w: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    x: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    out: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
}

impl Layouts {
    fn new(lt: &CublasLt, Problem { m, n, k, output, .. }: Problem) -> Result<Self> {
        let layout = |kind, rows: usize, columns: usize| {
            // SAFETY: the pointer outlives the call.
            let create = |to: &mut _| unsafe {
                (lt.cublasLtMatrixLayoutCreate)(to, kind, rows as u64, columns as u64, rows as i64)
            };
            Owned::new(create, lt.cublasLtMatrixLayoutDestroy)
        };
        let out_kind = if output == Output::F32 { CUDA_R_32F } else { CUDA_R_16BF };
        Ok(Self {
            w: layout(CUDA_R_16BF, k, n)?,
            x: layout(CUDA_R_16BF, k, m)?,
            out: layout(out_kind, n, m)?,
        })
    }
}

/// A way to do one problem.
pub struct Algorithm {
    layouts: Layouts,
    raw: sys::cublasLtMatmulAlgo_t,
}

pub struct Cublas {
    lt: &'static CublasLt,
    handle: Owned<sys::cublasLtContext>,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    workspace: Buffer,
}

impl Cublas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let lt = CublasLt::get()?;
        let in_f32 = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let transpose_w = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        // SAFETY: each pointer outlives its call, and the attribute is a 32-bit integer.
        let (handle, operation) = unsafe {
            let handle = Owned::new(|to| (lt.cublasLtCreate)(to), lt.cublasLtDestroy)?;
            let create = |to: &mut _| (lt.cublasLtMatmulDescCreate)(to, in_f32, CUDA_R_32F);
            let operation = Owned::new(create, lt.cublasLtMatmulDescDestroy)?;
            (lt.cublasLtMatmulDescSetAttribute)(operation.0, transpose_w, raw(&1i32), 4)
                .result()?;
            (handle, operation)
        };
        Ok(Self { lt, handle, operation, workspace: Buffer::new(gpu, WORKSPACE_BYTES)? })
    }

    /// The library's choices, best first. `in_order` rules out those that split the sum over k.
    pub fn algorithms(&self, problem: Problem, in_order: bool) -> Result<Vec<Algorithm>> {
        let lt = self.lt;
        let Layouts { w, x, out } = &Layouts::new(lt, problem)?;
        // Partial sums are never rounded to the output's type.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let reductions = if in_order { 0 } else { in_f32 };
        // SAFETY: every descriptor is live, each attribute has its documented size, zeros are a
        // valid result, and `found` has room for as many as are asked for.
        let found = unsafe {
            let create = |to: &mut _| (lt.cublasLtMatmulPreferenceCreate)(to);
            let preference = Owned::new(create, lt.cublasLtMatmulPreferenceDestroy)?;
            let prefer = |attribute, value, size| {
                (lt.cublasLtMatmulPreferenceSetAttribute)(preference.0, attribute, value, size)
                    .result()
            };
            prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, raw(&(WORKSPACE_BYTES as u64)), 8)?;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, raw(&reductions), 4)?;
            let mut found: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES_MAX] = mem::zeroed();
            let mut count = 0;
            (lt.cublasLtMatmulAlgoGetHeuristic)(
                self.handle.0,
                self.operation.0,
                w.0,
                x.0,
                out.0,
                out.0,
                preference.0,
                CANDIDATES_MAX as i32,
                found.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            found.into_iter().take(count as usize)
        };
        found
            .map(|one| Ok(Algorithm { layouts: Layouts::new(lt, problem)?, raw: one.algo }))
            .collect()
    }

    pub fn run(&self, stream: &Stream, algorithm: &Algorithm, at: Operands) -> Result<()> {
        let Operands { x, w, out, .. } = at;
        let layouts = &algorithm.layouts;
        // SAFETY: every descriptor is live, the scalars are read during the call, and the
        // addresses are only followed on the device.
        unsafe {
            (self.lt.cublasLtMatmul)(
                self.handle.0,
                self.operation.0,
                raw(&1f32),
                w.as_ptr(),
                layouts.w.0,
                x.as_ptr(),
                layouts.x.0,
                raw(&0f32),
                out.as_ptr(),
                layouts.out.0,
                out.as_ptr(),
                layouts.out.0,
                &algorithm.raw,
                self.workspace.address().as_ptr(),
                WORKSPACE_BYTES,
                stream.raw().cast(),
            )
        }
        .result()?;
        Ok(())
    }
}
