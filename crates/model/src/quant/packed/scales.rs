//! The scales of a packed matrix, in the type and layout that they are stored in.

use half::f16;
use rayon::prelude::*;

use crate::{DType, checkpoint::Bytes, quant::minifloat};

/// Every scale's magnitude is below this. GPU kernels widen codes to tiny values, and multiply the
/// scales by a large power of two to make up for it.
pub(crate) const SCALE_LIMIT: f32 = (1 << 30) as f32;
/// How much of a tensor one thread checks at a time.
const CHECK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    Bf16,
    F16,
    F32,
    E8m0,
    E4m3,
}

/// Evaluates `$body` with `$widen` bound to a function from one scale's bytes to its value. Each
/// type gets its own copy, so that a loop in `$body` does not branch on the type.
macro_rules! with_widen {
    ($dtype:expr, $widen:ident => $body:expr) => {
        with_widen!($dtype, $widen, $body, {
            Bf16: |x| f32::from_bits(u32::from(u16::from_le_bytes(x)) << 16),
            F16: |x| f16::from_le_bytes(x).to_f32(),
            F32: f32::from_le_bytes,
            E8m0: |[x]: [u8; 1]| minifloat::e8m0(x),
            E4m3: |[x]: [u8; 1]| minifloat::e4m3(x),
        })
    };
    ($dtype:expr, $widen:ident, $body:expr, { $($variant:ident: $function:expr,)* }) => {
        match $dtype {
            $(ScaleType::$variant => {
                let $widen = $function;
                $body
            })*
        }
    };
}

impl ScaleType {
    pub fn bytes(self) -> usize {
        match self {
            Self::E8m0 | Self::E4m3 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::E8m0 => "e8m0",
            Self::E4m3 => "e4m3",
        }
    }
}

impl From<DType> for ScaleType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
        }
    }
}

#[derive(Debug)]
pub(crate) struct GroupScales {
    pub bytes: Bytes,
    pub dtype: ScaleType,
    /// How many scales apart those of consecutive rows are, and those of consecutive groups.
    pub strides: [usize; 2],
}

impl GroupScales {
    /// `[rows, groups]`.
    pub fn by_row(bytes: Bytes, dtype: ScaleType, groups: usize) -> Self {
        Self { bytes, dtype, strides: [groups, 1] }
    }

    /// A scale that is not a number or not below the limit, if there is one. Only integer formats
    /// have negative scales.
    pub fn unusable(&self) -> Option<f32> {
        let lowest = if self.dtype == ScaleType::E4m3 { 0.0 } else { (-SCALE_LIMIT).next_up() };
        let is_usable = |scale: f32| (lowest <= scale) & (scale < SCALE_LIMIT);
        self.bytes.par_chunks(CHECK_BYTES).find_map_first(|bytes| {
            with_widen!(self.dtype, widen => {
                let mut scales = bytes.as_chunks().0.iter().map(|&x| widen(x));
                // A pass that never stops early vectorizes.
                let all_usable = scales.clone().fold(true, |all, scale| all & is_usable(scale));
                if all_usable { None } else { scales.find(|&scale| !is_usable(scale)) }
            })
        })
    }

    pub(super) fn convert_row<T>(&self, row: usize, out: &mut [T], convert: impl Fn(f32) -> T) {
        with_widen!(self.dtype, widen => self.map_row(row, out, |x| convert(widen(x))));
    }

    pub(super) fn copy_row(&self, row: usize, out: &mut [u8]) {
        match self.dtype.bytes() {
            1 => self.map_row(row, out.as_chunks_mut::<1>().0, |x| x),
            2 => self.map_row(row, out.as_chunks_mut::<2>().0, |x| x),
            _ => self.map_row(row, out.as_chunks_mut::<4>().0, |x| x),
        }
    }

    fn map_row<const SIZE: usize, T>(
        &self,
        row: usize,
        out: &mut [T],
        map: impl Fn([u8; SIZE]) -> T,
    ) {
        let scales = &self.bytes.as_chunks().0[row * self.strides[0]..];
        for (group, out) in out.iter_mut().enumerate() {
            *out = map(scales[group * self.strides[1]]);
        }
    }
}
