//! The `Executor` for one GPU, or for one shard of a model: start-up, graph capture, and the steps in flight.

use std::{collections::HashMap, sync::Arc, time::Instant};

use baton_core::{
    BatchExecutionDescriptor, DraftPlan, PAGE_TOKENS, Placement, StepOutput, StepPlan, TokenId,
    TokenMask,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, JoinContext, PageStore,
    PlanLimits, STEPS_IN_FLIGHT_MAX, ShardLink,
};
use baton_model::{DraftModel, Model};

use crate::{
    CudaOptions,
    cache::{Checksum, Pages, Pool, Store},
    collective::{self, AllGather, Membership, Transport},
    drafter::{DraftNetwork, Drafter},
    error::Result,
    fit,
    layers::{Builder, Network, PassSize, Peers, Wiring, moe},
    runtime::{Event, Gpu, Graph, Stream, libraries::Nccl},
    sampler::{Acceptor, Exchange, Sampler},
    step::{Limits, StepWords},
};

/// The host memory of one step, which is the device's from launch until `done`.
struct Flight {
    step: StepWords,
    exchange: Exchange,
    done: Event,
}

/// An executor's place among the shards of its model.
pub(crate) struct Seat {
    pub link: ShardLink,
    pub transport: Transport,
    /// The ordinals of all shards' GPUs.
    pub ordinals: Vec<usize>,
    pub stream: Stream,
}

pub struct CudaExecutor {
    info: ExecutorInfo,
    limits: PlanLimits,
    placement: Placement,
    exchanged_bytes_max: Option<usize>,
    /// Declared before the next two, whose communicators cannot end while a graph uses them.
    pub(crate) graphs: HashMap<BatchExecutionDescriptor, Graph>,
    membership: Option<Membership>,
    all_gather: Option<AllGather>,
    pub(crate) link: ShardLink,
    pub(crate) stream: Stream,
    pub(crate) network: Network,
    pub(crate) pool: Pool,
    /// Only the first shard has the store, which serves for all, and any drafter.
    store: Option<Arc<Store>>,
    sampler: Sampler,
    acceptor: Option<Acceptor>,
    pub(crate) drafter: Option<Drafter>,
    flights: Vec<Flight>,
    launched: usize,
    collected: usize,
    /// Of the latest step, whose states the taps hold.
    latest_tokens: u32,
}

impl CudaExecutor {
    pub fn new(model: &Model, config: &ExecutorConfig, options: &CudaOptions) -> Result<Self> {
        Self::with_drafter(model, None, config, options)
    }

    pub fn with_drafter(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CudaOptions,
    ) -> Result<Self> {
        let gpu = Gpu::open(options.ordinal)?;
        let ordinals = vec![options.ordinal];
        fit::check(&model.decoder, config, options, &ordinals)?;
        let (link, stream) = (ShardLink::default(), Stream::new(&gpu)?);
        let seat = Seat { link, transport: Transport::PeerMemory, ordinals, stream };
        Self::in_seat(model, drafter, config, options, seat)
    }

    /// Blocks until the other shards have been built too.
    pub(crate) fn in_seat(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CudaOptions,
        Seat { link, transport, ordinals, stream }: Seat,
    ) -> Result<Self> {
        let (began, decoder, placement) = (Instant::now(), &model.decoder, options.placement);
        if placement.is_grouped() {
            Nccl::get()?;
        }
        let (gpu, shard) = (stream.gpu().clone(), link.shard);
        gpu.bind()?;
        let loader = &options.loader(&gpu);
        let limits = Limits::of(config, decoder.vocab_size);

        // The sampler comes first, so that its kernels compile while the weights are copied.
        let sampler = Sampler::new(loader, &limits)?;
        let builder = Builder::new(loader, &stream, limits, decoder.hidden_size);
        let builder = builder.with_options(options.fp8, placement, shard)?;
        let wiring = Wiring {
            taps: drafter.map_or(&[], DraftModel::taps),
            tap_norm: drafter.and_then(|model| model.states.as_ref()?.tap_norm.as_ref()),
            pooler: model.pooler.as_ref().map(|(pooler, _)| pooler),
            ..Wiring::default()
        };
        let network = Network::new(builder, decoder, wiring, options.deterministic)?;
        let draft_network = drafter.filter(|_| shard.index == 0).map(|model| {
            DraftNetwork::new(loader, &stream, model, &network, &limits, options.deterministic)
        });
        let draft_network = draft_network.transpose()?;
        let acceptor = |_| Acceptor::new(loader, &stream, &network.stored_layers, &limits);
        let acceptor = config.speculation.map(acceptor).transpose()?;
        let checksum = Checksum::new(loader);
        let connect = || AllGather::connect(loader, &stream, &link, transport);
        let all_gather = (!shard.is_whole()).then(connect).transpose()?;
        loader.load_all()?;
        tracing::debug!(elapsed = ?began.elapsed(), "weights and kernels are on the GPU");

        let layout = &network.layout;
        let pages = match config.kv_cache_tokens {
            Some(tokens) => tokens as usize / PAGE_TOKENS * layout.groups.len(),
            None => {
                let drafted = draft_network.as_ref().map_or(0, DraftNetwork::page_bytes);
                let forks = limits.fork_pages() * layout.plane_bytes;
                let each = layout.page_bytes() + drafted;
                link.min(Pool::pages_that_fit(&gpu, each, forks, options.memory_utilization)?)?
            }
        };
        let pool = Pool::new(&gpu, layout, pages, limits.fork_pages())?;
        let pools = link.all_gather(Pages::of(&pool))?;
        let store = (shard.index == 0).then(|| Store::new(pools, checksum).map(Arc::new));
        let plan_limits = PlanLimits {
            config: config.clone(),
            vocab_size: decoder.vocab_size,
            kv_pages: pages as u32,
            groups: layout.groups.len(),
            state_pages: network.state_pages,
            grouped: placement.is_grouped(),
        };
        let drafter = |drafts| Drafter::new(&stream, drafts, &plan_limits, &network.taps);
        let flight = |_| {
            let (step, exchange) =
                (network.slots.host_words(&stream)?, Exchange::new(&gpu, &limits)?);
            Ok(Flight { step, exchange, done: Event::new(&gpu)? })
        };
        let mut numerics = options.numerics(&gpu, &limits, &network.formats, shard)?;
        numerics.extend(decoder.numerics.map(|choice| format!("-{choice}")));
        let kv_scales = decoder.kv_scales_digest().filter(|_| options.fp8.kv);
        numerics.extend(kv_scales.map(|digest| format!("-{digest}")));
        let ordinals = Vec::from_iter(ordinals.iter().map(usize::to_string)).join(",");
        let mut executor = Self {
            info: ExecutorInfo {
                device: format!("cuda:{ordinals} ({})", gpu.name()?),
                numerics,
                batch_invariant: options.deterministic,
                runner: model.runner(),
                kv_pages: pages as u32,
                groups: layout.groups.clone(),
                state_pages: network.state_pages,
                reports: Default::default(),
            },
            drafter: draft_network.map(drafter).transpose()?,
            flights: (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?,
            limits: plan_limits,
            placement,
            exchanged_bytes_max: moe::exchanged_bytes_max(decoder, &limits, placement),
            graphs: HashMap::new(),
            membership: None,
            all_gather,
            link,
            store: store.transpose()?,
            stream,
            network,
            pool,
            sampler,
            acceptor,
            launched: 0,
            collected: 0,
            latest_tokens: 0,
        };
        if !placement.shares_experts() {
            executor.capture()?;
        }
        tracing::debug!(elapsed = ?began.elapsed(), "the executor is ready");
        Ok(executor)
    }

    fn capture(&mut self) -> Result<()> {
        // On a shared GPU, no shard may free memory while another captures.
        self.link.barrier()?;
        for &descriptor in &self.limits.config.capture {
            let graph = self.stream.capture(|| self.enqueue(descriptor, descriptor.num_reqs))?;
            self.graphs.insert(descriptor, graph);
        }
        self.stream.wait()?;
        Ok(self.link.barrier()?)
    }

    fn enqueue(&self, descriptor: BatchExecutionDescriptor, logits: u32) -> Result<()> {
        let ranks = self.membership.as_ref().and_then(Membership::exchange);
        let peers = Peers { ranks, shards: self.all_gather.as_ref() };
        let size = PassSize {
            tokens: descriptor.num_tokens as usize,
            logits: logits as usize,
            forks: descriptor.uniform_token_count != Some(1),
            chunks: descriptor.uniform_token_count.is_none(),
        };
        self.network.finish(self.network.begin(&self.stream, &self.pool, peers, size)?)
    }

    fn launch(&mut self, plan: &StepPlan, descriptor: BatchExecutionDescriptor) -> Result<()> {
        let stream = &self.stream;
        stream.gpu().bind()?;
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        if self.network.pooler.is_none() {
            self.sampler.begin(stream, plan, &mut flight.exchange)?;
        }
        self.network.slots.send(stream, plan, &[], &mut flight.step)?;
        // Those two may have freed memory, which waits for every kernel. So none may yet wait for a shard.
        self.link.barrier()?;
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
        self.launch(&Network::plan_of_pass(plan), descriptor)?;
        Ok(self.network.launch_pooler(&self.stream, plan)?)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let flight = &mut self.flights[self.launched % STEPS_IN_FLIGHT_MAX];
        if self.network.pooler.is_none() {
            self.sampler.sample(
                &self.stream,
                self.network.logits(),
                masks,
                &mut flight.exchange,
            )?;
        }
        if let (Some(acceptor), Some(rows)) = (&self.acceptor, flight.exchange.rows_with_trees()) {
            acceptor.run(&self.stream, rows, &self.sampler, &self.network.slots, &self.pool)?;
        }
        flight.done.record(&self.stream)?;
        self.launched += 1;
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        assert!(self.collected < self.launched, "no step is in flight");
        if let Some(pooler) = &mut self.network.pooler {
            self.collected += 1;
            return Ok(pooler.collect()?);
        }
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
            .check_drafts(plan, drafter.model.draft_limits, self.latest_tokens)
            .map_err(refusal)?;
        self.stream.gpu().bind()?;
        Ok(drafter.draft(&self.stream, plan, &self.network.taps, &mut self.sampler)?)
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        self.flights[0].done.record(&self.stream)?;
        Ok(self.stream.is_idle().map(drop)?)
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        Some(self.store.clone()?)
    }

    fn placement(&self) -> Placement {
        self.placement
    }

    fn ticket(&mut self) -> Result<Vec<u8>, DeviceError> {
        self.stream.gpu().bind()?;
        Ok(collective::ticket(self.link.shard.count)?)
    }

    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        let gpu = self.stream.gpu();
        gpu.bind()?;
        let exchanged = self.exchanged_bytes_max;
        let (membership, agreement) =
            Membership::join(gpu, self.placement, self.link.shard, exchanged, context)?;
        self.membership = Some(membership);
        if self.placement.shares_experts() {
            self.capture()?;
        }
        Ok(Box::new(agreement))
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        collective::drain(&self.stream)?;
        if self.placement.shares_experts() {
            self.graphs.clear();
        }
        self.membership = None;
        self.collected = self.launched;
        Ok(())
    }
}
