//! One request's progress: what it has launched, and what has come back.

use std::ops::Range;

use super::budget::Budget;
use crate::cache::{KvPool, PageTables, Unloaded};
use crate::image::span_cut_at;
use crate::{
    AdapterSlot, CacheGroups, FinishReason, ImageFeatures, PageHash, PooledRow, Request, RequestId,
    RequestOutput, Row, RowInput, RowOutput, SlotId, StepPlan, TenantId, TokenId,
};

/// A place in a tenant's queue: by priority, then resumed before new, then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    pub tenant: TenantId,
    pub priority: i32,
    /// Neither preempted nor resumed from earlier output.
    pub fresh: bool,
    pub arrival: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Known tokens are left to feed, or the sequence waits.
    Prefill,
    /// Each row feeds the token that the row before it sampled.
    Decode,
    /// The last output is out. Slot and pages are held for the rows still in flight.
    Ended,
}

/// What the scheduler remembers of a row until its step is collected.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaunchedRow {
    pub slot: SlotId,
    pub start: u32,
    end: u32,
    /// The end of the tokens that it commits to a state.
    committed: u32,
    scores: usize,
    sample: bool,
    is_tree: bool,
}

impl From<&Row> for LaunchedRow {
    fn from(row: &Row) -> Self {
        Self {
            slot: row.slot,
            start: row.input.start_max(),
            end: row.input.end_max(),
            committed: row.input.start_max() + row.num_committed(),
            scores: row.score.len(),
            sample: row.sample,
            is_tree: matches!(row.input, RowInput::Tree { .. }),
        }
    }
}

#[derive(Debug)]
pub(super) struct Sequence {
    pub id: RequestId,
    pub turn: Turn,
    /// Its tokens grow as steps are collected.
    pub request: Request,
    /// No token is sampled for this position or a later one.
    pub final_len: u32,
    pub tables: PageTables,
    /// For each image, from when it is encoded until its last token is launched.
    pub features: Vec<Option<ImageFeatures>>,
    pub routed: RoutedExperts,
    /// That of its adapter, while it has a slot of its own.
    pub adapter_slot: Option<AdapterSlot>,
    pub phase: Phase,
    /// Positions that came from the cache or are in a launched step.
    pub launched: u32,
    pub rows_in_flight: u8,
    /// While it waits, the positions that the cache had when it joined the queue.
    expected_hits: u32,
    /// Whether it then had so many tokens to compute that it is paced.
    pub is_long: bool,
    /// The name of the last full block that it then had, which all answers to one prompt share.
    pub prompt_name: Option<PageHash>,
    /// How many have taken a slot while it was the first in its tenant's line.
    pub passes: u32,
    /// Counts the times that any sequence has taken a slot, up to this one's latest.
    pub admission: u64,
    /// The scheduler's count of steps when it last took a slot or got a chunk.
    pub served_at: u64,
    /// Where its first row in this slot started.
    pub inherited: Option<u32>,
    /// The prompt positions whose logits have yet to score the token after them.
    unscored: Range<u32>,
    /// Whether the slot has this sequence's sampling settings.
    set_up: bool,
    /// Whether it has ever had a slot.
    started: bool,
}

#[derive(Debug, Default)]
pub(super) struct RoutedExperts {
    /// From the request's `routed_experts_from`, which moves on as they are reported.
    pub unreported: Vec<u8>,
    /// Of the block that the sequence is filling.
    pub open_block: Vec<u8>,
}

impl Sequence {
    pub fn new(
        id: RequestId,
        request: Request,
        arrival: u64,
        tables: PageTables,
        max_model_len: u32,
    ) -> Self {
        let final_len = match request.finish_reason(max_model_len) {
            Some(_) if request.pooling.is_none() => request.tokens.len() as u32,
            _ => request.scheduled_len(max_model_len),
        };
        Self {
            id,
            turn: Turn {
                tenant: request.tenant,
                priority: request.priority,
                fresh: request.output().is_empty(),
                arrival,
            },
            final_len,
            tables,
            features: vec![None; request.images.len()],
            routed: RoutedExperts::default(),
            adapter_slot: None,
            phase: Phase::Prefill,
            launched: 0,
            rows_in_flight: 0,
            expected_hits: 0,
            is_long: false,
            prompt_name: None,
            passes: 0,
            admission: 0,
            served_at: 0,
            inherited: None,
            unscored: 0..if request.prompt_logprobs { request.prompt_len - 1 } else { 0 },
            set_up: false,
            started: false,
            request,
        }
    }

    pub fn tokens(&self) -> &[TokenId] {
        &self.request.tokens
    }

    /// `None` once it has ended.
    pub fn unfinished_request(&self) -> Option<&Request> {
        (self.phase != Phase::Ended).then_some(&self.request)
    }

    /// Of a tenant's sequences, the last by this key is preempted first.
    pub fn seniority(&self) -> (i32, u64) {
        (self.turn.priority, self.turn.arrival)
    }

    /// False for a request that arrived complete, which at most has a prompt to score.
    fn generates(&self) -> bool {
        self.tokens().len() < self.final_len as usize
    }

    /// Known tokens that are left to feed.
    pub fn prefill_left(&self) -> u32 {
        match self.phase {
            Phase::Prefill if self.generates() => self.tokens().len() as u32 - self.launched,
            Phase::Prefill => self.unscored.end - self.launched,
            Phase::Decode | Phase::Ended => 0,
        }
    }

    /// Those of [`Self::prefill_left`] that the cache is not expected to have.
    pub fn tokens_to_compute(&self) -> u32 {
        self.prefill_left() - self.expected_hits
    }

    /// False as soon as the row that reaches the length limit is launched.
    pub fn decodes(&self) -> bool {
        self.phase == Phase::Decode && self.launched + 1 < self.final_len
    }

    /// The most pages that it may yet need beside those that it has. The last token is never fed.
    pub fn pages_to_come(&self) -> usize {
        match self.phase {
            Phase::Ended => 0,
            _ => self.tables.pages_to_come(self.final_len - 1),
        }
    }

    pub fn may_grow(&self) -> bool {
        self.phase != Phase::Ended && self.tables.capacity() < self.final_len - 1
    }

    /// Whether it has ended and no step touches its slot or pages.
    pub fn is_spent(&self) -> bool {
        self.phase == Phase::Ended && self.rows_in_flight == 0
    }

    /// Whether it has a slot, but waits for blocks from a tier.
    pub fn is_loading(&self) -> bool {
        !self.tables.loading.is_empty()
    }

    pub fn end(&mut self) {
        self.phase = Phase::Ended;
    }

    /// The positions that the cache may supply. One that needs logits must be fed.
    fn reusable(&self) -> usize {
        let all_but_last = self.prefill_left().saturating_sub(1);
        (if self.unscored.is_empty() { all_but_last } else { self.unscored.start }) as usize
    }

    /// Estimates its prefill as it joins the queue, so that a short turn on a long, cached history
    /// counts as short.
    pub fn estimate_prefill(
        &mut self,
        pool: &KvPool,
        groups: &CacheGroups,
        unpaced_tokens_max: Option<u32>,
    ) {
        let reusable = self.routed_prefix(self.reusable(), &pool.routes);
        let reusable = &self.request.tokens[..reusable];
        self.expected_hits = self.tables.cached_tokens(pool, groups, reusable);
        self.is_long = unpaced_tokens_max.is_some_and(|max| self.tokens_to_compute() > max);
        self.prompt_name = self.tables.last_name(&self.request.tokens);
    }

    /// Names its blocks, so that they can be compared. Returns how many the cache may supply.
    pub fn name_blocks(&mut self) -> usize {
        let reusable = self.reusable();
        self.tables.name_blocks(&self.request.tokens, reusable)
    }

    /// Whether others can count on its prefill as `step` is planned. A prompt that is being scored
    /// advances by only a few tokens a step.
    pub fn makes_headway(&self, step: u64) -> bool {
        let is_served = self.is_loading() || self.rows_in_flight > 0 || self.served_at + 1 >= step;
        is_served && self.phase != Phase::Ended && self.unscored.is_empty()
    }

    /// Whether it had better resume after `blocks` later than start now.
    pub fn gains_by_waiting(&mut self, pool: &KvPool, groups: &CacheGroups, blocks: usize) -> bool {
        let reusable = &self.request.tokens[..self.reusable()];
        self.tables.gains_by_waiting(pool, groups, reusable, blocks)
    }

    /// Takes the full groups' pages for all known tokens, and the other groups' for a window and a chunk.
    /// Returns the blocks to fill from the tiers.
    pub fn acquire_pages(
        &mut self,
        pool: &mut KvPool,
        groups: &CacheGroups,
        headroom: usize,
    ) -> Option<Vec<Unloaded>> {
        let reusable = self.routed_prefix(self.reusable(), &pool.routes);
        let (tokens, positions) = (&self.request.tokens, self.prefill_left());
        let acquired = self.tables.acquire(pool, groups, tokens, reusable, positions, headroom)?;
        (self.launched, self.expected_hits) = (acquired.positions, 0);
        self.route_cached(&mut pool.routes);
        Some(acquired.to_load)
    }

    /// The output that announces the start, unless this is a return from preemption.
    pub fn start(&mut self) -> Option<RequestOutput> {
        let first = !std::mem::replace(&mut self.started, true);
        first.then(|| RequestOutput::started(self.id, self.launched))
    }

    /// Gives up all pages, and is then ready to start over from its tokens.
    pub fn release_pages(&mut self, pool: &mut KvPool) {
        assert_eq!(self.rows_in_flight, 0, "pages outlive the steps that touch them");
        self.tables.release(pool, &self.request.tokens);
        self.features.fill(None);
        (self.phase, self.launched, self.set_up) = (Phase::Prefill, 0, false);
    }

    /// Makes room for its next row, if there is one. Returns false if the pool has too few pages.
    pub fn reserve_next_row(&mut self, pool: &mut KvPool) -> bool {
        if self.phase != Phase::Prefill {
            return !self.decodes() || self.tables.grow(pool, self.launched + 1);
        }
        // This replaces the blocks that have left a window. A chunk in flight will free more of them.
        self.tables.reserve(pool, self.launched + self.prefill_left());
        let least = self.uncut_tokens_ahead().unwrap_or(1);
        self.rows_in_flight > 0 || self.tables.capacity() >= self.launched + least
    }

    pub fn launch_decode(&mut self, slot: SlotId, pool: &KvPool, plan: &mut StepPlan) {
        let input = RowInput::Pending { position_max: self.launched };
        self.launch(slot, input, Vec::new(), true, pool, plan);
    }

    /// The cost of the longest prefill chunk that fits `budget`, which has some of everything.
    pub fn chunk_cost(&self, budget: Budget) -> Budget {
        let left = self.prefill_left();
        let (limit, scores) = if self.unscored.is_empty() {
            (left, 0)
        } else if self.launched < self.unscored.start {
            // Scores start at a row's first token, so a preempted sequence first catches up.
            (self.unscored.start - self.launched, 0)
        } else {
            (left.min(budget.logits), self.unscored.len() as u32)
        };
        let mut tokens = limit.min(budget.tokens_for(self.is_long));
        if let Some(state) = &self.tables.state {
            tokens = state.chunk_end(self.launched + tokens, tokens == left) - self.launched;
        }
        if let Some(span) = span_cut_at(&self.tables.uncut, self.launched + tokens) {
            tokens = span.start - self.launched;
        }
        let sample = tokens == left && self.generates();
        let long_tokens = if self.is_long { tokens } else { 0 };
        Budget { tokens, long_tokens, logits: scores.min(tokens) + u32::from(sample) }
    }

    /// Adds the longest prefill chunk that fits `budget` to the plan, and returns its cost.
    pub fn launch_chunk(
        &mut self,
        slot: SlotId,
        budget: Budget,
        pool: &KvPool,
        plan: &mut StepPlan,
    ) -> Budget {
        let cost = self.chunk_cost(budget);
        let sample = cost.tokens == self.prefill_left() && self.generates();
        let scores = cost.logits - u32::from(sample);
        let ahead = &self.tokens()[self.launched as usize..];
        let score = ahead[1..][..scores as usize].to_vec();
        let tokens = ahead[..cost.tokens as usize].to_vec();
        self.unscored.start += scores;
        self.launch_images(self.launched + cost.tokens, plan);
        self.launch(
            slot,
            RowInput::Chunk { start: self.launched, tokens },
            score,
            sample,
            pool,
            plan,
        );
        cost
    }

    fn launch(
        &mut self,
        slot: SlotId,
        input: RowInput,
        score: Vec<TokenId>,
        sample: bool,
        pool: &KvPool,
        plan: &mut StepPlan,
    ) {
        self.inherited.get_or_insert(self.launched);
        self.launched = input.end_max();
        self.rows_in_flight += 1;
        if sample {
            self.phase = Phase::Decode;
        }
        let mut tables = Vec::new();
        self.tables.send(pool, self.launched, &mut tables);
        let state = self.tables.state.as_mut().map(|state| state.launch(self.launched));
        let pooling = self.request.pooling.filter(|_| sample);
        plan.pooled.extend(pooling.map(|params| PooledRow { row: plan.rows.len(), params }));
        plan.routed.extend(self.request.routed_experts_from.map(|_| plan.rows.len()));
        let sample = sample && pooling.is_none();
        let row = Row { slot, input, tables, state: state.unwrap_or_default(), score, sample };
        if !self.set_up && row.num_logits() > 0 {
            self.set_up = true;
            let Request { sampling, tokens, prompt_len, stop_tokens, min_tokens, .. } =
                &self.request;
            plan.setups.push(slot, sampling, tokens, *prompt_len, stop_tokens, *min_tokens);
        }
        plan.rows.push(row);
    }

    /// Takes in a collected row. An ended sequence discards the result, but its pages are cached.
    pub fn commit(
        &mut self,
        row: LaunchedRow,
        result: RowOutput,
        pool: &mut KvPool,
        max_model_len: u32,
    ) -> Option<RequestOutput> {
        if let Some(state) = &mut self.tables.state {
            state.collect(pool, row.committed);
        }
        if row.is_tree {
            return self.commit_tree(row.start, result, pool, max_model_len);
        }
        assert_eq!(
            (result.scores.len(), result.tokens.len()),
            (row.scores, usize::from(row.sample)),
            "the executor must return the scores and tokens that a row asks for"
        );
        self.rows_in_flight -= 1;
        let computed = self.tokens().len().min(row.end as usize);
        self.tables.publish(pool, &self.request.tokens[..computed]);
        if self.phase == Phase::Ended {
            return None;
        }
        self.tables.slide(pool, computed as u32);
        self.route_computed(row.start, row.end - row.start, &result.routed_experts, pool);
        if self.request.pooling.is_some() && row.end == self.request.prompt_len {
            assert!(!result.pooled.is_empty(), "the executor must return a pooled row's vector");
            let end = RequestOutput::finished(self.id, FinishReason::Stop);
            return Some(RequestOutput { pooled: result.pooled, ..end });
        }
        if row.scores == 0 && !row.sample {
            return None;
        }
        self.request.tokens.extend(result.tokens.iter().map(|token| token.id));
        let prompt_done = row.end + 1 >= self.request.prompt_len;
        Some(RequestOutput {
            prompt_logprobs: result.scores,
            tokens: result.tokens,
            finish: self.request.finish_reason(max_model_len).filter(|_| prompt_done),
            ..RequestOutput::empty(self.id)
        })
    }

    /// The last output of a request that arrived with nothing left to compute.
    pub fn finished_on_arrival(&self, max_model_len: u32) -> Option<RequestOutput> {
        let reason = self.request.finish_reason(max_model_len)?;
        let is_done = self.unscored.is_empty() && !self.generates();
        is_done.then(|| RequestOutput::finished(self.id, reason))
    }
}
