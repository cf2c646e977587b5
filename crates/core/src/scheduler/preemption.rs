//! Takes slots and pages from running sequences, which later go on from their tokens and whatever
//! is still cached.
//!
//! A step in flight pins its sequences' pages, so nothing is preempted until it has been committed.

use std::collections::HashSet;
use std::mem;

use super::{DecodeFirstScheduler, Place};
use crate::{RequestId, SlotId};

impl DecodeFirstScheduler {
    /// These requests, and no others, are paused from now on: they wait although they could run.
    /// With `reserve_kv`, one that runs already goes on.
    pub fn set_paused(&mut self, paused: HashSet<RequestId>) {
        let before = mem::replace(&mut self.paused, paused);
        for id in before.symmetric_difference(&self.paused) {
            match self.places.get(id) {
                Some(&Place::Waiting(turn)) if before.contains(id) => self.queue.resume(turn),
                Some(&Place::Waiting(turn)) => self.queue.pause(turn),
                Some(Place::Running(_)) | None => {}
            }
        }
    }

    /// Preempts the paused sequences, and at most one more for another tenant's sake. Returns false
    /// instead if that has to wait for a step in flight.
    pub(super) fn make_way(&mut self) -> bool {
        if self.config.reserve_kv {
            return true;
        }
        let paused = self.slots.iter().filter(|(_, sequence)| self.paused.contains(&sequence.id));
        let mut victims: Vec<_> = paused.map(|(slot, _)| slot).collect();
        if victims.is_empty() {
            victims.extend(self.victim_for_fairness());
        }
        if !victims.is_empty() && !self.in_flight.is_empty() {
            return false;
        }
        self.yields += victims.len() as u64;
        victims.into_iter().for_each(|slot| self.preempt(slot));
        true
    }

    /// Finds the pages that each sequence needs to go on, preempting if it must. Returns false
    /// instead while a step or a copy is about to give pages back, which may be enough.
    pub(super) fn reserve_next_rows(&mut self) -> bool {
        let mut rank = 0;
        while let Some(&slot) = self.slots.order().get(rank) {
            if self.slots[slot].reserve_next_row(&mut self.pool) {
                rank += 1;
            } else if self.in_flight.is_empty() && !self.copies.will_free_pages(&self.pool) {
                let victim = self.victim_for_growth();
                rank -= usize::from(self.slots.order()[..rank].contains(&victim));
                self.preemptions += 1;
                self.preempt(victim);
            } else {
                return false;
            }
        }
        true
    }

    pub(super) fn preempt(&mut self, slot: SlotId) {
        let mut sequence = self.slots.remove(slot);
        sequence.release_pages(&mut self.pool);
        sequence.turn.fresh = false;
        self.enqueue(sequence);
    }
}
