//! Shares the executor's adapter slots among the sequences.
//!
//! A sequence that has a slot of its own also holds that of its adapter. One whose adapter finds no
//! slot is deferred, so those behind it may pass. The deferred ones then *claim* adapter slots in the
//! order of their arrival. A claimed slot takes no request that arrives after the claim, so it
//! empties, and no adapter starves. All that wait for the new adapter then enter together.

use std::sync::{Arc, Weak};

use super::sequence::{Sequence, Turn};
use super::sharing::Awaited;
use super::{DecodeFirstScheduler, Place};
use crate::{AdapterDigest, AdapterSlot, AdapterWeights, RequestId, StepPlan};

#[derive(Debug, Default)]
pub(super) struct AdapterSlots(Vec<Holder>);

#[derive(Clone, Debug, Default)]
struct Holder {
    adapter: Option<AdapterDigest>,
    /// That adapter's weights, once a plan has given them to the executor.
    loaded: Option<Weak<AdapterWeights>>,
    /// The sequences that hold it, as of the step that is being planned.
    users: u32,
    /// The latest step in which it had any.
    used_at: u64,
    claim: Option<Claim>,
}

#[derive(Clone, Copy, Debug)]
struct Claim {
    by: RequestId,
    adapter: AdapterDigest,
    /// The latest arrival that may still use the adapter that is to leave.
    last_arrival: u64,
}

impl AdapterSlots {
    fn holding(&self, adapter: AdapterDigest) -> Option<usize> {
        self.0.iter().position(|slot| slot.adapter == Some(adapter))
    }

    fn claimed_for(&self, adapter: AdapterDigest) -> Option<usize> {
        self.0.iter().position(|slot| slot.claim.is_some_and(|claim| claim.adapter == adapter))
    }

    /// Of the slots that nobody has claimed, the one that is likely to be missed least.
    fn unclaimed(&self) -> Option<usize> {
        let unclaimed = (0..self.0.len()).filter(|&at| self.0[at].claim.is_none());
        unclaimed.min_by_key(|&at| (self.0[at].users, self.0[at].used_at))
    }

    /// The slot that a request could use now.
    fn find(&self, adapter: AdapterDigest, arrival: u64) -> Option<usize> {
        if let Some(at) = self.holding(adapter) {
            return self.0[at].claim.is_none_or(|it| arrival <= it.last_arrival).then_some(at);
        }
        self.claimed_for(adapter).or_else(|| self.unclaimed()).filter(|&at| self.0[at].users == 0)
    }

    /// For a sequence that is being admitted.
    pub fn take(&mut self, sequence: &Sequence) -> Option<AdapterSlot> {
        let adapter = sequence.adapter()?;
        let at = self.find(adapter, sequence.turn.arrival).expect("it was not deferred");
        let slot = &mut self.0[at];
        if slot.adapter != Some(adapter) {
            *slot = Holder { adapter: Some(adapter), ..Holder::default() };
        }
        slot.users += 1;
        Some(AdapterSlot(at as u32))
    }

    /// Whether a deferred request has nothing more to wait for.
    pub fn has_room(&self, adapter: AdapterDigest, turn: Turn) -> bool {
        self.find(adapter, turn.arrival).is_some()
    }
}

impl DecodeFirstScheduler {
    /// It precedes every request.
    pub fn set_adapter_slots(&mut self, count: u32) {
        assert!(self.places.is_empty(), "a sequence may hold one of the slots");
        self.adapters = AdapterSlots(vec![Holder::default(); count as usize]);
    }

    /// The executor's slots count as empty from now on. No sequence may be running.
    pub fn empty_adapter_slots(&mut self) {
        assert!(self.slots.iter().next().is_none(), "a sequence may hold one of the slots");
        self.adapters.0.fill(Holder::default());
    }

    /// Returns whether the request is deferred.
    pub(super) fn defer_for_adapter(&mut self, turn: Turn) -> bool {
        let sequence = self.queue.get_mut(turn);
        let lacking = sequence.adapter().filter(|&it| !self.adapters.has_room(it, turn));
        let Some(adapter) = lacking else { return false };
        let by = sequence.id;
        self.queue.defer(turn, Awaited::Adapter { adapter, by });
        true
    }

    /// Counts each slot's users, and settles the claims, before a step's admissions.
    pub(super) fn review_adapter_slots(&mut self) {
        let Self { adapters, places, paused, .. } = self;
        if adapters.0.is_empty() {
            return;
        }
        let waits =
            |id| matches!(places.get(&id), Some(Place::Waiting(_))) && !paused.contains(&id);
        for slot in &mut adapters.0 {
            (slot.users, slot.claim) = (0, slot.claim.filter(|claim| waits(claim.by)));
        }
        for slot in self.slots.iter().filter_map(|(_, sequence)| sequence.adapter_slot) {
            let slot = &mut adapters.0[slot.0 as usize];
            (slot.users, slot.used_at) = (slot.users + 1, self.steps);
        }
        // Another slot may have emptied before the claimed one.
        for at in 0..adapters.0.len() {
            if adapters.0[at].users > 0
                && adapters.0[at].claim.is_some()
                && let Some(empty) = adapters.unclaimed().filter(|&it| adapters.0[it].users == 0)
            {
                adapters.0[empty].claim = adapters.0[at].claim.take();
            }
        }
        while let Some(at) = adapters.unclaimed() {
            let wanting = self.queue.deferred().filter_map(|(turn, awaited)| match awaited {
                Awaited::Adapter { adapter, by } => Some((turn.arrival, adapter, by)),
                Awaited::Prefix(_) => None,
            });
            let has_no_slot = |it| adapters.holding(it).or(adapters.claimed_for(it)).is_none();
            let first = wanting.filter(|it| has_no_slot(it.1)).min_by_key(|it| it.0);
            let Some((_, adapter, by)) = first else { break };
            adapters.0[at].claim = Some(Claim { by, adapter, last_arrival: self.arrivals });
        }
    }

    /// `plan` has all its rows, and will be launched.
    pub(super) fn add_adapters(&mut self, plan: &mut StepPlan) {
        for (at, slot) in (0..).zip(&mut self.adapters.0) {
            if slot.users == 0 && slot.loaded.as_ref().is_some_and(|it| it.strong_count() == 0) {
                *slot = Holder { claim: slot.claim, ..Holder::default() };
                plan.adapters.unloads.push(AdapterSlot(at));
            }
        }
        let sequences = plan.rows.iter().map(|row| &self.slots[row.slot]);
        if sequences.clone().all(|sequence| sequence.adapter_slot.is_none()) {
            return;
        }
        for sequence in sequences {
            plan.adapters.rows.push(sequence.adapter_slot);
            let Some(slot) = sequence.adapter_slot else { continue };
            let loaded = &mut self.adapters.0[slot.0 as usize].loaded;
            if loaded.is_none() {
                let weights = sequence.request.adapter.as_ref().and_then(|it| it.weights.clone());
                let weights = weights.expect("a valid request has them");
                *loaded = Some(Arc::downgrade(&weights));
                plan.adapters.loads.push((slot, weights));
                self.adapter_swaps += 1;
            }
        }
    }

    pub(super) fn assert_adapters_are_held(&self) {
        for (slot, sequence) in self.slots.iter() {
            let held = sequence.adapter_slot.and_then(|it| self.adapters.0[it.0 as usize].adapter);
            assert_eq!(held, sequence.adapter(), "{slot:?} has lost its adapter");
        }
    }
}

impl Sequence {
    fn adapter(&self) -> Option<AdapterDigest> {
        self.request.adapter.as_ref().map(|adapter| adapter.digest)
    }
}
