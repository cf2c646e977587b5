//! Weights stored as small codes, with a scale for each group of inputs.
//!
//! Publishers lay the same few formats out in many ways. A [`PackedWeight`] is a view of any of
//! them, and hands its parts to executors in one layout.

mod codes;
mod scales;
mod zero_points;

use std::{ops::Range, sync::Arc};

use half::bf16;

pub use self::scales::ScaleType;
pub(crate) use self::{
    codes::{CodeLayout, Codes},
    scales::{GroupScales, SCALE_LIMIT},
    zero_points::{ZeroPointLayout, ZeroPoints},
};
use super::minifloat;
use crate::checkpoint::Bytes;

/// A weight is `(its code's number - zero point) * scale * row scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PackedFormat {
    /// Unsigned codes of 4 or 8 bits. `group` is a multiple of 16 that divides the inputs. If the
    /// format is symmetric, every zero point is `2^(bits - 1)`.
    Int { bits: u32, group: usize, symmetric: bool },
    /// e2m1 codes, and an e8m0 scale for each 32.
    Mxfp4,
    /// e2m1 codes, an e4m3 scale for each 16, and a row scale.
    Nvfp4,
}

impl PackedFormat {
    pub fn bits(self) -> u32 {
        match self {
            Self::Int { bits, .. } => bits,
            Self::Mxfp4 | Self::Nvfp4 => 4,
        }
    }

    /// The number of inputs that share a scale.
    pub fn group(self) -> usize {
        match self {
            Self::Int { group, .. } => group,
            Self::Mxfp4 => 32,
            Self::Nvfp4 => 16,
        }
    }
}

/// A matrix of `[outputs, inputs]`. Cloning shares the bytes.
#[derive(Clone, Debug)]
pub struct PackedWeight {
    parts: Arc<PackedParts>,
    shape: [usize; 2],
    /// Its row `i` is row `first_row + i * row_step` of the parts.
    first_row: usize,
    row_step: usize,
}

/// A whole matrix, as a checkpoint stores it.
#[derive(Debug)]
pub(crate) struct PackedParts {
    pub format: PackedFormat,
    pub codes: Codes,
    pub scales: GroupScales,
    /// Present if and only if the format is not symmetric.
    pub zero_points: Option<ZeroPoints>,
    pub row_scale: f32,
    pub column_order: Option<Arc<[u32]>>,
}

impl From<PackedParts> for PackedWeight {
    fn from(parts: PackedParts) -> Self {
        Self { shape: parts.codes.shape, parts: parts.into(), first_row: 0, row_step: 1 }
    }
}

impl PackedWeight {
    /// For tests and benchmarks. Each part is laid out as the method that writes it does.
    pub fn from_parts(
        format: PackedFormat,
        shape: [usize; 2],
        codes: Vec<u8>,
        scales: Vec<bf16>,
        zero_points: Option<Vec<u8>>,
        row_scale: f32,
        column_order: Option<Arc<[u32]>>,
    ) -> Self {
        let (bits, groups) = (format.bits(), shape[1] / format.group());
        assert_eq!(codes.len() * 8, shape[0] * shape[1] * bits as usize);
        assert_eq!(scales.len(), shape[0] * groups);
        let scales: Vec<u8> = scales.iter().flat_map(|scale| scale.to_le_bytes()).collect();
        let zero_points = zero_points.map(|bytes| ZeroPoints {
            bytes: Bytes::new(bytes),
            layout: ZeroPointLayout::Bytes { strides: [groups, 1] },
            bits,
            offset: 0,
        });
        Self::from(PackedParts {
            format,
            codes: Codes { bytes: Bytes::new(codes), layout: CodeLayout::Ordered, shape, bits },
            scales: GroupScales::by_row(Bytes::new(scales), ScaleType::Bf16, groups),
            zero_points,
            row_scale,
            column_order,
        })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn format(&self) -> PackedFormat {
        self.parts.format
    }

    /// The number of scales in a row.
    pub fn groups(&self) -> usize {
        self.shape[1] / self.format().group()
    }

    pub fn scale_type(&self) -> ScaleType {
        self.parts.scales.dtype
    }

    /// NVFP4's second scale, as a multiplier. It is 1 in other formats.
    pub fn row_scale(&self, _row: usize) -> f32 {
        self.parts.row_scale
    }

    /// Column `j` of the codes multiplies the input `order[j]`, which makes each group a run of
    /// columns. `None` if the groups are runs of inputs already.
    pub fn column_order(&self) -> Option<&Arc<[u32]>> {
        self.parts.column_order.as_ref()
    }

    /// The size of its codes and scales, with a byte for each zero point.
    pub fn size_bytes(&self) -> usize {
        let group_bytes = self.scale_type().bytes() + usize::from(self.parts.zero_points.is_some());
        self.shape[0] * (self.parts.codes.row_bytes() + self.groups() * group_bytes)
    }

    pub fn rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.shape[0]);
        let first_row = self.stored_row(rows.start);
        Self { shape: [rows.len(), self.shape[1]], first_row, ..self.clone() }
    }

    /// The rows `first`, `first + 2`, and so on.
    pub fn every_second_row(&self, first: usize) -> Self {
        let shape = [(self.shape[0] - first).div_ceil(2), self.shape[1]];
        let (first_row, row_step) = (self.stored_row(first), 2 * self.row_step);
        Self { parts: self.parts.clone(), shape, first_row, row_step }
    }

    fn stored_row(&self, row: usize) -> usize {
        self.first_row + row * self.row_step
    }

    /// Pairs each of the rows' places in the parts with its `width` values of `out`.
    fn each_row<'a, T>(
        &self,
        rows: Range<usize>,
        width: usize,
        out: &'a mut [T],
    ) -> impl Iterator<Item = (usize, &'a mut [T])> {
        assert!(rows.end <= self.shape[0] && out.len() == rows.len() * width);
        rows.map(|row| self.stored_row(row)).zip(out.chunks_exact_mut(width))
    }

    /// Row-major, in [column order](Self::column_order), and with the low half of a byte first.
    /// Runs of rows are much quicker than single ones.
    pub fn write_codes(&self, rows: Range<usize>, out: &mut [u8]) {
        let codes = &self.parts.codes;
        let mut rows: Vec<_> = self.each_row(rows, codes.row_bytes(), out).collect();
        codes.write(&mut rows, self.column_order().map(|order| &order[..]));
    }

    /// `[rows, groups]`, rounded to the nearest. That leaves e8m0 and e4m3 scales exact.
    pub fn write_scales(&self, rows: Range<usize>, out: &mut [bf16]) {
        for (row, out) in self.each_row(rows, self.groups(), out) {
            self.parts.scales.convert_row(row, out, bf16::from_f32);
        }
    }

    /// `[rows, groups]`, as little-endian values of the [scale type](Self::scale_type).
    pub fn write_stored_scales(&self, rows: Range<usize>, out: &mut [u8]) {
        for (row, out) in self.each_row(rows, self.groups() * self.scale_type().bytes(), out) {
            self.parts.scales.copy_row(row, out);
        }
    }

    /// `[rows, groups]`. In a symmetric integer format they are all alike, and in FP4 they are 0.
    pub fn write_zero_points(&self, rows: Range<usize>, out: &mut [u8]) {
        for (row, out) in self.each_row(rows, self.groups(), out) {
            match (&self.parts.zero_points, self.format()) {
                (Some(zero_points), _) => zero_points.write_row(row, out),
                (None, PackedFormat::Int { bits, .. }) => out.fill(1 << (bits - 1)),
                (None, PackedFormat::Mxfp4 | PackedFormat::Nvfp4) => out.fill(0),
            }
        }
    }

    /// The weights, in the inputs' own order.
    pub fn to_f32(&self) -> Vec<f32> {
        let ([outputs, inputs], format, groups) = (self.shape, self.format(), self.groups());
        let (mut codes, mut scales) = (vec![0; self.parts.codes.row_bytes()], vec![0.0; groups]);
        let (mut zero_points, mut weights) = (vec![0; groups], vec![0.0; outputs * inputs]);
        for (row, weights) in weights.chunks_exact_mut(inputs).enumerate() {
            self.write_codes(row..row + 1, &mut codes);
            self.write_zero_points(row..row + 1, &mut zero_points);
            let scale = |scale| scale * self.row_scale(row);
            self.parts.scales.convert_row(self.stored_row(row), &mut scales, scale);
            for column in 0..inputs {
                let (code, group) =
                    (codes::at(&codes, format.bits(), column), column / format.group());
                let number = match format {
                    PackedFormat::Int { .. } => f32::from(code) - f32::from(zero_points[group]),
                    PackedFormat::Mxfp4 | PackedFormat::Nvfp4 => minifloat::e2m1(code),
                };
                let input = self.column_order().map_or(column, |order| order[column] as usize);
                weights[input] = number * scales[group];
            }
        }
        weights
    }

    /// The codes, scales and any zero points of the whole matrix that this is a view of.
    pub(crate) fn stored(&self) -> Vec<&[u8]> {
        let PackedParts { codes, scales, zero_points, .. } = &*self.parts;
        let zero_points = zero_points.iter().map(|zero_points| &*zero_points.bytes);
        [&*codes.bytes, &*scales.bytes].into_iter().chain(zero_points).collect()
    }

    /// Adds what neither [`Self::stored`] nor the config shows.
    pub(crate) fn hash_format(&self, hasher: &mut blake3::Hasher) {
        let PackedParts { codes, scales, zero_points, row_scale, .. } = &*self.parts;
        let offset = zero_points.as_ref().map_or(0, |zero_points| zero_points.offset);
        let is_signed = codes.layout == CodeLayout::SignedRows;
        hasher.update(scales.dtype.name().as_bytes()).update(&[offset, is_signed.into()]);
        hasher.update(&row_scale.to_le_bytes());
        let order = self.column_order().into_iter().flat_map(|order| order.iter());
        hasher.update(&order.flat_map(|input| input.to_le_bytes()).collect::<Vec<_>>());
    }
}
