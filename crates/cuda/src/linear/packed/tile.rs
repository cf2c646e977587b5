//! Chooses how a matmul with packed weights is cut. No choice of tile changes a bit of the result.

use std::ops::RangeInclusive;

use crate::{
    linear::{
        Packing, Problem,
        format::{Code, PANEL_ROWS},
    },
    runtime::KernelSet,
};

/// Rows of x, and the numbers of panels that are worth having with them and whose sums fit in registers.
type Shapes = (usize, RangeInclusive<usize>);
const HOPPER: &[Shapes] =
    &[(8, 1..=4), (16, 1..=4), (32, 1..=4), (48, 1..=3), (64, 1..=4), (88, 2..=3), (128, 2..=3)];
const PORTABLE: &[Shapes] = &[(8, 1..=1), (32, 1..=1), (64, 2..=2)];

/// Nearly all of a multiprocessor's shared memory.
const RING_BYTES: usize = 224 << 10;
const STAGE_BYTES_MAX: usize = 56 << 10;
const STAGE_COLUMNS: RangeInclusive<usize> = 128..=1024;
/// Enough to keep the memory busy.
const EARLY_BYTES: usize = 64 << 10;
/// What one multiprocessor gets from L2 in a cycle.
const L2_BYTES: f64 = 36.0;
/// What handing sums from block to block costs, and how much more for each row of x.
const CARRY_CYCLES: (f64, f64) = (3000.0, 20.0);

/// How many parts of k Hopper's kernel sums apart. A long k comes with few outputs, which would leave
/// most multiprocessors waiting for the others' long sums. This decides bits, so it follows from k alone.
pub fn segments(k: usize) -> usize {
    if k >= 8192 { 3 } else { 1 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Rows of x.
    pub m: usize,
    pub panels: usize,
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
        let shapes = if kernel_set == KernelSet::Hopper { HOPPER } else { PORTABLE };
        shapes.iter().cloned().flat_map(|(m, counts)| counts.map(move |panels| Self { m, panels }))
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

    pub fn count(self, problem: Problem) -> usize {
        problem.m.div_ceil(self.m) * problem.n.div_ceil(self.panels * PANEL_ROWS)
    }

    /// An estimate of the time that the whole matmul takes.
    pub fn cycles(self, packing: Packing, problem: Problem, sms: usize) -> f64 {
        let (count, each) = (self.count(problem) as f64, self.tile_cycles(packing, problem));
        let (sms, segments) = (sms as f64, segments(problem.k) as f64);
        // No block's share is less than a segment.
        let (waves, last_wave) = ((count / sms).floor(), (count / sms).fract());
        let shared = if segments > 1.0 {
            waves + last_wave.max(1.0 / segments)
        } else {
            (count / sms).max(1.0)
        };
        ((count / sms).ceil() * each).min(shared * each + self.carry_cycles())
    }

    /// The most blocks that the last wave may leave idle before dealing out its chunks is quicker.
    pub fn idle_blocks_max(self, packing: Packing, problem: Problem, sms: usize) -> usize {
        (sms as f64 * self.carry_cycles() / self.tile_cycles(packing, problem)) as usize
    }

    fn carry_cycles(self) -> f64 {
        CARRY_CYCLES.0 + CARRY_CYCLES.1 * self.m as f64
    }

    /// The figures are for each 16 columns of k, and are fitted to `gpu-bench packed`.
    fn tile_cycles(self, packing: Packing, problem: Problem) -> f64 {
        let (m, panels) = (self.m as f64, self.panels as f64);
        let widening = match packing.code {
            Code::Int4 | Code::Int8 if !packing.has_zero_points => 18.0,
            _ => 23.0,
        };
        // The fewer the warpgroups, the longer they leave the tensor cores idle.
        let multiplying = panels * (m / 2.0).max(widening + m / 5.0) + 14.0 / panels;
        let w_bytes = (16 * packing.chunk_bytes() / packing.chunk_k()) as f64;
        let loading = (32.0 * m + panels * w_bytes) / L2_BYTES;
        // Large matmuls are bound by the card's power, which widening and loading take too.
        let power = 0.35 * panels * widening + 0.2 * loading;
        let storing = 10.0 * m * panels;
        (problem.k / 16) as f64 * (multiplying.max(loading) + power) + storing
    }

    pub fn stages(self, packing: Packing) -> Stages {
        let (k, w_bytes) = (packing.chunk_k(), self.panels * packing.chunk_bytes());
        let (chunk_bytes, unit) = (2 * self.m * k + w_bytes, STAGE_COLUMNS.start() / k);
        let depth =
            (STAGE_BYTES_MAX / chunk_bytes / unit * unit).clamp(unit, STAGE_COLUMNS.end() / k);
        let bytes = (depth * chunk_bytes).next_multiple_of(1024);
        let count = (RING_BYTES / bytes).clamp(2, 32);
        Stages { depth, bytes, count, early: EARLY_BYTES.div_ceil(depth * w_bytes).min(count) }
    }
}
