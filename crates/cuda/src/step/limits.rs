//! The sizes of the executor's buffers.

use baton_core::PAGE_TOKENS;
use baton_engine::ExecutorConfig;

use super::strands::FORK_PAGES_MAX;

#[derive(Clone, Copy)]
pub struct Limits {
    pub slots: usize,
    pub tokens: usize,
    /// Rows of logits in one step; at least `slots`.
    pub logits: usize,
    /// The nodes of the largest tree; 1 without speculation.
    pub tree_nodes: usize,
    /// Whether a tree may be more than a chain.
    pub branches: bool,
    /// The length of a page table.
    pub table_pages: usize,
    pub vocab: usize,
}

impl Limits {
    /// For steps with no trees.
    pub fn plain(slots: usize, tokens: usize, table_pages: usize, vocab: usize) -> Self {
        Self { slots, tokens, logits: slots, tree_nodes: 1, branches: false, table_pages, vocab }
    }

    pub fn of(config: &ExecutorConfig, vocab: usize) -> Self {
        let (slots, tokens) = (config.max_num_seqs, config.max_num_batched_tokens);
        let table_pages = (config.max_model_len as usize).div_ceil(PAGE_TOKENS);
        Self {
            logits: config.logits_max() as usize,
            tree_nodes: config.speculation.map_or(1, |trees| trees.nodes_max as usize),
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
}
