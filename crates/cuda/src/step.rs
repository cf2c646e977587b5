//! Lays a plan out as the words that `step.cuh` reads.

use baton_core::{PAGE_TOKENS, Row, RowInput, StepPlan, TokenId};
use baton_engine::ExecutorConfig;
use bytemuck::{Pod, Zeroable};

use crate::{
    attention::{Item, Planner},
    product::room_for,
    strands::{FORK_PAGES_MAX, ForkPage, Strands},
};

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
    states_at: u32,
    num_forks: u32,
    forks_at: u32,
    first_logit_item: u32,
    num_logit_items: u32,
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
    nodes_at: u32,
}

pub const fn words_of<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// The sizes of the executor's buffers.
#[derive(Clone, Copy)]
pub struct Limits {
    pub slots: usize,
    pub tokens: usize,
    /// Rows of logits in one step; at least `slots`.
    pub logits: usize,
    /// Whether a tree may be more than a chain.
    pub branches: bool,
    /// The length of a slot's page table.
    pub table_pages: usize,
    pub vocab: usize,
}

impl Limits {
    /// For steps with no trees.
    pub fn plain(slots: usize, tokens: usize, table_pages: usize, vocab: usize) -> Self {
        Self { slots, tokens, logits: slots, branches: false, table_pages, vocab }
    }

    pub fn of(config: &ExecutorConfig, vocab: usize) -> Self {
        let (slots, tokens) = (config.max_num_seqs, config.max_num_batched_tokens);
        let table_pages = (config.max_model_len as usize).div_ceil(PAGE_TOKENS);
        Self {
            logits: config.logits_max() as usize,
            branches: config.speculation.is_some_and(|trees| trees.branches),
            ..Self::plain(slots as usize, tokens as usize, table_pages, vocab)
        }
    }

    pub fn without_trees(&self) -> Self {
        Self::plain(self.slots, self.tokens, self.table_pages, self.vocab)
    }

    pub fn fork_pages(&self) -> usize {
        if self.branches { self.logits * FORK_PAGES_MAX } else { 0 }
    }

    /// The rows that the output head may touch, whole or in slices of `slots`.
    pub fn logit_room(&self) -> usize {
        room_for(self.logits)
            .max((self.logits - 1) / self.slots * self.slots + room_for(self.slots))
    }

    pub fn step_words(&self, planner: &Planner) -> usize {
        words_of::<Header>()
            + 2 * planner.items_max(self.logits, self.tokens) * words_of::<Item>()
            + self.slots * (words_of::<DeviceRow>() + self.table_pages)
            + self.tokens * 3 // an id, a row and a state
            + self.logits * 3 // a token, a parent and a depth
            + self.fork_pages() * words_of::<ForkPage>()
    }
}

/// What a row of logits is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Score(TokenId),
    Next,
    Node,
}

/// One row of a step's logits.
pub struct LogitRow {
    /// An index into the plan's rows.
    pub row: usize,
    /// The step's token that the logits follow.
    pub token: u32,
    pub purpose: Purpose,
}

pub fn logit_rows(plan: &StepPlan) -> impl Iterator<Item = LogitRow> {
    let mut end = 0;
    plan.rows.iter().enumerate().flat_map(move |(index, row)| {
        let first = end;
        end += row.input.num_tokens();
        let scores = (first..).zip(&row.score).map(|(token, &id)| (token, Purpose::Score(id)));
        let (sampled, purpose) = match row.input {
            RowInput::Tree { .. } => (first..end, Purpose::Node),
            _ => (end - u32::from(row.sample)..end, Purpose::Next),
        };
        let all = scores.chain(sampled.map(move |token| (token, purpose)));
        all.map(move |(token, purpose)| LogitRow { row: index, token, purpose })
    })
}

/// Replaces the contents of `words`. Only a drafter's tokens have `states`.
pub fn encode(plan: &StepPlan, planner: &Planner, states: &[u32], words: &mut Vec<u32>) {
    let Strands { strands, fork_pages } = Strands::of(&plan.rows);
    let mut items = planner.plan(&strands);
    let (num_items, mut first_logit_item) = (items.len() as u32, 0);
    if plan.num_logits() < plan.num_tokens() {
        let needed = strands.iter().filter_map(|s| s.for_logits(&plan.rows[s.row as usize]));
        items.extend(planner.plan(&needed.collect::<Vec<_>>()));
        first_logit_item = num_items;
    }
    words.clear();
    words.resize(words_of::<Header>(), 0);
    words.extend_from_slice(bytemuck::cast_slice(&items));
    let rows_at = words.len();
    words.resize(rows_at + plan.rows.len() * words_of::<DeviceRow>(), 0);

    let tokens_at = words.len() as u32;
    for (row, index) in plan.rows.iter().zip(0..) {
        let ids = match &row.input {
            RowInput::Chunk { tokens, .. } => &tokens[..],
            RowInput::Pending { .. } => &[FROM_SLOT],
            RowInput::Tree { tree, .. } => tree.tokens(),
        };
        words.extend(ids.iter().flat_map(|&id| [id, index]));
    }
    let header = Header {
        num_items,
        num_rows: plan.rows.len() as u32,
        num_tokens: plan.num_tokens(),
        num_logits: plan.num_logits(),
        rows_at: rows_at as u32,
        tokens_at,
        logits_at: append(words, logit_rows(plan).map(|logits| logits.token)),
        states_at: append(words, states.iter().copied()),
        num_forks: fork_pages.len() as u32,
        forks_at: append(words, bytemuck::cast_slice(&fork_pages).iter().copied()),
        first_logit_item,
        num_logit_items: items.len() as u32 - first_logit_item,
    };
    place(words, 0, header);

    let mut first_token = 0;
    for (index, row) in plan.rows.iter().enumerate() {
        let encoded = encode_row(row, first_token, words);
        place(words, rows_at + index * words_of::<DeviceRow>(), encoded);
        first_token += encoded.tokens;
    }
}

/// Appends the row's lists.
fn encode_row(row: &Row, first_token: u32, words: &mut Vec<u32>) -> DeviceRow {
    let (start, nodes_at) = match &row.input {
        RowInput::Chunk { start, .. } => (*start, 0),
        RowInput::Pending { .. } => (FROM_SLOT, 0),
        RowInput::Tree { start, tree } => {
            let nodes = tree.parents().iter().zip(tree.depths());
            (*start, append(words, nodes.flat_map(|(&parent, &depth)| [parent, depth])))
        }
    };
    let (first_new_page, new_pages) =
        row.tables.first().map_or((0, &[][..]), |table| (table.first, &table.pages));
    DeviceRow {
        slot: row.slot.0,
        first_token,
        tokens: row.input.num_tokens(),
        start,
        first_new_page,
        new_pages: new_pages.len() as u32,
        new_pages_at: append(words, new_pages.iter().map(|page| page.0)),
        nodes_at,
    }
}

/// Returns where the list starts.
fn append(words: &mut Vec<u32>, list: impl Iterator<Item = u32>) -> u32 {
    let start = words.len() as u32;
    words.extend(list);
    start
}

/// Overwrites the words from `at`.
pub fn place<T: Pod>(words: &mut [u32], at: usize, value: T) {
    words[at..][..words_of::<T>()].copy_from_slice(bytemuck::cast_slice(&[value]));
}
