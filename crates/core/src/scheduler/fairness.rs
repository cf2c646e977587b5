//! Shares slots, KV pages and each step's prefill budget equally among the tenants that want them.
//!
//! What one tenant does not want goes to the others, so a lone tenant gets everything. When a
//! tenant waits while another holds clearly more, one of the other's requests is preempted.

use std::collections::BTreeMap;

use super::DecodeFirstScheduler;
use super::budget::Budget;
use super::sequence::Sequence;
use crate::{SlotId, TenantId};

/// A tenant keeps a lead of one slot, and of one in this many of its own. Such a lead goes away as
/// requests end, and preempting for it would throw prefills away again and again.
const LEAD_KEPT_PARTS: usize = 8;

/// What one tenant holds and wants, before a step's prefill is planned.
#[derive(Debug, Default)]
pub(super) struct TenantShare {
    pub tenant: TenantId,
    /// Its slots, most senior first.
    slots: Vec<SlotId>,
    /// The tokens in those slots, which stand for their pages. A state counts by its size.
    tokens: u64,
    /// Those of its slots that have a prompt under way, and the tokens that those have left.
    pub prefilling: Vec<SlotId>,
    pub prefill_left: u64,
    waiting: usize,
    waiting_tokens: u64,
    round_robin_key: (u64, u64),
    /// How many of the free slots it may take in this step.
    pub new_slots: usize,
}

impl TenantShare {
    pub fn wants_prefill(&self) -> bool {
        self.new_slots > 0 || !self.prefilling.is_empty()
    }

    /// Of `budget`, what this tenant could use, but no more than one of so many equal `parts`.
    pub fn part_of(&self, budget: Budget, parts: usize) -> Budget {
        let tokens = self.prefill_left + if self.new_slots > 0 { self.waiting_tokens } else { 0 };
        let part = |whole: u32, wanted: u64| u64::from(whole / parts as u32).min(wanted) as u32;
        Budget {
            tokens: part(budget.tokens, tokens),
            long_tokens: part(budget.long_tokens, tokens),
            logits: part(budget.logits, (self.prefilling.len() + self.new_slots) as u64),
        }
    }

    fn most_junior(&self) -> Option<SlotId> {
        self.slots.last().copied()
    }
}

impl DecodeFirstScheduler {
    /// Each tenant that has requests, those with the least KV first, with the free slots dealt out.
    pub(super) fn tenant_shares(&self) -> Vec<TenantShare> {
        let mut shares = BTreeMap::<TenantId, TenantShare>::new();
        let state_tokens = self.groups.state_tokens();
        for (slot, sequence) in self.slots.iter() {
            let share = shares.entry(sequence.turn.tenant).or_default();
            share.slots.push(slot);
            share.tokens += sequence.tokens().len() as u64 + state_tokens;
            if sequence.prefill_left() > 0 && !sequence.is_loading() && !sequence.awaits_images() {
                share.prefilling.push(slot);
                share.prefill_left += u64::from(sequence.prefill_left());
            }
        }
        for (tenant, queue) in self.queue.tenants() {
            let share = shares.entry(tenant).or_default();
            (share.waiting, share.waiting_tokens) = (queue.requests(), queue.tokens_to_compute);
            share.round_robin_key = queue.round_robin_key();
        }
        let shares = shares.into_iter().map(|(tenant, share)| TenantShare { tenant, ..share });
        let mut shares: Vec<_> = shares.collect();
        for _ in self.slots.order().len()..self.config.max_num_seqs as usize {
            let wanting = shares.iter_mut().filter(|share| share.new_slots < share.waiting);
            let poorest =
                wanting.min_by_key(|it| (it.slots.len() + it.new_slots, it.round_robin_key));
            let Some(share) = poorest else { break };
            share.new_slots += 1;
        }
        shares.sort_by_key(|share| (share.tokens, share.round_robin_key));
        shares
    }

    /// The sequence to preempt when a running one finds no page.
    pub(super) fn victim_for_growth(&self) -> SlotId {
        let richest = self.tenant_shares().pop();
        richest.and_then(|share| share.most_junior()).expect("some sequence wants a page")
    }

    /// The sequence to preempt for another tenant's that waits, if any. A tenant always keeps its
    /// most senior one, so each of them progresses.
    pub(super) fn victim_for_fairness(&self) -> Option<SlotId> {
        // Nearly always, nothing waits or one tenant has everything.
        let first = self.queue.first()?.tenant;
        let is_alone = self.queue.tenants().count() == 1
            && self.slots.iter().all(|(_, sequence)| sequence.turn.tenant == first);
        if is_alone {
            return None;
        }
        let shares = self.tenant_shares();
        if self.slots.is_full() {
            let waiting = shares.iter().filter(|share| share.waiting > 0);
            let fewest = waiting.map(|share| share.slots.len()).min()?;
            let richest = shares.iter().max_by_key(|share| share.slots.len())?;
            let most = richest.slots.len();
            return richest.most_junior().filter(|_| most > fewest + 1 + most / LEAD_KEPT_PARTS);
        }
        let turn = self.short_of_pages?;
        let needed =
            self.queue.get(turn).map(Sequence::tokens)?.len() as u64 + self.groups.state_tokens();
        let held = shares.iter().find(|share| share.tenant == turn.tenant)?.tokens;
        let richest = shares.iter().rfind(|share| share.slots.len() > 1)?;
        richest.most_junior().filter(|_| richest.tokens > held + needed)
    }
}
