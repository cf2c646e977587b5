//! The executor: `forward` and `sample` queue a step, and `collect` computes it.

use std::{collections::VecDeque, num::NonZeroUsize, sync::Arc};

use baton_core::{
    AdapterLimits, BatchExecutionDescriptor, DraftPlan, PageId, Placement, RowInput, RowOutput,
    StepOutput, StepPlan, TokenId, TokenMask, TokenTree,
};
use baton_engine::{
    Collective, DeviceError, Executor, ExecutorConfig, ExecutorInfo, HostCollective, ImageEncoder,
    JoinContext, PageStore, PlanLimits, Reports, STEPS_IN_FLIGHT_MAX, ShardLink, ShardedExecutor,
    SleepLevel, StagedWeights,
};
use baton_model::{DType, DraftModel, ImageSlots, Model};

use crate::{
    Isa, KvDType, Machine, Sampler,
    adapters::AdapterSlots,
    decoder::{Activations, Decoder},
    draft::Drafter,
    group::Group,
    kv::{self, KvCache},
    memory::Arena,
    pooler::Pooler,
    slots::Slots,
    weights::Weights,
};

/// Goes up with any change to the bits of a result.
pub(crate) const ARITHMETIC_VERSION: u32 = 1;
/// The fewest logits worth handing to another thread.
const TASK_LOGITS_MIN: usize = 8 << 10;

#[derive(Clone, Debug, Default)]
pub struct CpuOptions {
    /// Unset, one for each core that the process may use.
    pub threads: Option<NonZeroUsize>,
    pub kv_dtype: KvDType,
    /// Unset, the fastest.
    pub isa: Option<Isa>,
    pub placement: Placement,
}

pub struct CpuExecutor {
    info: ExecutorInfo,
    limits: PlanLimits,
    machine: Machine,
    group: Group,
    /// `None` while the weights are discarded.
    decoder: Option<Decoder>,
    pooler: Option<Pooler>,
    kv: KvCache,
    store: Arc<dyn PageStore>,
    activations: Activations,
    slots: Slots,
    adapters: AdapterSlots,
    /// Present if the model takes images. Only the first shard has its tower.
    images: Option<ImageSlots>,
    tower: Option<Arc<dyn ImageEncoder>>,
    drafter: Option<Drafter>,
    /// Of the latest step.
    step_tokens: u32,
    /// After `forward` and before `sample`.
    launching: Option<StepPlan>,
    in_flight: VecDeque<(StepPlan, Vec<TokenMask>)>,
}

impl CpuExecutor {
    pub fn new(
        model: &Model,
        config: &ExecutorConfig,
        options: &CpuOptions,
    ) -> Result<Self, DeviceError> {
        Self::with_drafter(model, None, config, options)
    }

    pub fn with_drafter(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CpuOptions,
    ) -> Result<Self, DeviceError> {
        Self::shard(model, drafter, config, options, ShardLink::default())
    }

    /// With `count` shards, each of which has its own weights and pool and a share of the threads.
    pub fn sharded(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CpuOptions,
        count: usize,
    ) -> Result<ShardedExecutor<Self>, DeviceError> {
        let layers = kv::cache_layers(&model.decoder, options.kv_dtype);
        let has_layout = |shard| model.decoder.cache_layout(&layers, shard).map(drop);
        model.decoder.check_split(count, has_layout).map_err(DeviceError)?;
        ShardedExecutor::new(count, |link| Self::shard(model, drafter, config, options, link))
    }

    fn shard(
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        options: &CpuOptions,
        link: ShardLink,
    ) -> Result<Self, DeviceError> {
        // Every shard keeps the taps, since they decide which rows it computes.
        let activations = Activations::with_taps(drafter.map_or(&[], DraftModel::taps));
        let (shard, drafter) = (link.shard, drafter.filter(|_| link.shard.index == 0));
        let group = Group { placement: options.placement, exchange: None, shards: link };
        let Weights { machine, threads, decoder, pooler, draft_weights, tower } =
            Weights::new(model, drafter, options, &group)?;
        let isa = machine.isa;
        // After the weights, so that it is sized from the memory that they leave.
        let (kv, draft_kv) = KvCache::pair(
            &model.decoder,
            drafter.map(|x| &x.decoder),
            config,
            options.kv_dtype,
            &group.shards,
        )?;
        let plural = if threads.get() == 1 { "" } else { "s" };
        let shards =
            if shard.is_whole() { String::new() } else { format!("{} shards of ", shard.count) };
        let kv_dtype = DType::from(options.kv_dtype).name();
        let choice = model.decoder.numerics.map_or(String::new(), |choice| format!("-{choice}"));
        let groups = kv.layout.groups.len();
        Ok(Self {
            info: ExecutorInfo {
                device: format!("cpu ({}, {shards}{threads} thread{plural})", isa.name()),
                numerics: format!("cpu-f32-kv-{kv_dtype}-v{ARITHMETIC_VERSION}{choice}"),
                batch_invariant: true,
                runner: model.runner(),
                kv_pages: kv.pages,
                groups: kv.layout.groups.clone(),
                state_pages: kv.state_pages,
                ridge_tokens: None,
                reports: Reports { logprobs_modes: true, routing: model.decoder.routing_shape() },
            },
            limits: PlanLimits {
                config: config.clone(),
                vocab_size: model.decoder.vocab_size,
                kv_pages: kv.pages,
                groups,
                state_pages: kv.state_pages,
                grouped: options.placement.is_grouped(),
            },
            machine,
            store: kv.store(&group.shards)?,
            group,
            decoder: Some(decoder),
            pooler,
            kv,
            activations,
            drafter: draft_weights
                .zip(draft_kv)
                .map(|(weights, kv)| Drafter::new(weights, kv, config.max_num_seqs)),
            images: model.vision.as_ref().map(|vision| {
                ImageSlots::new(
                    vision.tokens,
                    model.decoder.hidden_size,
                    config.max_num_seqs as usize,
                )
            }),
            tower,
            step_tokens: 0,
            slots: Slots::new(config.max_num_seqs, groups),
            adapters: AdapterSlots::new(config.adapters),
            launching: None,
            in_flight: VecDeque::new(),
        })
    }

    /// A KV page as it is stored.
    pub fn page_bytes(&self, page: PageId) -> &[u8] {
        self.kv.page_bytes(page)
    }

    /// Fills every KV page and all scratch memory with NaN, so that a test sees any stray read.
    pub fn poison(&mut self) {
        self.kv.fill_with_nan();
        self.activations.fill_with_nan();
        self.drafter.iter_mut().for_each(Drafter::fill_with_nan);
    }

    /// The raw logits of the drafter's latest pass, a row for each draft that it chose.
    pub fn draft_logits(&self) -> &[f32] {
        self.drafter.as_ref().map_or(&[], Drafter::logits)
    }

    /// Scores and samples from the logits of the forward pass.
    fn outputs(&mut self, plan: &StepPlan, masks: &[TokenMask]) -> Vec<RowOutput> {
        let vocab_size = self.limits.vocab_size;
        let mut logits = self.activations.logits.chunks_exact(vocab_size);
        let inputs: Vec<Vec<_>> = plan
            .rows
            .iter()
            .map(|x| logits.by_ref().take(x.num_logits() as usize).collect())
            .collect();
        let mut outputs = vec![RowOutput::default(); plan.rows.len()];
        let grain = TASK_LOGITS_MIN.div_ceil(vocab_size);
        self.machine.pool.for_rows_with_grain(&mut outputs, 1, grain, |index, output| {
            let (row, logits) = (&plan.rows[index], &inputs[index]);
            let slot = self.slots.get(row.slot);
            let Some(sampler) = &slot.sampler else { return };
            let mut by_node = vec![None; row.num_picks() as usize];
            for mask in masks.iter().filter(|mask| mask.row == index) {
                by_node[mask.node as usize] = Some(&mask.allowed[..]);
            }
            if let RowInput::Tree { start, tree } = &row.input {
                output[0] = verify(sampler, *start, tree, logits, &by_node);
                return;
            }
            let (scored, sampled) = logits.split_at(row.score.len());
            output[0] = RowOutput {
                scores: scored
                    .iter()
                    .zip(&row.score)
                    .map(|(x, &id)| sampler.score(x, id))
                    .collect(),
                tokens: sampled.iter().map(|x| sampler.sample(x, slot.len, by_node[0])).collect(),
                ..RowOutput::default()
            };
        });
        self.activations.routes.report(plan, &mut outputs);
        outputs
    }
}

impl Executor for CpuExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        if self.launching.is_some() {
            return Err(misuse("the step before it was never sampled"));
        }
        if self.in_flight.len() == STEPS_IN_FLIGHT_MAX {
            return Err(misuse("too many steps are in flight"));
        }
        let checked = self.limits.check(plan, descriptor);
        checked.map_err(|problem| misuse(&format!("{problem} ({descriptor:?})")))?;
        self.launching = Some(plan.clone());
        Ok(())
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        let plan = self.launching.take().ok_or_else(|| misuse("it has no forward pass"))?;
        PlanLimits::check_masks(&plan, masks).map_err(misuse)?;
        self.in_flight.push_back((plan, masks.to_vec()));
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        let (plan, masks) =
            self.in_flight.pop_front().ok_or_else(|| misuse("none is in flight"))?;
        let mut batch =
            self.slots.advance(&plan, &self.info).map_err(|problem| misuse(&problem))?;
        match &mut self.images {
            Some(images) => batch.place_images(images, &plan).map_err(misuse)?,
            None if plan.images.is_empty() => {}
            None => return Err(misuse("the model takes no images")),
        }
        batch.adapters = self.adapters.advance(&plan).map_err(misuse)?;
        let pooled = self.pooler.as_ref().map(|x| x.want_states(&plan, &mut batch));
        self.activations.routes.begin(&plan, self.info.reports.routing);
        let Self { machine, group, kv, activations, .. } = self;
        let decoder = self.decoder.as_ref().ok_or_else(|| misuse("it has no weights"))?;
        decoder.forward(machine, group, kv, &batch, activations)?;
        self.step_tokens = plan.num_tokens();
        let rows = match self.pooler.as_ref().zip(pooled) {
            Some((pooler, runs)) => {
                pooler.outputs(&mut self.machine, &plan, &self.activations.normed, &runs)
            }
            None => self.outputs(&plan, &masks),
        };
        for (row, output) in plan.rows.iter().zip(&rows) {
            self.slots.get_mut(row.slot).settle(row, output, &mut self.kv);
        }
        Ok(StepOutput { rows })
    }

    fn draft(&mut self, plan: &DraftPlan) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        let drafter = self.drafter.as_mut().ok_or_else(|| misuse("it has no drafter"))?;
        if self.launching.is_some() || !self.in_flight.is_empty() {
            return Err(misuse("drafting has to wait for the steps in flight"));
        }
        self.limits.check_drafts(plan, drafter.limits(), self.step_tokens).map_err(misuse)?;
        drafter.run(&mut self.machine, plan, &self.slots, &self.activations.taps)
    }

    fn image_encoder(&self) -> Option<Arc<dyn ImageEncoder>> {
        self.tower.clone()
    }

    fn adapter_limits(&self) -> Option<AdapterLimits> {
        self.limits.config.adapters
    }

    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        Some(self.store.clone())
    }

    fn is_reloadable(&self) -> bool {
        true
    }

    fn replace_weights(&mut self, mut staged: StagedWeights) -> Result<(), DeviceError> {
        let own = staged.0.pop().filter(|_| staged.0.is_empty());
        let weights = own.and_then(|weights| weights.downcast::<Weights>().ok());
        let Weights { machine, decoder, pooler, draft_weights, tower, .. } =
            *weights.ok_or_else(|| misuse("the weights were staged for another executor"))?;
        self.machine.weights = machine.weights;
        (self.decoder, self.pooler, self.tower) = (Some(decoder), pooler, tower);
        if let Some(drafter) = &mut self.drafter {
            drafter.weights = draft_weights;
        }
        Ok(())
    }

    /// The weights are in host memory already, and a page of the pool comes back when it is written.
    fn sleep(&mut self, level: SleepLevel) -> Result<(), DeviceError> {
        self.kv.discard()?;
        self.drafter.iter_mut().try_for_each(Drafter::discard_pages)?;
        self.activations.shrink();
        self.adapters.clear();
        if level == SleepLevel::DiscardWeights {
            self.machine.weights = Arena::default();
            (self.decoder, self.pooler, self.tower) = (None, None, None);
            self.drafter.iter_mut().for_each(|drafter| drafter.weights = None);
        }
        Ok(())
    }

    fn placement(&self) -> Placement {
        self.group.placement
    }

    fn join(&mut self, context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        let exchange = context.exchange.clone();
        self.group.exchange = Some(exchange.clone());
        self.machine.pool.progress = context.progress.clone();
        Ok(Box::new(HostCollective { exchange, ranks: self.group.placement.size }))
    }

    fn leave(&mut self) -> Result<(), DeviceError> {
        self.group.exchange = None;
        self.launching = None;
        self.in_flight.clear();
        Ok(())
    }
}

/// Picks a token at every node of a tree rooted at position `start`, and reports the accepted ones.
fn verify(
    sampler: &Sampler,
    start: u32,
    tree: &TokenTree,
    logits: &[&[f32]],
    masks: &[Option<&[u32]>],
) -> RowOutput {
    // The sampler as it would be after the drafts on the way to a node, and the position that follows.
    let at = |node: u32| {
        let path = tree.path_to(node);
        let drafts: Vec<_> = path[1..].iter().map(|&node| tree.tokens()[node as usize]).collect();
        (
            sampler.after(&drafts),
            logits[node as usize],
            start + path.len() as u32,
            masks[node as usize],
        )
    };
    let pick = |node| {
        let (sampler, logits, position, mask) = at(node);
        sampler.pick(logits, position, mask)
    };
    let picks: Vec<_> = (0..tree.len() as u32).map(pick).collect();
    let report = |node| {
        let (sampler, logits, position, mask) = at(node);
        sampler.report(logits, position, mask, picks[node as usize])
    };
    let tokens = tree.accept(&picks).into_iter().map(report).collect();
    RowOutput { tokens, picks, ..RowOutput::default() }
}

pub(crate) fn misuse(problem: &str) -> DeviceError {
    DeviceError(format!("the CPU executor refused a step: {problem}"))
}
