//! Panels of floats, which the product kernel reads in place.

use std::iter;

use baton_engine::DeviceError;
use baton_model::{DType, Weight};
use bytemuck::cast_slice;
use half::{bf16, f16};

use super::{Source, fill_lane};
use crate::{
    Machine,
    memory::{Arena, Span},
    simd::{Element, Isa, LANES, Lanes, Rows, Sums},
};

pub(super) struct DensePanels {
    span: Span,
    dtype: DType,
    inputs: usize,
}

impl DensePanels {
    /// Keeps the type that the parts have in common. Quantized ones are widened.
    pub fn new(
        machine: &mut Machine,
        parts: &[&Weight],
        sources: &[Source],
    ) -> Result<Self, DeviceError> {
        let inputs = parts[0].shape()[1];
        let widened = |part: &Weight| match part {
            Weight::Dense(tensor) => tensor.dtype(),
            Weight::Transposed(weight) => weight.dtype(),
            Weight::Fp8(_) => DType::Bf16,
            Weight::Packed(_) => DType::F32,
            Weight::Stacked(_) => unreachable!("a matrix is made from its runs"),
        };
        let mixed = parts.iter().any(|part| widened(part) != widened(parts[0]));
        let dtype = if mixed { DType::F32 } else { widened(parts[0]) };
        let span = machine.weights.reserve(sources.len() * inputs * dtype.bytes())?;
        let bytes = machine.weights.get_mut(&span);
        machine.pool.for_rows(bytes, LANES * inputs * dtype.bytes(), |index, panel| {
            for (lane, source) in sources[index * LANES..][..LANES].iter().enumerate() {
                let Some((part, row)) = *source else { continue };
                match (parts[part].rows(row..row + 1), dtype) {
                    (row, DType::F32) => fill_lane::<4>(panel, lane, cast_slice(&row.to_f32())),
                    (Weight::Dense(row), _) => fill_lane::<2>(panel, lane, row.bytes()),
                    (row, _) => fill_lane::<2>(panel, lane, cast_slice(&row.to_bf16())),
                }
            }
        });
        Ok(Self { span, dtype, inputs })
    }

    /// Multiplies `sums.len()` rows of `x` by a pair of panels.
    pub fn product(&self, isa: Isa, weights: &Arena, x: Rows, pair: [usize; 2], sums: &mut [Sums]) {
        match self.dtype {
            DType::Bf16 => self.product_in::<bf16>(isa, weights, x, pair, sums),
            DType::F16 => self.product_in::<f16>(isa, weights, x, pair, sums),
            DType::F32 => self.product_in::<f32>(isa, weights, x, pair, sums),
        }
    }

    fn product_in<W: Element>(
        &self,
        isa: Isa,
        weights: &Arena,
        x: Rows,
        pair: [usize; 2],
        sums: &mut [Sums],
    ) {
        isa.product(x, iter::once(pair.map(|index| self.panel::<W>(weights, index))), sums);
    }

    /// `W` must be the panels' type.
    fn panel<'a, W: Element>(&self, weights: &'a Arena, index: usize) -> &'a [Lanes<W>] {
        &cast_slice(weights.get(&self.span))[index * self.inputs..][..self.inputs]
    }

    pub fn row(&self, weights: &Arena, row: usize) -> Vec<f32> {
        let (index, lane) = (row / LANES, row % LANES);
        match self.dtype {
            DType::Bf16 => read_lane(self.panel(weights, index), lane, bf16::to_f32),
            DType::F16 => read_lane(self.panel(weights, index), lane, f16::to_f32),
            DType::F32 => read_lane(self.panel(weights, index), lane, |x: f32| x),
        }
    }
}

fn read_lane<W: Element>(panel: &[Lanes<W>], lane: usize, widen: impl Fn(W) -> f32) -> Vec<f32> {
    panel.iter().map(|lanes| widen(lanes[lane])).collect()
}
