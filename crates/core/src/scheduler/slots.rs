//! The sequences that hold a slot of the executor.

use std::ops::{Index, IndexMut};

use super::sequence::Sequence;
use crate::SlotId;

#[derive(Debug)]
pub(super) struct Slots {
    sequences: Vec<Option<Box<Sequence>>>,
    /// The occupied slots, by [`Sequence::seniority`].
    order: Vec<SlotId>,
    free: Vec<SlotId>,
    admissions: u64,
}

impl Slots {
    pub fn new(count: u32) -> Self {
        Self {
            sequences: (0..count).map(|_| None).collect(),
            order: Vec::new(),
            free: (0..count).rev().map(SlotId).collect(),
            admissions: 0,
        }
    }

    /// The occupied slots, most senior first.
    pub fn order(&self) -> &[SlotId] {
        &self.order
    }

    pub fn iter(&self) -> impl Iterator<Item = (SlotId, &Sequence)> {
        self.order.iter().map(|&slot| (slot, &self[slot]))
    }

    /// How many sequences may yet need another page.
    pub fn growing(&self) -> usize {
        self.iter().filter(|(_, sequence)| sequence.may_grow()).count()
    }

    pub fn is_full(&self) -> bool {
        self.free.is_empty()
    }

    pub fn insert(&mut self, mut sequence: Box<Sequence>) -> SlotId {
        self.admissions += 1;
        (sequence.admission, sequence.inherited) = (self.admissions, None);
        let slot = self.free.pop().expect("a slot is free");
        self.order.insert(self.rank(&sequence), slot);
        self.sequences[slot.0 as usize] = Some(sequence);
        slot
    }

    pub fn remove(&mut self, slot: SlotId) -> Box<Sequence> {
        self.order.remove(self.rank(&self[slot]));
        self.free.push(slot);
        self.sequences[slot.0 as usize].take().expect("the slot is occupied")
    }

    fn rank(&self, sequence: &Sequence) -> usize {
        self.order.partition_point(|&other| self[other].seniority() < sequence.seniority())
    }
}

impl Index<SlotId> for Slots {
    type Output = Sequence;

    fn index(&self, slot: SlotId) -> &Sequence {
        self.sequences[slot.0 as usize].as_ref().expect("the slot is occupied")
    }
}

impl IndexMut<SlotId> for Slots {
    fn index_mut(&mut self, slot: SlotId) -> &mut Sequence {
        self.sequences[slot.0 as usize].as_mut().expect("the slot is occupied")
    }
}
