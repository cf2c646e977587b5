//! Matrix products through cuBLASLt.

use std::{ffi::c_void, mem, ptr};

use cudarc::cublaslt::{
    result,
    sys::{self, cublasLtMatmulPreferenceAttributes_t::*, cudaDataType::*},
};

use super::{Operands, Output, Problem};
use crate::{
    driver::{Buffer, Gpu, Stream},
    error::Result,
};

/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
const CANDIDATES_MAX: usize = 4;

/// A cuBLASLt object, with the call that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), result::CublasError>);

// SAFETY: cuBLASLt's handles and descriptors belong to no thread.
unsafe impl<T: Copy> Send for Owned<T> {}

// SAFETY: a shared one is only read.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's one owner.
        let _ = unsafe { self.1(self.0) };
    }
}

pub fn version() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { sys::cublasLtGetVersion() }
}

fn raw<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

/// One problem's descriptors. cuBLASLt is column-major, so it computes the transposed product.
struct Layouts {
    w: Owned<sys::cublasLtMatrixLayout_t>,
    x: Owned<sys::cublasLtMatrixLayout_t>,
    out: Owned<sys::cublasLtMatrixLayout_t>,
}

impl Layouts {
    fn new(Problem { m, n, k, output, .. }: Problem) -> Result<Self> {
        let layout = |kind, rows: usize, columns: usize| {
            let layout =
                result::create_matrix_layout(kind, rows as u64, columns as u64, rows as i64)?;
            Ok::<_, result::CublasError>(Owned(layout, result::destroy_matrix_layout))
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
    handle: Owned<sys::cublasLtHandle_t>,
    operation: Owned<sys::cublasLtMatmulDesc_t>,
    workspace: Buffer,
}

impl Cublas {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let handle = Owned(result::create_handle()?, result::destroy_handle);
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        let (transpose_w, yes) =
            (sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA, 1i32);
        // SAFETY: the descriptor is live, and the attribute is a 32-bit integer.
        unsafe { result::set_matmul_desc_attribute(operation.0, transpose_w, raw(&yes), 4) }?;
        Ok(Self { handle, operation, workspace: Buffer::new(gpu, WORKSPACE_BYTES)? })
    }

    /// The library's choices, best first. `in_order` rules out those that split the sum over k.
    pub fn algorithms(&self, problem: Problem, in_order: bool) -> Result<Vec<Algorithm>> {
        let Layouts { w, x, out } = &Layouts::new(problem)?;
        let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
        // Partial sums are never rounded to the output's type.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let reductions = if in_order { 0 } else { in_f32 };
        // SAFETY: every descriptor is live, each attribute has its documented size, zeros are a
        // valid result, and `found` has room for as many as are asked for.
        let found = unsafe {
            let prefer = |attribute, value, size| {
                result::set_matmul_pref_attribute(preference.0, attribute, value, size)
            };
            prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, raw(&(WORKSPACE_BYTES as u64)), 8)?;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, raw(&reductions), 4)?;
            let mut found: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES_MAX] = mem::zeroed();
            let mut count = 0;
            sys::cublasLtMatmulAlgoGetHeuristic(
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
        found.map(|one| Ok(Algorithm { layouts: Layouts::new(problem)?, raw: one.algo })).collect()
    }

    pub fn run(&self, stream: &Stream, algorithm: &Algorithm, at: Operands) -> Result<()> {
        let Operands { x, w, out } = at;
        let layouts = &algorithm.layouts;
        // SAFETY: every descriptor is live, the scalars are read during the call, and the
        // addresses are only followed on the device.
        unsafe {
            result::matmul(
                self.handle.0,
                self.operation.0,
                raw(&1f32),
                raw(&0f32),
                w.as_ptr(),
                layouts.w.0,
                x.as_ptr(),
                layouts.x.0,
                out.as_ptr(),
                layouts.out.0,
                out.as_ptr(),
                layouts.out.0,
                &algorithm.raw,
                self.workspace.address().as_ptr(),
                WORKSPACE_BYTES,
                stream.raw().cast(),
            )
        }?;
        Ok(())
    }
}
