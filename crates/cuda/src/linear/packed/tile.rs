//! Chooses how a matmul with packed weights is cut. No choice changes a bit of the result.

use crate::{
    linear::{
        Packing, Problem,
        format::{Code, PANEL_ROWS},
    },
    runtime::KernelSet,
};

/// Rows of x, strips of a warp, and the numbers of warpgroups that have the registers for them.
const HOPPER: [(usize, usize, &[usize]); 12] = [
    (8, 1, &[1, 2, 3, 4]),
    (16, 1, &[1, 2, 3, 4]),
    (24, 1, &[1, 2, 3, 4]),
    (32, 1, &[1, 2, 3, 4]),
    (48, 1, &[1, 2, 3, 4]),
    (64, 1, &[1, 2, 3, 4]),
    (88, 1, &[2, 3]),
    (128, 1, &[1, 2, 3]),
    (96, 2, &[2]),
    (128, 2, &[2]),
    (192, 1, &[2]),
    (256, 1, &[2]),
];
const PORTABLE: [(usize, usize, &[usize]); 3] = [(8, 1, &[1]), (32, 1, &[1]), (64, 2, &[1])];

/// Nearly all of a multiprocessor's shared memory.
const RING_BYTES: usize = 224 << 10;
const STAGE_BYTES_MAX: usize = 28 << 10;
const STAGES_MAX: usize = 32;
/// Enough to keep the memory busy.
const EARLY_BYTES: usize = 64 << 10;
/// What one multiprocessor gets from L2 in a cycle.
const L2_BYTES: f64 = 40.0;
/// What handing sums from block to block costs, and how much more for each of a thread's sums.
const CARRY_CYCLES: (f64, f64) = (3000.0, 40.0);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Rows of x.
    pub m: usize,
    /// Strips of 16 rows of w that one warp multiplies.
    pub strips: usize,
    pub warpgroups: usize,
    /// The most that its kernel is compiled for.
    pub warpgroups_max: usize,
}

/// How a block's shared memory is used on Hopper.
pub struct Stages {
    /// Chunks in one stage.
    pub depth: usize,
    pub bytes: usize,
    pub count: usize,
    /// Those whose weights are asked for before the kernel before has ended.
    pub early: usize,
}

impl Tile {
    pub fn all(kernel_set: KernelSet) -> impl Iterator<Item = Self> {
        let shapes = if kernel_set == KernelSet::Hopper { &HOPPER[..] } else { &PORTABLE };
        shapes.iter().flat_map(|&(m, strips, counts)| {
            let warpgroups_max = counts[counts.len() - 1];
            counts.iter().map(move |&warpgroups| Self { m, strips, warpgroups, warpgroups_max })
        })
    }

    pub fn best(kernel_set: KernelSet, packing: Packing, problem: Problem, sms: usize) -> Self {
        Self::cheapest(Self::all(kernel_set), packing, problem, sms)
    }

    pub fn cheapest(
        tiles: impl Iterator<Item = Self>,
        packing: Packing,
        problem: Problem,
        sms: usize,
    ) -> Self {
        let costed = tiles.map(|tile| (tile.cycles(packing, problem, sms), tile));
        costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are tiles").1
    }

    pub fn panels(self) -> usize {
        self.strips * self.warpgroups
    }

    pub fn count(self, problem: Problem) -> usize {
        problem.m.div_ceil(self.m) * problem.n.div_ceil(self.panels() * PANEL_ROWS)
    }

    /// An estimate of the time that the whole matmul takes.
    pub fn cycles(self, packing: Packing, problem: Problem, sms: usize) -> f64 {
        let (count, each) = (self.count(problem), self.tile_cycles(packing, problem));
        let in_waves = count.div_ceil(sms) as f64 * each;
        let dealt = count as f64 / sms as f64 * each + self.carry_cycles();
        if count > sms { in_waves.min(dealt) } else { in_waves }
    }

    /// The most blocks that the last wave may leave idle before dealing out its chunks is quicker.
    pub fn idle_blocks_max(self, packing: Packing, problem: Problem, sms: usize) -> usize {
        (sms as f64 * self.carry_cycles() / self.tile_cycles(packing, problem)) as usize
    }

    fn carry_cycles(self) -> f64 {
        CARRY_CYCLES.0 + CARRY_CYCLES.1 * (self.m * self.strips / 2) as f64
    }

    fn tile_cycles(self, packing: Packing, problem: Problem) -> f64 {
        let (m, panels) = (self.m as f64, self.panels() as f64);
        let widening = match packing.code {
            Code::Int4 | Code::Int8 if !packing.has_zero_points => 16.0,
            _ => 21.0,
        };
        // A lone warpgroup has no other to fill its gaps.
        let gaps = if self.warpgroups == 1 { 8.0 } else { 0.0 };
        let multiplying = panels * (m / 2.0).max(widening) + gaps;
        let w_bytes = (16 * packing.chunk_bytes() / packing.chunk_k()) as f64;
        let loading = (32.0 * m + panels * w_bytes) / L2_BYTES;
        let storing = 10.0 * m * panels;
        (problem.k / 16) as f64 * (multiplying.max(loading) + 0.1 * loading) + storing
    }

    /// With this many sums, `packed_hopper.cu` shifts registers from a whole copying warpgroup.
    fn is_large(self) -> bool {
        self.m * self.strips > 128
    }

    pub fn threads(self, warpgroups: usize) -> usize {
        128 * warpgroups + if self.is_large() { 128 } else { 32 }
    }

    pub fn stages(self, packing: Packing, k: usize) -> Stages {
        let w_bytes = self.panels() * packing.chunk_bytes();
        let chunk_bytes = 2 * self.m * packing.chunk_k() + w_bytes;
        let depth = (STAGE_BYTES_MAX / chunk_bytes).clamp(1, k / packing.chunk_k());
        let bytes = (depth * chunk_bytes).next_multiple_of(1024);
        let count = (RING_BYTES / bytes).min(STAGES_MAX);
        Stages { depth, bytes, count, early: EARLY_BYTES.div_ceil(depth * w_bytes).min(count) }
    }
}
