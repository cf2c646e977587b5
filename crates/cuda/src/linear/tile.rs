//! Chooses how `gemm.cu` cuts a matmul. No choice changes a bit of the result.

use super::{Operand, Output, Problem, problem::TILE_ROWS_MAX};
pub use crate::runtime::kernels::gemm_ring::Pairing;
use crate::runtime::{Gpu, kernels::hopper::TensorMap};

const TILE_WIDTHS: [usize; 10] = [16, 32, 48, 64, 96, 112, 128, 192, 224, 256];
pub const BOX_K: usize = TensorMap::BOX_K;
const ROW_BYTES: usize = 2 * BOX_K;
const WARPGROUP_ROWS: usize = 64;
/// The rows of a tile whose operands change places: the first in bf16, and any with scales in blocks.
const SWAPPED_ROWS: [usize; 3] = [8, 16, 32];
const STAGES_MAX: usize = 32;
/// Experts may bring more tiles than were expected.
const STAGES_MIN: usize = 3;
const QUANTIZED_STAGES_MAX: usize = 8;
/// Up to here, the tensor cores have time to spare.
const FEW_ROWS_MAX: usize = 32;

/// Nearly all of a multiprocessor's. With half, two matmuls could overlap, but the blocks of one
/// then double up on the multiprocessors that come free first, which is slower.
const RING_BYTES: usize = 216 << 10;
/// A tile of the most rows reads nothing past its stages, so it can have more.
const FULL_RING_BYTES: usize = 220 << 10;
/// A short matmul of few rows with scales in blocks leaves room for a block of `recur`.
const SHORT_RING_BYTES: usize = 196 << 10;
const SHORT_WEIGHTS_MAX: usize = 32 << 20;
const STAGE_BYTES_MAX: usize = 40 << 10;
/// Enough to keep the memory busy. More is slower.
const W_BYTES_IN_FLIGHT: usize = 48 << 10;
/// In bytes a second for each multiprocessor. An H100 has 25 billion, and an H200 36.
const FAST_MEMORY_MIN: f64 = 30e9;
/// The multiprocessors on which attention runs for one short request of a model with 8 KV heads.
pub const ATTENTION_BLOCKS: usize = 8;

/// What the choice of a tile knows of the GPU.
#[derive(Clone, Copy)]
pub struct Card {
    multiprocessors: usize,
    pub has_fast_memory: bool,
}

impl Card {
    pub fn of(&Gpu { multiprocessors, bytes_per_second, .. }: &Gpu) -> Self {
        let has_fast_memory = bytes_per_second / multiprocessors as f64 > FAST_MEMORY_MIN;
        Self { multiprocessors, has_fast_memory }
    }
}

/// One build of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub operand: Operand,
    pub width: usize,
    /// With these, it can take w as the tensor cores' rows. With scales in blocks it always does.
    pub swapped_rows: Option<usize>,
}

impl Variant {
    /// Those for tiles of `rows`.
    pub fn with_rows(operand: Operand, rows: usize) -> impl DoubleEndedIterator<Item = Self> {
        TILE_WIDTHS.into_iter().filter_map(move |width| {
            let can_swap = width <= WARPGROUP_ROWS;
            let swapped_rows = match operand {
                Operand::Bf16 => can_swap.then_some(SWAPPED_ROWS[0]),
                Operand::Fp8Rows => None,
                Operand::Fp8Blocks => match SWAPPED_ROWS.into_iter().find(|&most| rows <= most) {
                    Some(most) => Some(can_swap.then_some(most)?),
                    // The tile must not straddle blocks of rows of w.
                    None if width >= WARPGROUP_ROWS && width.is_power_of_two() => None,
                    None => return None,
                },
            };
            Some(Self { operand, width, swapped_rows })
        })
    }

    /// Some more than once.
    pub fn all(operand: Operand) -> impl Iterator<Item = Self> {
        let heights = SWAPPED_ROWS.into_iter().chain([TILE_ROWS_MAX]);
        heights.flat_map(move |rows| Self::with_rows(operand, rows))
    }

    fn in_blocks(self) -> bool {
        self.operand == Operand::Fp8Blocks
    }

    fn always_swaps(self) -> bool {
        self.in_blocks() && self.swapped_rows.is_some()
    }

    /// Room for four scales of 32 runs of w and of each row of x, in whole atoms.
    pub fn stage_scale_bytes(self) -> usize {
        let rows = 32 + self.swapped_rows.unwrap_or(TILE_ROWS_MAX);
        if self.in_blocks() { (16 * rows).next_multiple_of(1024) } else { 0 }
    }
}

impl Pairing {
    /// How many blocks share a tile's x, and how many its w.
    pub fn sharers(self) -> (usize, usize) {
        match self {
            Self::Lone => (1, 1),
            Self::SharingX => (2, 1),
            Self::SharingW => (1, 2),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub m: usize,
    pub n: usize,
    pub variant: Variant,
    pub pairing: Pairing,
    /// Boxes along k in one stage.
    pub depth: usize,
    pub stages: usize,
    /// Stages of w that may be on their way at once.
    pub w_in_flight: usize,
}

impl Tile {
    fn new(m: usize, variant: Variant, pairing: Pairing, k: usize) -> Self {
        let (n, box_bytes) = (variant.width, (m + variant.width) * ROW_BYTES);
        let depth = match variant.always_swaps() {
            true => 4,
            false => 1 << (STAGE_BYTES_MAX / box_bytes).clamp(1, 8).min(k.div_ceil(BOX_K)).ilog2(),
        };
        let ring_bytes = if m == TILE_ROWS_MAX { FULL_RING_BYTES } else { RING_BYTES };
        let stages =
            (ring_bytes / (depth * box_bytes + variant.stage_scale_bytes())).min(STAGES_MAX);
        let w_in_flight = match m {
            ..=WARPGROUP_ROWS => W_BYTES_IN_FLIGHT.div_ceil(depth * n * ROW_BYTES).min(stages),
            _ => stages,
        };
        Self { m, n, variant, pairing, depth, stages, w_in_flight }
    }

    pub fn candidates(problem: Problem) -> impl Iterator<Item = Self> {
        let fewest = problem.m.div_ceil(TILE_ROWS_MAX);
        let cuts = (problem.m > 16 && problem.m <= 512).then_some(2 * fewest);
        [fewest].into_iter().chain(cuts).flat_map(move |cuts| {
            let rows = problem.m.div_ceil(cuts);
            let sharing_w = (fewest == 2 && cuts == 2).then_some(Pairing::SharingW);
            Variant::with_rows(problem.format.input(), rows).flat_map(move |variant| {
                let pairs = [Pairing::SharingX].into_iter().chain(sharing_w);
                let pairs = pairs.filter(move |_| !variant.always_swaps());
                [Pairing::Lone].into_iter().chain(pairs).map(move |pairing| {
                    let (x_sharers, _) = pairing.sharers();
                    let m = rows.next_multiple_of(8 * x_sharers);
                    Self::new(m, variant, pairing, problem.k_words())
                })
            })
        })
    }

    pub fn best(problem: Problem, Card { multiprocessors, has_fast_memory }: Card) -> Self {
        let tile = Self::cheapest(Self::candidates(problem), problem, multiprocessors);
        let better = match has_fast_memory && tile.variant.operand == Operand::Bf16 {
            true => tile.beside_attention(problem, multiprocessors),
            false => tile.halved(problem),
        };
        better.unwrap_or(tile).fitted(problem, multiprocessors)
    }

    /// Memory idles while the last tile is activated, so a narrower one is worth more waves. That ends
    /// where the time goes to the chains of sums, of which each wave has its own, as with fast memory.
    fn halved(self, problem: Problem) -> Option<Self> {
        let halves = problem.output == Output::Activated
            && self.m <= FEW_ROWS_MAX
            && self.n >= 64
            && !self.variant.in_blocks();
        let half = Variant::with_rows(self.variant.operand, self.m).find(|x| 2 * x.width == self.n);
        half.filter(|_| halves).map(|half| Self::new(self.m, half, self.pairing, problem.k_words()))
    }

    /// A short square matmul is attention's output. A block that has to wait for one of attention's to
    /// end sets its time, so fewer and wider tiles are better, with their whole rings in flight.
    fn beside_attention(self, problem: Problem, multiprocessors: usize) -> Option<Self> {
        let room = multiprocessors.saturating_sub(ATTENTION_BLOCKS);
        let is_crowded = problem.n == problem.k
            && 2 * problem.n * problem.k <= SHORT_WEIGHTS_MAX
            && problem.m <= WARPGROUP_ROWS
            && self.count(problem) > room
            && !self.starts_gently(problem);
        let wider = Self::candidates(problem).filter(|x| x.n > self.n && x.m == self.m);
        let tile = is_crowded.then(|| Self::cheapest(wider, problem, multiprocessors))?;
        Some(Self { w_in_flight: tile.stages, ..tile })
    }

    /// With no more stages than a block fills, so that other kernels can start beside it.
    fn fitted(self, problem: Problem, multiprocessors: usize) -> Self {
        let filled = self.count(problem).div_ceil(multiprocessors) * self.stages_of(problem);
        let is_short = self.variant.always_swaps() && problem.n * problem.k <= SHORT_WEIGHTS_MAX;
        let room = if is_short { SHORT_RING_BYTES / self.stage_bytes() } else { self.stages };
        let stages = self.stages.min(room).min(filled.max(STAGES_MIN));
        Self { stages, w_in_flight: self.w_in_flight.min(stages), ..self }
    }

    /// For the experts' matmuls, whose rows are cut into tiles of `m` already.
    pub fn best_with_rows(m: usize, problem: Problem, multiprocessors: usize) -> Self {
        let pairing = if m > WARPGROUP_ROWS { Pairing::SharingX } else { Pairing::Lone };
        let variants = || Variant::with_rows(problem.format.input(), m);
        let tiles = || variants().map(|variant| Self::new(m, variant, pairing, problem.k_words()));
        // With few rows the weights' bytes are the bound. A tile that overhangs its expert reads the
        // next one's for nothing, and wide tiles leave the last wave uneven.
        let streams_well = |x: &Self| problem.n.is_multiple_of(x.n) && (64..=8 * m).contains(&x.n);
        let tile = match tiles().rfind(streams_well) {
            Some(tile) if m <= WARPGROUP_ROWS => tile,
            _ => Self::cheapest(tiles(), problem, multiprocessors),
        };
        tile.fitted(problem, multiprocessors)
    }

    fn cheapest(
        tiles: impl Iterator<Item = Self>,
        problem: Problem,
        multiprocessors: usize,
    ) -> Self {
        let cost = |tile: &Self| tile.cycles(problem, multiprocessors);
        tiles.min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("there are widths")
    }

    /// An estimate of the cycles that the matmul takes for each 16 columns of k.
    pub fn cycles(self, problem: Problem, multiprocessors: usize) -> f64 {
        let (m, n) = (self.m as f64, self.n as f64);
        let waves = self.count(problem).div_ceil(multiprocessors) as f64;
        let tensor_cores = match self.variant.always_swaps() {
            true => 28.0 + m / 2.0,
            false => self.warpgroups() as f64 * (n / 2.0).max(16.0 + n / 4.0),
        };
        let (x_sharers, w_sharers) = self.pairing.sharers();
        let from_l2 = 32.0 * (m / x_sharers as f64 + n / w_sharers as f64) / 20.0;
        let pairing = if self.pairing == Pairing::Lone { 0.0 } else { 3.0 };
        waves * (tensor_cores.max(from_l2) + pairing + 0.5)
    }

    /// A matmul that narrows its rows waits for attention, whose loads a deep queue of weights would
    /// slow. If the ring holds all of a tile's weights, they have time to come a stage at a time.
    pub fn starts_gently(self, problem: Problem) -> bool {
        problem.n <= problem.k && self.stages_of(problem) <= self.stages && self.m <= FEW_ROWS_MAX
    }

    /// Whether each block can turn the `rows` of its tiles into FP8 itself, straight into its ring.
    pub fn can_quantize(self, rows: usize, problem: Problem, multiprocessors: usize) -> bool {
        match self.variant.operand {
            Operand::Bf16 => false,
            // The scale depends on the whole row, so that must be done at once.
            Operand::Fp8Rows => {
                problem.m == 1
                    && self.pairing == Pairing::Lone
                    && self.count(problem) <= multiprocessors
                    && self.stages_of(problem) <= self.stages.min(QUANTIZED_STAGES_MAX)
            }
            Operand::Fp8Blocks => rows == 1,
        }
    }

    /// Whether the tensor cores take w as their rows, which shortens a small matmul.
    pub fn swaps_operands(self) -> bool {
        self.variant.swapped_rows.is_some_and(|rows| self.m <= rows)
            && self.pairing == Pairing::Lone
    }

    /// How many times a tile fills a stage.
    fn stages_of(self, problem: Problem) -> usize {
        problem.k_words().div_ceil(self.depth * BOX_K)
    }

    /// The warpgroups that multiply, and the warps that copy.
    pub fn threads(self) -> usize {
        let copying_warps = match (self.variant.operand, self.variant.swapped_rows) {
            (Operand::Fp8Blocks, Some(8)) => 8,
            (Operand::Fp8Blocks, _) => 4,
            _ => 2,
        };
        128 * self.warpgroups() + 32 * copying_warps
    }

    fn warpgroups(self) -> usize {
        self.m.div_ceil(WARPGROUP_ROWS)
    }

    pub fn blocks_per_cluster(self) -> usize {
        1 + usize::from(self.pairing != Pairing::Lone)
    }

    fn count(self, problem: Problem) -> usize {
        let (x_sharers, _) = self.pairing.sharers();
        problem.m.div_ceil(self.m) * problem.n.div_ceil(self.n).next_multiple_of(x_sharers)
    }

    /// The fewest blocks that need no more waves than the whole GPU does, so that all end together.
    pub fn blocks(self, problem: Problem, multiprocessors: usize) -> usize {
        let cluster = self.blocks_per_cluster();
        let clusters = self.count(problem) / cluster;
        clusters.div_ceil(clusters.div_ceil(multiprocessors / cluster)) * cluster
    }

    /// The stages, room to align them, and room for the tensor cores to read past a short operand.
    pub fn shared_bytes(self) -> usize {
        let past_x =
            (self.warpgroups() * WARPGROUP_ROWS - self.m).saturating_sub(self.depth * self.n);
        let past_w = if self.swaps_operands() { WARPGROUP_ROWS - self.n } else { 0 };
        let overrun = past_x.max(past_w);
        1024 + self.stages * self.stage_bytes() + overrun * ROW_BYTES
    }

    fn stage_bytes(self) -> usize {
        self.depth * (self.m + self.n) * ROW_BYTES + self.variant.stage_scale_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Format, *};

    const H100: Card = Card { multiprocessors: 132, has_fast_memory: false };
    const H200: Card = Card { has_fast_memory: true, ..H100 };

    #[test]
    fn faster_memory_takes_wider_tiles() {
        let widths = |m, n, k, output| {
            let problem = Problem { m, n, k, output, format: Format::BF16 };
            [H100, H200].map(|card| Tile::best(problem, card).n)
        };
        for rows in [1, 8, 32] {
            assert_eq!(widths(rows, 4096, 4096, Output::Bf16), [32, 48]);
            assert_eq!(widths(rows, 28672, 4096, Output::Activated), [112, 224]);
            assert_eq!(widths(rows, 4096, 14336, Output::Bf16), [32, 32]);
            assert_eq!(widths(rows, 8192, 8192, Output::Bf16), [64, 64]);
        }
    }

    #[test]
    fn every_tile_fits_in_shared_memory() {
        const STATIC_BYTES: usize = 1024;
        for operand in [Operand::Bf16, Operand::Fp8Rows, Operand::Fp8Blocks] {
            for m in 1..=512 {
                let format = Format::Plain(operand);
                let problem = Problem { m, n: 4096, k: 4096, output: Output::Bf16, format };
                for tile in Tile::candidates(problem) {
                    assert!(tile.shared_bytes() + STATIC_BYTES <= 227 << 10, "{tile:?}");
                }
            }
        }
    }

    #[test]
    fn only_a_pair_that_covers_all_rows_shares_its_weights() {
        let problem =
            |m| Problem { m, n: 28672, k: 4096, output: Output::Bf16, format: Format::BF16 };
        for m in 1..=1024 {
            for tile in Tile::candidates(problem(m)).filter(|t| t.pairing == Pairing::SharingW) {
                assert_eq!(m.div_ceil(tile.m), 2, "{m} rows, {tile:?}");
            }
        }
        assert_eq!(Tile::best(problem(256), H100).pairing, Pairing::SharingW);
    }
}
