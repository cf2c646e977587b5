//! Admission, and the split of what decoding leaves of a step.
//!
//! The prompt whose turn it is may count on half of the budget, so nothing starves it. The rest goes
//! to the shortest prompts first, so a long one starves nothing, and equal prompts finish one by one.

use std::cmp::Reverse;
use std::ops::{Add, Sub};

use super::queue::{ShortestFirst, Turn};
use super::{DecodeFirstScheduler, Place};
use crate::{SlotId, StepPlan};

/// Every stream that decodes waits for the whole step. With this many, prefill gets half the tokens.
const CROWD_OF_DECODES: usize = 128;

/// Room in a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub tokens: u32,
    pub logits: u32,
}

impl Budget {
    fn is_spent(self) -> bool {
        self.tokens == 0 || self.logits == 0
    }

    fn half(self) -> Self {
        Self { tokens: self.tokens.div_ceil(2), logits: self.logits.div_ceil(2) }
    }
}

impl Add for Budget {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { tokens: self.tokens + other.tokens, logits: self.logits + other.logits }
    }
}

impl Sub for Budget {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { tokens: self.tokens - other.tokens, logits: self.logits - other.logits }
    }
}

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
    pub(super) fn plan_prefill(&mut self, mut budget: Budget, plan: &mut StepPlan) {
        if plan.rows.len() >= CROWD_OF_DECODES {
            budget.tokens = budget.half().tokens;
        }
        let mut contenders = self.contenders();
        let Some(first) = self.first_in_turn(&mut contenders) else { return };
        let mut share = self.slots[first].chunk_cost(budget.half());
        // The chunk may grow into what the others leave, and then reach the end of its prompt.
        share.logits = share.logits.max(1);
        budget = budget - share;
        let mut unclaimed = Some(share);

        contenders.running.sort_by_key(|&slot| Reverse(ShortestFirst::of(&self.slots[slot])));
        while !budget.is_spent()
            && let Some(slot) = self.next_shortest(&mut contenders)
        {
            if let Some(share) = unclaimed.take_if(|_| slot == first) {
                budget = budget + share;
            }
            budget = budget - self.launch_chunk(slot, budget, plan);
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
    fn next_shortest(&mut self, contenders: &mut Contenders) -> Option<SlotId> {
        let running = contenders.running.last().map(|&slot| ShortestFirst::of(&self.slots[slot]));
        let waiting = self.queue.shortest().filter(|&key| running.is_none_or(|other| key < other));
        waiting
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
