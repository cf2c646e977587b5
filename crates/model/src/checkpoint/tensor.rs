//! A view of one tensor of a checkpoint.

use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;

use super::bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    Bf16,
    F16,
    F32,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        }
    }
}

/// Row-major and little-endian, with no promise of alignment. Cloning shares the bytes.
///
/// It is a view of a file, which anyone may change. An executor copies what it needs as it is
/// built, and keeps no tensor but one from [`Self::in_memory`].
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) array: Array,
    pub(crate) dtype: DType,
}

impl Tensor {
    pub fn from_f32(values: &[f32], shape: &[usize]) -> Self {
        let bytes: Vec<u8> = values.iter().flat_map(|x| x.to_le_bytes()).collect();
        Self { array: Array { bytes: Bytes::new(bytes), shape: shape.into() }, dtype: DType::F32 }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.array.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.array.bytes
    }

    /// A slice along the first dimension.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { array: self.array.rows(rows), dtype: self.dtype }
    }

    /// The same tensor, apart from its file. The first caller's `copy` makes the bytes, and later
    /// callers share them.
    pub fn in_memory<B: AsRef<[u8]> + Send + Sync + 'static, E>(
        &self,
        copy: impl FnOnce(&[u8]) -> Result<B, E>,
    ) -> Result<Self, E> {
        let bytes = self.array.bytes.in_memory(|bytes| copy(bytes).map(Bytes::new))?;
        Ok(Self { array: Array { bytes, shape: self.shape().into() }, dtype: self.dtype })
    }

    /// The same values, of which `shape` must have as many.
    pub(crate) fn reshaped(mut self, shape: &[usize]) -> Self {
        assert_eq!(self.shape().iter().product::<usize>(), shape.iter().product::<usize>());
        self.array.shape = shape.into();
        self
    }

    /// One entry along the first dimension, without that dimension.
    pub(crate) fn entry(&self, index: usize) -> Self {
        Self { array: self.array.entry(index), dtype: self.dtype }
    }

    /// On all cores.
    pub(crate) fn is_finite(&self) -> bool {
        const CHUNK_BYTES: usize = 4 << 20;
        self.bytes().par_chunks(CHUNK_BYTES).all(|bytes| match self.dtype {
            DType::Bf16 => largest_magnitude(bytes) < bf16::INFINITY.to_bits(),
            DType::F16 => largest_magnitude(bytes) < f16::INFINITY.to_bits(),
            DType::F32 => all(bytes, |x| f32::from_le_bytes(x).is_finite()),
        })
    }

    /// Rounded to the nearest.
    pub fn to_bf16(&self) -> Vec<bf16> {
        self.to_f32().into_iter().map(bf16::from_f32).collect()
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let bytes = self.bytes();
        match self.dtype {
            DType::Bf16 => widen(bytes, |x| bf16::from_le_bytes(x).to_f32()),
            DType::F16 => widen(bytes, |x| f16::from_le_bytes(x).to_f32()),
            DType::F32 => widen(bytes, f32::from_le_bytes),
        }
    }
}

fn widen<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&x| convert(x)).collect()
}

/// The bits of the largest of some 16-bit floats without their signs. A NaN's are above infinity's.
fn largest_magnitude(bytes: &[u8]) -> u16 {
    let magnitudes = bytes.as_chunks().0.iter().map(|&x| i16::from_le_bytes(x) & i16::MAX);
    magnitudes.fold(0, i16::max) as u16
}

/// It does not stop early, which would keep the compiler from using vectors.
fn all<const N: usize>(bytes: &[u8], holds: impl Fn([u8; N]) -> bool) -> bool {
    bytes.as_chunks().0.iter().fold(true, |so_far, &x| so_far & holds(x))
}

/// Row-major values of any one size.
#[derive(Clone, Debug)]
pub(crate) struct Array {
    pub bytes: Bytes,
    pub shape: Vec<usize>,
}

impl Array {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let row_bytes = self.bytes.len().checked_div(self.shape[0]).unwrap_or(0);
        let mut shape = self.shape.clone();
        shape[0] = rows.len();
        Self { bytes: self.bytes.slice(rows.start * row_bytes..rows.end * row_bytes), shape }
    }

    pub fn entry(&self, index: usize) -> Self {
        let mut entry = self.rows(index..index + 1);
        entry.shape.remove(0);
        entry
    }
}
