//! Turns the decode rows of a planned step into trees.
//!
//! Drafts get only the tokens, logits and pages that the plan has left, and the pages of rejected
//! ones go back with the step. So they delay no prefill and preempt nobody.

use std::collections::HashMap;

use super::DecodeFirstScheduler;
use super::sequence::{LaunchedRow, Phase, Sequence};
use crate::cache::KvPool;
use crate::{
    DraftSequence, FedTokens, PAGE_TOKENS, RequestOutput, Row, RowInput, RowOutput, SlotId,
    StepPlan, TokenTree,
};

/// The most that a step may spend on drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftRoom {
    /// Tokens past the pending one, for each sequence.
    pub drafts: u32,
    /// Nodes beside the root, for each sequence.
    pub nodes: u32,
    /// Positions that need logits, for the whole step.
    pub logits_max: u32,
}

impl DecodeFirstScheduler {
    /// For a drafter whose keys and values at a position depend on the token after it: the last
    /// page of every later cache hit is computed again.
    pub fn recompute_last_cached_page(&mut self) {
        self.recomputes_last_hit = true;
    }

    /// For a drafter that keeps its keys and values under a sequence's page ids; see
    /// [`CacheGroups::with_drafter`](crate::CacheGroups::with_drafter). It precedes every request,
    /// and lowers the context limit to what the pool then holds.
    pub fn lend_pages_to_drafter(&mut self) {
        assert!(self.places.is_empty(), "a sequence has tables without the drafter's pages");
        self.groups = self.groups.clone().with_drafter();
        let sequences = if self.config.reserve_kv { self.config.max_num_seqs } else { 1 };
        let longest = self.groups.longest_context(self.pool.usage().total(), sequences);
        self.config.max_model_len = self.config.max_model_len.min(longest);
    }

    /// Offers `draft` the running sequences, and puts the trees that it returns into `plan`, which
    /// has just been scheduled and is the only step in flight. `latest` is what the step before fed.
    pub fn add_drafts<E>(
        &mut self,
        plan: &mut StepPlan,
        room: DraftRoom,
        latest: &HashMap<SlotId, FedTokens>,
        draft: impl FnOnce(&[DraftSequence]) -> Result<Vec<(SlotId, TokenTree)>, E>,
    ) -> Result<(), E> {
        assert_eq!(self.in_flight.len(), 1, "drafts need every earlier token");
        let nodes = self.reserve_nodes(plan, room);
        let mut rows = vec![None; self.config.max_num_seqs as usize];
        plan.rows.iter().enumerate().for_each(|(at, row)| rows[row.slot.0 as usize] = Some(at));

        let sequences = self.slots.iter().filter_map(|(slot, sequence)| {
            let at = rows[slot.0 as usize];
            let (row, nodes) = (at.map(|at| &plan.rows[at]), at.map_or(0, |at| nodes[at]));
            let is_new = row.is_some_and(|row| Some(row.input.start_max()) == sequence.inherited);
            Some(DraftSequence {
                id: sequence.id,
                slot,
                admission: sequence.admission,
                request: sequence.unfinished_request().filter(|_| sequence.drafts_left(row) > 0)?,
                pages: sequence.tables.unbroken_pages(),
                inherited: sequence.inherited?,
                computed: row.map_or(sequence.launched, |row| row.input.start_max()),
                drafts: room.drafts.min(nodes).min(sequence.drafts_left(row)),
                nodes,
                latest: latest.get(&slot).filter(|_| !is_new),
            })
        });
        for (slot, tree) in draft(&sequences.collect::<Vec<_>>())? {
            let at = rows[slot.0 as usize].expect("only a sequence that decodes has a tree");
            assert!(tree.len() as u32 <= 1 + nodes[at], "{slot:?} has too large a tree");
            if tree.len() > 1 {
                self.slots[slot].launch_tree(tree, &self.pool, &mut plan.rows[at]);
                self.in_flight[0][at] = LaunchedRow::from(&plan.rows[at]);
            }
        }
        for (row, _) in plan.rows.iter().zip(nodes).filter(|&(_, nodes)| nodes > 0) {
            self.slots[row.slot].tables.trim(&mut self.pool, row.input.end_max());
        }
        Ok(())
    }

    /// How many nodes each row may gain, with their pages taken. Scarce room is shared evenly.
    fn reserve_nodes(&mut self, plan: &StepPlan, room: DraftRoom) -> Vec<u32> {
        let tokens = self.config.max_num_batched_tokens - plan.num_tokens();
        let mut spare = tokens.min(room.logits_max - plan.num_logits());
        // As at admission, each sequence that may still grow can count on its next pages.
        let headroom = if self.config.reserve_kv { 0 } else { self.slots.growing() };
        let wants = |row: &Row| {
            matches!(row.input, RowInput::Pending { .. })
                && self.slots[row.slot].drafts_left(Some(row)) > 0
        };
        let wanting: Vec<_> = (0..plan.rows.len()).filter(|&at| wants(&plan.rows[at])).collect();
        let groups = self.groups.count();
        let mut nodes = vec![0; plan.rows.len()];
        for (served, &at) in wanting.iter().enumerate() {
            let sequence = &mut self.slots[plan.rows[at].slot];
            let blocks = (self.pool.available() / groups).saturating_sub(headroom);
            let positions = sequence.tables.capacity() as usize + blocks * PAGE_TOKENS;
            let positions = positions.min(self.config.max_model_len as usize) as u32;
            let share = spare.div_ceil((wanting.len() - served) as u32);
            nodes[at] = room.nodes.min(share).min(positions - sequence.launched);
            spare -= nodes[at];
            let grown = sequence.tables.grow(&mut self.pool, sequence.launched + nodes[at]);
            assert!(grown, "the pool has the pages that it counted");
        }
        nodes
    }
}

impl Sequence {
    /// How many more tokens could be accepted drafts, given its row in the step being planned.
    fn drafts_left(&self, row: Option<&Row>) -> u32 {
        let decodes = row.is_some_and(|row| matches!(row.input, RowInput::Pending { .. }));
        let sampled_anyway = if decodes { 1 } else { 2 };
        self.final_len.saturating_sub(self.tokens().len() as u32 + sampled_anyway)
    }

    fn launch_tree(&mut self, tree: TokenTree, pool: &KvPool, row: &mut Row) {
        let RowInput::Pending { position_max: start } = row.input else {
            panic!("{:?} has a tree, but no pending token to root it in", row.slot)
        };
        assert_eq!(
            self.tokens()[start as usize..],
            tree.tokens()[..1],
            "a tree has the wrong root"
        );
        row.input = RowInput::Tree { start, tree };
        self.launched = row.input.end_max();
        self.tables.send(pool, self.launched, &mut row.tables);
    }

    /// Takes in the accepted tokens of a tree rooted at `start`, as far as the request goes.
    pub(super) fn commit_tree(
        &mut self,
        start: u32,
        RowOutput { tokens: accepted, routed_experts, .. }: RowOutput,
        pool: &mut KvPool,
        max_model_len: u32,
    ) -> Option<RequestOutput> {
        let nodes = (self.launched - start) as usize;
        assert!((1..=nodes).contains(&accepted.len()), "the executor must return a path of a tree");
        self.rows_in_flight -= 1;
        if self.phase == Phase::Ended {
            return None;
        }
        let mut output = RequestOutput::empty(self.id);
        for token in accepted {
            self.request.tokens.push(token.id);
            output.tokens.push(token);
            output.finish = self.request.finish_reason(max_model_len);
            if output.finish.is_some() {
                break;
            }
        }
        self.launched = start + output.tokens.len() as u32;
        self.route_computed(start, self.launched - start, &routed_experts, pool);
        self.tables.trim(pool, self.launched);
        self.tables.publish(pool, &self.request.tokens[..self.launched as usize]);
        self.tables.slide(pool, self.launched);
        Some(output)
    }
}
