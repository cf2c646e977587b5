//! A step's rows laid end to end, with every position and pending token resolved.

use std::ops::Range;

use baton_core::{SlotId, StateStep, StepPlan, TokenId, TokenTree};
use baton_model::ImageSlots;

use crate::{adapters::RowAdapters, images::BatchImages, page_table::PageTable};

#[derive(Default)]
pub(crate) struct Batch<'a> {
    pub tokens: Vec<TokenId>,
    pub sequences: Vec<Sequence<'a>>,
    /// The indices of the tokens after which logits are wanted.
    pub wanted: Vec<usize>,
    /// Whether those tokens' final states are wanted instead, for pooling.
    pub wants_states: bool,
    /// The trees that are more than chains.
    pub forks: Vec<Fork<'a>>,
    /// One for each row, in a model with recurrent layers.
    pub states: Vec<StateRow>,
    pub images: BatchImages<'a>,
    pub adapters: RowAdapters<'a>,
}

pub(crate) struct StateRow {
    pub slot: SlotId,
    /// The position of its first token.
    pub start: u32,
    pub tokens: usize,
    pub step: StateStep,
}

/// A tree whose branches want the same positions.
pub(crate) struct Fork<'a> {
    pub tree: &'a TokenTree,
    /// Indices into `sequences`: one for each run of nodes in which each is the child of the one before.
    pub runs: Range<usize>,
}

impl<'a> Batch<'a> {
    /// The position of each token.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(Sequence::positions)
    }

    /// Fills in `images`. The batch must be that of `plan`.
    pub fn place_images(
        &mut self,
        slots: &mut ImageSlots,
        plan: &'a StepPlan,
    ) -> Result<(), &'static str> {
        let positions = self.sequences.iter().flat_map(Sequence::positions);
        self.images = BatchImages::place(slots, plan, &mut self.tokens, positions)?;
        Ok(())
    }

    /// Adds the nodes of `tree`, which are the batch's tokens from `first`, rooted at position `start`.
    pub fn push_tree(
        &mut self,
        tree: &'a TokenTree,
        first: usize,
        start: usize,
        tables: &'a [PageTable],
    ) {
        let first_run = self.sequences.len();
        for (node, (&parent, &depth)) in tree.parents().iter().zip(tree.depths()).enumerate() {
            match self.sequences.last_mut() {
                Some(run) if parent as usize + 1 == node => run.tokens.end += 1,
                _ => {
                    let tokens = first + node..first + node + 1;
                    self.sequences.push(Sequence { tokens, start: start + depth as usize, tables });
                }
            }
        }
        self.wanted.extend(first..first + tree.len());
        if !tree.is_chain() {
            self.forks.push(Fork { tree, runs: first_run..self.sequences.len() });
        }
    }
}

pub(crate) struct Sequence<'a> {
    /// Indices into the batch.
    pub tokens: Range<usize>,
    /// The position of the first of them.
    pub start: usize,
    /// One for each cache group.
    pub tables: &'a [PageTable],
}

impl Sequence<'_> {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.tokens.len()
    }
}
