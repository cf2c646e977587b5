//! What the executor remembers of each running sequence.

use baton_core::{CacheKind, Row, RowInput, RowOutput, SlotId, SlotState, StepPlan, TokenId};
use baton_engine::ExecutorInfo;

use crate::{
    Sampler,
    batch::{Batch, Sequence, StateRow},
    kv::KvCache,
    page_table::PageTable,
};

#[derive(Clone, Default)]
pub(crate) struct Slot {
    /// One for each cache group.
    tables: Vec<PageTable>,
    /// Positions whose keys and values are in the pages once the current step has run.
    pub len: u32,
    pub pending: Option<TokenId>,
    pub sampler: Option<Sampler>,
    state: SlotState,
}

pub(crate) struct Slots(Vec<Slot>);

impl Slots {
    pub fn new(count: u32, groups: usize) -> Self {
        let slot = Slot { tables: vec![PageTable::default(); groups], ..Slot::default() };
        Self(vec![slot; count as usize])
    }

    pub fn get(&self, slot: SlotId) -> &Slot {
        &self.0[slot.0 as usize]
    }

    pub fn get_mut(&mut self, slot: SlotId) -> &mut Slot {
        &mut self.0[slot.0 as usize]
    }

    /// Moves each slot past its row, and gathers what the decoder needs.
    pub fn advance<'a>(
        &'a mut self,
        plan: &'a StepPlan,
        info: &ExecutorInfo,
    ) -> Result<Batch<'a>, String> {
        for (index, &slot) in plan.setups.slots.iter().enumerate() {
            self.get_mut(slot).sampler = Some(Sampler::new(&plan.setups, index));
        }
        let mut batch = Batch::default();
        for row in &plan.rows {
            let slot = self.get_mut(row.slot);
            let advanced = slot.advance(row, &info.groups, &mut batch.tokens);
            advanced.map_err(|problem| format!("slot {} {problem}", row.slot.0))?;
            if info.state_pages > 0 {
                let tokens = row.input.num_tokens();
                let start = slot.len - tokens;
                let step = slot.state.advance(row, start)?;
                batch.states.push(StateRow {
                    slot: row.slot,
                    start,
                    tokens: tokens as usize,
                    step,
                });
            }
        }
        let mut first = 0;
        for row in &plan.rows {
            let (slot, count) = (self.get(row.slot), row.input.num_tokens() as usize);
            let tokens = first..first + count;
            let start = slot.len as usize - count;
            if let RowInput::Tree { tree, .. } = &row.input {
                batch.push_tree(tree, first, start, &slot.tables);
            } else {
                batch.wanted.extend(tokens.clone().take(row.score.len()));
                batch.wanted.extend(row.sample.then_some(tokens.end - 1));
                batch.sequences.push(Sequence { tokens, start, tables: &slot.tables });
            }
            first += count;
        }
        Ok(batch)
    }
}

impl Slot {
    /// Takes in what its row chose. Of a tree, it keeps only the accepted path.
    pub fn settle(&mut self, row: &Row, output: &RowOutput, kv: &mut KvCache) {
        if let RowInput::Tree { start, tree } = &row.input {
            let path = tree.accept(&output.picks);
            // No node lies before its depth, so none is overwritten before it has moved.
            for (depth, &node) in (0..).zip(&path).filter(|&(depth, &node)| depth != node) {
                kv.copy_position(&self.tables, (start + node) as usize, (start + depth) as usize);
            }
            self.len = start + path.len() as u32;
        }
        self.pending = output.tokens.last().map(|token| token.id);
        if let Some(sampler) = &mut self.sampler {
            output.tokens.iter().for_each(|token| sampler.accept(token.id));
        }
    }

    fn advance(
        &mut self,
        row: &Row,
        groups: &[CacheKind],
        fed: &mut Vec<TokenId>,
    ) -> Result<(), &'static str> {
        for (table, update) in self.tables.iter_mut().zip(&row.tables) {
            table.update(update.first, &update.pages);
        }
        let pending = self.pending.take();
        match &row.input {
            RowInput::Chunk { tokens, .. } => {
                fed.extend(tokens);
                self.len = row.input.end_max();
            }
            RowInput::Pending { position_max } if self.len > *position_max => {
                return Err("is past the position that its row allows");
            }
            RowInput::Pending { .. } => {
                fed.push(pending.ok_or("has no pending token")?);
                self.len += 1;
            }
            RowInput::Tree { start, tree } => {
                if (self.len, pending) != (*start, Some(tree.tokens()[0])) {
                    return Err("has a tree that does not start from its pending token");
                }
                fed.extend(tree.tokens());
                self.len = row.input.end_max();
            }
        }
        for (table, &kind) in self.tables.iter().zip(groups) {
            table.check_covers(kind, self.len - row.input.num_tokens()..self.len)?;
        }
        if row.num_logits() > 0 && self.sampler.is_none() {
            return Err("needs logits but was never set up");
        }
        Ok(())
    }
}
