//! Lays a plan out as the words that `step.cuh` reads, and checks it against the executor's limits.

use baton_core::{BatchExecutionDescriptor, PAGE_TOKENS, Row, RowInput, StepPlan};
use baton_engine::DeviceError;
use bytemuck::{Pod, Zeroable};

use crate::attention::{Item, Planner};

const FROM_SLOT: u32 = u32::MAX;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    num_items: u32,
    num_rows: u32,
    num_tokens: u32,
    num_logits: u32,
    rows_at: u32,
    tokens_at: u32,
    logits_at: u32,
    unused: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceRow {
    slot: u32,
    first_token: u32,
    tokens: u32,
    start: u32,
    first_new_page: u32,
    new_pages: u32,
    new_pages_at: u32,
}

pub const fn words_of<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// The sizes of the executor's buffers.
#[derive(Clone, Copy)]
pub struct Limits {
    pub slots: usize,
    pub tokens: usize,
    /// The length of a slot's page table.
    pub table_pages: usize,
    pub vocab: usize,
}

impl Limits {
    pub fn step_words(&self, planner: &Planner) -> usize {
        let each_row = words_of::<DeviceRow>() + self.table_pages + 1;
        let items = planner.items_max(self.slots, self.tokens);
        words_of::<Header>() + items * words_of::<Item>() + self.slots * each_row + 2 * self.tokens
    }

    /// Kernels trust the plan, so one that would take them outside their buffers stops here.
    pub fn check(
        &self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
        pool_pages: usize,
    ) -> Result<(), DeviceError> {
        let reqs = self.slots.min(descriptor.num_reqs as usize);
        let fits = plan.num_tokens() <= descriptor.num_tokens
            && descriptor.num_tokens as usize <= self.tokens
            && plan.rows.len() <= reqs
            && plan.num_logits() as usize <= reqs;
        if !fits {
            return Err(DeviceError(format!("the step does not fit {descriptor:?}")));
        }
        match plan.rows.iter().find(|row| !self.holds(row, pool_pages)) {
            Some(row) => Err(DeviceError(format!("the row of {:?} is out of bounds", row.slot))),
            None => Ok(()),
        }
    }

    fn holds(&self, row: &Row, pool_pages: usize) -> bool {
        let known = match &row.input {
            RowInput::Chunk { tokens, .. } => &tokens[..],
            RowInput::Pending { .. } => &[],
        };
        (row.slot.0 as usize) < self.slots
            && row.input.num_tokens() >= row.num_logits().max(1)
            && row.input.end_max() as usize <= self.table_pages * PAGE_TOKENS
            && row.first_new_page as usize + row.new_pages.len() <= self.table_pages
            && row.new_pages.iter().all(|page| (page.0 as usize) < pool_pages)
            && known.iter().chain(&row.score).all(|&id| (id as usize) < self.vocab)
    }
}

/// One row of a step's logits.
pub struct LogitRow {
    /// An index into the plan's rows.
    pub row: usize,
    /// The step's token that the logits follow.
    pub token: u32,
    /// `None` where a token is to be chosen.
    pub scored: Option<u32>,
}

pub fn logit_rows(plan: &StepPlan) -> impl Iterator<Item = LogitRow> {
    let mut end = 0;
    plan.rows.iter().enumerate().flat_map(move |(index, row)| {
        let first = end;
        end += row.input.num_tokens();
        let scores = (first..).zip(&row.score).map(|(token, &id)| (token, Some(id)));
        let sample = row.sample.then_some((end - 1, None));
        scores.chain(sample).map(move |(token, scored)| LogitRow { row: index, token, scored })
    })
}

/// Replaces the contents of `words`.
pub fn encode(plan: &StepPlan, items: &[Item], words: &mut Vec<u32>) {
    let (num_rows, num_tokens, num_logits) =
        (plan.rows.len(), plan.num_tokens(), plan.num_logits());
    let rows_at = (words_of::<Header>() + items.len() * words_of::<Item>()) as u32;
    let tokens_at = rows_at + (num_rows * words_of::<DeviceRow>()) as u32;
    let logits_at = tokens_at + 2 * num_tokens;
    let header = Header {
        num_items: items.len() as u32,
        num_rows: num_rows as u32,
        num_tokens,
        num_logits,
        rows_at,
        tokens_at,
        logits_at,
        unused: 0,
    };
    words.clear();
    words.extend_from_slice(bytemuck::cast_slice(&[header]));
    words.extend_from_slice(bytemuck::cast_slice(items));

    let (mut first_token, mut new_pages_at) = (0, logits_at + num_logits);
    for row in &plan.rows {
        let encoded = DeviceRow {
            slot: row.slot.0,
            first_token,
            tokens: row.input.num_tokens(),
            start: match row.input {
                RowInput::Chunk { start, .. } => start,
                RowInput::Pending { .. } => FROM_SLOT,
            },
            first_new_page: row.first_new_page,
            new_pages: row.new_pages.len() as u32,
            new_pages_at,
        };
        words.extend_from_slice(bytemuck::cast_slice(&[encoded]));
        first_token += encoded.tokens;
        new_pages_at += encoded.new_pages;
    }
    for (row, index) in plan.rows.iter().zip(0..) {
        match &row.input {
            RowInput::Chunk { tokens, .. } => {
                words.extend(tokens.iter().flat_map(|&id| [id, index]))
            }
            RowInput::Pending { .. } => words.extend([FROM_SLOT, index]),
        }
    }
    words.extend(logit_rows(plan).map(|logits| logits.token));
    words.extend(plan.rows.iter().flat_map(|row| &row.new_pages).map(|page| page.0));
}
