//! Matmuls of activations and weights. Each size gets its method once, at start. In bf16 that is
//! Baton's own kernel for a few rows, and for more, that or cuBLASLt.

mod choice;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{
    Format, Groups, Linear, Matrix, Operand, Operands, Output, Problem, Use,
    compact::{self, CompactGemm},
    convert::{self, Converter},
    cublas::{Algorithm, Cublas},
    grouped::{Grouped, Grouping},
    packed::{self, Packed},
    probe,
    tile::{Card, Tile},
    tiled::Tiled,
};
use crate::{
    error::Result,
    runtime::{
        Address, Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{activate, activation::Activation, pause},
    },
};

/// Up to here, starting early and streaming the weights counts for more than cuBLASLt's tiles.
const SMALL_ROWS_MAX: usize = 64;

#[derive(Clone)]
enum Method {
    Tiled(Tile),
    Packed(packed::Tile),
    Cublas(Arc<Algorithm>),
}

pub struct Gemm {
    methods: HashMap<Problem, Method>,
    /// For the sizes at which a matrix that has a copy reads that, with or without an activation.
    compact_tiles: HashMap<Problem, compact::Tile>,
    compact: CompactGemm,
    tiled: Tiled,
    packed: Packed,
    grouped: Grouped,
    cublas: Cublas,
    pub converter: Option<Converter>,
    activate: Kernel,
    compare: Kernel,
    pause: Kernel,
    kernel_set: KernelSet,
}

impl Gemm {
    /// Loads the kernels for `uses`, and all others that the `loader` has been asked for. It reads no
    /// weights, so it can run while they are copied. [`Self::choose_methods`] must follow.
    pub fn new(loader: &Loader, uses: &[Use]) -> Result<Self> {
        let Loader { gpu, kernel_set, .. } = loader;
        gpu.bind()?;
        let own = |problem: Problem| {
            let method = match (problem.format, kernel_set) {
                (Format::Packed(packing), _) => {
                    let sms = gpu.multiprocessors;
                    Method::Packed(packed::Tile::best(*kernel_set, packing, problem, sms))
                }
                (_, KernelSet::Hopper) => Method::Tiled(Tile::best(problem, Card::of(gpu))),
                (_, KernelSet::Portable) => return None,
            };
            Some((problem, method))
        };
        let methods: HashMap<_, _> =
            distinct(uses).flat_map(Use::problems).filter_map(own).collect();
        let (mut tiled, mut packed) = (Tiled::default(), Packed::default());
        for (problem, method) in &methods {
            match (method, problem.format) {
                (Method::Tiled(tile), _) => tiled.request(loader, tile.variant),
                (Method::Packed(tile), Format::Packed(packing)) => {
                    packed.request(loader, packing, problem.k, *tile)?;
                }
                _ => {}
            }
        }
        let copied = distinct(uses).filter(|usage| usage.has_copy);
        let tile = |problem| Some((problem, compact::Tile::best(problem, gpu.multiprocessors)?));
        let compact_tiles: HashMap<_, _> = copied
            .flat_map(Use::problems)
            .map(Problem::without_activation)
            .filter_map(tile)
            .collect();
        let mut compact = CompactGemm::default();
        compact_tiles.values().for_each(|tile| compact.request(loader, tile.variant));
        let grouped = Grouped::new(loader, uses)?;
        let converter = Converter::new(loader, uses)?;
        let activate = loader.overlapping(Source::new(activate::FILE));
        let pause = loader.ordered(Source::new(pause::FILE));
        let (compare, kernel_set) = (probe::kernel(loader), *kernel_set);
        let (loaded, cublas) =
            rayon::join(|| loader.load_all(), || gpu.bind().and_then(|()| Cublas::new(gpu)));
        let cublas = loaded.and(cublas)?;
        Ok(Self {
            methods,
            compact_tiles,
            compact,
            tiled,
            packed,
            grouped,
            cublas,
            converter,
            activate,
            compare,
            pause,
            kernel_set,
        })
    }

    /// Whether every matmul of this many rows runs on Baton's own kernels for Hopper.
    pub fn is_own_kernel(&self, rows: usize) -> bool {
        self.kernel_set == KernelSet::Hopper && rows <= SMALL_ROWS_MAX
    }

    /// `out = x * transpose(w)`, in bf16 or f32. x is in the [format](Format::input) that w takes.
    pub fn multiply(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
        out: Address,
        output: Output,
    ) -> Result<()> {
        let problem = Problem::padded(rows, w, output);
        let at = Operands::new(self.ordered(stream, rows, x, w)?, w, out);
        self.run(stream, problem, &self.methods[&problem], at)
    }

    /// From bf16 to bf16, whatever the weights are.
    pub fn convert_and_multiply(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
        out: Address,
    ) -> Result<()> {
        let problem = Problem::padded(rows, w, Output::Bf16);
        match &self.methods[&problem] {
            Method::Tiled(tile)
                if tile.can_quantize(problem.m, problem, stream.gpu().multiprocessors) =>
            {
                let at = Operands { quantizes_x: true, ..Operands::new(x, w, out) };
                self.tiled.run(stream, problem, *tile, at)
            }
            method => {
                let (x, _) = self.converted(stream, rows, x, w, None)?;
                self.run(stream, problem, method, Operands::new(x, w, out))
            }
        }
    }

    /// The first half of an MLP. `gate_up` is scratch for when the matmul cannot activate itself.
    pub fn multiply_and_activate(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        (linear, activation): (&Linear, Activation),
        gate_up: Address,
        out: Address,
    ) -> Result<()> {
        let (w, bias) = (&linear.matrix, linear.bias_address());
        let problem = Problem::padded(rows, w, Output::Activated);
        let (method, x) = (&self.methods[&problem], self.ordered(stream, rows, x, w)?);
        if !matches!(method, Method::Cublas(_)) && bias.is_none() {
            let at = Operands { activation, ..Operands::new(x, w, out) };
            return self.run(stream, problem, method, at);
        }
        self.run(stream, problem.without_activation(), method, Operands::new(x, w, gate_up))?;
        let (rows, width) = (rows as u32, w.n as u32 / 2);
        self.activate(stream, activate::Args { gate_up, bias, out, rows, width, activation })
    }

    fn activate(&self, stream: &Stream, args: activate::Args) -> Result<()> {
        let launch = Launch::covering((args.rows * args.width / 8) as usize, 256);
        self.activate.launch(stream, launch, &args)
    }

    /// For rows that are in [groups](Operands::groups), in the format `given`.
    pub fn multiply_groups(
        &self,
        stream: &Stream,
        problem: Problem,
        grouping: Grouping,
        (w, given): (&Matrix, Operand),
        at: Operands,
    ) -> Result<()> {
        let at = if given != Operand::Bf16 {
            at
        } else if grouping.can_quantize(problem, stream.gpu().multiprocessors) {
            Operands { quantizes_x: true, ..at }
        } else {
            let (x, groups) = self.converted(stream, problem.m, at.x, w, at.groups)?;
            Operands { x, groups, ..at }
        };
        self.grouped.run(stream, problem, grouping, at)
    }

    fn converted(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
        groups: Option<Groups>,
    ) -> Result<(Address, Option<Groups>)> {
        match self.converter.as_ref().filter(|_| convert::is_needed(w)) {
            Some(converter) => converter.run(stream, rows, x, w, groups),
            None => Ok((x, groups)),
        }
    }

    /// For an x that has the right format, but whose columns may have to change places.
    fn ordered(&self, stream: &Stream, rows: usize, x: Address, w: &Matrix) -> Result<Address> {
        match w.format.input() {
            Operand::Bf16 => Ok(self.converted(stream, rows, x, w, None)?.0),
            Operand::Fp8Rows | Operand::Fp8Blocks => Ok(x),
        }
    }

    fn run(&self, stream: &Stream, problem: Problem, method: &Method, at: Operands) -> Result<()> {
        if let Some((copy, &tile)) =
            at.copy.zip(self.compact_tiles.get(&problem.without_activation()))
        {
            return self.compact.run(stream, problem, tile, (at, copy));
        }
        match method {
            Method::Tiled(tile) => self.tiled.run(stream, problem, *tile, at),
            Method::Packed(tile) => self.packed.run(stream, problem, *tile, at),
            Method::Cublas(algorithm) => self.cublas.run(stream, algorithm, at),
        }
    }
}

/// The first use of each shape, of those whose rows are not in groups.
fn distinct(uses: &[Use]) -> impl Iterator<Item = &Use> {
    let mut seen = HashSet::new();
    uses.iter().filter(move |usage| {
        !usage.is_grouped && seen.insert(Problem::padded(usage.rows_max, &usage.w, usage.output))
    })
}
