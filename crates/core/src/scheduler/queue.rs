//! The sequences that wait for a slot, by turn and by length.

use std::collections::{BTreeMap, BTreeSet};

use super::sequence::Sequence;
use crate::Backlog;

/// A place in line: by priority, then resumed before new, then by arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    pub priority: i32,
    /// Neither preempted nor resumed from earlier output.
    pub fresh: bool,
    pub arrival: u64,
}

/// Orders like [`Turn`], except that less work goes before earlier arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShortestFirst {
    class: (i32, bool),
    tokens_to_compute: u32,
    pub turn: Turn,
}

impl ShortestFirst {
    pub fn of(sequence: &Sequence) -> Self {
        let turn = sequence.turn;
        let tokens_to_compute = sequence.tokens_to_compute();
        Self { class: (turn.priority, turn.fresh), tokens_to_compute, turn }
    }
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    by_turn: BTreeMap<Turn, (ShortestFirst, Box<Sequence>)>,
    by_length: BTreeSet<ShortestFirst>,
    tokens: u64,
    tokens_to_compute: u64,
}

impl Queue {
    pub fn backlog(&self) -> Backlog {
        Backlog { requests: self.by_turn.len() as u32, tokens: self.tokens }
    }

    pub fn tokens_to_compute(&self) -> u64 {
        self.tokens_to_compute
    }

    pub fn push(&mut self, sequence: Box<Sequence>) {
        let key = ShortestFirst::of(&sequence);
        self.tokens += sequence.tokens().len() as u64;
        self.tokens_to_compute += u64::from(key.tokens_to_compute);
        self.by_length.insert(key);
        self.by_turn.insert(key.turn, (key, sequence));
    }

    pub fn first(&self) -> Option<Turn> {
        self.by_turn.keys().next().copied()
    }

    pub fn shortest(&self) -> Option<ShortestFirst> {
        self.by_length.first().copied()
    }

    pub fn get_mut(&mut self, turn: Turn) -> &mut Sequence {
        &mut self.by_turn.get_mut(&turn).expect("the sequence waits").1
    }

    pub fn remove(&mut self, turn: Turn) -> Box<Sequence> {
        let (key, sequence) = self.by_turn.remove(&turn).expect("the sequence waits");
        self.by_length.remove(&key);
        self.tokens_to_compute -= u64::from(key.tokens_to_compute);
        self.tokens -= sequence.tokens().len() as u64;
        sequence
    }

    pub fn assert_consistent(&self) {
        let mut tokens = 0;
        for (key, sequence) in self.by_turn.values() {
            assert!(self.by_length.contains(key) && *key == ShortestFirst::of(sequence));
            assert!(
                sequence.tables.blocks().next().is_none(),
                "{:?} waits with pages",
                sequence.id
            );
            tokens += sequence.tokens().len() as u64;
        }
        assert_eq!((self.tokens, self.by_length.len()), (tokens, self.by_turn.len()));
        let to_compute = self.by_length.iter().map(|key| u64::from(key.tokens_to_compute));
        assert_eq!(self.tokens_to_compute, to_compute.sum());
    }
}
