//! Gives each size of a matmul in bf16 its method, once the weights are there to try them on.

use std::sync::Arc;

use super::{Gemm, Method, SMALL_ROWS_MAX, distinct};
use crate::{
    CudaError,
    error::Result,
    linear::{
        Format, Matrix, Operands, Output, Problem, Use,
        probe::Probe,
        room_for,
        tile::{Card, Tile},
    },
    runtime::{
        Buffer, KernelSet, Launch, Stream,
        kernels::{activate, pause},
    },
};

/// Weights with fewer elements are never worth a call to cuBLASLt, which cannot overlap its start.
const LARGE_WEIGHTS_MIN: usize = 1 << 20;
/// Up to here cuBLASLt's first choice is often not its fastest. Where it would rather split the sum, it
/// can be a hundred times slower than Baton's kernel. So the methods are timed, which changes no bit.
const TIMED_ROWS_MAX: usize = 1024;
/// With more rows, activating in the matmul saves more than any of cuBLASLt's matmuls would.
const ACTIVATED_ROWS_MAX: usize = 224;
/// In one timing, after one that is not timed.
const TIMED_RUNS: usize = 3;
/// Time enough for the host to queue them.
const QUEUEING_NS: u32 = 100_000;

impl Gemm {
    /// With `invariant`, a row's bits are the same at every size.
    pub fn choose_methods(&mut self, stream: &Stream, uses: &[Use], invariant: bool) -> Result<()> {
        for usage in distinct(uses).filter(|usage| usage.w.format == Format::BF16) {
            let shape = |w: &Matrix| (w.n, w.k, w.format);
            let alike = uses.iter().map(|other| &other.w).filter(|w| shape(w) == shape(&usage.w));
            let mut trial = Trial {
                stream,
                w: &usage.w,
                cold: &mut alike.cycle(),
                probe: Probe::new(stream, &self.compare, usage)?,
                activated: Buffer::new(stream.gpu(), ACTIVATED_ROWS_MAX * usage.w.n)?,
            };
            self.choose_for(&mut trial, usage, invariant)?;
        }
        Ok(())
    }

    /// cuBLASLt does not promise an order of summation, so an invariant matmul takes an algorithm only
    /// after seeing it give the same bits as the others in every row. Failing that, it runs at the next
    /// larger size. Each algorithm has then run once, so no step waits for its code to load.
    fn choose_for(&mut self, trial: &mut Trial, usage: &Use, invariant: bool) -> Result<()> {
        let mut larger: Option<(Problem, Method)> = None;
        for problem in usage.problems().collect::<Vec<_>>().into_iter().rev() {
            let own = self.own_method(trial.stream, problem);
            if let (Some(own), None) = (&own, &larger) {
                trial.agrees(self, problem, own)?;
            }
            let mut candidates = self.algorithms(problem, invariant)?;
            if own.is_some() && !candidates.is_empty() && problem.m <= TIMED_ROWS_MAX {
                // The buffers of a size have room for a whole tile's rows.
                let fitting = larger.iter().filter(|(size, method)| {
                    size.m <= room_for(problem.m) && matches!(method, Method::Cublas(_))
                });
                candidates.extend(fitting.map(|(_, method)| method.clone()).chain(own.clone()));
                candidates = trial.fastest_first(self, problem, candidates)?;
            }
            let mut chosen = None;
            for method in candidates {
                let is_own = matches!(method, Method::Tiled(_));
                if is_own || trial.agrees(self, problem, &method)? || !invariant {
                    chosen = Some(method);
                    break;
                }
                tracing::debug!(?problem, "a cuBLASLt algorithm sums in another order");
            }
            let Problem { m, n, k, .. } = problem;
            let method = chosen.or(own).or(larger.map(|(_, method)| method));
            let method = method.ok_or(CudaError::NoAlgorithm { m, n, k })?;
            larger = Some((problem, method.clone()));
            self.methods.insert(problem, method);
        }
        Ok(())
    }

    fn own_method(&self, stream: &Stream, problem: Problem) -> Option<Method> {
        (self.kernel_set == KernelSet::Hopper)
            .then(|| Method::Tiled(Tile::best(problem, Card::of(stream.gpu()))))
    }

    /// Those of cuBLASLt that may beat Baton's kernel.
    fn algorithms(&self, problem: Problem, in_order: bool) -> Result<Vec<Method>> {
        let Problem { m, n, k, output, .. } = problem;
        let may_win = m > SMALL_ROWS_MAX
            && n * k >= LARGE_WEIGHTS_MIN
            && (output != Output::Activated || m <= ACTIVATED_ROWS_MAX);
        if self.kernel_set == KernelSet::Hopper && !may_win {
            return Ok(Vec::new());
        }
        let algorithms = self.cublas.algorithms(problem, in_order)?;
        Ok(algorithms.into_iter().map(|algorithm| Method::Cublas(Arc::new(algorithm))).collect())
    }
}

/// Tries methods on one shape of weights.
struct Trial<'a> {
    stream: &'a Stream,
    w: &'a Matrix,
    /// All weights of that shape in turn, so that a timing finds none of them in L2.
    cold: &'a mut dyn Iterator<Item = &'a Matrix>,
    probe: Probe,
    activated: Buffer,
}

impl Trial<'_> {
    fn agrees(&mut self, gemm: &Gemm, problem: Problem, method: &Method) -> Result<bool> {
        let (stream, plain) = (self.stream, problem.without_activation());
        self.probe.agrees(stream, plain, |x, out| {
            gemm.run(stream, plain, method, Operands::new(x.address(), self.w, out.address()))
        })
    }

    fn fastest_first(
        &mut self,
        gemm: &Gemm,
        problem: Problem,
        methods: Vec<Method>,
    ) -> Result<Vec<Method>> {
        let time = |method| {
            self.run(gemm, problem, &method)?;
            let stream = self.stream;
            gemm.pause.launch(
                stream,
                Launch::new(1, 1),
                &pause::Args { nanoseconds: QUEUEING_NS },
            )?;
            let runs = || (0..TIMED_RUNS).try_for_each(|_| self.run(gemm, problem, &method));
            Ok((stream.time(runs)?, method))
        };
        let mut timed = methods.into_iter().map(time).collect::<Result<Vec<_>>>()?;
        timed.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        Ok(timed.into_iter().map(|(_, method)| method).collect())
    }

    /// As a step would, with any activation.
    fn run(&mut self, gemm: &Gemm, problem: Problem, method: &Method) -> Result<()> {
        let w = self.cold.next().expect("a shape has weights");
        let at = self.probe.operands(w);
        gemm.run(self.stream, problem, method, at)?;
        if problem.output != Output::Activated || !matches!(method, Method::Cublas(_)) {
            return Ok(());
        }
        let (rows, width, out) = (problem.m as u32, w.n as u32 / 2, self.activated.address());
        let Operands { out: gate_up, activation, .. } = at;
        gemm.activate(
            self.stream,
            activate::Args { gate_up, bias: None, out, rows, width, activation },
        )
    }
}
