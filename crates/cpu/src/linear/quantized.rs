//! Panels of quantized weights. They stay small in memory, and are widened into the cache, a run of
//! inputs at a time, just before rows are multiplied by it. So a product has the bits that the widened matrix
//! would give, whatever the batch.

use std::{cell::RefCell, iter, ops::Range};

use baton_engine::DeviceError;
use baton_model::{Fp8Weight, PackedWeight, ScaleType, Weight, minifloat};
use bytemuck::cast_slice;

use super::{
    Source, fill_lane,
    widen::{Format, Layout},
};
use crate::{
    Machine,
    memory::{Arena, Span},
    simd::{Isa, LANES, Lanes, Rows, Sums},
};

/// The inputs that are widened at a time. For a pair of panels they fit the first-level cache.
const RUN_INPUTS: usize = 128;

thread_local! {
    /// Room for the widened weights.
    static WIDENED: RefCell<Vec<f32>> = RefCell::default();
}

pub(super) struct QuantizedPanels {
    parts: Vec<Part>,
    /// Which panel of which part each panel is.
    places: Vec<Source>,
}

impl QuantizedPanels {
    /// `None` unless all the parts are quantized, and no panel has rows of two of them.
    pub fn new(
        machine: &mut Machine,
        parts: &[&Weight],
        sources: &[Source],
    ) -> Result<Option<Self>, DeviceError> {
        let is_in_its_lane = |(index, source): (usize, &Source)| {
            source.is_none_or(|(_, row)| row % LANES == index % LANES)
        };
        let quantized = parts.iter().map(|part| Quantized::of(part)).collect::<Option<Vec<_>>>();
        let Some(quantized) = quantized.filter(|_| sources.iter().enumerate().all(is_in_its_lane))
        else {
            return Ok(None);
        };
        let place = |source: &Source| source.map(|(part, row)| (part, row / LANES));
        Ok(Some(Self {
            parts: quantized
                .into_iter()
                .map(|x| Part::new(machine, x))
                .collect::<Result<_, _>>()?,
            places: sources.iter().step_by(LANES).map(place).collect(),
        }))
    }

    /// Multiplies `sums.len()` rows of `x` by a pair of panels.
    pub fn product(&self, isa: Isa, weights: &Arena, x: Rows, pair: [usize; 2], sums: &mut [Sums]) {
        let inputs = self.parts[0].layout.inputs;
        // A run of stored columns is no run of inputs if they were reordered.
        let is_reordered = self.parts.iter().any(|part| part.layout.column_order.is_some());
        let run = if is_reordered { inputs } else { RUN_INPUTS };
        sums.fill(Sums::default());
        WIDENED.with_borrow_mut(|room| {
            for first in (0..inputs).step_by(run) {
                let len = run.min(inputs - first);
                let (left, right) = aligned(room, 2 * len).split_at_mut(len);
                self.widen(isa, weights, pair[0], first, left);
                self.widen(isa, weights, pair[1], first, right);
                let x = Rows { values: &x.values[first..], ..x };
                isa.add_product(x, iter::once([&*left, &*right]), sums);
            }
        });
    }

    fn widen(&self, isa: Isa, weights: &Arena, index: usize, first: usize, out: &mut [Lanes<f32>]) {
        let Some((part, index)) = self.places[index] else { return out.fill([0.0; LANES]) };
        let Part { span, layout } = &self.parts[part];
        let panel = &weights.get(span)[index * layout.panel_bytes()..][..layout.panel_bytes()];
        layout.widen(isa, panel, first, out);
    }
}

/// `len` vectors of `room`, none of which lies across two cache lines.
fn aligned(room: &mut Vec<f32>, len: usize) -> &mut [Lanes<f32>] {
    room.resize(room.len().max((len + 1) * LANES), 0.0);
    let start = room.as_ptr().align_offset(size_of::<Lanes<f32>>());
    &mut room[start..].as_chunks_mut().0[..len]
}

/// A weight in any quantized format.
#[derive(Clone, Copy)]
enum Quantized<'a> {
    Fp8(&'a Fp8Weight),
    Packed(&'a PackedWeight),
}

impl<'a> Quantized<'a> {
    fn of(weight: &'a Weight) -> Option<Self> {
        match weight {
            Weight::Dense(_) | Weight::Transposed(_) | Weight::Stacked(_) => None,
            Weight::Fp8(weight) => Some(Self::Fp8(weight)),
            Weight::Packed(weight) => Some(Self::Packed(weight)),
        }
    }

    fn shape(self) -> &'a [usize] {
        match self {
            Self::Fp8(weight) => weight.shape(),
            Self::Packed(weight) => weight.shape(),
        }
    }

    fn layout(self) -> Layout {
        let inputs = self.shape()[1];
        match self {
            Self::Fp8(weight) => Layout {
                format: Format::Fp8,
                inputs,
                group: weight.scales_of_row(0).1,
                scale_type: ScaleType::F32,
                row_scale: 1.0,
                column_order: None,
            },
            Self::Packed(weight) => Layout {
                format: Format::Packed(weight.format()),
                inputs,
                group: weight.format().group(),
                scale_type: weight.scale_type(),
                row_scale: weight.row_scale(0),
                column_order: weight.column_order().cloned(),
            },
        }
    }

    /// The codes, scales and zero points of these rows, each row-major.
    fn read(self, rows: Range<usize>, row_bytes: [usize; 3]) -> [Vec<u8>; 3] {
        let [mut codes, mut scales, mut zero_points] = row_bytes.map(|x| vec![0; x * rows.len()]);
        match self {
            Self::Fp8(weight) => {
                codes.copy_from_slice(weight.rows(rows.clone()).bytes());
                let scales = scales.chunks_exact_mut(row_bytes[1]);
                for ((row, codes), out) in rows.zip(codes.chunks_exact(row_bytes[0])).zip(scales) {
                    out.copy_from_slice(cast_slice(weight.scales_of_row(row).0));
                    // Widening does not look for NaN, so the row's first scale has to carry it.
                    if codes.iter().fold(false, |any, &code| any | minifloat::e4m3(code).is_nan()) {
                        out[..4].copy_from_slice(&f32::NAN.to_ne_bytes());
                    }
                }
            }
            Self::Packed(weight) => {
                weight.write_codes(rows.clone(), &mut codes);
                weight.write_stored_scales(rows.clone(), &mut scales);
                if !zero_points.is_empty() {
                    weight.write_zero_points(rows, &mut zero_points);
                }
            }
        }
        [codes, scales, zero_points]
    }
}

/// The panels of one weight.
struct Part {
    span: Span,
    layout: Layout,
}

impl Part {
    fn new(machine: &mut Machine, weight: Quantized) -> Result<Self, DeviceError> {
        let (outputs, layout) = (weight.shape()[0], weight.layout());
        let span = machine.weights.reserve(outputs.div_ceil(LANES) * layout.panel_bytes())?;
        let row_bytes = layout.row_bytes();
        let value_bytes = [1, layout.scale_type.bytes(), 1];
        machine.pool.for_rows(
            machine.weights.get_mut(&span),
            layout.panel_bytes(),
            |index, mut panel| {
                let rows = index * LANES..outputs.min((index + 1) * LANES);
                for (section, stored) in weight.read(rows, row_bytes).iter().enumerate() {
                    let out =
                        panel.split_off_mut(..LANES * row_bytes[section]).expect("it has room");
                    for (lane, row) in stored.chunks_exact(row_bytes[section].max(1)).enumerate() {
                        match value_bytes[section] {
                            1 => fill_lane::<1>(out, lane, row),
                            2 => fill_lane::<2>(out, lane, row),
                            _ => fill_lane::<4>(out, lane, row),
                        }
                    }
                }
            },
        );
        Ok(Self { span, layout })
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use baton_conformance::Fixture;

    use super::*;
    use crate::pool::Pool;

    fn machine() -> Machine {
        let pool = Pool::new(NonZeroUsize::MIN).unwrap();
        Machine { isa: Isa::best(), pool, weights: Arena::default() }
    }

    /// The rows of a part's panels, one after another.
    fn widened(machine: &Machine, Part { span, layout }: &Part, isa: Isa) -> Vec<f32> {
        let mut rows = Vec::new();
        for panel in machine.weights.get(span).chunks(layout.panel_bytes()) {
            let mut out = vec![[f32::INFINITY; LANES]; layout.inputs];
            layout.widen(isa, panel, 0, &mut out);
            (0..LANES).for_each(|lane| rows.extend(out.iter().map(|lanes| lanes[lane])));
        }
        rows
    }

    #[test]
    fn every_fp8_code_is_widened_and_nan_spoils_its_row() {
        let weight = Fp8Weight::from_parts([256, 1], (0..=255).collect(), [256, 1], vec![0.3]);
        let mut machine = machine();
        let part = Part::new(&mut machine, Quantized::Fp8(&weight)).unwrap();
        let want = Weight::Fp8(weight).to_bf16();
        for isa in Isa::available() {
            for (got, want) in widened(&machine, &part, isa).into_iter().zip(&want) {
                assert!(got == want.to_f32() || got.is_nan() && want.is_nan(), "{want} on {isa:?}");
            }
        }
    }

    #[test]
    fn panels_are_as_small_as_the_weights_and_widen_to_their_values() {
        let mut machine = machine();
        for fixture in Fixture::all_packed().chain(Fixture::all_fp8()) {
            let linears = fixture.model.decoder.linears().filter(|x| x.outputs() >= 25);
            for weight in linears.take(14).map(|x| x.weight.rows(5..25)) {
                let Some(quantized) = Quantized::of(&weight) else { continue };
                let part = Part::new(&mut machine, quantized).unwrap();
                let want = match &weight {
                    Weight::Packed(weight) => {
                        assert_eq!(part.layout.panel_bytes(), weight.rows(0..LANES).size_bytes());
                        weight.to_f32()
                    }
                    _ => weight.to_bf16().into_iter().map(f32::from).collect(),
                };
                for isa in Isa::available() {
                    let got = widened(&machine, &part, isa);
                    assert!(got[..want.len()] == want, "{} on {isa:?}", fixture.name);
                }
            }
        }
    }
}
