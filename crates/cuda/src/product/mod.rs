//! Products of activations and weights. Each size gets its method once, at start: Baton's own kernel
//! while the weights' bytes are the bound, and cuBLASLt above that.

pub mod cublas;
pub mod grouped;
mod probe;
pub mod tile;
pub mod tiled;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cublas::{Algorithm, Cublas};
use probe::Probe;
pub use tile::TILE_WIDTHS;
use tile::Tile;
use tiled::{Input, Tiled};

use crate::{
    CudaError,
    driver::{Address, Kernel, Launch, Stream},
    error::Result,
    kernels::{self, Family, Loader},
    quantize::Quantizer,
    weights::Matrix,
};

/// Up to here, starting early and streaming the weights counts for more than cuBLASLt's tiles.
const SMALL_ROWS_MAX: usize = 64;
/// Weights with fewer elements are never worth a call to cuBLASLt, which cannot overlap its start.
const LARGE_WEIGHTS_MIN: usize = 1 << 20;

/// The twin of `Epilogue` in `linear.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Output {
    Bf16,
    F32,
    /// `silu(gate) * up` in bf16, from interleaved weights.
    Activated,
}

/// `[m, k]` times the transpose of `[n, k]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub output: Output,
    /// Whether both operands are FP8, as `fp8.cuh` lays them out.
    pub fp8: bool,
}

impl Problem {
    fn new(rows: usize, w: &Matrix, output: Output) -> Self {
        Self { m: padded_rows(rows), n: w.n, k: w.k, output, fp8: w.fp8 }
    }

    /// The length of an operand's row in two-byte words, which is all that copying it needs to know.
    fn k_words(self) -> usize {
        if self.fp8 { self.k / 2 } else { self.k }
    }

    /// Activating in the product saves more than cuBLASLt's faster product would.
    fn suits_cublas(self) -> bool {
        !self.fp8
            && self.m > SMALL_ROWS_MAX
            && self.n * self.k >= LARGE_WEIGHTS_MIN
            && self.output != Output::Activated
    }

    /// Of a row as cuBLASLt writes it.
    fn row_bytes(self) -> usize {
        self.n * if self.output == Output::F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Address,
    pub w: Address,
    pub out: Address,
}

/// The rows that a product's buffers need for up to `rows` real ones.
pub fn room_for(rows: usize) -> usize {
    padded_rows(rows).next_multiple_of(tile::TILE_ROWS_MAX)
}

/// Products run at only a few sizes.
fn padded_rows(rows: usize) -> usize {
    rows.next_multiple_of(match rows {
        ..=8 => rows.next_power_of_two(),
        9..=64 => 8,
        65..=256 => 16,
        257..=512 => 32,
        513..=2048 => 64,
        _ => 128,
    })
}

/// A weight matrix, and how it is used.
pub struct Use<'a> {
    pub w: &'a Matrix,
    pub output: Output,
    pub rows_max: usize,
}

impl Use<'_> {
    fn problems(&self) -> impl Iterator<Item = Problem> {
        let sizes =
            std::iter::successors(Some(1), |&m| (m < self.rows_max).then(|| padded_rows(m + 1)));
        sizes.map(|m| Problem::new(m, self.w, self.output))
    }
}

#[derive(Clone)]
enum Method {
    Tiled(Tile),
    Cublas(Arc<Algorithm>),
}

#[repr(C)]
struct ActivateArgs {
    gate_up: Address,
    bias: Address,
    out: Address,
    rows: u32,
    width: u32,
}

pub struct Products {
    methods: HashMap<Problem, Method>,
    tiled: Tiled,
    cublas: Cublas,
    activate: Kernel,
    /// For FP8 weights.
    quantizer: Option<Quantizer>,
}

impl Products {
    /// With `invariant`, a row's bits are the same at every size.
    pub fn new(loader: Loader, stream: &Stream, uses: &[Use], invariant: bool) -> Result<Self> {
        let tile = |problem| {
            (loader.family == Family::Hopper)
                .then(|| Tile::best(problem, loader.gpu.multiprocessors))
        };
        let problems: HashSet<_> = uses.iter().flat_map(Use::problems).collect();
        let variants =
            problems.into_iter().filter_map(|problem| Some((tile(problem)?.n, problem.fp8)));
        let (tiled, cublas) = rayon::join(
            || Tiled::new(loader, variants),
            || loader.gpu.bind().and_then(|()| Cublas::new(loader.gpu)),
        );
        let activate = loader.overlapping(kernels::activate())?;
        let has_fp8 = uses.iter().any(|usage| usage.w.fp8);
        let quantizer = has_fp8.then(|| Quantizer::new(loader)).transpose()?;
        let mut products =
            Self { methods: HashMap::new(), tiled: tiled?, cublas: cublas?, activate, quantizer };
        for usage in uses {
            if !usage.problems().all(|problem| products.methods.contains_key(&problem)) {
                products.choose_methods(stream, usage, tile, invariant)?;
            }
        }
        Ok(products)
    }

    /// Runs each method once, which also loads its code before any step waits for it. cuBLASLt does
    /// not promise an order of summation, so an invariant product takes an algorithm only after
    /// seeing it give the same bits as the others; failing that, it runs at the next larger size.
    fn choose_methods(
        &mut self,
        stream: &Stream,
        usage: &Use,
        tile: impl Fn(Problem) -> Option<Tile>,
        invariant: bool,
    ) -> Result<()> {
        let mut probe = Probe::new(stream, usage)?;
        let mut larger = None;
        for problem in usage.problems().collect::<Vec<_>>().into_iter().rev() {
            let tiled = tile(problem).map(Method::Tiled);
            if let (Some(tiled), None) = (&tiled, &larger) {
                probe.agrees(self, stream, problem, tiled)?;
            }
            let wanted = problem.suits_cublas() || tiled.is_none();
            let algorithms =
                if wanted { self.cublas.algorithms(problem, invariant)? } else { Vec::new() };
            let mut chosen = tiled.or(larger);
            for method in
                algorithms.into_iter().map(|algorithm| Method::Cublas(Arc::new(algorithm)))
            {
                if probe.agrees(self, stream, problem, &method)? || !invariant {
                    chosen = Some(method);
                    break;
                }
                tracing::debug!(?problem, "a cuBLASLt algorithm sums in another order");
            }
            let Problem { m, n, k, .. } = problem;
            let method = chosen.ok_or(CudaError::NoAlgorithm { m, n, k })?;
            larger = Some(method.clone());
            self.methods.insert(problem, method);
        }
        Ok(())
    }

    /// `out = x * transpose(w)`, in bf16 or f32.
    pub fn multiply(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
        out: Address,
        output: Output,
    ) -> Result<()> {
        let problem = Problem::new(rows, w, output);
        self.run(stream, problem, &self.methods[&problem], x, w, out)
    }

    /// From bf16 to bf16, whatever the weights are. `quantized` is scratch for when they are FP8 and
    /// the product cannot quantize x itself.
    pub fn quantize_and_multiply(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        w: &Matrix,
        quantized: Address,
        out: Address,
    ) -> Result<()> {
        let problem = Problem::new(rows, w, Output::Bf16);
        match (&self.methods[&problem], self.quantizer.as_ref().filter(|_| w.fp8)) {
            (method, None) => self.run(stream, problem, method, x, w, out),
            (Method::Tiled(tile), _)
                if tile.can_quantize(problem, stream.gpu().multiprocessors) =>
            {
                let at = Operands { x, w: w.buffer.address(), out };
                self.tiled.run(stream, problem, *tile, at, Input::Bf16Row)
            }
            (method, Some(quantizer)) => {
                quantizer.run(stream, rows, w.k, x, quantized)?;
                self.run(stream, problem, method, quantized, w, out)
            }
        }
    }

    /// The first half of an MLP. `gate_up` is scratch for when the product cannot activate itself.
    pub fn multiply_and_activate(
        &self,
        stream: &Stream,
        rows: usize,
        x: Address,
        (w, bias): (&Matrix, Address),
        gate_up: Address,
        out: Address,
    ) -> Result<()> {
        let problem = Problem::new(rows, w, Output::Activated);
        let method = &self.methods[&problem];
        if matches!(method, Method::Tiled(_)) && bias == Address::default() {
            return self.run(stream, problem, method, x, w, out);
        }
        self.run(stream, Problem { output: Output::Bf16, ..problem }, method, x, w, gate_up)?;
        let args = ActivateArgs { gate_up, bias, out, rows: rows as u32, width: w.n as u32 / 2 };
        self.activate.launch(stream, Launch::new((rows * w.n / 16).div_ceil(256), 256), &args)
    }

    fn run(
        &self,
        stream: &Stream,
        problem: Problem,
        method: &Method,
        x: Address,
        w: &Matrix,
        out: Address,
    ) -> Result<()> {
        let at = Operands { x, w: w.buffer.address(), out };
        match method {
            Method::Tiled(tile) => self.tiled.run(stream, problem, *tile, at, Input::Rows),
            Method::Cublas(algorithm) => self.cublas.run(stream, algorithm, at),
        }
    }
}
