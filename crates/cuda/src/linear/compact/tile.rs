//! Chooses how `gemm_compact.cu` cuts a matmul. No choice changes a bit of the result.

use super::{PIECE_BYTES, PIECE_K, STRIP_ROWS};
use crate::{
    linear::{Problem, tile::ATTENTION_BLOCKS},
    runtime::Launch,
};

/// With more, reading x from shared memory takes longer than the smaller weights save.
const ROWS_MAX: usize = 32;
/// The same for a wide tile, in which a warp reads x once for two strips.
const WIDE_ROWS_MAX: usize = 64;
const WIDE_STRIPS_MIN: usize = 8;
const STRIPS_MAX: usize = 14;
/// From here on, blocks share their copies of x.
const PAIRED_ROWS_MIN: usize = 16;

const RING_BYTES: usize = 220 << 10;
const STAGES_MAX: usize = 32;
/// A lone warp loses about 250 cycles at each stage, so narrow tiles have long ones.
const W_STAGE_BYTES_MAX: usize = 40 << 10;
const DEPTH_MAX: usize = 4;
/// Enough to keep the memory busy. More is slower.
const W_BYTES_IN_FLIGHT: usize = 72 << 10;
const EARLY_BYTES_IN_FLIGHT: usize = 50 << 10;

/// One build of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub rows: usize,
    pub warp_strips: usize,
    /// Pieces of each strip in one stage.
    pub depth: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub variant: Variant,
    pub strips: usize,
    pub stages: usize,
    /// Stages of w that may be on their way at once.
    pub w_in_flight: usize,
    /// The same until x comes.
    pub early_in_flight: usize,
    pub blocks_per_cluster: usize,
}

impl Tile {
    fn new(rows: usize, strips: usize, warp_strips: usize) -> Self {
        let depth_max = DEPTH_MAX / warp_strips;
        let depth = 1 << (W_STAGE_BYTES_MAX / (strips * PIECE_BYTES)).clamp(1, depth_max).ilog2();
        let (variant, w_bytes) =
            (Variant { rows, warp_strips, depth }, depth * strips * PIECE_BYTES);
        let stages = (RING_BYTES / stage_bytes(variant, strips)).min(STAGES_MAX);
        let w_in_flight = ((W_BYTES_IN_FLIGHT + w_bytes / 2) / w_bytes).min(stages);
        Self {
            variant,
            strips,
            stages,
            w_in_flight,
            early_in_flight: (EARLY_BYTES_IN_FLIGHT / w_bytes).min(w_in_flight),
            blocks_per_cluster: if rows >= PAIRED_ROWS_MIN { 2 } else { 1 },
        }
    }

    pub fn candidates(Problem { m, .. }: Problem) -> impl Iterator<Item = Self> {
        let warp_strips = if m > ROWS_MAX { 2 } else { 1 };
        let sizes = (warp_strips..=STRIPS_MAX).step_by(warp_strips);
        sizes.filter(move |_| m <= WIDE_ROWS_MAX).map(move |size| Self::new(m, size, warp_strips))
    }

    /// `None` if the matmul would gain nothing from a copy.
    pub fn best(problem: Problem, multiprocessors: usize) -> Option<Self> {
        let Problem { m, n, k, .. } = problem;
        // A square matmul is attention's output, and none of its blocks should wait for attention's to end.
        let room = multiprocessors.saturating_sub(if n == k { ATTENTION_BLOCKS } else { 0 }).max(1);
        // Each wave costs about as much as half a strip more.
        let cost = |tile: &Self| tile.count(problem).div_ceil(room) * (2 * tile.strips + 1);
        let tile = Self::candidates(problem).min_by_key(cost)?;
        (m <= ROWS_MAX || tile.strips >= WIDE_STRIPS_MIN).then_some(tile)
    }

    pub fn count(self, problem: Problem) -> usize {
        problem.n.div_ceil(self.strips * STRIP_ROWS).next_multiple_of(self.blocks_per_cluster)
    }

    pub fn stage_bytes(self) -> usize {
        stage_bytes(self.variant, self.strips)
    }

    /// With the fewest blocks that need no more waves than the whole GPU does, so that all end together.
    pub fn launch(self, problem: Problem, multiprocessors: usize) -> Launch {
        let Self { blocks_per_cluster, .. } = self;
        let clusters = self.count(problem) / blocks_per_cluster;
        let waves = clusters.div_ceil(multiprocessors / blocks_per_cluster);
        Launch {
            blocks: clusters.div_ceil(waves) * blocks_per_cluster,
            threads: 32 * (self.strips / self.variant.warp_strips + 2),
            shared_bytes: 1024 + self.stages * self.stage_bytes(),
            blocks_per_cluster,
        }
    }
}

/// In whole atoms.
fn stage_bytes(Variant { rows, depth, .. }: Variant, strips: usize) -> usize {
    (depth * (2 * rows * PIECE_K + strips * PIECE_BYTES)).next_multiple_of(1024)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linear::{Format, Output};

    fn problem(m: usize, n: usize, k: usize) -> Problem {
        Problem { m, n, k, output: Output::Bf16, format: Format::BF16 }
    }

    #[test]
    fn only_a_wide_matrix_reads_its_copy_for_over_32_rows() {
        let shapes = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)];
        let strips = |m| shapes.map(|(n, k)| Tile::best(problem(m, n, k), 132).map(|x| x.strips));
        assert_eq!(strips(1), [3, 3, 14, 2].map(Some));
        assert_eq!(strips(32), strips(1));
        assert_eq!(strips(64), [None, None, Some(14), None]);
        assert_eq!(strips(80), [None; 4]);
    }

    #[test]
    fn every_tile_has_a_ring_that_keeps_moving() {
        for tile in (1..=WIDE_ROWS_MAX).flat_map(|m| Tile::candidates(problem(m, 4096, 4096))) {
            assert!(tile.stages >= 3 && tile.w_in_flight >= 2, "{tile:?}");
            assert!((1..=tile.w_in_flight).contains(&tile.early_in_flight), "{tile:?}");
        }
    }
}
