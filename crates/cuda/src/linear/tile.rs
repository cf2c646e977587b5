//! Chooses how `gemm.cu` cuts a matmul. No choice changes a bit of the result.

use super::{Operand, Output, Problem, problem::TILE_ROWS_MAX};
pub use crate::runtime::kernels::gemm::Pairing;
use crate::runtime::kernels::hopper::TensorMap;

const TILE_WIDTHS: [usize; 10] = [16, 32, 48, 64, 96, 112, 128, 192, 224, 256];
pub const BOX_K: usize = TensorMap::BOX_K;
const ROW_BYTES: usize = 2 * BOX_K;
const WARPGROUP_ROWS: usize = 64;
/// The rows of a tile whose operands can change places.
pub const SWAPPED_ROWS: usize = 8;
const STAGES_MAX: usize = 32;
const QUANTIZED_STAGES_MAX: usize = 8;
/// Up to here, the tensor cores have time to spare.
const FEW_ROWS_MAX: usize = 32;

/// Nearly all of a multiprocessor's. With half, two matmuls could overlap, but the blocks of one
/// then double up on the multiprocessors that come free first, which is slower.
const RING_BYTES: usize = 216 << 10;
const STAGE_BYTES_MAX: usize = 40 << 10;
/// Enough to keep the memory busy.
const W_BYTES_IN_FLIGHT: usize = 64 << 10;

/// Those that the kernel is compiled for. With scales in blocks, a thread holds two sets of sums.
pub fn widths(operand: Operand) -> impl DoubleEndedIterator<Item = usize> {
    TILE_WIDTHS.into_iter().filter(move |&width| operand != Operand::Fp8Blocks || width <= 128)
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
    pub pairing: Pairing,
    /// Boxes along k in one stage.
    pub depth: usize,
    pub stages: usize,
    /// Stages of w that may be on their way at once.
    pub w_in_flight: usize,
}

impl Tile {
    pub fn new(m: usize, n: usize, pairing: Pairing, k: usize) -> Self {
        let box_bytes = (m + n) * ROW_BYTES;
        let depth = 1 << (STAGE_BYTES_MAX / box_bytes).clamp(1, 8).min(k.div_ceil(BOX_K)).ilog2();
        let stages = (RING_BYTES / (depth * box_bytes)).min(STAGES_MAX);
        let w_in_flight = match m {
            ..=WARPGROUP_ROWS => W_BYTES_IN_FLIGHT.div_ceil(depth * n * ROW_BYTES).min(stages),
            _ => stages,
        };
        Self { m, n, pairing, depth, stages, w_in_flight }
    }

    pub fn candidates(problem: Problem) -> impl Iterator<Item = Self> {
        let fewest = problem.m.div_ceil(TILE_ROWS_MAX);
        let cuts = (problem.m > 16 && problem.m <= 512).then_some(2 * fewest);
        let shapes = [fewest]
            .into_iter()
            .chain(cuts)
            .flat_map(move |cuts| widths(problem.format.input()).map(move |n| (cuts, n)));
        shapes.flat_map(move |(cuts, n)| {
            let sharing_w = (fewest == 2 && cuts == 2).then_some(Pairing::SharingW);
            [Pairing::Lone, Pairing::SharingX].into_iter().chain(sharing_w).map(move |pairing| {
                let (x_sharers, _) = pairing.sharers();
                let m = problem.m.div_ceil(cuts).next_multiple_of(8 * x_sharers);
                Self::new(m, n, pairing, problem.k_words())
            })
        })
    }

    pub fn best(problem: Problem, multiprocessors: usize) -> Self {
        let tile = Self::cheapest(Self::candidates(problem), problem, multiprocessors);
        // Memory idles while the last tile is activated, so a narrower one is worth more waves. That
        // ends where the time goes to the chains of sums, of which each wave has its own.
        let halves = problem.output == Output::Activated
            && tile.m <= FEW_ROWS_MAX
            && tile.n >= 64
            && TILE_WIDTHS.contains(&(tile.n / 2));
        if halves { Self::new(tile.m, tile.n / 2, tile.pairing, problem.k_words()) } else { tile }
    }

    /// For the experts' matmuls, whose rows are cut into tiles of `m` already.
    pub fn best_with_rows(m: usize, problem: Problem, multiprocessors: usize) -> Self {
        let pairing = if m > WARPGROUP_ROWS { Pairing::SharingX } else { Pairing::Lone };
        let tile = |n| Self::new(m, n, pairing, problem.k_words());
        // With few rows the weights' bytes are the bound. A tile that overhangs its expert reads the
        // next one's for nothing, and wide tiles leave the last wave uneven.
        let streams_well = |&n: &usize| problem.n.is_multiple_of(n) && (64..=8 * m).contains(&n);
        let widths = || widths(problem.format.input());
        match widths().rfind(streams_well) {
            Some(n) if m <= WARPGROUP_ROWS => tile(n),
            _ => Self::cheapest(widths().map(tile), problem, multiprocessors),
        }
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
        let tensor_cores = self.warpgroups() as f64 * (n / 2.0).max(16.0 + n / 4.0);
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

    /// Whether each block can turn x into FP8 itself, once, straight into its ring.
    pub fn can_quantize(self, problem: Problem, multiprocessors: usize) -> bool {
        problem.m == 1
            && problem.format.input() == Operand::Fp8Rows
            && self.pairing == Pairing::Lone
            && self.count(problem) <= multiprocessors
            && self.stages_of(problem) <= self.stages.min(QUANTIZED_STAGES_MAX)
    }

    /// Whether the tensor cores can take w as their rows, which shortens a small matmul in bf16.
    pub fn can_swap_operands(self) -> bool {
        self.m == SWAPPED_ROWS && self.n <= WARPGROUP_ROWS && self.pairing == Pairing::Lone
    }

    /// How many times a tile fills a stage.
    fn stages_of(self, problem: Problem) -> usize {
        problem.k_words().div_ceil(self.depth * BOX_K)
    }

    pub fn warpgroups(self) -> usize {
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
        let past_w = if self.can_swap_operands() { WARPGROUP_ROWS - self.n } else { 0 };
        let overrun = past_x.max(past_w);
        1024 + (self.stages * self.depth * (self.m + self.n) + overrun) * ROW_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Format, *};

    #[test]
    fn only_a_pair_that_covers_all_rows_shares_its_weights() {
        let problem =
            |m| Problem { m, n: 28672, k: 4096, output: Output::Bf16, format: Format::BF16 };
        for m in 1..=1024 {
            for tile in Tile::candidates(problem(m)).filter(|t| t.pairing == Pairing::SharingW) {
                assert_eq!(m.div_ceil(tile.m), 2, "{m} rows, {tile:?}");
            }
        }
        assert_eq!(Tile::best(problem(256), 132).pairing, Pairing::SharingW);
    }
}
