//! A matrix with its bias. Nothing else knows how a weight is stored.

use std::ops::Range;

use half::bf16;

use crate::{Fp8Weight, Tensor};

#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Weight,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
}

#[derive(Clone, Debug)]
pub enum Weight {
    Dense(Tensor),
    Fp8(Fp8Weight),
}

impl Linear {
    pub fn outputs(&self) -> usize {
        self.weight.shape()[0]
    }

    pub fn inputs(&self) -> usize {
        self.weight.shape()[1]
    }

    /// The part that computes these outputs.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.rows(rows.clone()));
        Self { weight: self.weight.rows(rows), bias }
    }
}

impl From<Weight> for Linear {
    fn from(weight: Weight) -> Self {
        Self { weight, bias: None }
    }
}

impl From<Tensor> for Linear {
    fn from(weight: Tensor) -> Self {
        Weight::Dense(weight).into()
    }
}

impl Weight {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Fp8(weight) => weight.shape(),
        }
    }

    /// As stored, so quantized values are not yet scaled.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Dense(tensor) => tensor.bytes(),
            Self::Fp8(weight) => weight.bytes(),
        }
    }

    /// A slice along the first dimension.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.rows(rows)),
            Self::Fp8(weight) => Self::Fp8(weight.rows(rows)),
        }
    }

    /// One matrix of a stack.
    pub(crate) fn entry(&self, index: usize) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.entry(index)),
            Self::Fp8(weight) => Self::Fp8(weight.entry(index)),
        }
    }

    pub(crate) fn is_copy_of(&self, other: &Self) -> bool {
        let format = |weight: &Self| {
            let mut hasher = blake3::Hasher::new();
            weight.hash_format(&mut hasher);
            hasher.finalize()
        };
        format(self) == format(other) && self.bytes() == other.bytes()
    }

    /// Adds what gives its bytes their meaning: the type, and any scales.
    pub(crate) fn hash_format(&self, hasher: &mut blake3::Hasher) {
        match self {
            Self::Dense(tensor) => {
                hasher.update(tensor.dtype().name().as_bytes());
            }
            Self::Fp8(weight) => weight.scales.hash(hasher.update(b"fp8"), weight.shape()[0]),
        }
    }

    /// Scaled, and then rounded to the nearest.
    pub fn to_bf16(&self) -> Vec<bf16> {
        self.to_f32().into_iter().map(bf16::from_f32).collect()
    }

    pub fn to_f32(&self) -> Vec<f32> {
        match self {
            Self::Dense(tensor) => tensor.to_f32(),
            Self::Fp8(weight) => weight.to_f32(),
        }
    }
}
