//! Describes an operand to Hopper's copy engine.

use cudarc::driver::sys::{self, CUtensorMapDataType::*, CUtensorMapSwizzle::*};

use super::{Address, kernels::hopper::TensorMap};
use crate::error::Result;

impl TensorMap {
    /// The two-byte words of a row in one box: 128 bytes, the span of the swizzle.
    pub const BOX_K: usize = 64;

    /// Rows of `words`, copied in swizzled boxes. Whatever lies outside them reads as zero. With
    /// `slabs`, one copy brings that many boxes along a row, which a box's width must divide.
    pub fn new(
        start: Address,
        [rows, row_bytes]: [usize; 2],
        words: usize,
        box_rows: usize,
        slabs: Option<usize>,
    ) -> Result<Self> {
        let columns = if slabs.is_some() { Self::BOX_K } else { words };
        let sizes = [columns, rows, words / columns];
        let (box_sizes, swizzle) =
            ([Self::BOX_K, box_rows, slabs.unwrap_or(1)], CU_TENSOR_MAP_SWIZZLE_128B);
        Self::encode(start, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizes, row_bytes, box_sizes, swizzle)
    }

    /// Rows of `floats`, copied four at a time as they lie.
    pub fn of_quads(
        start: Address,
        [rows, row_bytes]: [usize; 2],
        floats: usize,
        box_rows: usize,
    ) -> Result<Self> {
        let (kind, swizzle) = (CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_SWIZZLE_NONE);
        Self::encode(start, kind, [floats, rows, 1], row_bytes, [4, box_rows, 1], swizzle)
    }

    fn encode(
        start: Address,
        kind: sys::CUtensorMapDataType,
        sizes: [usize; 3],
        row_bytes: usize,
        box_sizes: [usize; 3],
        swizzle: sys::CUtensorMapSwizzle,
    ) -> Result<Self> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: each array has the length that three dimensions call for, and `start` is only
        // followed on the device.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                kind,
                3,
                start.as_ptr(),
                sizes.map(|size| size as u64).as_ptr(),
                [row_bytes as u64, 2 * Self::BOX_K as u64].as_ptr(),
                box_sizes.map(|size| size as u32).as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(Self { opaque: map.opaque })
    }
}
