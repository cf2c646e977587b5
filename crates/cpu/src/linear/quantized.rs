//! Panels of quantized weights. They stay small in memory, and each is widened into the cache just
//! before a block of rows is multiplied by it. So a product has the bits that the widened matrix
//! would give, whatever the batch.
//!
//! A panel holds its codes, then its scales, then any zero points, each with an output in a lane.

use std::{array, ops::Range, sync::Arc};

use baton_engine::DeviceError;
use baton_model::{Fp8Weight, PackedFormat, PackedWeight, ScaleType, Weight, minifloat};
use bytemuck::{cast_slice, pod_read_unaligned};
use half::{f16, slice::HalfFloatSliceExt};

use super::{Source, fill_lane};
use crate::{
    Machine,
    memory::{Arena, Span},
    simd::{Isa, LANES, Lanes},
};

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

    /// Writes the weights of a panel, in the inputs' own order.
    pub fn widen(&self, isa: Isa, weights: &Arena, index: usize, out: &mut [Lanes<f32>]) {
        let Some((part, index)) = self.places[index] else { return out.fill([0.0; LANES]) };
        let Part { span, layout } = &self.parts[part];
        let panel = &weights.get(span)[index * layout.panel_bytes()..][..layout.panel_bytes()];
        layout.widen(isa, panel, out);
    }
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
            Weight::Dense(_) | Weight::Transposed(_) => None,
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
                for (row, out) in rows.zip(scales.chunks_exact_mut(row_bytes[1])) {
                    out.copy_from_slice(cast_slice(weight.scales_of_row(row).0));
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

#[derive(Clone, Copy)]
enum Format {
    Fp8,
    Packed(PackedFormat),
}

/// What the bytes of a panel mean.
struct Layout {
    format: Format,
    inputs: usize,
    /// The inputs that share a scale. In FP8 the last group may be shorter.
    group: usize,
    scale_type: ScaleType,
    row_scale: f32,
    column_order: Option<Arc<[u32]>>,
}

impl Layout {
    /// Of one output's codes, scales and zero points.
    fn row_bytes(&self) -> [usize; 3] {
        let groups = self.inputs.div_ceil(self.group);
        let (bits, zero_points) = match self.format {
            Format::Fp8 => (8, 0),
            Format::Packed(PackedFormat::Int { bits, symmetric: false, .. }) => (bits, groups),
            Format::Packed(format) => (format.bits(), 0),
        };
        [self.inputs * bits as usize / 8, groups * self.scale_type.bytes(), zero_points]
    }

    fn panel_bytes(&self) -> usize {
        LANES * self.row_bytes().iter().sum::<usize>()
    }

    fn widen(&self, isa: Isa, panel: &[u8], out: &mut [Lanes<f32>]) {
        let int = |code: u8, zero_point: f32, scale: f32| (f32::from(code) - zero_point) * scale;
        match self.format {
            Format::Fp8 => self.widen_with::<1>(isa, panel, out, |code, _, scale| {
                round_to_bf16(minifloat::e4m3(code) * scale)
            }),
            Format::Packed(PackedFormat::Int { bits: 8, .. }) => {
                self.widen_with::<1>(isa, panel, out, int)
            }
            Format::Packed(PackedFormat::Int { .. }) => self.widen_with::<2>(isa, panel, out, int),
            Format::Packed(PackedFormat::Mxfp4 | PackedFormat::Nvfp4) => {
                self.widen_with::<2>(isa, panel, out, |code, _, scale| {
                    minifloat::e2m1(code) * scale
                });
            }
        }
    }

    /// `value` gives a weight from its code, zero point and scale.
    fn widen_with<const PER_BYTE: usize>(
        &self,
        isa: Isa,
        panel: &[u8],
        out: &mut [Lanes<f32>],
        value: impl Fn(u8, f32, f32) -> f32,
    ) {
        let [code_bytes, scale_bytes, _] = self.row_bytes();
        let (codes, rest) = panel.split_at(LANES * code_bytes);
        let (scales, zero_points) = rest.split_at(LANES * scale_bytes);
        let (bits, order) = (8 / PER_BYTE, self.column_order.as_deref());
        let symmetric = [1 << (bits - 1); LANES];
        isa.vectorize(
            #[inline(always)]
            || {
                let groups = codes.as_chunks::<LANES>().0.chunks(self.group / PER_BYTE);
                for (group, codes) in groups.enumerate() {
                    let scales = self.scales(scales, group);
                    let zero_points = zero_points.as_chunks().0.get(group).unwrap_or(&symmetric);
                    let zero_points: Lanes<f32> = array::from_fn(|lane| zero_points[lane].into());
                    for (index, &bytes) in codes.iter().enumerate() {
                        for field in 0..PER_BYTE {
                            let column = group * self.group + index * PER_BYTE + field;
                            let mut weights = [0.0; LANES];
                            for lane in 0..LANES {
                                let code = bytes[lane] >> (field * bits) & (u8::MAX >> (8 - bits));
                                weights[lane] = value(code, zero_points[lane], scales[lane]);
                            }
                            out[order.map_or(column, |order| order[column] as usize)] = weights;
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn scales(&self, stored: &[u8], group: usize) -> Lanes<f32> {
        let size = LANES * self.scale_type.bytes();
        let bytes = &stored[group * size..][..size];
        let mut scales = [0.0; LANES];
        match self.scale_type {
            ScaleType::F32 => scales = pod_read_unaligned(bytes),
            ScaleType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(&mut scales),
            ScaleType::Bf16 => {
                let bits: Lanes<u16> = pod_read_unaligned(bytes);
                scales = array::from_fn(|lane| f32::from_bits(u32::from(bits[lane]) << 16));
            }
            ScaleType::E8m0 => scales = array::from_fn(|lane| minifloat::e8m0(bytes[lane])),
            ScaleType::E4m3 => {
                for lane in 0..LANES {
                    scales[lane] = minifloat::e4m3(bytes[lane]) * self.row_scale;
                }
            }
        }
        scales
    }
}

/// To the nearest, and to even among equals, without the branch that `half` has for NaN.
#[inline(always)]
fn round_to_bf16(x: f32) -> f32 {
    let bits = x.to_bits();
    f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use baton_conformance::Fixture;

    use super::*;
    use crate::pool::Pool;

    #[test]
    fn panels_are_as_small_as_the_weights_and_widen_to_their_values() {
        let pool = Pool::new(NonZeroUsize::MIN).unwrap();
        let mut machine = Machine { isa: Isa::best(), pool, weights: Arena::default() };
        for fixture in Fixture::all_packed().chain(Fixture::all_fp8()) {
            for weight in fixture.model.decoder.linears().take(14).map(|x| x.weight.rows(5..25)) {
                let Some(quantized) = Quantized::of(&weight) else { continue };
                let (Part { span, layout }, inputs) =
                    (Part::new(&mut machine, quantized).unwrap(), weight.shape()[1]);
                let want = match &weight {
                    Weight::Packed(weight) => {
                        assert_eq!(layout.panel_bytes(), weight.rows(0..LANES).size_bytes());
                        weight.to_f32()
                    }
                    _ => weight.to_bf16().into_iter().map(f32::from).collect(),
                };
                for isa in Isa::available() {
                    let mut got = Vec::new();
                    for panel in machine.weights.get(&span).chunks(layout.panel_bytes()) {
                        let mut out = vec![[f32::NAN; LANES]; inputs];
                        layout.widen(isa, panel, &mut out);
                        (0..LANES).for_each(|lane| got.extend(out.iter().map(|lanes| lanes[lane])));
                    }
                    assert!(got[..want.len()] == want, "{} on {isa:?}", fixture.name);
                }
            }
        }
    }
}
