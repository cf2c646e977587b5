//! Admission, and the split of what decoding leaves of a step.
//!
//! Each tenant gets its part of the budget. Of that, the prompt whose turn it is may count on a
//! fixed part, so nothing starves it. The rest goes to the shortest prompts first, so a long one starves
//! nothing, and equal prompts finish one by one.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::mem;
use std::ops::Add;

use super::budget::Budget;
use super::fairness::TenantShare;
use super::queue::ShortestFirst;
use super::sequence::Turn;
use super::{DecodeFirstScheduler, Place};
use crate::cache::StateBlocks;
use crate::{SlotId, StepPlan};

/// For chunks longer than their reserved pages allow, a step may evict one part in this many of the
/// pool. So a long prompt with window groups leaves most of the prefix cache alone.
const BORROWED_POOL_PARTS: usize = 8;

/// The candidates for one step's prefill budget.
struct PrefillCandidates {
    /// The tenant that is being planned for. Its `prefilling` slots are those with no row yet.
    share: TenantShare,
    /// Pages that must stay available: the next ones of each sequence that may still grow, or that
    /// sequence would soon preempt another.
    headroom: usize,
    /// False once a sequence has been turned away, so that those behind it cannot take the pages
    /// that it waits for.
    admits: bool,
    /// Pages that this step's chunks may yet take for their window groups, until it is collected.
    borrowable: usize,
}

/// What becomes of a waiting sequence that is offered a slot.
enum Admission {
    Prefills(SlotId),
    /// It waits for its prefix, its images or its adapter, and the next in line may go ahead.
    AwaitsPages,
    Refused,
}

impl DecodeFirstScheduler {
    /// `plan` has its decodes.
    pub(super) fn plan_prefill(&mut self, plan: &mut StepPlan) {
        (self.steps, self.short_of_pages) = (self.steps + 1, None);
        self.review_adapter_slots();
        self.recall_deferred();
        let (decodes, image) = (plan.rows.len() as u32, self.launch_uncut_image(plan));
        let mut shares = self.tenant_shares();
        if let Some((served, _)) = image {
            shares.iter_mut().for_each(|share| share.prefilling.retain(|&slot| slot != served));
        }
        shares.retain(TenantShare::wants_prefill);
        let backlog = self.prefill_backlog(&shares);
        let paced = self.pacer.next(backlog, decodes, self.config.max_num_batched_tokens);
        let mut budget = Budget::beside(decodes, paced, backlog.tokens, &self.config)
            .saturating_sub(image.map(|(_, cost)| cost).unwrap_or_default());
        if self.keeps_prompts_whole {
            return self.plan_whole_prompts(shares, budget, plan);
        }
        let (mut candidates, mut shares) = (self.candidates(), shares.into_iter());
        while !budget.is_spent()
            && let Some(share) = shares.next()
        {
            let later = shares.as_slice();
            let parts = later.iter().map(|other| other.part_of(budget, later.len() + 1));
            let kept = parts.fold(Budget::default(), Budget::add);
            candidates.share = share;
            budget = kept + self.plan_tenant(budget - kept, &mut candidates, plan);
        }
    }

    /// Tenants add one prompt at a time: first the one whose turn it is, and then their shortest,
    /// until one does not fit. That one keeps its slot. The tenant whose prompt has held a slot for
    /// longest begins, and any prompt fits an empty step, so none starves.
    fn plan_whole_prompts(
        &mut self,
        mut shares: Vec<TenantShare>,
        mut budget: Budget,
        plan: &mut StepPlan,
    ) {
        shares.sort_by_cached_key(|share| {
            share
                .prefilling
                .iter()
                .map(|&slot| self.slots[slot].admission)
                .min()
                .unwrap_or(u64::MAX)
        });
        let mut turns: VecDeque<_> = shares.into_iter().map(|share| (share, true)).collect();
        let mut candidates = self.candidates();
        while !budget.is_spent()
            && let Some((share, is_first)) = turns.pop_front()
        {
            candidates.share = share;
            let next = match is_first {
                true => self.first_in_turn(&mut candidates),
                false => self.next_shortest(&mut candidates, budget),
            };
            let Some(slot) = next else { continue };
            let prefilling = &mut candidates.share.prefilling;
            prefilling.retain(|&other| other != slot);
            prefilling.sort_by_key(|&slot| Reverse(ShortestFirst::of(&self.slots[slot])));
            let fits = self.slots[slot].prefill_left() <= budget.tokens;
            if fits {
                budget = budget - self.launch_chunk(slot, budget, &mut candidates, plan);
            }
            if fits || is_first {
                turns.push_back((mem::take(&mut candidates.share), false));
            }
        }
    }

    /// Returns what the tenant leaves of `budget`.
    fn plan_tenant(
        &mut self,
        mut budget: Budget,
        candidates: &mut PrefillCandidates,
        plan: &mut StepPlan,
    ) -> Budget {
        let Some(first) = self.first_in_turn(candidates) else { return budget };
        let mut share = self.slots[first].chunk_cost(budget.part(self.pacer.first_in_line_parts()));
        // The chunk may grow into what the others leave, and then reach the end of its prompt.
        share.logits = share.logits.max(1);
        budget = budget - share;
        let mut unclaimed = Some(share);

        candidates
            .share
            .prefilling
            .sort_by_key(|&slot| Reverse(ShortestFirst::of(&self.slots[slot])));
        while !budget.is_spent()
            && let Some(slot) = self.next_shortest(candidates, budget)
        {
            if let Some(share) = unclaimed.take_if(|_| slot == first) {
                budget = budget + share;
            }
            if budget.tokens_for(self.slots[slot].is_long) > 0 {
                budget = budget - self.launch_chunk(slot, budget, candidates, plan);
            }
        }
        if let Some(share) = unclaimed {
            budget = budget + share;
            budget = budget - self.launch_chunk(first, budget, candidates, plan);
        }
        budget
    }

    /// A chunk is as long as both the budget and the pages allow, which may be no chunk at all.
    fn launch_chunk(
        &mut self,
        slot: SlotId,
        budget: Budget,
        candidates: &mut PrefillCandidates,
        plan: &mut StepPlan,
    ) -> Budget {
        let sequence = &mut self.slots[slot];
        let end = sequence.launched + sequence.chunk_cost(budget).tokens;
        let spare = self.pool.available().saturating_sub(candidates.headroom);
        let allowed = spare.min(candidates.borrowable);
        candidates.borrowable -= sequence.tables.grow_within(&mut self.pool, end, allowed);
        let tokens = budget.tokens.min(sequence.tables.capacity() - sequence.launched);
        if tokens == 0 || sequence.chunk_cost(Budget { tokens, ..budget }).tokens == 0 {
            return Budget::default();
        }
        let cost = sequence.launch_chunk(slot, Budget { tokens, ..budget }, &self.pool, plan);
        sequence.served_at = self.steps;
        self.prefill_tokens += u64::from(cost.tokens);
        if sequence.tables.state.as_ref().is_some_and(StateBlocks::is_at_snapshot) {
            self.leave_snapshot(slot, candidates.headroom);
        }
        self.defer_other_answers(slot);
        cost
    }

    fn leave_snapshot(&mut self, slot: SlotId, headroom: usize) {
        let kept = if self.config.reserve_kv { self.promised() } else { headroom };
        let sequence = &mut self.slots[slot];
        let is_prefilled = sequence.prefill_left() == 0;
        if let Some(state) = &mut sequence.tables.state {
            state.leave_snapshot(&mut self.pool, kept, is_prefilled);
        }
    }

    fn candidates(&self) -> PrefillCandidates {
        let headroom = self.slots.growing() * self.groups.count();
        let part = self.pool.usage().total() as usize / BORROWED_POOL_PARTS;
        let borrowable = self.pool.expendable().max(part);
        PrefillCandidates { share: TenantShare::default(), headroom, admits: true, borrowable }
    }

    fn first_in_turn(&mut self, candidates: &mut PrefillCandidates) -> Option<SlotId> {
        let running =
            candidates.share.prefilling.iter().copied().min_by_key(|&slot| self.slots[slot].turn);
        while let Some(turn) = self.queue.first_of(candidates.share.tenant)
            && running.is_none_or(|slot| turn < self.slots[slot].turn)
        {
            match self.admit(turn, candidates) {
                Admission::Prefills(slot) => {
                    candidates.share.prefilling.push(slot);
                    return Some(slot);
                }
                Admission::AwaitsPages => {}
                Admission::Refused => break,
            }
        }
        running
    }

    /// `candidates.share.prefilling` must have the shortest last.
    fn next_shortest(
        &mut self,
        candidates: &mut PrefillCandidates,
        budget: Budget,
    ) -> Option<SlotId> {
        let running =
            candidates.share.prefilling.last().map(|&slot| ShortestFirst::of(&self.slots[slot]));
        while let Some(key) = self.queue.shortest_of(candidates.share.tenant)
            && running.is_none_or(|other| key < other)
            && budget.tokens_for(self.queue.get_mut(key.turn).is_long) > 0
        {
            match self.admit(key.turn, candidates) {
                Admission::Prefills(slot) => return Some(slot),
                Admission::AwaitsPages => {}
                Admission::Refused => break,
            }
        }
        candidates.share.prefilling.pop()
    }

    fn admit(&mut self, turn: Turn, candidates: &mut PrefillCandidates) -> Admission {
        if !candidates.admits || candidates.share.new_slots == 0 {
            return Admission::Refused;
        }
        if self.defer_for_adapter(turn) || self.defer_if_shared(turn) {
            return Admission::AwaitsPages;
        }
        let kept =
            if self.config.reserve_kv { self.kept_beside_holds(turn) } else { candidates.headroom };
        let to_load = self.queue.get_mut(turn).acquire_pages(&mut self.pool, &self.groups, kept);
        let Some(to_load) = to_load else {
            candidates.admits = false;
            self.short_of_pages = Some(turn);
            self.note_turned_away(turn);
            return Admission::Refused;
        };
        let mut sequence = self.queue.admit(turn);
        sequence.adapter_slot = self.adapters.take(&sequence);
        sequence.served_at = self.steps;
        candidates.share.new_slots -= 1;
        candidates.headroom += usize::from(sequence.may_grow()) * self.groups.count();
        let id = sequence.id;
        let slot = self.slots.insert(sequence);
        self.places.insert(id, Place::Running(slot));
        if !to_load.is_empty() {
            self.begin_loads(slot, to_load);
            return Admission::AwaitsPages;
        }
        self.outputs.extend(self.slots[slot].start());
        if self.slots[slot].awaits_images() {
            return Admission::AwaitsPages;
        }
        Admission::Prefills(slot)
    }
}
