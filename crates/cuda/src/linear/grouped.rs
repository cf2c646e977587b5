//! Matmuls in which each group of rows has its own expert's weights. Only the device knows the
//! groups, so a launch is shaped for the ones that even routing would give.

use super::{
    Operands, Problem,
    tile::{TILE_ROWS_MAX, Tile},
    tiled::{Groups, Input, Tiled},
};
use crate::{
    error::Result,
    runtime::{
        Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{activation::Activation, grouped_portable},
    },
};

pub const GROUP_ROWS_MIN: usize = 8;
const PORTABLE_GROUP_ROWS: usize = 32;

/// How one step's rows are expected to fall.
#[derive(Clone, Copy)]
pub struct Grouping {
    /// The most rows in one group.
    pub rows: usize,
    expected_groups: usize,
}

pub enum Grouped {
    Hopper(Tiled),
    Portable(Kernel),
}

impl Grouped {
    pub fn new(loader: &Loader) -> Self {
        match loader.kernel_set {
            KernelSet::Hopper => Self::Hopper(Tiled::of_every_width(loader)),
            KernelSet::Portable => {
                Self::Portable(loader.ordered(Source::new(grouped_portable::FILE)))
            }
        }
    }

    /// For `tokens` that each choose an expert with this `chance`, of which `experts` are here.
    pub fn grouping(&self, tokens: usize, chance: f64, experts: usize) -> Grouping {
        let each = tokens as f64 * chance;
        // Twice the mean spares most experts a second pass over their weights.
        let roomy = tokens.min(2 * each as usize + GROUP_ROWS_MIN).next_power_of_two();
        let rows = match self {
            Self::Hopper(_) => roomy.clamp(GROUP_ROWS_MIN, TILE_ROWS_MAX),
            Self::Portable(_) => PORTABLE_GROUP_ROWS,
        };
        let used = 1.0 - (1.0 - chance).powi(tokens as i32);
        let expected_groups =
            (experts as f64 * used * (each / rows as f64).ceil()).round() as usize;
        Grouping { rows, expected_groups: expected_groups.max(1) }
    }

    pub fn run(
        &self,
        stream: &Stream,
        problem: Problem,
        grouping: Grouping,
        at: Operands,
        groups: Groups,
    ) -> Result<()> {
        let multiprocessors = stream.gpu().multiprocessors;
        match self {
            Self::Hopper(tiled) => {
                let expected = Problem { m: grouping.rows * grouping.expected_groups, ..problem };
                let tile = Tile::best_with_rows(grouping.rows, expected, multiprocessors);
                tiled.run(stream, problem, tile, at, Input::Groups(groups))
            }
            Self::Portable(kernel) => {
                let args = grouped_portable::Args {
                    x: at.x,
                    w: at.w,
                    out: at.out,
                    groups: groups.list,
                    n: problem.n as u32,
                    k: problem.k as u32,
                    activation: problem.output.activation().unwrap_or(Activation::Silu),
                    activates: problem.output.activation().is_some(),
                    x_is_one_row: groups.x_is_one_row,
                };
                kernel.launch(stream, Launch::new(4 * multiprocessors, 128), &args)
            }
        }
    }
}
