//! A view of one tensor in a mapped checkpoint file.

use std::{ops::Range, sync::Arc};

use half::{bf16, f16};
use memmap2::Mmap;

use crate::scales::Scales;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    Bf16,
    F16,
    F32,
    /// e4m3, which a tensor multiplies by its scales.
    Fp8,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            Self::Fp8 => 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::Fp8 => "fp8",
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
    /// Present exactly when the type is FP8.
    pub(crate) scales: Option<Scales>,
}

impl Tensor {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// As stored, so in FP8 they are not yet scaled.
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
        if let Some(scales) = &mut slice.scales {
            scales.first_row += rows.start * row_bytes / scales.matrix[1];
        }
        slice
    }

    /// One entry along the first dimension, without that dimension.
    pub(crate) fn entry(&self, index: usize) -> Self {
        let mut entry = self.rows(index..index + 1);
        entry.shape.remove(0);
        entry
    }

    /// What a whole row of a matrix in FP8 is multiplied by. `None` for another type, and where
    /// rows cross several blocks.
    pub fn row_scale(&self, row: usize) -> Option<f32> {
        self.scales
            .as_ref()
            .filter(|scales| scales.are_by_row())
            .map(|scales| scales.of_row(row)[0])
    }

    /// Scaled, and then rounded to the nearest.
    pub fn to_bf16(&self) -> Vec<bf16> {
        self.to_f32().into_iter().map(bf16::from_f32).collect()
    }

    pub fn to_f32(&self) -> Vec<f32> {
        let bytes = self.bytes();
        match self.dtype {
            DType::Bf16 => widen(bytes, |x| bf16::from_le_bytes(x).to_f32()),
            DType::F16 => widen(bytes, |x| f16::from_le_bytes(x).to_f32()),
            DType::F32 => widen(bytes, f32::from_le_bytes),
            DType::Fp8 => self.scales.as_ref().expect("FP8 comes with scales").apply(bytes),
        }
    }
}

fn widen<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&x| convert(x)).collect()
}
