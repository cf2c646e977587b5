//! The `Executor` for one GPU, or for one shard of a model: start-up, graph capture, and the steps in flight.

mod reload;

use std::{collections::HashMap, sync::Arc, time::Instant};

use baton_core::{
    AdapterLimits, BatchExecutionDescriptor, DraftPlan, PAGE_TOKENS, Placement, StepOutput,
    StepPlan, TokenId, TokenMask,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, ImageEncoder, JoinContext,
    MemoryPart, PageStore, PlanLimits, Reports, STEPS_IN_FLIGHT_MAX, ShardLink, SleepLevel,
    StagedWeights,
};
use baton_model::{DraftModel, Model};

pub use self::reload::stage_weights;
use crate::{
    CudaOptions,
    adapters::Adapters,
    cache::{Checksum, Pages, Pool, Store},
    collective::{self, AllGather, Membership, Transport},
    drafter::{DraftNetwork, Drafter},
    error::Result,
    fit,
    layers::{
        Network, PassSize, Peers,
        moe::{self, RoutedExperts},
    },
    linear::compact::CopyLimits,
    parts::{Parts, Site},
    ridge,
    runtime::{Event, Gpu, Graph, Ledger, Loader, Stream, libraries::Nccl},
    sampler::{Acceptor, Exchange, Sampler},
    step::{Limits, StepWords},
    tower::Tower,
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
    options: CudaOptions,
    copies: Option<CopyLimits>,
    loader: Loader,
    /// The memory of the [`Parts`], and that of the KV pools.
    weights: Ledger,
    pools: Ledger,
    exchanged_bytes_max: Option<usize>,
    /// Declared before the next two, whose communicators cannot end while a graph uses them.
    pub(crate) graphs: HashMap<BatchExecutionDescriptor, Graph>,
    membership: Option<Membership>,
    all_gather: Option<AllGather>,
    pub(crate) link: ShardLink,
    pub(crate) stream: Stream,
    pub(crate) network: Network,
    pub(crate) pool: Pool,
    /// Only the first shard has the store, which serves for all, and any drafter and tower.
    store: Option<Arc<Store>>,
    adapters: Option<Adapters>,
    routed: Option<RoutedExperts>,
    /// A model that pools has none.
    sampler: Option<Sampler>,
    acceptor: Option<Acceptor>,
    pub(crate) drafter: Option<Drafter>,
    tower: Option<Arc<Tower>>,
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
        fit::check(model, config, options, &ordinals)?;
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
        let loader = options.loader(&gpu);
        let limits = Limits::of(config, decoder.vocab_size);

        let copies = fit::copy_limits(&gpu, (model, drafter), config, options, shard)?;
        let (mut weights, mut pools) = (Ledger::default(), Ledger::default());
        let site = Site { loader: &loader, stream: &stream, config, options, shard, copies };
        let Parts { sampler, network, adapters, routed, draft_network, acceptor, tower, numerics } =
            weights.record(|| Parts::new(site, model, drafter))?;
        let checksum = Checksum::new(&loader);
        let connect = || AllGather::connect(&loader, &stream, &link, transport);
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
        let pool = pools.record(|| Pool::new(&gpu, layout, pages, limits.fork_pages()))?;
        let all_pages = link.all_gather(Pages::of(&pool))?;
        let store = (shard.index == 0).then(|| Store::new(all_pages, checksum).map(Arc::new));
        let plan_limits = PlanLimits {
            config: config.clone(),
            vocab_size: decoder.vocab_size,
            kv_pages: pages as u32,
            groups: layout.groups.len(),
            state_pages: network.state_pages,
            grouped: placement.is_grouped(),
        };
        let drafter =
            |drafts| pools.record(|| Drafter::new(&stream, drafts, &plan_limits, &network.taps));
        let flight = |_| {
            let (step, exchange) =
                (network.slots.host_words(&stream)?, Exchange::new(&gpu, &limits)?);
            Ok(Flight { step, exchange, done: Event::new(&gpu)? })
        };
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
                ridge_tokens: ridge::tokens(decoder, options, options.kernel_set(&gpu), shard),
                reports: Reports {
                    logprobs_modes: true,
                    routing: routed.as_ref().map(RoutedExperts::shape),
                },
            },
            drafter: draft_network.map(drafter).transpose()?,
            flights: (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?,
            limits: plan_limits,
            placement,
            options: options.clone(),
            copies,
            loader,
            weights,
            pools,
            exchanged_bytes_max: moe::exchanged_bytes_max(decoder, &limits, placement),
            graphs: HashMap::new(),
            membership: None,
            all_gather,
            link,
            store: store.transpose()?,
            stream,
            network,
            pool,
            adapters,
            routed,
            sampler,
            acceptor,
            tower,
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
            let earlier = self.graphs.remove(&descriptor);
            let graph = self
                .stream
                .capture_over(earlier, || self.enqueue(descriptor, descriptor.num_reqs))?;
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
        if let Some(sampler) = &mut self.sampler {
            sampler.begin(stream, plan, &mut flight.exchange)?;
        }
        self.network.slots.send(stream, plan, &[], &mut flight.step)?;
        let graph = self.graphs.get(&descriptor);
        if let Some(adapters) = &mut self.adapters {
            let logits = if graph.is_some() { descriptor.num_reqs } else { plan.num_logits() };
            let size = [descriptor.num_tokens as usize, logits as usize];
            adapters.send(stream, plan, size, self.launched % STEPS_IN_FLIGHT_MAX)?;
        }
        // Those may have freed memory, which waits for every kernel. So none may yet wait for a shard.
        self.link.barrier()?;
        match graph {
            Some(graph) => graph.replay(&self.stream)?,
            None => self.enqueue(descriptor, plan.num_logits())?,
        }
        let flight = self.launched % STEPS_IN_FLIGHT_MAX;
        self.routed.iter_mut().try_for_each(|routed| routed.request(&self.stream, plan, flight))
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
        if let Some(sampler) = &mut self.sampler {
            sampler.sample(&self.stream, self.network.logits(), masks, &mut flight.exchange)?;
            if let Some((acceptor, rows)) =
                self.acceptor.as_ref().zip(flight.exchange.rows_with_trees())
            {
                acceptor.run(&self.stream, rows, sampler, &self.network.slots, &self.pool)?;
            }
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
        let index = self.collected % STEPS_IN_FLIGHT_MAX;
        let flight = &self.flights[index];
        flight.done.wait()?;
        self.collected += 1;
        let mut output = flight.exchange.output();
        self.routed.iter().for_each(|routed| routed.fill(&mut output, index));
        Ok(output)
    }

    fn draft(&mut self, plan: &DraftPlan) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        assert_eq!(self.collected, self.launched, "a step is in flight");
        let (Some(drafter), Some(sampler)) = (&mut self.drafter, &mut self.sampler) else {
            return Err(DeviceError("there is no drafter".into()));
        };
        let refusal = |why| DeviceError(format!("the drafter cannot run its plan: {why}"));
        self.limits
            .check_drafts(plan, drafter.model.draft_limits, self.latest_tokens)
            .map_err(refusal)?;
        self.stream.gpu().bind()?;
        Ok(drafter.draft(&self.stream, plan, &self.network.taps, sampler)?)
    }

    fn check_device(&mut self) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        self.flights[0].done.record(&self.stream)?;
        Ok(self.stream.is_idle().map(drop)?)
    }

    fn image_encoder(&self) -> Option<Arc<dyn ImageEncoder>> {
        Some(self.tower.clone()?)
    }

    fn adapter_limits(&self) -> Option<AdapterLimits> {
        self.limits.config.adapters
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        Some(self.store.clone()?)
    }

    fn is_reloadable(&self) -> bool {
        true
    }

    fn check_weights(&mut self, weights: StagedWeights) -> Result<StagedWeights, DeviceError> {
        Ok(self.rehearse(&weights).map(|()| weights)?)
    }

    fn replace_weights(&mut self, weights: StagedWeights) -> Result<(), DeviceError> {
        Ok(self.rebuild(weights)?)
    }

    fn offloaded_bytes(&self) -> usize {
        self.weights.saved_bytes()
    }

    fn sleep(&mut self, level: SleepLevel) -> Result<(), DeviceError> {
        Ok(self.fall_asleep(level)?)
    }

    fn wake(&mut self, part: MemoryPart) -> Result<(), DeviceError> {
        Ok(self.wake_part(part)?)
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
