//! Deals out a step's units, each of which is one task for one KV head, so that the blocks end together.

use std::{cmp::Reverse, collections::BinaryHeap, iter};

use super::whole::{FEW_QUERIES_MAX, Task};
use crate::runtime::kernels::NONE;

pub struct Deal {
    /// These two are an [`ItemPlan`](crate::step::ItemPlan)'s.
    pub first_units: Vec<u32>,
    pub next_units: Vec<u32>,
    /// Of the busiest block, as [`Task::time`] counts it.
    pub time: usize,
}

impl Deal {
    /// Gives each unit in turn to the block that is free first. The longest `tasks` come first.
    pub fn new(tasks: &[Task], kv_heads: usize, blocks: usize) -> Self {
        let times = tasks.iter().flat_map(|task| iter::repeat_n(task.time(), kv_heads));
        let mut units = times.zip(0..);
        // When each block is free, and its last unit.
        let mut free: BinaryHeap<_> = units.by_ref().take(blocks).map(Reverse).collect();
        let mut next_units = vec![NONE; tasks.len() * kv_heads];
        for (time, unit) in units {
            let mut first_free = free.peek_mut().expect("a grid has blocks");
            let Reverse((free_at, last)) = &mut *first_free;
            next_units[*last as usize] = unit;
            (*free_at, *last) = (*free_at + time, unit);
        }

        let time = free.iter().map(|Reverse((free_at, _))| *free_at).max().unwrap_or(0);
        let mut deal = Self { first_units: Vec::new(), next_units, time };
        let has_few = |task: &Task| task.item.queries <= FEW_QUERIES_MAX;
        let is_mixed = tasks.iter().any(has_few) && !tasks.iter().all(has_few);
        if is_mixed && deal.next_units.len() > blocks {
            deal.stagger(blocks, |unit| has_few(&tasks[unit as usize / kv_heads]));
        }
        deal
    }

    /// Has every other block start with its units that are bound by memory, and the rest end with them.
    /// Otherwise memory would idle while all blocks do a chunk, and then hold up all of them.
    fn stagger(&mut self, blocks: usize, is_bound_by_memory: impl Fn(u32) -> bool) {
        let mut units = Vec::new();
        for block in 0..blocks as u32 {
            let next =
                |&unit: &u32| Some(self.next_units[unit as usize]).filter(|&next| next != NONE);
            units.clear();
            units.extend(iter::successors(Some(block), next));
            units.sort_by_key(|&unit| is_bound_by_memory(unit) == (block % 2 == 1));
            let first = units.iter().rfold(NONE, |next, &unit| {
                self.next_units[unit as usize] = next;
                unit
            });
            self.first_units.push(first);
        }
    }
}
