//! How a matrix is kept on the GPU, and which way suits a checkpoint's weights.

use baton_model::{Fp8Weight, PackedFormat, Weight};

use crate::runtime::Source;
pub use crate::runtime::kernels::{fp8::Operand, packed::Code};

/// The columns that share a scale in [`Operand::Fp8Blocks`].
pub const BLOCK_COLUMNS: usize = 128;
/// The rows of weights that do.
const BLOCK_ROWS: usize = 128;
/// A scale is stored again for each run of this many, since the runs of gate and up alternate.
pub const RUN_ROWS: usize = 8;
/// The rows of a packed matrix that are stored together.
pub const PANEL_ROWS: usize = 64;
const SCALE_BYTES: usize = 128;
const CHUNK_K_MIN: usize = 64;
const GROUP_MAX: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Row by row, as the tensor cores take it. The input is in the same format.
    Plain(Operand),
    /// As `packed.cuh` describes. The input is in bf16.
    Packed(Packing),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    pub code: Code,
    /// The columns that share a scale: 16, 32, 64 or 128.
    pub group: usize,
    pub has_zero_points: bool,
}

/// Which matmuls run on the FP8 tensor cores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fp8Use {
    /// Weights that are stored in FP8 are packed, and their input stays in bf16.
    #[default]
    None,
    StoredWeights,
    /// Weights that are not quantized are rounded to FP8 too.
    AllWeights,
}

impl Format {
    pub const BF16: Self = Self::Plain(Operand::Bf16);

    /// For a matrix that is joined from the parts of each of `blocks`. What the kernels cannot take as
    /// it is stored is widened.
    pub fn suiting(blocks: &[Vec<Weight>], fp8: Fp8Use) -> Self {
        let widened = if fp8 == Fp8Use::AllWeights { Operand::Fp8Rows } else { Operand::Bf16 };
        let in_blocks = blocks.iter().all(|parts| join_at_whole_blocks(parts));
        let mut formats = blocks.iter().flatten().map(|part| Self::as_stored(part, fp8, in_blocks));
        let first = formats.next().flatten();
        let orders_agree = |parts: &Vec<Weight>| {
            parts.iter().all(|part| column_order(part) == column_order(&parts[0]))
        };
        let is_uniform = formats.all(|format| format == first) && blocks.iter().all(orders_agree);
        first.filter(|_| is_uniform).unwrap_or(Self::Plain(widened))
    }

    fn as_stored(weight: &Weight, fp8: Fp8Use, in_blocks: bool) -> Option<Self> {
        let k = weight.shape()[1];
        let packed = |code, group, has_zero_points| {
            Packing::new(code, group, has_zero_points, k).map(Self::Packed)
        };
        match weight {
            Weight::Fp8(weight) => {
                match fp8_operand(weight, in_blocks).filter(|_| fp8 != Fp8Use::None) {
                    Some(operand) => Some(Self::Plain(operand)),
                    None => packed(Code::E4m3, weight.scales_of_row(0).1.min(k), false),
                }
            }
            Weight::Packed(weight) => match weight.format() {
                PackedFormat::Int { bits, group, symmetric } => {
                    packed(if bits == 4 { Code::Int4 } else { Code::Int8 }, group, !symmetric)
                }
                format @ PackedFormat::Mxfp4 => packed(Code::Mxfp4, format.group(), false),
                format @ PackedFormat::Nvfp4 => packed(Code::Nvfp4, format.group(), false),
            },
            _ => None,
        }
    }

    /// That of the matmul's input.
    pub fn input(self) -> Operand {
        if let Self::Plain(operand) = self { operand } else { Operand::Bf16 }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Plain(Operand::Bf16) => "bf16",
            Self::Plain(Operand::Fp8Rows) => "fp8",
            Self::Plain(Operand::Fp8Blocks) => "fp8-blocks",
            Self::Packed(packing) => match packing.code {
                Code::Int4 => "int4",
                Code::Int8 => "int8",
                Code::Mxfp4 => "mxfp4",
                Code::Nvfp4 => "nvfp4",
                Code::E4m3 => "fp8-packed",
            },
        }
    }
}

/// Whether the parts are FP8 whose blocks of rows are still whole once they are joined.
fn join_at_whole_blocks(parts: &[Weight]) -> bool {
    let is_whole = |rows: usize| rows.is_multiple_of(BLOCK_ROWS);
    parts.iter().all(|part| matches!(part, Weight::Fp8(x) if x.block_rows().is_some_and(is_whole)))
        && parts.iter().rev().skip(1).all(|part| is_whole(part.shape()[0]))
}

/// How the FP8 tensor cores can take a weight with its own bytes and scales.
fn fp8_operand(weight: &Fp8Weight, in_blocks: bool) -> Option<Operand> {
    if !weight.shape()[1].is_multiple_of(16) {
        return None;
    }
    match weight.scales_of_row(0) {
        ([_], _) => Some(Operand::Fp8Rows),
        (_, BLOCK_COLUMNS) if in_blocks => Some(Operand::Fp8Blocks),
        _ => None,
    }
}

pub fn column_order(weight: &Weight) -> Option<&[u32]> {
    if let Weight::Packed(weight) = weight { weight.column_order().map(|x| &**x) } else { None }
}

impl Operand {
    /// Of a token's row of `width` values, as `fp8.cuh` lays it out.
    pub fn row_bytes(self, width: usize) -> usize {
        match self {
            Self::Bf16 => 2 * width,
            Self::Fp8Rows => width + SCALE_BYTES,
            Self::Fp8Blocks => {
                width + (4 * width.div_ceil(BLOCK_COLUMNS)).next_multiple_of(SCALE_BYTES)
            }
        }
    }

    /// Enough for a row in any format.
    pub fn row_bytes_max(width: usize) -> usize {
        Self::Bf16.row_bytes(width).max(Self::Fp8Blocks.row_bytes(width))
    }
}

impl Packing {
    /// For rows of `k` codes with a scale for every `group`. A scale is repeated where the kernels
    /// need smaller groups.
    fn new(code: Code, group: usize, has_zero_points: bool, k: usize) -> Option<Self> {
        let group = 1 << (group | k | GROUP_MAX).trailing_zeros();
        (group >= 16 && k.is_multiple_of(CHUNK_K_MIN)).then_some(Self {
            code,
            group,
            has_zero_points,
        })
    }

    pub fn code_bits(self) -> usize {
        if matches!(self.code, Code::Int8 | Code::E4m3) { 8 } else { 4 }
    }

    /// The columns of a panel that are stored together.
    pub fn chunk_k(self) -> usize {
        self.group.max(CHUNK_K_MIN)
    }

    pub fn chunk_bytes(self) -> usize {
        let scale_bytes = if matches!(self.code, Code::Mxfp4 | Code::Nvfp4) { 1 } else { 2 };
        let group_bytes = scale_bytes + usize::from(self.has_zero_points);
        let k = self.chunk_k();
        PANEL_ROWS * (k * self.code_bits() / 8 + k / self.group * group_bytes)
    }

    /// Adds the macros that `packed.cuh` needs.
    pub fn describe_to(self, source: Source) -> Source {
        source
            .with("CODE_INDEX", self.code as u32)
            .with("GROUP_K", self.group)
            .with_flag("HAS_ZERO_POINTS", self.has_zero_points)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use baton_model::PackedWeight;
    use half::bf16;

    use super::*;

    fn fp8(k: usize, block: [usize; 2]) -> Weight {
        let scales = vec![1.0; 128usize.div_ceil(block[0]) * k.div_ceil(block[1])];
        Weight::Fp8(Fp8Weight::from_parts([128, k], vec![0; 128 * k], block, scales))
    }

    fn int4(k: usize, group: usize, order: Option<Arc<[u32]>>) -> Weight {
        let format = PackedFormat::Int { bits: 4, group, symmetric: true };
        let (codes, scales) = (vec![0; 8 * k / 2], vec![bf16::ONE; 8 * k / group]);
        Weight::Packed(PackedWeight::from_parts(format, [8, k], codes, scales, None, 1.0, order))
    }

    #[track_caller]
    fn check(parts: &[Weight], fp8: Fp8Use, want: &str, want_group: Option<usize>) {
        let format = Format::suiting(&[parts.to_vec()], fp8);
        let group = if let Format::Packed(packing) = format { Some(packing.group) } else { None };
        assert_eq!((format.name(), group), (want, want_group));
    }

    #[test]
    fn weights_stay_as_small_as_the_kernels_allow() {
        use Fp8Use::{AllWeights, StoredWeights};
        let reversed = || Some((0..256).rev().collect());
        check(&[fp8(256, [1, 256])], StoredWeights, "fp8", None);
        check(&[fp8(256, [128, 128])], AllWeights, "fp8-blocks", None);
        check(&[fp8(256, [128, 128])], Fp8Use::None, "fp8-packed", Some(128));
        check(&[fp8(256, [32, 32])], StoredWeights, "fp8-packed", Some(32));
        check(&[fp8(256, [64, 128])], StoredWeights, "fp8-packed", Some(128));
        check(&[fp8(256, [8, 8])], StoredWeights, "bf16", None);
        // Only the last part may end within a block, and none may start within one.
        let Weight::Fp8(whole) = fp8(256, [128, 128]) else { unreachable!() };
        let rows = |rows| Weight::Fp8(whole.rows(rows));
        check(&[rows(0..128), rows(0..64)], StoredWeights, "fp8-blocks", None);
        check(&[rows(0..64), rows(0..128)], StoredWeights, "fp8-packed", Some(128));
        check(&[rows(0..128), rows(64..128)], StoredWeights, "fp8-packed", Some(128));
        check(&[int4(576, 576, None)], AllWeights, "int4", Some(64));
        check(&[int4(192, 96, None)], StoredWeights, "int4", Some(32));
        check(&[int4(96, 32, None)], StoredWeights, "bf16", None);
        check(
            &[int4(256, 32, reversed()), int4(256, 32, reversed())],
            AllWeights,
            "int4",
            Some(32),
        );
        // Parts that one matmul serves must agree.
        check(&[int4(256, 32, reversed()), int4(256, 32, None)], StoredWeights, "bf16", None);
        check(&[int4(256, 32, None), fp8(256, [1, 256])], AllWeights, "fp8", None);
    }

    #[test]
    fn a_chunk_is_no_more_than_5_percent_larger_than_its_share_of_a_file() {
        // A file's bits for each group: a scale, and a zero point of a code's size.
        for (code, stored_group, has_zero_points, group_bits) in [
            (Code::Int4, 128, false, 16),
            (Code::Int4, 4096, true, 20),
            (Code::Int4, 16, true, 20),
            (Code::Int8, 4096, false, 16),
            (Code::Mxfp4, 32, false, 8),
            (Code::Nvfp4, 16, false, 8),
        ] {
            let packing = Packing::new(code, stored_group, has_zero_points, 4096).unwrap();
            let file_bits = 4096 * packing.code_bits() + 4096 / stored_group * group_bits;
            let bits = 8 * packing.chunk_bytes() * (4096 / packing.chunk_k()) / PANEL_ROWS;
            assert!(100 * bits <= 105 * file_bits, "{packing:?}: {bits} for {file_bits}");
        }
    }
}
