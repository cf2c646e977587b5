//! Takes some rows of a matrix from the checkpoint to the GPU, in the matrix's format.

use std::{collections::HashMap, ops::Range};

use baton_model::{DType, Weight};
use bytemuck::{Pod, cast_slice_mut};
use half::bf16;

use super::Join;
use crate::{
    error::Result,
    linear::{
        Format, Matrix, Operand, Packing,
        format::{PANEL_ROWS, RUN_ROWS},
        matrix::blocks_with_padding,
    },
    runtime::{
        Buffer, Event, Gpu, Kernel, Launch, Pinned, Source, Stream,
        kernels::{pack_weights, quantize_weights},
    },
};

/// The most in a piece, unless a panel's rows have more.
const PIECE_WEIGHTS: usize = 2 << 20;

/// The kernel that makes rows of this format, if they may need one.
pub fn source(format: Format) -> Option<Source> {
    match format {
        Format::Packed(packing) => Some(packing.describe_to(Source::new(pack_weights::FILE))),
        Format::Plain(Operand::Fp8Rows) => Some(Source::new(quantize_weights::FILE)),
        Format::Plain(_) => None,
    }
}

/// A matrix, and the parts from which each of its experts is joined. Any further rows are zeros.
pub struct Upload {
    pub matrix: Matrix,
    pub experts: Vec<Vec<Weight>>,
    pub join: Join,
}

/// Memory through which pieces pass, on the host and on the device.
pub struct Staging {
    host: Pinned,
    device: Buffer,
    sent: Event,
}

impl Staging {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let (host, device) = (Pinned::new(gpu, bytes.div_ceil(4))?, Buffer::new(gpu, bytes)?);
        Ok(Self { host, device, sent: Event::new(gpu)? })
    }

    fn values<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(self.host.words_mut())
    }
}

/// Some rows of one expert, which start at a panel.
pub struct Piece<'a> {
    upload: &'a Upload,
    expert: usize,
    rows: Range<usize>,
}

impl<'a> Piece<'a> {
    pub fn all(upload: &'a Upload) -> impl Iterator<Item = Self> {
        let Matrix { experts, n, k, .. } = upload.matrix;
        let rows = (PIECE_WEIGHTS / k / PANEL_ROWS).max(1) * PANEL_ROWS;
        (0..experts).flat_map(move |expert| {
            (0..n).step_by(rows).map(move |row| Self {
                upload,
                expert,
                rows: row..n.min(row + rows),
            })
        })
    }

    /// No format takes more on its way than bf16 does.
    pub fn staged_bytes(&self) -> usize {
        2 * self.rows.len() * self.upload.matrix.k
    }

    /// Starts the rows on their way. `kernels` has those of [`source`].
    pub fn send(
        &self,
        stream: &Stream,
        staging: &mut Staging,
        kernels: &HashMap<Format, Kernel>,
    ) -> Result<()> {
        staging.sent.wait()?;
        let (matrix, parts) = (&self.upload.matrix, &self.upload.experts[self.expert]);
        let is_scaled = |part: &Weight| matches!(part, Weight::Fp8(x) if x.row_scale(0).is_some());
        match matrix.format {
            Format::Packed(packing) => {
                self.pack(stream, staging, packing, &kernels[&matrix.format])
            }
            Format::Plain(Operand::Fp8Rows) if !parts.iter().all(is_scaled) => {
                self.round_to_fp8(stream, staging, &kernels[&matrix.format])
            }
            Format::Plain(Operand::Fp8Rows | Operand::Fp8Blocks) => self.copy_fp8(stream, staging),
            Format::Plain(Operand::Bf16) => {
                self.stage_bf16(staging.values());
                let at = matrix.values_at(self.first_row());
                staging.host.send(stream, 0..self.staged_bytes(), &matrix.buffer, at)
            }
        }?;
        staging.sent.record(stream)
    }

    /// Counted through all experts.
    fn first_row(&self) -> usize {
        self.expert * self.upload.matrix.stored_rows() + self.rows.start
    }

    /// Each part's rows that are in the piece, and their places in it.
    fn shares(&self) -> impl Iterator<Item = (Weight, Vec<usize>)> {
        let (join, parts) = (self.upload.join, &self.upload.experts[self.expert]);
        let lengths: Vec<_> = parts.iter().map(|part| part.shape()[0]).collect();
        parts.iter().enumerate().filter_map(move |(part, weight)| {
            let share = join.share(&lengths, part, &self.rows);
            let places = share.clone().map(|row| join.place(&lengths, part, row) - self.rows.start);
            (!share.is_empty()).then(|| (weight.rows(share), places.collect()))
        })
    }

    fn stage_bf16(&self, out: &mut [u8]) {
        let (row_bytes, mut filled) = (2 * self.upload.matrix.k, 0);
        for (share, places) in self.shares() {
            match &share {
                Weight::Dense(tensor) if tensor.dtype() == DType::Bf16 => {
                    scatter(tensor.bytes(), &places, out);
                }
                _ => scatter(bytemuck::cast_slice(&share.to_bf16()), &places, out),
            }
            filled += places.len();
        }
        out[filled * row_bytes..self.staged_bytes()].fill(0);
    }

    fn round_to_fp8(&self, stream: &Stream, staging: &mut Staging, kernel: &Kernel) -> Result<()> {
        self.stage_bf16(staging.values());
        let (matrix, row) = (&self.upload.matrix, self.first_row());
        let [values, scales] =
            [matrix.values_at(row), matrix.scales_at(row)].map(|at| matrix.address().offset(at));
        let (from, width) = (staging.host.address(), matrix.k as u32);
        let launch = Launch { shared_bytes: 2 * matrix.k, ..Launch::new(self.rows.len(), 256) };
        kernel.launch(stream, launch, &quantize_weights::Args { from, values, scales, width })
    }

    /// With the checkpoint's own bytes and scales.
    fn copy_fp8(&self, stream: &Stream, staging: &mut Staging) -> Result<()> {
        let (matrix, first) = (&self.upload.matrix, self.first_row());
        let (run, run_scales) = match matrix.format {
            Format::Plain(Operand::Fp8Blocks) => (RUN_ROWS, blocks_with_padding(matrix.k)),
            _ => (1, 1),
        };
        let bytes = self.rows.len() * matrix.k;
        let (values, scales) = staging.values::<f32>().split_at_mut(bytes / 4);
        for (share, places) in self.shares() {
            let Weight::Fp8(share) = share else { unreachable!("the format suits the weights") };
            scatter(share.bytes(), &places, cast_slice_mut(values));
            for (row, place) in places.iter().enumerate().step_by(run) {
                let (of_row, _) = share.scales_of_row(row);
                scales[place / run * run_scales..][..of_row.len()].copy_from_slice(of_row);
            }
        }
        let scales = bytes..bytes + 4 * self.rows.len() / run * run_scales;
        staging.host.send(stream, scales, &matrix.buffer, matrix.scales_at(first))?;
        staging.host.send(stream, 0..bytes, &matrix.buffer, matrix.values_at(first))
    }

    /// Stages the parts' rows one after another, and leaves it to the kernel to join them.
    fn pack(
        &self,
        stream: &Stream,
        staging: &mut Staging,
        packing: Packing,
        kernel: &Kernel,
    ) -> Result<()> {
        let (matrix, rows, first) = (&self.upload.matrix, self.rows.len(), self.first_row());
        let groups = rows * matrix.k / packing.group;
        let scales_at = 4 * rows;
        let zero_points_at = scales_at + 2 * groups;
        let codes_at = zero_points_at + if packing.has_zero_points { groups } else { 0 };
        let end = codes_at + rows * matrix.k * packing.code_bits() / 8;
        let (rest, codes) = staging.values::<u8>()[..end].split_at_mut(codes_at);
        let (rest, zero_points) = rest.split_at_mut(zero_points_at);
        let (row_scales, scales) = rest.split_at_mut(scales_at);
        let (row_scales, scales) = (cast_slice_mut(row_scales), cast_slice_mut(scales));
        let mut unwritten = Unpacked { codes, scales, zero_points, row_scales };
        self.shares().for_each(|(share, _)| unwritten.write(&share));
        staging.host.send(stream, 0..end, &staging.device, 0)?;

        let staged = |at| staging.device.address().offset(at);
        let args = pack_weights::Args {
            codes: staged(codes_at),
            scales: staged(scales_at),
            zero_points: staged(zero_points_at),
            row_scales: staged(0),
            chunks: matrix.address().offset(matrix.values_at(first)),
            packed_row_scales: matrix.address().offset(matrix.scales_at(first)),
            rows: rows as u32,
            k: matrix.k as u32,
            interleaves: self.upload.join == Join::Interleaved,
        };
        let chunks = rows.div_ceil(PANEL_ROWS) * matrix.k / packing.chunk_k();
        kernel.launch(stream, Launch::new(chunks, 128), &args)
    }
}

/// Copies each of the `rows` to its place.
fn scatter(rows: &[u8], places: &[usize], out: &mut [u8]) {
    let row_bytes = rows.len() / places.len();
    for (row, place) in rows.chunks_exact(row_bytes).zip(places) {
        out[place * row_bytes..][..row_bytes].copy_from_slice(row);
    }
}

/// Room for rows as `pack_weights.cu` reads them.
struct Unpacked<'a> {
    codes: &'a mut [u8],
    scales: &'a mut [bf16],
    zero_points: &'a mut [u8],
    row_scales: &'a mut [f32],
}

impl Unpacked<'_> {
    /// Fills the first rows, and leaves the others.
    fn write(&mut self, weight: &Weight) {
        let (&[rows, k], room) = (weight.shape(), self.row_scales.len()) else {
            unreachable!("a weight is a matrix")
        };
        let codes = take_rows(&mut self.codes, rows, room);
        let scales = take_rows(&mut self.scales, rows, room);
        let zero_points = take_rows(&mut self.zero_points, rows, room);
        let row_scales = take_rows(&mut self.row_scales, rows, room).iter_mut().enumerate();
        match weight {
            Weight::Packed(weight) => {
                let stored = rows * k / weight.format().group();
                weight.write_codes(0..rows, codes);
                weight.write_scales(0..rows, &mut scales[..stored]);
                repeat_each(scales, stored);
                if !zero_points.is_empty() {
                    weight.write_zero_points(0..rows, &mut zero_points[..stored]);
                    repeat_each(zero_points, stored);
                }
                row_scales.for_each(|(row, scale)| *scale = weight.row_scale(row));
            }
            // A row's largest scale applies to its sum, in f32, so one that is its only scale stays exact.
            Weight::Fp8(weight) => {
                codes.copy_from_slice(weight.bytes());
                let groups = scales.len() / rows;
                for ((row, largest), scales) in row_scales.zip(scales.chunks_exact_mut(groups)) {
                    let (stored, columns) = weight.scales_of_row(row);
                    *largest = stored.iter().fold(f32::MIN_POSITIVE, |top, x| x.abs().max(top));
                    for (group, scale) in scales.iter_mut().enumerate() {
                        *scale = bf16::from_f32(stored[group * (k / groups) / columns] / *largest);
                    }
                }
            }
            _ => unreachable!("the format suits the weights"),
        }
    }
}

/// Splits off the first `rows` of `values`, which have `room` for that many in all.
fn take_rows<'a, T>(values: &mut &'a mut [T], rows: usize, room: usize) -> &'a mut [T] {
    values.split_off_mut(..values.len() / room * rows).expect("the rows are within the piece")
}

/// Stretches the first `count` values over all of them.
fn repeat_each<T: Copy>(values: &mut [T], count: usize) {
    let times = values.len() / count;
    if times > 1 {
        (0..values.len()).rev().for_each(|index| values[index] = values[index / times]);
    }
}
