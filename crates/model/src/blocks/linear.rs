//! A matrix with its bias. Nothing else knows how a weight is stored.

use std::ops::Range;

use half::bf16;

use super::StackedWeight;
use crate::{Fp8Weight, Origin, PackedWeight, Tensor, TransposedWeight};

#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Weight,
    /// `[outputs]`.
    pub bias: Option<Tensor>,
    /// Set if adapters may change it.
    pub origin: Option<Origin>,
}

#[derive(Clone, Debug)]
pub enum Weight {
    Dense(Tensor),
    Fp8(Fp8Weight),
    Packed(PackedWeight),
    Transposed(TransposedWeight),
    Stacked(StackedWeight),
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
        let origin = self.origin.as_ref().map(|origin| origin.rows([rows.clone()]));
        Self { weight: self.weight.rows(rows), bias, origin }
    }

    /// The part that computes these outputs of every `period`, such as the same ones of each head.
    pub fn rows_of_each(&self, period: usize, rows: Range<usize>) -> Self {
        let ranges = (0..self.outputs()).step_by(period).map(|at| at + rows.start..at + rows.end);
        let runs = ranges.clone().map(|range| self.weight.rows(range)).collect();
        let origin = self.origin.as_ref().map(|origin| origin.rows(ranges.clone()));
        let bias = self.bias.as_ref().map(|bias| {
            let values: Vec<_> = ranges.flat_map(|range| bias.rows(range).to_f32()).collect();
            Tensor::from_f32(&values, &[values.len()])
        });
        Self { weight: Weight::Stacked(StackedWeight::new(runs)), bias, origin }
    }

    /// Parts that together compute its outputs, in order, and of which none is stacked.
    pub fn runs(&self) -> Vec<Self> {
        let mut end = 0;
        let with_bias = |weight: Weight| {
            let rows = end..end + weight.shape()[0];
            end = rows.end;
            let origin = self.origin.as_ref().map(|origin| origin.rows([rows.clone()]));
            Self { weight, bias: self.bias.as_ref().map(|bias| bias.rows(rows)), origin }
        };
        self.weight.runs().into_iter().map(with_bias).collect()
    }

    /// The part that computes the outputs `first`, `first + 2`, and so on.
    pub(crate) fn every_second_row(&self, first: usize) -> Self {
        let weight = match &self.weight {
            Weight::Packed(weight) => Weight::Packed(weight.every_second_row(first)),
            Weight::Transposed(weight) => Weight::Transposed(weight.every_second_row(first)),
            _ => unreachable!("no family interleaves the rows of other formats"),
        };
        let bias = self.bias.as_ref().map(|bias| {
            let values: Vec<_> = bias.to_f32().into_iter().skip(first).step_by(2).collect();
            Tensor::from_f32(&values, &[values.len()])
        });
        Self { weight, bias, origin: self.origin.as_ref().map(|it| it.every_second_row(first)) }
    }

    /// As the whole of the module that a checkpoint or an adapter calls `name`.
    pub(crate) fn named(self, name: &str) -> Self {
        Self { origin: Origin::whole(name, [self.outputs(), self.inputs()]), ..self }
    }
}

impl From<Weight> for Linear {
    fn from(weight: Weight) -> Self {
        Self { weight, bias: None, origin: None }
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
            Self::Packed(weight) => weight.shape(),
            Self::Transposed(weight) => weight.shape(),
            Self::Stacked(weight) => weight.shape(),
        }
    }

    /// The views that it is stacked from, or else itself.
    pub fn runs(&self) -> Vec<Self> {
        if let Self::Stacked(weight) = self { weight.runs().into() } else { vec![self.clone()] }
    }

    /// The bytes that it is stored as, apart from FP8's scales. A view of some rows of a packed
    /// or transposed matrix has those of the whole.
    pub fn stored(&self) -> Vec<&[u8]> {
        match self {
            Self::Dense(tensor) => vec![tensor.bytes()],
            Self::Fp8(weight) => vec![weight.bytes()],
            Self::Packed(weight) => weight.stored(),
            Self::Transposed(weight) => vec![weight.stored.bytes()],
            Self::Stacked(weight) => weight.runs().iter().flat_map(Self::stored).collect(),
        }
    }

    /// Its values or codes as they are stored.
    pub fn bytes(&self) -> &[u8] {
        self.stored()[0]
    }

    /// What it takes up in its own format.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Packed(weight) => weight.size_bytes(),
            Self::Transposed(weight) => {
                weight.shape()[0] * weight.shape()[1] * weight.dtype().bytes()
            }
            Self::Stacked(weight) => weight.runs().iter().map(Self::size_bytes).sum(),
            _ => self.bytes().len(),
        }
    }

    /// A slice along the first dimension. That of a transposed matrix is a dense copy.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.rows(rows)),
            Self::Fp8(weight) => Self::Fp8(weight.rows(rows)),
            Self::Packed(weight) => Self::Packed(weight.rows(rows)),
            Self::Transposed(weight) => Self::Dense(weight.rows(rows)),
            Self::Stacked(weight) => Self::Stacked(weight.rows(rows)),
        }
    }

    /// One matrix of a stack.
    pub(crate) fn entry(&self, index: usize) -> Self {
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.entry(index)),
            Self::Fp8(weight) => Self::Fp8(weight.entry(index)),
            _ => unreachable!("it is a single matrix"),
        }
    }

    pub(crate) fn is_copy_of(&self, other: &Self) -> bool {
        let format = |weight: &Self| {
            let mut hasher = blake3::Hasher::new();
            weight.hash_format(&mut hasher);
            hasher.finalize()
        };
        format(self) == format(other) && self.stored() == other.stored()
    }

    /// Adds what gives its bytes their meaning: the type, and any scales that are not among them.
    pub(crate) fn hash_format(&self, hasher: &mut blake3::Hasher) {
        match self {
            Self::Dense(tensor) => {
                hasher.update(tensor.dtype().name().as_bytes());
            }
            Self::Fp8(weight) => weight.scales.hash(hasher.update(b"fp8"), weight.shape()[0]),
            Self::Packed(weight) => weight.hash_format(hasher.update(b"packed")),
            Self::Transposed(_) | Self::Stacked(_) => {
                unreachable!("it is recorded as the tensor that it is a view of")
            }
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
            Self::Packed(weight) => weight.to_f32(),
            Self::Transposed(weight) => weight.rows(0..weight.shape()[0]).to_f32(),
            Self::Stacked(weight) => weight.runs().iter().flat_map(Self::to_f32).collect(),
        }
    }
}
