//! The layout of a quantized panel, and the kernel that widens one to float32.
//!
//! A panel holds its codes, then its scales, then any zero points, each with an output in a lane.

use std::sync::Arc;

use baton_model::{PackedFormat, ScaleType, minifloat};
use bytemuck::{Pod, pod_read_unaligned};

use crate::simd::{Isa, Kernel, LANES, Lanes, Simd};

/// The numbers of 4-bit integer codes, and twice those of e2m1 codes.
const INTEGERS: [i8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
/// Far enough ahead to cover the latency of memory.
const PREFETCH_BYTES: usize = 2048;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Fp8,
    Packed(PackedFormat),
}

/// What the bytes of a panel mean.
pub(super) struct Layout {
    pub format: Format,
    pub inputs: usize,
    /// The inputs that share a scale. In FP8 the last group may be shorter.
    pub group: usize,
    pub scale_type: ScaleType,
    pub row_scale: f32,
    pub column_order: Option<Arc<[u32]>>,
}

impl Layout {
    fn bits(&self) -> usize {
        match self.format {
            Format::Fp8 => 8,
            Format::Packed(format) => format.bits() as usize,
        }
    }

    /// Of one output's codes, scales and zero points.
    pub fn row_bytes(&self) -> [usize; 3] {
        let groups = self.inputs.div_ceil(self.group);
        let has_zero_points =
            matches!(self.format, Format::Packed(PackedFormat::Int { symmetric: false, .. }));
        let zero_points = if has_zero_points { groups } else { 0 };
        [self.inputs * self.bits() / 8, groups * self.scale_type.bytes(), zero_points]
    }

    pub fn panel_bytes(&self) -> usize {
        LANES * self.row_bytes().iter().sum::<usize>()
    }

    /// Fills `out` with a panel's weights for the inputs from `first` on. With a column order, those
    /// must be all the inputs.
    pub fn widen(&self, isa: Isa, panel: &[u8], first: usize, out: &mut [Lanes<f32>]) {
        let [code_bytes, scale_bytes, _] = self.row_bytes();
        let (codes, rest) = panel.as_chunks().0.split_at(code_bytes);
        let (scales, zero_points) = rest.split_at(scale_bytes);
        isa.run(Widen {
            layout: self,
            codes,
            scales: scales.as_flattened(),
            zero_points,
            first,
            out,
        });
    }
}

struct Widen<'a> {
    layout: &'a Layout,
    codes: &'a [Lanes<u8>],
    scales: &'a [u8],
    /// Empty in a symmetric format.
    zero_points: &'a [Lanes<u8>],
    first: usize,
    out: &'a mut [Lanes<f32>],
}

impl Kernel for Widen<'_> {
    fn run<S: Simd>(self, simd: S) {
        simd.vectorize(
            #[inline(always)]
            move || match self.layout.column_order.as_deref() {
                None => self.widen(simd, |column| column),
                Some(order) => self.widen(simd, |column| order[column] as usize),
            },
        );
    }
}

impl Widen<'_> {
    /// `place` says where in `out` a column goes, counting from the first.
    #[inline(always)]
    fn widen<S: Simd>(self, simd: S, place: impl Fn(usize) -> usize) {
        let Self { layout, codes, scales, zero_points, first, out } = self;
        let (bits, end, zero) = (layout.bits(), first + out.len(), simd.splat(0.0));
        let (mut group, mut column) = (first / layout.group, 0);
        let (table, table_scale, symmetric) = match layout.format {
            Format::Packed(PackedFormat::Int { .. }) => (&INTEGERS, 1.0, [1 << (bits - 1); LANES]),
            Format::Packed(_) => (&DOUBLED_E2M1, 0.5, [0; LANES]),
            Format::Fp8 => (&INTEGERS, 1.0, [0; LANES]),
        };
        let (scale_bytes, pair_bytes) =
            (LANES * layout.scale_type.bytes(), 2 * layout.panel_bytes());
        while first + column < end {
            // The same group's scales in the next pair of panels.
            simd.prefetch(scales.as_ptr().wrapping_add(group * scale_bytes + pair_bytes));
            // A weight is `number * scale + offset`. For integers, that is exact if their scales
            // have 16 bits.
            let scale = load_scales(simd, layout.scale_type, scales, group);
            let scale = simd.mul_add(scale, simd.splat(table_scale * layout.row_scale), zero);
            let zero_point = simd.load_u8(zero_points.get(group).unwrap_or(&symmetric));
            let offset =
                simd.mul_add(simd.mul_add(zero_point, simd.splat(-1.0), zero), scale, zero);

            group += 1;
            let codes =
                &codes[(first + column) * bits / 8..end.min(group * layout.group) * bits / 8];
            for line in codes.chunks(4) {
                simd.prefetch(line.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
            }
            match (layout.format, bits) {
                (Format::Fp8, _) => {
                    for codes in codes {
                        let weights = simd.mul_add(simd.load_e4m3(codes), scale, zero);
                        out[place(column)] = simd.lanes(simd.round_to_bf16(weights));
                        column += 1;
                    }
                }
                (_, 8) => {
                    for codes in codes {
                        out[place(column)] =
                            simd.lanes(simd.mul_add(simd.load_u8(codes), scale, offset));
                        column += 1;
                    }
                }
                _ => {
                    for codes in codes {
                        let [low, high] = simd.look_up_nibbles(table, codes);
                        out[place(column)] = simd.lanes(simd.mul_add(low, scale, offset));
                        out[place(column + 1)] = simd.lanes(simd.mul_add(high, scale, offset));
                        column += 2;
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn load_scales<S: Simd>(simd: S, dtype: ScaleType, scales: &[u8], group: usize) -> S::Vector {
    match dtype {
        ScaleType::F32 => simd.load_f32(&read(scales, group)),
        ScaleType::F16 => simd.load_f16(&read(scales, group)),
        ScaleType::Bf16 => simd.load_bf16(&read(scales, group)),
        ScaleType::E8m0 => simd.load_f32(&read(scales, group).map(minifloat::e8m0)),
        ScaleType::E4m3 => simd.load_e4m3(&read(scales, group)),
    }
}

#[inline(always)]
fn read<T: Pod>(bytes: &[u8], index: usize) -> Lanes<T> {
    let size = size_of::<Lanes<T>>();
    pod_read_unaligned(&bytes[index * size..][..size])
}
