//! Admission, and the split of what decoding leaves of a step.
//!
//! The prompt whose turn it is may count on half of the budget, so nothing starves it. The rest goes
//! to the shortest prompts first, so a long one starves nothing, and equal prompts finish one by one.

use std::cmp::Reverse;

use super::budget::Budget;
use super::queue::{ShortestFirst, Turn};
use super::{DecodeFirstScheduler, Place};
use crate::{SlotId, StepPlan};

/// The contenders for one step's prefill budget.
struct Contenders {
    /// Those that have a slot and no row yet.
    running: Vec<SlotId>,
    /// Pages that admission must leave available: one for each sequence that may still grow, or a
    /// newcomer would be preempted at once. `None` once a sequence has been turned away, so that
    /// those behind it cannot take the pages that it waits for.
    headroom: Option<usize>,
}

impl DecodeFirstScheduler {
    /// `plan` has its decodes.
    pub(super) fn plan_prefill(&mut self, plan: &mut StepPlan) {
        let mut contenders = self.contenders();
        let begun = contenders.running.iter().map(|&slot| self.slots[slot].prefill_left());
        let backlog = begun.map(u64::from).sum::<u64>() + self.queue.tokens_to_compute();
        let mut budget = Budget::beside(plan.rows.len() as u32, backlog, &self.config);
        let Some(first) = self.first_in_turn(&mut contenders) else { return };
        let mut share = self.slots[first].chunk_cost(budget.half());
        // The chunk may grow into what the others leave, and then reach the end of its prompt.
        share.logits = share.logits.max(1);
        budget = budget - share;
        let mut unclaimed = Some(share);

        contenders.running.sort_by_key(|&slot| Reverse(ShortestFirst::of(&self.slots[slot])));
        while !budget.is_spent()
            && let Some(slot) = self.next_shortest(&mut contenders, budget)
        {
            if let Some(share) = unclaimed.take_if(|_| slot == first) {
                budget = budget + share;
            }
            if budget.tokens_for(self.slots[slot].is_long) > 0 {
                budget = budget - self.launch_chunk(slot, budget, plan);
            }
        }
        if let Some(share) = unclaimed {
            self.launch_chunk(first, budget + share, plan);
        }
    }

    fn launch_chunk(&mut self, slot: SlotId, budget: Budget, plan: &mut StepPlan) -> Budget {
        let cost = self.slots[slot].launch_chunk(slot, budget, plan);
        self.prefill_tokens += u64::from(cost.tokens);
        cost
    }

    fn contenders(&self) -> Contenders {
        let (mut running, mut headroom) = (Vec::new(), 0);
        for (slot, sequence) in self.slots.iter() {
            headroom += usize::from(sequence.may_grow());
            if sequence.prefill_left() > 0 {
                running.push(slot);
            }
        }
        Contenders { running, headroom: Some(headroom) }
    }

    fn first_in_turn(&mut self, contenders: &mut Contenders) -> Option<SlotId> {
        let running = contenders.running.iter().copied().min_by_key(|&slot| self.slots[slot].turn);
        if let Some(turn) = self.queue.first()
            && running.is_none_or(|slot| turn < self.slots[slot].turn)
            && let Some(slot) = self.admit(turn, contenders)
        {
            contenders.running.push(slot);
            return Some(slot);
        }
        running
    }

    /// `contenders.running` must have the shortest last.
    fn next_shortest(&mut self, contenders: &mut Contenders, budget: Budget) -> Option<SlotId> {
        let running = contenders.running.last().map(|&slot| ShortestFirst::of(&self.slots[slot]));
        let waiting = self.queue.shortest().filter(|&key| running.is_none_or(|other| key < other));
        waiting
            .filter(|key| budget.tokens_for(self.queue.get_mut(key.turn).is_long) > 0)
            .and_then(|key| self.admit(key.turn, contenders))
            .or_else(|| contenders.running.pop())
    }

    fn admit(&mut self, turn: Turn, contenders: &mut Contenders) -> Option<SlotId> {
        let headroom = contenders.headroom.take().filter(|_| !self.slots.is_full())?;
        let kept = if self.config.reserve_kv { self.kept_beside_holds(turn) } else { headroom };
        if !self.queue.get_mut(turn).acquire_pages(&mut self.pool, kept) {
            self.note_turned_away(turn);
            return None;
        }
        let mut sequence = self.queue.remove(turn);
        contenders.headroom = Some(headroom + usize::from(sequence.may_grow()));
        self.outputs.extend(sequence.start());
        let id = sequence.id;
        let slot = self.slots.insert(sequence);
        self.places.insert(id, Place::Running(slot));
        Some(slot)
    }
}
