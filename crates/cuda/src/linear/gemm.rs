//! Matmuls of activations and weights. Each size gets its method once, at start: Baton's own kernel
//! while the weights' bytes are the bound, and cuBLASLt above that.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{
    Linear, Matrix,
    cublas::{Algorithm, Cublas},
    probe::{self, Probe},
    quantize::Quantizer,
    tile::{TILE_ROWS_MAX, Tile},
    tiled::{Input, Tiled},
};
use crate::{
    CudaError,
    error::Result,
    runtime::{
        Address, Buffer, Gpu, Kernel, KernelSet, Launch, Loader, Source, Stream,
        kernels::{activate, activation::Activation},
    },
};

/// Up to here, starting early and streaming the weights counts for more than cuBLASLt's tiles.
const SMALL_ROWS_MAX: usize = 64;
/// Weights with fewer elements are never worth a call to cuBLASLt, which cannot overlap its start.
const LARGE_WEIGHTS_MIN: usize = 1 << 20;
/// Where cuBLASLt would rather split the sum, the algorithms that are left can be ten times slower
/// than Baton's kernel. So up to this size both are timed, which changes no bit.
const TIMED_ROWS_MAX: usize = 1024;
/// One timing is rough, so only a clear loss rules cuBLASLt out.
const CUBLAS_SLOWDOWN_MAX: f32 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Bf16,
    F32,
    /// `activation(gate) * up` in bf16, from interleaved weights.
    Activated(Activation),
}

impl Output {
    pub fn activation(self) -> Option<Activation> {
        if let Self::Activated(activation) = self { Some(activation) } else { None }
    }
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
    pub(super) fn new(rows: usize, w: &Matrix, output: Output) -> Self {
        Self { m: padded_rows(rows), n: w.n, k: w.k, output, fp8: w.fp8 }
    }

    /// The length of an operand's row in two-byte words, which is all that copying it needs to know.
    pub(super) fn k_words(self) -> usize {
        if self.fp8 { self.k / 2 } else { self.k }
    }

    /// Activating in the matmul saves more than cuBLASLt's faster matmul would.
    fn suits_cublas(self) -> bool {
        !self.fp8
            && self.m > SMALL_ROWS_MAX
            && self.n * self.k >= LARGE_WEIGHTS_MIN
            && self.output.activation().is_none()
    }

    fn without_activation(self) -> Self {
        if self.output.activation().is_some() {
            Self { output: Output::Bf16, ..self }
        } else {
            self
        }
    }

    /// Of a row as cuBLASLt writes it.
    pub(super) fn row_bytes(self) -> usize {
        self.n * if self.output == Output::F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Copy)]
pub struct Operands {
    pub x: Address,
    pub w: Address,
    pub out: Address,
}

/// The rows that a matmul's buffers need for up to `rows` real ones.
pub fn room_for(rows: usize) -> usize {
    padded_rows(rows).next_multiple_of(TILE_ROWS_MAX)
}

/// Matmuls run at only a few sizes.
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
pub struct Use {
    pub w: Matrix,
    pub output: Output,
    pub rows_max: usize,
}

impl Use {
    fn problems(&self) -> impl Iterator<Item = Problem> {
        let sizes =
            std::iter::successors(Some(1), |&m| (m < self.rows_max).then(|| padded_rows(m + 1)));
        sizes.map(|m| Problem::new(m, &self.w, self.output))
    }
}

/// The first use of each shape.
fn distinct(uses: &[Use]) -> impl Iterator<Item = &Use> {
    let mut seen = HashSet::new();
    uses.iter()
        .filter(move |Use { w, output, rows_max }| seen.insert(Problem::new(*rows_max, w, *output)))
}

fn best_tile(kernel_set: KernelSet, gpu: &Gpu, problem: Problem) -> Option<Tile> {
    (kernel_set == KernelSet::Hopper).then(|| Tile::best(problem, gpu.multiprocessors))
}

#[derive(Clone)]
enum Method {
    Tiled(Tile),
    Cublas(Arc<Algorithm>),
}

pub struct Gemm {
    methods: HashMap<Problem, Method>,
    tiled: Tiled,
    cublas: Cublas,
    activate: Kernel,
    compare: Kernel,
    /// For FP8 weights.
    quantizer: Option<Quantizer>,
    kernel_set: KernelSet,
}

impl Gemm {
    /// Loads the kernels for `uses`, and all others that the `loader` has been asked for. It reads no
    /// weights, so it can run while they are copied. [`Self::choose_methods`] must follow.
    pub fn new(loader: &Loader, uses: &[Use]) -> Result<Self> {
        let Loader { gpu, kernel_set, .. } = loader;
        let problems = distinct(uses).flat_map(Use::problems);
        let variant = |problem| Some((best_tile(*kernel_set, gpu, problem)?.n, problem.fp8));
        let tiled = Tiled::new(loader, problems.filter_map(variant));
        let activate = loader.overlapping(Source::new(activate::FILE));
        let quantizer = uses.iter().any(|usage| usage.w.fp8).then(|| Quantizer::new(loader));
        let compare = probe::kernel(loader);
        let (loaded, cublas) =
            rayon::join(|| loader.load_all(), || gpu.bind().and_then(|()| Cublas::new(gpu)));
        loaded?;
        let (methods, kernel_set) = (HashMap::new(), *kernel_set);
        Ok(Self { methods, tiled, cublas: cublas?, activate, compare, quantizer, kernel_set })
    }

    /// Needs the weights. With `invariant`, a row's bits are the same at every size.
    pub fn choose_methods(&mut self, stream: &Stream, uses: &[Use], invariant: bool) -> Result<()> {
        distinct(uses).try_for_each(|usage| self.choose_for(stream, usage, invariant))
    }

    /// Runs each of cuBLASLt's algorithms once, which also loads its code before any step waits for
    /// it. cuBLASLt does not promise an order of summation, so an invariant matmul takes an algorithm
    /// only after seeing it give the same bits as the others in every row. Failing that, it runs at
    /// the next larger size.
    fn choose_for(&mut self, stream: &Stream, usage: &Use, invariant: bool) -> Result<()> {
        let mut probe = Probe::new(stream, &self.compare, usage)?;
        let mut larger = None;
        for problem in usage.problems().collect::<Vec<_>>().into_iter().rev() {
            let (gemm, plain) = (&*self, problem.without_activation());
            let multiply = |method: &Method| {
                let method = method.clone();
                move |x: &Buffer, out: &Buffer| {
                    gemm.run(stream, plain, &method, x.address(), &usage.w, out.address())
                }
            };
            let tiled = best_tile(self.kernel_set, stream.gpu(), problem).map(Method::Tiled);
            if let (Some(tiled), None, false) = (&tiled, &larger, problem.fp8) {
                probe.agrees(stream, plain, multiply(tiled))?;
            }
            let wanted = problem.suits_cublas() || tiled.is_none();
            let algorithms =
                if wanted { self.cublas.algorithms(problem, invariant)? } else { Vec::new() };
            let mut chosen = None;
            for method in
                algorithms.into_iter().map(|algorithm| Method::Cublas(Arc::new(algorithm)))
            {
                if probe.agrees(stream, plain, multiply(&method))? || !invariant {
                    chosen = Some(method);
                    break;
                }
                tracing::debug!(?problem, "a cuBLASLt algorithm sums in another order");
            }
            if let (Some(cublas), Some(tiled), ..=TIMED_ROWS_MAX) = (&chosen, &tiled, problem.m) {
                let time = |method| probe.time(stream, multiply(method));
                if time(cublas)? > CUBLAS_SLOWDOWN_MAX * time(tiled)? {
                    chosen = None;
                }
            }
            let chosen = chosen.or(tiled).or(larger);
            let Problem { m, n, k, .. } = problem;
            let method = chosen.ok_or(CudaError::NoAlgorithm { m, n, k })?;
            larger = Some(method.clone());
            self.methods.insert(problem, method);
        }
        Ok(())
    }

    /// Whether every matmul of this many rows runs on `gemm.cu`.
    pub fn is_own_kernel(&self, rows: usize) -> bool {
        self.kernel_set == KernelSet::Hopper && rows <= SMALL_ROWS_MAX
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
    /// the matmul cannot quantize x itself.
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
                let at = Operands { x, w: w.address(), out };
                self.tiled.run(stream, problem, *tile, at, Input::Bf16Row)
            }
            (method, Some(quantizer)) => {
                quantizer.run(stream, rows, w.k, x, quantized)?;
                self.run(stream, problem, method, quantized, w, out)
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
        let problem = Problem::new(rows, w, Output::Activated(activation));
        let method = &self.methods[&problem];
        if matches!(method, Method::Tiled(_)) && bias.is_none() {
            return self.run(stream, problem, method, x, w, out);
        }
        self.run(stream, problem.without_activation(), method, x, w, gate_up)?;
        let (rows, width) = (rows as u32, w.n as u32 / 2);
        let args = activate::Args { gate_up, bias, out, rows, width, activation };
        self.activate.launch(stream, Launch::covering((rows * width / 8) as usize, 256), &args)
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
        let at = Operands { x, w: w.address(), out };
        match method {
            Method::Tiled(tile) => self.tiled.run(stream, problem, *tile, at, Input::Rows),
            Method::Cublas(algorithm) => self.cublas.run(stream, algorithm, at),
        }
    }
}
