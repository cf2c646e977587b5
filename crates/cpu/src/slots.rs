//! What the executor remembers of each running sequence.

use baton_core::{PAGE_TOKENS, PageId, Row, RowInput, SlotId, StepPlan, TokenId};

use crate::{
    Sampler,
    batch::{Batch, Sequence},
};

#[derive(Clone, Default)]
pub(crate) struct Slot {
    pages: Vec<PageId>,
    /// Positions whose keys and values are in the pages once the current step has run.
    pub len: u32,
    pub pending: Option<TokenId>,
    pub sampler: Option<Sampler>,
}

pub(crate) struct Slots(Vec<Slot>);

impl Slots {
    pub fn new(count: u32) -> Self {
        Self(vec![Slot::default(); count as usize])
    }

    pub fn get(&self, slot: SlotId) -> &Slot {
        &self.0[slot.0 as usize]
    }

    pub fn get_mut(&mut self, slot: SlotId) -> &mut Slot {
        &mut self.0[slot.0 as usize]
    }

    /// Moves each slot past its row, and gathers what the decoder needs.
    pub fn advance(&mut self, plan: &StepPlan) -> Result<Batch<'_>, String> {
        for (index, &slot) in plan.setups.slots.iter().enumerate() {
            self.get_mut(slot).sampler = Some(Sampler::new(&plan.setups, index));
        }
        let mut batch = Batch::default();
        for row in &plan.rows {
            let advanced = self.get_mut(row.slot).advance(row, &mut batch.tokens);
            advanced.map_err(|problem| format!("slot {} {problem}", row.slot.0))?;
        }
        let mut first = 0;
        for row in &plan.rows {
            let (slot, count) = (self.get(row.slot), row.input.num_tokens() as usize);
            let tokens = first..first + count;
            batch.wanted.extend(tokens.clone().take(row.score.len()));
            batch.wanted.extend(row.sample.then_some(tokens.end - 1));
            let start = slot.len as usize - count;
            batch.sequences.push(Sequence { tokens, start, pages: &slot.pages });
            first += count;
        }
        Ok(batch)
    }
}

impl Slot {
    fn advance(&mut self, row: &Row, fed: &mut Vec<TokenId>) -> Result<(), &'static str> {
        if !row.new_pages.is_empty() {
            if row.first_new_page as usize > self.pages.len() {
                return Err("would have a gap in its page table");
            }
            self.pages.splice(row.first_new_page as usize.., row.new_pages.iter().copied());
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
        }
        if self.len as usize > self.pages.len() * PAGE_TOKENS {
            return Err("has too few pages for its row");
        }
        if row.num_logits() > 0 && self.sampler.is_none() {
            return Err("needs logits but was never set up");
        }
        Ok(())
    }
}
