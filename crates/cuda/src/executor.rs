//! The `Executor` for one GPU: start-up, graph capture, and the steps in flight.

use std::{collections::HashMap, path::PathBuf, time::Instant};

use baton_core::{
    BatchExecutionDescriptor, BatchMode, PAGE_TOKENS, Placement, StepOutput, StepPlan, TokenMask,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, Meeting, STEPS_IN_FLIGHT_MAX,
};
use baton_model::{ModelSpec, Weights};

use crate::{
    compile,
    driver::{Event, Gpu, Graph, Pinned, Stream},
    error::Result,
    experts::Experts,
    forward::Forward,
    group::{self, Membership},
    kernels::{Family, Fp8, Loader, Shape},
    pool::Pool,
    product::cublas,
    quantize::Quantizer,
    sampler::{Exchange, Sampler},
    step::{self, Limits},
    weights::DeviceWeights,
};

/// Raise this with any change to the kernels that changes a bit of their results.
const ARITHMETIC_VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub struct CudaOptions {
    pub ordinal: usize,
    /// The share of the GPU's memory that this executor may hold, when the pool has no set size.
    pub memory_utilization: f64,
    /// Makes each row's bits independent of the rest of its step.
    pub deterministic: bool,
    /// Lets a kernel start while the one before it ends. It changes no result.
    pub dependent_launch: bool,
    /// Uses the kernels for other GPUs on Hopper too.
    pub portable_kernels: bool,
    pub fp8: Fp8,
    pub placement: Placement,
    /// Where compiled kernels are kept.
    pub kernel_cache: Option<PathBuf>,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self {
            ordinal: 0,
            memory_utilization: 0.9,
            deterministic: true,
            dependent_launch: true,
            portable_kernels: false,
            fp8: Fp8::default(),
            placement: Placement::default(),
            kernel_cache: compile::default_cache(),
        }
    }
}

impl CudaOptions {
    /// Everything about this executor that decides the bits of its results.
    fn numerics(&self, loader: Loader, limits: &Limits) -> String {
        let [weights, kv] =
            [self.fp8.weights, self.fp8.kv].map(|fp8| if fp8 { "fp8" } else { "bf16" });
        let order = match (self.deterministic, loader.family) {
            (false, _) => "free".to_owned(),
            (true, Family::Hopper) => "invariant".to_owned(),
            // There, every product is held to whatever cuBLASLt does at its largest size.
            (true, Family::Portable) => {
                format!("cublaslt{}-{}-{}", cublas::version(), limits.tokens, limits.slots)
            }
        };
        format!("cuda/sm{}/{weights}/{kv}/{order}/{ARITHMETIC_VERSION}", loader.gpu.capability)
    }

    pub(crate) fn loader<'a>(&'a self, gpu: &'a Gpu) -> Loader<'a> {
        let hopper = gpu.capability == 90 && !self.portable_kernels;
        Loader {
            gpu,
            family: if hopper { Family::Hopper } else { Family::Portable },
            cache: self.kernel_cache.as_deref(),
            // NCCL's launches come between ours, and take no part in it.
            dependent_launch: self.dependent_launch && !self.placement.shares_experts(),
        }
    }
}

/// The host memory of one step, which is the device's from launch until `done`.
struct Flight {
    step: Pinned,
    exchange: Exchange,
    done: Event,
}

pub struct CudaExecutor {
    info: ExecutorInfo,
    limits: Limits,
    placement: Placement,
    capture: Vec<BatchExecutionDescriptor>,
    /// Declared before `membership`, whose communicators cannot end while a graph uses them.
    graphs: HashMap<BatchExecutionDescriptor, Graph>,
    membership: Option<Membership>,
    pub(crate) stream: Stream,
    pub(crate) forward: Forward,
    pub(crate) pool: Pool,
    sampler: Sampler,
    flights: Vec<Flight>,
    launched: usize,
    collected: usize,
    words: Vec<u32>,
}

impl CudaExecutor {
    pub fn new(
        spec: &ModelSpec,
        weights: &Weights,
        config: &ExecutorConfig,
        options: &CudaOptions,
    ) -> Result<Self> {
        let began = Instant::now();
        let shape = Shape::of(spec, options.fp8)?;
        let placement = options.placement;
        if placement.is_grouped() {
            group::require_nccl()?;
        }
        let gpu = Gpu::open(options.ordinal)?;
        let (stream, loader) = (Stream::new(&gpu)?, options.loader(&gpu));
        options.fp8.check(spec, loader.family)?;
        let limits = Limits {
            slots: config.max_num_seqs as usize,
            tokens: config.max_num_batched_tokens as usize,
            table_pages: (config.max_model_len as usize).div_ceil(PAGE_TOKENS),
            vocab: spec.vocab_size,
        };

        let weights = std::thread::scope(|scope| {
            scope.spawn(|| loader.warm_cache(shape, options.fp8.weights));
            let quantizer = options.fp8.weights.then(|| Quantizer::new(loader)).transpose()?;
            DeviceWeights::upload(&stream, spec, weights, placement, quantizer.as_ref())
        })?;
        tracing::debug!(elapsed = ?began.elapsed(), "weights are on the GPU");
        let forward = Forward::new(loader, &stream, spec, weights, &limits, options)?;
        let sampler = Sampler::new(loader, &limits, forward.logits().stride)?;
        tracing::debug!(elapsed = ?began.elapsed(), "kernels are ready");

        let layers = spec.layers.len();
        let pages = match config.kv_cache_tokens {
            Some(tokens) => tokens as usize / PAGE_TOKENS,
            None => Pool::pages_that_fit(&gpu, shape, layers, options.memory_utilization)?,
        };
        let pool = Pool::new(&gpu, shape, layers, pages)?;
        let flight = |_| {
            let step = Pinned::new(&gpu, limits.step_words(&forward.attention.planner))?;
            Ok(Flight { step, exchange: Exchange::new(&gpu, &limits)?, done: Event::new(&gpu)? })
        };
        let flights = (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?;

        let info = ExecutorInfo {
            device: format!("cuda:{} ({})", options.ordinal, gpu.name()?),
            numerics: options.numerics(loader, &limits),
            batch_invariant: options.deterministic,
            kv_pages: pages as u32,
        };
        let mut executor = Self {
            info,
            limits,
            placement,
            capture: config.capture.clone(),
            graphs: HashMap::new(),
            membership: None,
            stream,
            forward,
            pool,
            sampler,
            flights,
            launched: 0,
            collected: 0,
            words: Vec::new(),
        };
        if !placement.shares_experts() {
            executor.capture()?;
        }
        tracing::debug!(elapsed = ?began.elapsed(), "the executor is ready");
        Ok(executor)
    }

    fn capture(&mut self) -> Result<()> {
        for &descriptor in &self.capture {
            let (tokens, logits) = (descriptor.num_tokens, descriptor.num_reqs);
            let graph = self.stream.capture(|| self.enqueue(tokens, logits))?;
            self.graphs.insert(descriptor, graph);
        }
        self.stream.wait()
    }

    fn enqueue(&self, tokens: u32, logits: u32) -> Result<()> {
        let exchange = self.membership.as_ref().and_then(Membership::exchange);
        self.forward.enqueue(&self.stream, &self.pool, exchange, tokens as usize, logits as usize)
    }

    fn launch(&mut self, plan: &StepPlan, descriptor: BatchExecutionDescriptor) -> Result<()> {
        let Self { stream, forward, words, .. } = self;
        stream.gpu().bind()?;
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        self.sampler.begin(stream, plan, &mut flight.exchange)?;
        step::encode(plan, &forward.attention.planner.plan(&plan.rows), words);
        flight.step.store(words)?;
        flight.step.send(stream, size_of_val(&words[..]), &forward.slots.step, 0)?;
        match self.graphs.get(&descriptor) {
            Some(graph) => graph.replay(&self.stream),
            None => self.enqueue(descriptor.num_tokens, plan.num_logits()),
        }
    }
}

impl Executor for CudaExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        assert!(self.launched - self.collected < STEPS_IN_FLIGHT_MAX, "too many steps in flight");
        if descriptor.mode != BatchMode::Eager && !self.graphs.contains_key(&descriptor) {
            return Err(DeviceError(format!("{descriptor:?} was not captured")));
        }
        self.limits.check(plan, descriptor, self.pool.pages)?;
        Ok(self.launch(plan, descriptor)?)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        self.sampler.sample(&self.stream, self.forward.logits(), masks, &mut flight.exchange)?;
        flight.done.record(&self.stream)?;
        self.launched += 1;
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        assert!(self.collected < self.launched, "no step is in flight");
        let flight = &self.flights[self.collected % STEPS_IN_FLIGHT_MAX];
        flight.done.wait()?;
        self.collected += 1;
        Ok(flight.exchange.output())
    }

    fn placement(&self) -> Placement {
        self.placement
    }

    fn ticket(&mut self) -> Result<Vec<u8>, DeviceError> {
        self.stream.gpu().bind()?;
        Ok(group::ticket()?)
    }

    fn join(&mut self, meeting: &Meeting) -> Result<Box<dyn Collective>, DeviceError> {
        let gpu = self.stream.gpu();
        gpu.bind()?;
        let exchanged = self.forward.experts.as_ref().and_then(Experts::exchanged_bytes_max);
        let (membership, agreement) = Membership::join(gpu, self.placement, exchanged, meeting)?;
        self.membership = Some(membership);
        if self.placement.shares_experts() {
            self.capture()?;
        }
        Ok(Box::new(agreement))
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        group::drain(&self.stream)?;
        if self.placement.shares_experts() {
            self.graphs.clear();
        }
        self.membership = None;
        self.collected = self.launched;
        Ok(())
    }
}
