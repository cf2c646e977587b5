//! The sequences that wait for a slot: a queue for each tenant, by turn and by length.

use std::collections::{BTreeMap, BTreeSet};

use super::sequence::{Sequence, Turn};
use super::sharing::Awaited;
use crate::{Backlog, PageHash, TenantId};

/// A tenant whose next request has a `priority` above zero lets this many others go first. The
/// bound keeps it from starving, and a priority below zero gains nothing over other tenants.
const YIELDED_ADMISSIONS: u64 = 8;
/// The first in line lets mostly cached prompts go ahead until this many have passed it. In strict
/// turn, a long queue would make each wait until its history had been evicted.
const PASSES_MAX: u32 = 8;

/// Orders like [`Turn`], except that less work goes before earlier arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShortestFirst {
    class: (i32, bool),
    tokens_to_compute: u32,
    pub turn: Turn,
    is_mostly_cached: bool,
}

impl ShortestFirst {
    pub fn of(sequence: &Sequence) -> Self {
        let turn = sequence.turn;
        let tokens_to_compute = sequence.tokens_to_compute();
        let is_mostly_cached = tokens_to_compute < sequence.prefill_left() / 2;
        Self { class: (turn.priority, turn.fresh), tokens_to_compute, turn, is_mostly_cached }
    }
}

/// One tenant's sequences that are neither paused nor deferred. It is never empty.
#[derive(Debug, Default)]
pub(super) struct TenantQueue {
    by_turn: BTreeSet<Turn>,
    by_length: BTreeSet<ShortestFirst>,
    /// By the names of their prompts. `None` only serves to start a search.
    by_prompt: BTreeSet<(PageHash, Option<Turn>)>,
    pub tokens_to_compute: u64,
    /// The count of all admissions at this tenant's latest, or when it began to wait.
    waiting_since: u64,
}

impl TenantQueue {
    pub fn requests(&self) -> usize {
        self.by_turn.len()
    }

    fn first(&self) -> Turn {
        *self.by_turn.first().expect("it is never empty")
    }

    /// Tenants that hold equally much are served in this order, which goes round.
    pub fn round_robin_key(&self) -> (u64, u64) {
        let first = self.first();
        let yielded = if first.priority > 0 { YIELDED_ADMISSIONS } else { 0 };
        (self.waiting_since + yielded, first.arrival)
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Paused and deferred ones too, which are in no tenant's queue.
    sequences: BTreeMap<Turn, (ShortestFirst, Box<Sequence>)>,
    deferred: BTreeMap<Turn, Awaited>,
    tenants: BTreeMap<TenantId, TenantQueue>,
    tokens: u64,
    admissions: u64,
}

impl Queue {
    pub fn backlog(&self) -> Backlog {
        Backlog { requests: self.sequences.len() as u32, tokens: self.tokens }
    }

    pub fn paused(&self) -> u32 {
        let in_line: usize = self.tenants.values().map(TenantQueue::requests).sum();
        (self.sequences.len() - in_line - self.deferred.len()) as u32
    }

    pub fn deferred(&self) -> impl Iterator<Item = (Turn, Awaited)> {
        self.deferred.iter().map(|(&turn, &awaited)| (turn, awaited))
    }

    /// The sequence keeps its turn, but is passed over until it is removed or paused.
    pub fn defer(&mut self, turn: Turn, awaited: Awaited) {
        self.pause(turn);
        self.deferred.insert(turn, awaited);
    }

    pub fn tenants(&self) -> impl Iterator<Item = (TenantId, &TenantQueue)> {
        self.tenants.iter().map(|(&tenant, queue)| (tenant, queue))
    }

    pub fn tokens_to_compute(&self) -> u64 {
        self.tenants.values().map(|queue| queue.tokens_to_compute).sum()
    }

    pub fn push(&mut self, sequence: Box<Sequence>, is_paused: bool) {
        let key = ShortestFirst::of(&sequence);
        self.tokens += sequence.tokens().len() as u64;
        self.sequences.insert(key.turn, (key, sequence));
        if !is_paused {
            self.resume(key.turn);
        }
    }

    /// The sequence that is next when no tenant holds anything.
    pub fn first(&self) -> Option<Turn> {
        let queue = self.tenants.values().min_by_key(|queue| queue.round_robin_key())?;
        Some(self.next_in(queue))
    }

    pub fn first_of(&self, tenant: TenantId) -> Option<Turn> {
        Some(self.next_in(self.tenants.get(&tenant)?))
    }

    /// The tenant's sequence that gets a slot before any other.
    fn next_in(&self, queue: &TenantQueue) -> Turn {
        let (first, shortest) =
            (queue.first(), queue.by_length.first().expect("it is never empty"));
        let may_pass = shortest.is_mostly_cached && self.sequences[&first].1.passes < PASSES_MAX;
        if may_pass { shortest.turn } else { first }
    }

    /// A tenant's sequences that are neither paused nor deferred, by turn.
    pub fn line_of(&self, tenant: TenantId) -> impl Iterator<Item = &Sequence> {
        let turns = self.tenants.get(&tenant).into_iter().flat_map(|queue| &queue.by_turn);
        turns.map(|turn| &*self.sequences[turn].1)
    }

    /// The first of those whose prompt has this name.
    pub fn first_with_prompt(&self, tenant: TenantId, name: PageHash) -> Option<Turn> {
        let &(found, turn) = self.tenants.get(&tenant)?.by_prompt.range((name, None)..).next()?;
        turn.filter(|_| found == name)
    }

    pub fn shortest_of(&self, tenant: TenantId) -> Option<ShortestFirst> {
        self.tenants.get(&tenant)?.by_length.first().copied()
    }

    pub fn get(&self, turn: Turn) -> Option<&Sequence> {
        self.sequences.get(&turn).map(|(_, sequence)| &**sequence)
    }

    pub fn get_mut(&mut self, turn: Turn) -> &mut Sequence {
        &mut self.sequences.get_mut(&turn).expect("the sequence waits").1
    }

    /// The sequence keeps its turn, but is passed over until it is resumed.
    pub fn pause(&mut self, turn: Turn) {
        self.deferred.remove(&turn);
        let (key, sequence) = &self.sequences[&turn];
        let Some(queue) = self.tenants.get_mut(&turn.tenant) else { return };
        if queue.by_turn.remove(&turn) {
            queue.by_length.remove(key);
            if let Some(name) = sequence.prompt_name {
                queue.by_prompt.remove(&(name, Some(turn)));
            }
            queue.tokens_to_compute -= u64::from(key.tokens_to_compute);
        }
        if queue.by_turn.is_empty() {
            self.tenants.remove(&turn.tenant);
        }
    }

    pub fn resume(&mut self, turn: Turn) {
        let (&(key, ref sequence), waiting_since) = (&self.sequences[&turn], self.admissions);
        let new = || TenantQueue { waiting_since, ..TenantQueue::default() };
        let queue = self.tenants.entry(turn.tenant).or_insert_with(new);
        if queue.by_turn.insert(turn) {
            queue.by_length.insert(key);
            queue.by_prompt.extend(sequence.prompt_name.map(|name| (name, Some(turn))));
            queue.tokens_to_compute += u64::from(key.tokens_to_compute);
        }
    }

    /// Removes a sequence that is to get a slot, which sends its tenant to the back of the round.
    pub fn admit(&mut self, turn: Turn) -> Box<Sequence> {
        self.admissions += 1;
        let queue = self.tenants.get_mut(&turn.tenant).expect("it is not paused");
        queue.waiting_since = self.admissions;
        let first = queue.first();
        let passes = &mut self.get_mut(first).passes;
        *passes = if turn == first { 0 } else { passes.saturating_add(1) };
        self.remove(turn)
    }

    pub fn remove(&mut self, turn: Turn) -> Box<Sequence> {
        self.pause(turn);
        let (_, sequence) = self.sequences.remove(&turn).expect("the sequence waits");
        self.tokens -= sequence.tokens().len() as u64;
        sequence
    }

    pub fn assert_consistent(&self) {
        let mut tokens = 0;
        for (key, sequence) in self.sequences.values() {
            assert_eq!(*key, ShortestFirst::of(sequence));
            let has_pages = sequence.tables.blocks().next().is_some();
            assert!(!has_pages, "{:?} waits with pages", sequence.id);
            tokens += sequence.tokens().len() as u64;
        }
        assert_eq!(self.tokens, tokens);
        for queue in self.tenants.values() {
            let keys = queue.by_turn.iter().map(|turn| self.sequences[turn].0);
            assert_eq!(queue.by_length, keys.collect());
            let named = |&turn| Some((self.sequences[&turn].1.prompt_name?, Some(turn)));
            assert_eq!(queue.by_prompt, queue.by_turn.iter().filter_map(named).collect());
            let to_compute = queue.by_length.iter().map(|key| u64::from(key.tokens_to_compute));
            assert_eq!(queue.tokens_to_compute, to_compute.sum());
        }
    }
}
