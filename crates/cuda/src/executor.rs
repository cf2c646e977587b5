//! The `Executor` for one GPU: start-up, graph capture, and the steps in flight.

use std::{collections::HashMap, sync::Arc, time::Instant};

use baton_core::{
    BatchExecutionDescriptor, CacheKind, DraftPlan, PAGE_TOKENS, Placement, StepOutput, StepPlan,
    TokenId, TokenMask,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, Meeting, PageStore,
    PlanLimits, STEPS_IN_FLIGHT_MAX,
};
use baton_model::{DraftModel, ModelSpec, Weights};

use crate::{
    CudaOptions,
    drafter::{DraftNetwork, Drafter},
    driver::{Event, Gpu, Graph, Pinned, Stream},
    error::Result,
    experts::Experts,
    forward::{Forward, Pass},
    group::{self, Membership},
    kernels::Shape,
    pool::{self, Pool},
    quantize::WeightQuantizer,
    sampler::{Exchange, Sampler},
    step::Limits,
    taps::Taps,
    transfer::{Pages, Store},
    trees::Acceptor,
    weights::DeviceWeights,
};

/// The host memory of one step, which is the device's from launch until `done`.
struct Flight {
    step: Pinned,
    exchange: Exchange,
    done: Event,
}

pub struct CudaExecutor {
    info: ExecutorInfo,
    limits: PlanLimits,
    placement: Placement,
    /// Declared before `membership`, whose communicators cannot end while a graph uses them.
    graphs: HashMap<BatchExecutionDescriptor, Graph>,
    membership: Option<Membership>,
    pub(crate) stream: Stream,
    pub(crate) forward: Forward,
    pub(crate) pool: Pool,
    store: Arc<Store>,
    sampler: Sampler,
    acceptor: Option<Acceptor>,
    pub(crate) drafter: Option<Drafter>,
    flights: Vec<Flight>,
    launched: usize,
    collected: usize,
    /// Of the latest step, whose states the taps hold.
    latest_tokens: u32,
    words: Vec<u32>,
}

impl CudaExecutor {
    pub fn new(
        spec: &ModelSpec,
        weights: &Weights,
        config: &ExecutorConfig,
        options: &CudaOptions,
    ) -> Result<Self> {
        Self::with_drafter(spec, weights, None, config, options)
    }

    pub fn with_drafter(
        spec: &ModelSpec,
        weights: &Weights,
        drafter: Option<&DraftModel>,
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
        let limits = Limits::of(config, spec.vocab_size);

        let weights = std::thread::scope(|scope| {
            scope.spawn(|| loader.warm_cache(shape, options.fp8.weights));
            let quantizer =
                options.fp8.weights.then(|| WeightQuantizer::new(loader)).transpose()?;
            DeviceWeights::upload(&stream, spec, weights, placement, quantizer.as_ref())
        })?;
        tracing::debug!(elapsed = ?began.elapsed(), "weights are on the GPU");
        let mut forward = Forward::new(loader, &stream, spec, weights, &limits, options)?;
        let tapped = drafter.map_or(&[][..], DraftModel::taps);
        forward.taps = Taps::new(loader, spec, shape, tapped, limits.tokens)?;
        let network = |model| DraftNetwork::new(loader, &stream, model, &forward, &limits, options);
        let network = drafter.map(network).transpose()?;
        let acceptor =
            config.speculation.map(|_| Acceptor::new(loader, shape, limits)).transpose()?;
        let sampler = Sampler::new(loader, &limits, forward.logits().stride)?;
        tracing::debug!(elapsed = ?began.elapsed(), "kernels are ready");

        let layers = spec.layers.len();
        let pages = match config.kv_cache_tokens {
            Some(tokens) => tokens as usize / PAGE_TOKENS,
            None => {
                let page_bytes = pool::page_bytes(shape);
                let each =
                    layers * page_bytes + network.as_ref().map_or(0, DraftNetwork::page_bytes);
                let forks = limits.fork_pages() * page_bytes;
                Pool::pages_that_fit(&gpu, each, forks, options.memory_utilization)?
            }
        };
        let pool = Pool::new(&gpu, shape, layers, pages, limits.fork_pages())?;
        let limits_of_plans = PlanLimits {
            config: config.clone(),
            vocab_size: spec.vocab_size,
            kv_pages: pages as u32,
            groups: 1,
            grouped: placement.is_grouped(),
        };
        let drafter =
            |network| Drafter::new(&stream, network, &limits_of_plans, forward.taps.as_ref());
        let drafter = network.map(drafter).transpose()?;
        let store = Arc::new(Store::new(&gpu, Pages::of(&pool))?);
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
            groups: vec![CacheKind::Full],
        };
        let mut executor = Self {
            info,
            limits: limits_of_plans,
            placement,
            graphs: HashMap::new(),
            membership: None,
            stream,
            forward,
            pool,
            store,
            sampler,
            acceptor,
            drafter,
            flights,
            launched: 0,
            collected: 0,
            latest_tokens: 0,
            words: Vec::new(),
        };
        if !placement.shares_experts() {
            executor.capture()?;
        }
        tracing::debug!(elapsed = ?began.elapsed(), "the executor is ready");
        Ok(executor)
    }

    fn capture(&mut self) -> Result<()> {
        for &descriptor in &self.limits.config.capture {
            let graph = self.stream.capture(|| self.enqueue(descriptor, descriptor.num_reqs))?;
            self.graphs.insert(descriptor, graph);
        }
        self.stream.wait()
    }

    fn enqueue(&self, descriptor: BatchExecutionDescriptor, logits: u32) -> Result<()> {
        let exchange = self.membership.as_ref().and_then(Membership::exchange);
        let pass = Pass {
            tokens: descriptor.num_tokens as usize,
            logits: logits as usize,
            forks: descriptor.uniform_token_count != Some(1),
        };
        self.forward.begin(&self.stream, pass.tokens)?;
        self.forward.finish(&self.stream, &self.pool, exchange, pass, None)
    }

    fn launch(&mut self, plan: &StepPlan, descriptor: BatchExecutionDescriptor) -> Result<()> {
        let Self { stream, forward, words, .. } = self;
        stream.gpu().bind()?;
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        self.sampler.begin(stream, plan, &mut flight.exchange)?;
        forward.send(stream, plan, &[], words, &mut flight.step)?;
        match self.graphs.get(&descriptor) {
            Some(graph) => graph.replay(&self.stream),
            None => self.enqueue(descriptor, plan.num_logits()),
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
        let refusal = |why| DeviceError(format!("the step cannot run as {descriptor:?}: {why}"));
        self.limits.check(plan, descriptor).map_err(refusal)?;
        self.latest_tokens = plan.num_tokens();
        Ok(self.launch(plan, descriptor)?)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        self.sampler.sample(&self.stream, self.forward.logits(), masks, &mut flight.exchange)?;
        if let Some((acceptor, rows)) =
            self.acceptor.as_ref().zip(flight.exchange.rows_with_trees())
        {
            acceptor.run(
                &self.stream,
                rows,
                self.sampler.picks(),
                &self.forward.slots,
                &self.pool,
            )?;
        }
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

    fn draft(&mut self, plan: &DraftPlan) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        assert_eq!(self.collected, self.launched, "a step is in flight");
        let drafter = self.drafter.as_mut().ok_or(DeviceError("there is no drafter".into()))?;
        let refusal = |why| DeviceError(format!("the drafter cannot run its plan: {why}"));
        self.limits
            .check_drafts(plan, drafter.network.draft_limits, self.latest_tokens)
            .map_err(refusal)?;
        self.stream.gpu().bind()?;
        Ok(drafter.draft(&self.stream, plan, self.forward.taps.as_ref(), &mut self.sampler)?)
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        self.flights[0].done.record(&self.stream)?;
        Ok(self.stream.is_idle().map(drop)?)
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        Some(self.store.clone())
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
