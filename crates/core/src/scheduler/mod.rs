//! Picks the work for each step, and takes in its results.

mod adapters;
mod backlog;
mod budget;
mod drafts;
mod fairness;
mod freeze;
mod holds;
mod images;
mod offload;
mod pacing;
mod preemption;
mod prefill;
mod queue;
mod routing;
mod sequence;
mod sharing;
mod slots;

use std::collections::{HashMap, HashSet, VecDeque};
use std::num::NonZeroU32;

use self::adapters::AdapterSlots;
pub use self::drafts::DraftRoom;
use self::holds::Holds;
pub use self::holds::PinnedPages;
use self::offload::Copies;
use self::pacing::Pacer;
use self::queue::Queue;
use self::sequence::{LaunchedRow, Sequence, Turn};
use self::slots::Slots;
use crate::cache::{KvPool, PageTables, StateBlocks};
use crate::{
    Backlog, CacheGroups, ConfigError, FinishReason, PageChain, PageChanges, PoolUsage, Request,
    RequestId, RequestOutput, SchedulerConfig, SlotId, StepOutput, StepPlan, Tier, TierStats,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SchedulerStats {
    /// Unfinished requests that have a slot.
    pub running: u32,
    pub waiting: Backlog,
    /// Those of the waiting requests that are paused.
    pub paused: u32,
    /// Whether the latest step left a slot empty for want of pages.
    pub is_short_of_pages: bool,
    pub pool: PoolUsage,
    /// In the order of [`Tier::ALL`]; `None` for one that there is not.
    pub tiers: [Option<TierStats>; Tier::ALL.len()],
    /// Sequences that were preempted because the pool ran out.
    pub preemptions: u64,
    /// Those that were preempted for another tenant, or because they were paused.
    pub yields: u64,
    /// Known tokens that were computed, not found in the cache.
    pub prefill_tokens: u64,
    /// Times that an adapter was put into a slot.
    pub adapter_swaps: u64,
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Waiting(Turn),
    Running(SlotId),
}

/// Gives every running sequence its next token, and what is left of the step to prefill.
///
/// A step may be scheduled before earlier ones are committed. Steps are committed in order.
#[derive(Debug)]
pub struct DecodeFirstScheduler {
    config: SchedulerConfig,
    numerics_class: String,
    groups: CacheGroups,
    pool: KvPool,
    queue: Queue,
    slots: Slots,
    adapters: AdapterSlots,
    adapter_swaps: u64,
    holds: Holds,
    copies: Copies,
    recomputes_last_hit: bool,
    keeps_prompts_whole: bool,
    unpaced_tokens_max: Option<u32>,
    pacer: Pacer,
    /// Every unfinished request.
    places: HashMap<RequestId, Place>,
    paused: HashSet<RequestId>,
    is_frozen: bool,
    /// Whether the cache has been emptied since its changes were last taken.
    has_unreported_losses: bool,
    /// The sequence that the latest step would have admitted, had there been pages for it.
    short_of_pages: Option<Turn>,
    in_flight: VecDeque<Vec<LaunchedRow>>,
    outputs: Vec<RequestOutput>,
    /// How many have had their prefill planned.
    steps: u64,
    arrivals: u64,
    preemptions: u64,
    yields: u64,
    prefill_tokens: u64,
}

impl DecodeFirstScheduler {
    pub fn new(
        config: SchedulerConfig,
        kv_pages: u32,
        groups: CacheGroups,
        numerics_class: String,
    ) -> Result<Self, ConfigError> {
        let config = config.fit_to_pool(kv_pages, &groups)?;
        Ok(Self {
            numerics_class,
            groups,
            pool: KvPool::new(kv_pages),
            queue: Queue::default(),
            slots: Slots::new(config.max_num_seqs),
            adapters: AdapterSlots::default(),
            adapter_swaps: 0,
            holds: Holds::default(),
            copies: Copies::default(),
            recomputes_last_hit: false,
            keeps_prompts_whole: false,
            unpaced_tokens_max: None,
            pacer: Pacer::default(),
            places: HashMap::new(),
            paused: HashSet::new(),
            is_frozen: false,
            has_unreported_losses: false,
            short_of_pages: None,
            in_flight: VecDeque::new(),
            outputs: Vec::new(),
            steps: 0,
            arrivals: 0,
            preemptions: 0,
            yields: 0,
            prefill_tokens: 0,
            config,
        })
    }

    /// From now on, a prompt with more than `tokens` to compute gets only small steps beside decodes.
    pub fn pace_prompts_over(&mut self, tokens: u32) {
        self.unpaced_tokens_max = Some(tokens);
    }

    /// With a ridge, prompts beside decodes go in steps of about that many tokens, up to which the
    /// device is bound by reading its weights.
    pub fn set_ridge(&mut self, tokens: Option<NonZeroU32>) {
        self.pacer.ridge_tokens = tokens.map(NonZeroU32::get);
    }

    /// From now on, each row is a whole prompt. So nothing comes from the prefix cache, and the
    /// context is at most one step.
    pub fn keep_prompts_whole(&mut self) {
        self.keeps_prompts_whole = true;
        self.config.prefix_caching = false;
        self.config.max_model_len =
            self.config.max_model_len.min(self.config.max_num_batched_tokens);
    }

    /// With the context limit as capped by the pool.
    pub fn config(&self) -> &SchedulerConfig {
        &self.config
    }

    pub fn groups(&self) -> &CacheGroups {
        &self.groups
    }

    pub fn numerics_class(&self) -> &str {
        &self.numerics_class
    }

    pub fn stats(&self) -> SchedulerStats {
        let waiting = self.queue.backlog();
        SchedulerStats {
            running: self.places.len() as u32 - waiting.requests,
            waiting,
            paused: self.queue.paused(),
            is_short_of_pages: self.short_of_pages.is_some(),
            pool: self.pool.usage(),
            tiers: Tier::ALL.map(|tier| Some(self.pool.tier(tier)?.stats)),
            preemptions: self.preemptions,
            yields: self.yields,
            prefill_tokens: self.prefill_tokens,
            adapter_swaps: self.adapter_swaps,
        }
    }

    pub fn is_unfinished(&self, id: RequestId) -> bool {
        self.places.contains_key(&id)
    }

    /// The unfinished request in a slot that a step in flight has a row for, with its tokens as of
    /// the latest commit.
    pub fn running_in(&self, slot: SlotId) -> Option<(RequestId, &Request)> {
        let sequence = &self.slots[slot];
        Some((sequence.id, sequence.unfinished_request()?))
    }

    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether there is nothing to schedule, commit, take or wait for.
    pub fn is_idle(&self) -> bool {
        let all_are_paused = self.places.len() == self.queue.paused() as usize;
        (self.is_frozen || all_are_paused || self.waits_for_holds())
            && !self.has_unreported_losses
            && self.in_flight.is_empty()
            && self.outputs.is_empty()
            && !self.holds.has_news()
            && !self.awaits_copies()
    }

    /// Everything that is cached, by [`PageHash::prefix_in_kind`](crate::PageHash::prefix_in_kind).
    pub fn cached_pages(&self) -> Vec<u64> {
        self.pool.cached_prefixes()
    }

    /// Queues a request that has passed [`Request::validate`] and [`SchedulerConfig::check_room`],
    /// under an id that no unfinished request has.
    pub fn submit(&mut self, id: RequestId, request: Request) {
        assert!(!self.is_unfinished(id), "{id:?} is in use");
        let SchedulerConfig { prefix_caching, max_model_len, .. } = self.config;
        let cached = prefix_caching || request.always_cached;
        let chain = cached.then(|| PageChain::new(&self.numerics_class, &request));
        let mut tables = PageTables::new(&self.groups, chain, request.prompt_len);
        tables.recomputes_last_hit = self.recomputes_last_hit;
        if self.groups.keeps_images_whole() {
            tables.uncut = request.images.iter().map(|image| image.span.clone()).collect();
        }
        let (width, final_len) = (self.groups.state_pages(), request.scheduled_len(max_model_len));
        tables.state = (width > 0).then(|| StateBlocks::new(width, &request, final_len));
        self.arrivals += 1;
        let sequence = Sequence::new(id, request, self.arrivals, tables, max_model_len);
        match sequence.finished_on_arrival(max_model_len) {
            Some(output) => self.outputs.push(output),
            None => self.enqueue(Box::new(sequence)),
        }
    }

    fn enqueue(&mut self, mut sequence: Box<Sequence>) {
        sequence.estimate_prefill(&self.pool, &self.groups, self.unpaced_tokens_max);
        self.places.insert(sequence.id, Place::Waiting(sequence.turn));
        let is_paused = self.paused.contains(&sequence.id);
        self.queue.push(sequence, is_paused);
    }

    /// Ends a request, unless it has ended. No later plan has a row for it.
    pub fn cancel(&mut self, id: RequestId) {
        self.end_early(id, None);
    }

    /// Cancels a request through its own fault.
    pub fn fail(&mut self, id: RequestId, cause: String) {
        self.end_early(id, Some(cause));
    }

    fn end_early(&mut self, id: RequestId, failure: Option<String>) {
        match self.places.remove(&id) {
            None => return,
            Some(Place::Waiting(turn)) => drop(self.queue.remove(turn)),
            Some(Place::Running(slot)) => {
                self.slots[slot].end();
                self.vacate_if_spent(slot);
            }
        }
        let output = RequestOutput::finished(id, FinishReason::Cancelled);
        self.outputs.push(RequestOutput { failure, ..output });
    }

    /// Plans the next step, or returns `None` if nothing can run until a step is committed or a
    /// request arrives.
    pub fn schedule(&mut self) -> Option<StepPlan> {
        if self.is_frozen || !self.make_way() || !self.reserve_next_rows() {
            return None;
        }
        let running = self.slots.order().len();
        let mut plan = StepPlan { rows: Vec::with_capacity(running), ..StepPlan::default() };
        for rank in 0..running {
            let slot = self.slots.order()[rank];
            if self.slots[slot].decodes() {
                self.slots[slot].launch_decode(slot, &self.pool, &mut plan);
            }
        }
        self.plan_prefill(&mut plan);
        if plan.rows.is_empty() {
            return None;
        }
        self.add_adapters(&mut plan);
        self.in_flight.push_back(plan.rows.iter().map(LaunchedRow::from).collect());
        Some(plan)
    }

    /// Takes in the results of the oldest step in flight.
    pub fn commit(&mut self, step: StepOutput) {
        let rows = self.in_flight.pop_front().expect("a step is in flight");
        assert_eq!(step.rows.len(), rows.len(), "the executor must return every row of a step");
        self.outputs.reserve(rows.len());
        for (row, result) in rows.into_iter().zip(step.rows) {
            let sequence = &mut self.slots[row.slot];
            let output = sequence.commit(row, result, &mut self.pool, self.config.max_model_len);
            if let Some(mut output) = output {
                sequence.report_routed(&mut output, &self.pool.routes);
                if output.finish.is_some() {
                    sequence.end();
                    self.places.remove(&output.id);
                }
                self.outputs.push(output);
            }
            self.vacate_if_spent(row.slot);
        }
        self.holds.pin_exports(&mut self.pool);
    }

    /// How the cache has changed since the last call. A cancellation can change it too.
    pub fn take_page_changes(&mut self) -> PageChanges {
        self.has_unreported_losses = false;
        self.pool.take_changes()
    }

    fn vacate_if_spent(&mut self, slot: SlotId) {
        if self.slots[slot].is_spent() {
            self.slots.remove(slot).release_pages(&mut self.pool);
        }
    }

    /// Forgets every request, step in flight and page of the pool. Counters, holds and tiers go on.
    /// No copy may be awaited.
    pub fn clear(&mut self) {
        assert!(!self.awaits_copies(), "a copy still uses the pool");
        self.holds = std::mem::take(&mut self.holds).into_orphans(&self.pool);
        self.pool.clear();
        self.pool.claim(self.holds.orphaned());
        (self.queue, self.slots) = (Queue::default(), Slots::new(self.config.max_num_seqs));
        (self.places, self.paused, self.short_of_pages) = Default::default();
        (self.in_flight, self.outputs) = Default::default();
        self.empty_adapter_slots();
    }

    /// What has happened to requests since the last call, in order.
    pub fn take_outputs(&mut self) -> Vec<RequestOutput> {
        std::mem::take(&mut self.outputs)
    }

    /// Panics if the accounts do not balance. It visits every page, so it is for tests and simulation.
    pub fn assert_consistent(&self) {
        let held = self.slots.iter().flat_map(|(_, sequence)| sequence.tables.blocks());
        let pinned = Vec::from_iter(self.copies.pinned());
        self.pool.assert_consistent(held.chain(self.holds.blocks()), &pinned);
        self.queue.assert_consistent();
        self.assert_adapters_are_held();
        assert!(self.slots.iter().is_sorted_by_key(|(_, sequence)| sequence.seniority()));
        for (slot, sequence) in self.slots.iter() {
            let unfinished =
                matches!(self.places.get(&sequence.id), Some(&Place::Running(at)) if at == slot);
            let oldest = self.in_flight.iter().flatten().find(|row| row.slot == slot);
            assert!(unfinished || oldest.is_some(), "{slot:?} is held for nothing");
            let start = oldest.map_or(sequence.launched, |row| row.start);
            assert!(sequence.tables.reaches_back_from(start), "{slot:?} gave up a page too soon");
        }
    }
}
