//! Matmuls in which each group of rows has its own expert's weights. Only the device knows the
//! groups, so a launch is shaped for the ones that even routing would give.

use std::collections::HashSet;

use super::{
    Format, Operand, Operands, Output, Problem, Use,
    packed::{self, Packed},
    problem::TILE_ROWS_MAX,
    tile::{Tile, Variant},
    tiled::Tiled,
};
use crate::{
    error::Result,
    runtime::{Kernel, KernelSet, Launch, Loader, Source, Stream, kernels::grouped_portable},
};

pub const GROUP_ROWS_MIN: usize = 8;
const PORTABLE_GROUP_ROWS: usize = 32;

/// How one step's rows are expected to fall.
#[derive(Clone, Copy)]
pub struct Grouping {
    /// The most rows in one group.
    pub rows: usize,
    tokens: usize,
    expected_groups: usize,
}

impl Grouping {
    /// For `tokens` that each choose an expert with this `chance`, of which `experts` are here.
    pub fn new(
        kernel_set: KernelSet,
        format: Format,
        tokens: usize,
        chance: f64,
        experts: usize,
    ) -> Self {
        let each = tokens as f64 * chance;
        // Twice the mean spares most experts a second pass over their weights. Packed weights come so
        // fast that multiplying rows which are not there would cost more.
        let roomy = match format {
            Format::Plain(_) => 2 * each as usize + GROUP_ROWS_MIN,
            Format::Packed(_) => (1.5 * each) as usize + GROUP_ROWS_MIN / 2,
        };
        let rows = match kernel_set {
            KernelSet::Hopper => {
                tokens.min(roomy).next_power_of_two().clamp(GROUP_ROWS_MIN, TILE_ROWS_MAX)
            }
            KernelSet::Portable => PORTABLE_GROUP_ROWS,
        };
        let used = 1.0 - (1.0 - chance).powi(tokens as i32);
        let expected_groups =
            (experts as f64 * used * (each / rows as f64).ceil()).round() as usize;
        Self { rows, tokens, expected_groups: expected_groups.max(1) }
    }

    /// Whether the matmul can turn its rows into FP8 itself. A token has at most one in each group.
    pub fn can_quantize(self, problem: Problem, multiprocessors: usize) -> bool {
        problem.format.input() == Operand::Fp8Blocks
            && self.tile(problem, multiprocessors).can_quantize(
                self.tokens,
                problem,
                multiprocessors,
            )
    }

    fn expected(self, problem: Problem) -> Problem {
        Problem { m: self.rows * self.expected_groups, ..problem }
    }

    fn tile(self, problem: Problem, multiprocessors: usize) -> Tile {
        Tile::best_with_rows(self.rows, self.expected(problem), multiprocessors)
    }
}

pub struct Grouped {
    kernel_set: KernelSet,
    tiled: Tiled,
    packed: Packed,
    /// For bf16 without Hopper's kernels.
    portable: Option<Kernel>,
}

impl Grouped {
    /// Asks for every kernel that the `uses` in groups may come to need.
    pub fn new(loader: &Loader, uses: &[Use]) -> Result<Self> {
        let (kernel_set, (mut tiled, mut packed, mut portable)) =
            (loader.kernel_set, <(Tiled, Packed, _)>::default());
        let grouped = uses.iter().filter(|usage| usage.is_grouped);
        for (format, k) in grouped.map(|usage| (usage.w.format, usage.w.k)).collect::<HashSet<_>>()
        {
            match (format, kernel_set) {
                (Format::Packed(packing), _) => packed::Tile::all(kernel_set)
                    .filter(|tile| tile.m.is_power_of_two() && tile.m <= TILE_ROWS_MAX)
                    .try_for_each(|tile| packed.request(loader, packing, k, tile))?,
                (Format::Plain(operand), KernelSet::Hopper) => {
                    Variant::all(operand).for_each(|variant| tiled.request(loader, variant));
                }
                (Format::Plain(_), KernelSet::Portable) => {
                    portable = Some(loader.ordered(Source::new(grouped_portable::FILE)));
                }
            }
        }
        Ok(Self { kernel_set, tiled, packed, portable })
    }

    pub fn run(
        &self,
        stream: &Stream,
        problem: Problem,
        grouping: Grouping,
        at: Operands,
    ) -> Result<()> {
        let (sms, groups) = (stream.gpu().multiprocessors, at.groups.expect("rows are in groups"));
        match (problem.format, &self.portable) {
            (Format::Packed(packing), _) => {
                let tiles = packed::Tile::all(self.kernel_set).filter(|x| x.m == grouping.rows);
                let tile = packed::Tile::cheapest(tiles, packing, grouping.expected(problem), sms);
                self.packed.run(stream, problem, tile, at)
            }
            (Format::Plain(_), None) => {
                self.tiled.run(stream, problem, grouping.tile(problem, sms), at)
            }
            (Format::Plain(_), Some(kernel)) => {
                let args = grouped_portable::Args {
                    x: at.x,
                    w: at.w,
                    bias: groups.bias,
                    out: at.out,
                    groups: groups.list,
                    n: problem.n as u32,
                    k: problem.k as u32,
                    activation: at.activation,
                    activates: problem.output == Output::Activated,
                    x_is_one_row: groups.x_is_one_row,
                };
                kernel.launch(stream, Launch::new(4 * sms, 128), &args)
            }
        }
    }
}
