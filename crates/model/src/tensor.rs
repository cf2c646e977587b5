//! A view of one tensor in a mapped checkpoint file.

use std::{ops::Range, sync::Arc};

use half::{bf16, f16};
use memmap2::Mmap;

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

/// Row-major and little-endian, with no promise of alignment. Cloning shares the mapping.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) file: Arc<Mmap>,
    pub(crate) range: Range<usize>,
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

impl Tensor {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    /// A slice along the first dimension.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let row_bytes = self.shape[1..].iter().product::<usize>() * self.dtype.bytes();
        let start = self.range.start + rows.start * row_bytes;
        let mut slice = self.clone();
        slice.range = start..start + rows.len() * row_bytes;
        slice.shape[0] = rows.len();
        slice
    }

    /// One entry along the first dimension, without that dimension.
    pub(crate) fn entry(&self, index: usize) -> Self {
        let mut entry = self.rows(index..index + 1);
        entry.shape.remove(0);
        entry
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
