//! Two ways to drive an executor: through the engine, or with steps laid out by hand.

use baton_core::{
    AdapterLimits, BatchExecutionDescriptor, CacheKind, PAGE_TOKENS, PageId, Request, Row,
    RowInput, RowOutput, SamplingParams, SchedulerConfig, SlotId, StatePages, StepPlan,
    TableUpdate, TokenId, TokenMask, capture_list, capture_list_with_trees,
};
use baton_engine::{DrafterInfo, Engine, EngineConfig, Executor, ExecutorConfig, ExecutorInfo};
use baton_model::Model;

use crate::Backend;

/// The sizes of an executor and of the engine over it.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub seqs: u32,
    pub batched_tokens: u32,
    pub context: u32,
    pub pool_tokens: u32,
    /// The recurrent states that [`executor`] makes room for, beyond `pool_tokens`.
    pub states: u32,
    pub graphs: bool,
    pub prefix_caching: bool,
    pub overlap: bool,
    /// The drafter whose trees the executor must verify.
    pub speculation: Option<DrafterInfo>,
    pub adapters: Option<AdapterLimits>,
}

impl Limits {
    /// Room for `seqs` sequences of `context` tokens, with graphs and overlap but no prefix cache.
    pub fn new(seqs: u32, batched_tokens: u32, context: u32) -> Self {
        let pool_tokens = seqs * context.next_multiple_of(PAGE_TOKENS as u32);
        Self {
            seqs,
            batched_tokens,
            context,
            pool_tokens,
            states: 2 * seqs,
            graphs: true,
            prefix_caching: false,
            overlap: true,
            speculation: None,
            adapters: None,
        }
    }

    /// With room to verify chains of `drafts` drafts.
    pub fn drafting(self, drafts: u32) -> Self {
        Self { speculation: Some(DrafterInfo::chain(drafts)), ..self }
    }

    pub fn executor_config(self) -> ExecutorConfig {
        let scheduler = SchedulerConfig::new(self.seqs, self.batched_tokens, self.context);
        let trees = self.speculation.map(|x| (x.row_tokens(), x.limits(&scheduler, None)));
        ExecutorConfig {
            max_num_seqs: self.seqs,
            max_num_batched_tokens: self.batched_tokens,
            max_model_len: self.context,
            kv_cache_tokens: Some(self.pool_tokens.into()),
            capture: match trees {
                _ if !self.graphs => Vec::new(),
                None => capture_list(self.seqs, self.batched_tokens),
                Some((row, limits)) => {
                    capture_list_with_trees(self.seqs, self.batched_tokens, row, limits.logits_max)
                }
            },
            speculation: trees.map(|(_, limits)| limits),
            adapters: self.adapters,
        }
    }

    /// `executor` must have been built for these limits.
    pub fn engine_over(self, executor: impl Executor + 'static, model: &Model) -> Engine {
        let config = EngineConfig {
            scheduler: SchedulerConfig {
                prefix_caching: self.prefix_caching,
                ..SchedulerConfig::new(self.seqs, self.batched_tokens, self.context)
            },
            capture: self.executor_config().capture,
            vocab_size: model.decoder.vocab_size as u32,
            fingerprint: "conformance".into(),
            overlap: self.overlap,
        };
        Engine::new(Box::new(executor), config).expect("the limits are valid")
    }
}

/// A fresh executor, whose pool also has room for the model's recurrent states.
pub fn executor<B: Backend>(backend: &B, model: &Model, limits: Limits) -> B::Executor {
    backend.build(model, &config_with_states(backend, model, limits))
}

pub(crate) fn config_with_states(
    backend: &impl Backend,
    model: &Model,
    mut limits: Limits,
) -> ExecutorConfig {
    if model.decoder.recurrents().next().is_some() {
        // Only an executor knows how many pages a state takes.
        let small = Limits { graphs: false, ..Limits::new(1, 16, 16) }.executor_config();
        let probe = backend.build(model, &small);
        let ExecutorInfo { state_pages, groups, .. } = probe.info();
        limits.pool_tokens +=
            limits.states * (state_pages.div_ceil(groups.len()) * PAGE_TOKENS) as u32;
    }
    limits.executor_config()
}

/// An engine over a fresh executor.
pub fn engine(backend: &impl Backend, model: &Model, limits: Limits) -> Engine {
    limits.engine_over(executor(backend, model, limits), model)
}

/// A request for exactly `max_tokens` greedy tokens, with log-probabilities and one alternative.
pub fn greedy(prompt: &[TokenId], max_tokens: u32) -> Request {
    Request {
        max_tokens: Some(max_tokens),
        sampling: SamplingParams { temperature: 0.0, logprobs: Some(1), ..Default::default() },
        ..Request::new(prompt.to_vec())
    }
}

/// A sequence with its slot and pages chosen by hand. Each of these pages stands for one in
/// every cache group; see [`run`].
#[derive(Clone)]
pub struct Sequence {
    slot: SlotId,
    pub pages: Vec<PageId>,
    pub prompt: Vec<TokenId>,
    pub sampling: SamplingParams,
    /// Tokens fed so far.
    len: u32,
}

impl Sequence {
    /// It samples with its own seed and a penalty, so that it shows any state mixed up in its slot.
    pub fn new(slot: u32, pages: impl IntoIterator<Item = u32>, prompt: Vec<TokenId>) -> Self {
        let sampling = SamplingParams {
            seed: slot.into(),
            frequency_penalty: 0.5,
            logprobs: Some(2),
            ..SamplingParams::default()
        };
        let pages = pages.into_iter().map(PageId).collect();
        Self { slot: SlotId(slot), pages, prompt, sampling, len: 0 }
    }

    /// Adds a row that samples: after the whole prompt at first, and then after the pending token.
    pub fn add_to(&mut self, plan: &mut StepPlan) {
        let prompt_len = self.prompt.len() as u32;
        let (input, tables) = if self.len == 0 {
            plan.setups.push(self.slot, &self.sampling, &self.prompt, prompt_len, &[], 0);
            let table = TableUpdate { first: 0, pages: self.pages.clone() };
            (RowInput::Chunk { start: 0, tokens: self.prompt.clone() }, vec![table])
        } else {
            (RowInput::Pending { position_max: self.len }, Vec::new())
        };
        self.len = input.end_max();
        let score = Vec::new();
        let state = Default::default();
        plan.rows.push(Row { slot: self.slot, input, tables, state, score, sample: true });
    }
}

/// One row for each of `sequences`.
pub fn plan(sequences: &mut [Sequence]) -> StepPlan {
    let mut plan = StepPlan::default();
    sequences.iter_mut().for_each(|sequence| sequence.add_to(&mut plan));
    plan
}

/// The first entry of a group's table that a row which starts at `position` may read.
pub(crate) fn first_live_page(kind: CacheKind, position: u32) -> usize {
    match kind {
        CacheKind::Full => 0,
        CacheKind::Window(window) => (position + 1).saturating_sub(window) as usize / PAGE_TOKENS,
    }
}

/// The page that a [`Sequence`]'s `page` stands for in one of `groups` cache groups.
pub(crate) fn page_in_group(page: PageId, group: usize, groups: usize) -> PageId {
    PageId(page.0 * groups as u32 + group as u32)
}

/// The pages of one of the states that [`executor`] made room for, from the end of the pool.
pub(crate) fn state_pages(info: &ExecutorInfo, index: u32) -> StatePages {
    let pages = (0..info.kv_pages).rev().skip(index as usize * info.state_pages);
    pages.take(info.state_pages).map(PageId).collect()
}

/// Turns each row's one table into a table for each of `groups`. Like the scheduler, it leaves out
/// the entries before a window.
fn spread_over(groups: &[CacheKind], plan: &StepPlan) -> StepPlan {
    let mut plan = plan.clone();
    for row in &mut plan.rows {
        let Some(TableUpdate { first, pages }) = row.tables.pop() else { continue };
        let start = if let RowInput::Chunk { start, .. } = row.input { start } else { 0 };
        let update = |(group, &kind)| {
            let dead = first_live_page(kind, start).saturating_sub(first as usize);
            let own = |page: &PageId| page_in_group(*page, group, groups.len());
            TableUpdate {
                first: first + dead as u32,
                pages: pages[dead..].iter().map(own).collect(),
            }
        };
        row.tables = groups.iter().enumerate().map(update).collect();
    }
    plan
}

/// Runs one step to its end, eagerly unless `graph` is given. Its rows have at most one table,
/// which stands for that of every cache group. A sequence's first row writes its recurrent states
/// to pages that follow from its slot, unless it names others.
pub fn run(
    executor: &mut impl Executor,
    plan: &StepPlan,
    graph: Option<BatchExecutionDescriptor>,
    masks: &[TokenMask],
) -> Vec<RowOutput> {
    let descriptor = graph.unwrap_or(BatchExecutionDescriptor::eager(plan.shape()));
    let info = executor.info();
    let mut plan = spread_over(&info.groups, plan);
    for Row { slot, input, state, .. } in &mut plan.rows {
        let is_first = state.read.is_some() || matches!(input, RowInput::Chunk { start: 0, .. });
        if is_first && info.state_pages > 0 {
            state.write.get_or_insert_with(|| state_pages(info, slot.0));
        }
    }
    executor.forward(&plan, descriptor).expect("forward");
    executor.sample(masks).expect("sample");
    executor.collect().expect("collect").rows
}
