//! Requests with a common prefix compute it once.
//!
//! A request whose prefix a running one is about to bring into the cache is *deferred*: it keeps its
//! turn, but those behind it may pass. It returns once the prefix is there, or as soon as the other
//! request ends or sits out a step, so it never waits for work that is not being done.

use super::sequence::{Sequence, Turn};
use super::{DecodeFirstScheduler, Place};
use crate::{AdapterDigest, RequestId, SlotId};

/// What a deferred request waits for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Awaited {
    Prefix(Prefix),
    /// A slot for the adapter of the request `by`.
    Adapter {
        adapter: AdapterDigest,
        by: RequestId,
    },
}

/// The first `blocks` of a running request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prefix {
    leader: RequestId,
    blocks: usize,
}

impl DecodeFirstScheduler {
    /// Returns whether the request is deferred.
    pub(super) fn defer_if_shared(&mut self, turn: Turn) -> bool {
        let waiting = self.queue.get_mut(turn);
        let reusable = waiting.name_blocks();
        let (mut shared, mut best) = (0, None::<Prefix>);
        for (_, leader) in self.slots.iter() {
            let common = leader.tables.common_blocks(&waiting.tables).min(reusable);
            shared = shared.max(common);
            // An urgent request does not go at the pace of a less urgent one.
            if leader.turn.priority <= turn.priority
                && let Some(blocks) = upcoming(leader, common, self.steps)
                && best.is_none_or(|best| blocks > best.blocks)
            {
                best = Some(Prefix { leader: leader.id, blocks });
            }
        }
        waiting.tables.shared_with_running = shared;
        let best = best.filter(|it| waiting.gains_by_waiting(&self.pool, &self.groups, it.blocks));
        let Some(prefix) = best else { return false };
        self.queue.defer(turn, Awaited::Prefix(prefix));
        true
    }

    /// Defers the other answers to the prompt that `leader` computes, wherever they are in line. They then return
    /// as short prompts, and need not wait for the long ones that arrived among them.
    pub(super) fn defer_other_answers(&mut self, leader: SlotId) {
        let Sequence { turn: Turn { tenant, .. }, prompt_name, .. } = self.slots[leader];
        while let Some(turn) =
            prompt_name.and_then(|name| self.queue.first_with_prompt(tenant, name))
            && self.defer_if_shared(turn)
        {}
    }

    /// Puts those that have nothing more to wait for back in line, by what they now have to compute.
    pub(super) fn recall_deferred(&mut self) {
        let is_upcoming = |Prefix { leader, blocks }| match self.places.get(&leader) {
            Some(&Place::Running(slot)) => {
                upcoming(&self.slots[slot], blocks, self.steps) == Some(blocks)
            }
            Some(Place::Waiting(_)) | None => false,
        };
        let over = self.queue.deferred().filter(|&(turn, awaited)| match awaited {
            Awaited::Prefix(prefix) => !is_upcoming(prefix),
            Awaited::Adapter { adapter, .. } => self.adapters.has_room(adapter, turn),
        });
        for turn in Vec::from_iter(over.map(|(turn, _)| turn)) {
            let sequence = self.queue.remove(turn);
            self.enqueue(sequence);
        }
    }
}

/// The most of its first `common` blocks after which `leader` will soon let others resume.
fn upcoming(leader: &Sequence, common: usize, step: u64) -> Option<usize> {
    leader.tables.upcoming(common).filter(|_| leader.makes_headway(step))
}
