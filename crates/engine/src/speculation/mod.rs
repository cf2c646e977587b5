//! A drafter, and the controller that decides when and how far it guesses.

mod controller;
mod lookahead;
mod ngram;

use std::collections::HashMap;
use std::mem;

use baton_core::{
    DecodeFirstScheduler, DraftRoom, FedTokens, RowInput, SlotId, StepOutput, StepPlan, TokenTree,
};

use self::controller::{Controller, Outcome};
pub use self::controller::{DraftPolicy, StepCost};
pub use self::lookahead::{Lookahead, LookaheadConfig};
pub use self::ngram::Ngram;
use crate::masks::Matchers;
use crate::{DeviceError, Drafter, DrafterInfo, Executor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpeculationStats {
    /// Rows that were verified with drafts.
    pub trees: u64,
    /// Their nodes, beside the roots.
    pub draft_tokens: u64,
    pub accepted_tokens: u64,
    /// What the latest step asked for each sequence; zero while speculation is off.
    pub draft_length: u32,
}

pub struct Speculation {
    drafter: Box<dyn Drafter>,
    pub(crate) info: DrafterInfo,
    pub(crate) logits_max: u32,
    controller: Controller,
    /// The newest step in flight, if speculation was on when it was planned.
    observed: Option<ObservedStep>,
    latest: HashMap<SlotId, FedTokens>,
    stats: SpeculationStats,
}

struct ObservedStep {
    rows: Vec<ObservedRow>,
    /// All but what is accepted.
    outcome: Outcome,
}

struct ObservedRow {
    slot: SlotId,
    start: u32,
    len: u32,
    tree: Option<TokenTree>,
}

impl Speculation {
    /// `logits_max` is that of the executor's [`SpeculationLimits`](baton_core::SpeculationLimits).
    pub fn new(drafter: Box<dyn Drafter>, policy: DraftPolicy, logits_max: u32) -> Self {
        let info = drafter.info();
        let controller = Controller::new(info, policy);
        if !controller.is_on(1) {
            tracing::warn!(
                "speculation stays off, since on this device even good drafts of this size cost more \
                 than they save; make them smaller, or set \"adaptive\": false"
            );
        }
        Self {
            drafter,
            info,
            logits_max,
            controller,
            observed: None,
            latest: HashMap::new(),
            stats: SpeculationStats::default(),
        }
    }

    pub(crate) fn stats(&self) -> SpeculationStats {
        self.stats
    }

    /// Whether the step planned last must be collected before the next is planned.
    pub(crate) fn is_waiting(&self) -> bool {
        self.observed.is_some()
    }

    /// Schedules a step, with drafts if speculation is on. Without `executor`, which is then busy,
    /// the step has none, but is watched so that the next one can.
    pub(crate) fn plan(
        &mut self,
        scheduler: &mut DecodeFirstScheduler,
        matchers: &mut Matchers,
        executor: Option<&mut dyn Executor>,
    ) -> Result<Option<StepPlan>, DeviceError> {
        let latest = mem::take(&mut self.latest);
        let Some(mut plan) = scheduler.schedule() else { return Ok(None) };
        if !self.controller.is_on(scheduler.stats().running) {
            self.controller.rest(plan.num_tokens());
            self.stats.draft_length = 0;
            return Ok(Some(plan));
        }
        let decodes = plan.rows.iter().filter(|row| matches!(row.input, RowInput::Pending { .. }));
        let (decodes, tokens) = (decodes.count() as u32, plan.num_tokens());
        let drafts = self.controller.drafts(decodes, tokens);
        let mut outcome = Outcome { decodes, tokens, drafts, ..Outcome::default() };
        if let Some(executor) = executor {
            let room =
                DraftRoom { drafts, nodes: self.info.nodes(drafts), logits_max: self.logits_max };
            scheduler.add_drafts(&mut plan, room, &latest, |sequences| {
                let mut drafted = self.drafter.draft(executor, sequences)?;
                (outcome.passes, outcome.tokens_fed) = (drafted.passes, drafted.tokens_fed);
                matchers.cut_drafts(sequences, &mut drafted.trees);
                Ok(drafted.trees)
            })?;
        }
        outcome.nodes = plan.num_tokens() - tokens;
        let rows = plan.rows.iter().map(|row| ObservedRow {
            slot: row.slot,
            start: row.input.start_max(),
            len: row.input.num_tokens(),
            tree: match &row.input {
                RowInput::Tree { tree, .. } => Some(tree.clone()),
                _ => None,
            },
        });
        self.observed = Some(ObservedStep { rows: rows.collect(), outcome });
        self.stats.draft_length = drafts;
        Ok(Some(plan))
    }

    /// Takes in the results of the only step in flight.
    pub(crate) fn observe(&mut self, output: &StepOutput) {
        let Some(ObservedStep { rows, mut outcome }) = self.observed.take() else { return };
        let mut first = 0;
        for (row, output) in rows.into_iter().zip(&output.rows) {
            let nodes = match &row.tree {
                None => (0..row.len).collect(),
                Some(tree) => {
                    let path = tree.accept(&output.picks);
                    outcome.accepted += path.len() as u32 - 1;
                    outcome.rejected += u32::from(!tree.is_leaf(path[path.len() - 1]));
                    self.stats.trees += 1;
                    path
                }
            };
            let indices = nodes.into_iter().map(|node| first + node).collect();
            let fed = FedTokens { start: row.start, indices, picks: output.picks.clone() };
            self.latest.insert(row.slot, fed);
            first += row.len;
        }
        self.stats.draft_tokens += u64::from(outcome.nodes);
        self.stats.accepted_tokens += u64::from(outcome.accepted);
        self.controller.observe(outcome);
    }

    /// Every sequence and step in flight is gone.
    pub(crate) fn reset(&mut self) {
        self.observed = None;
        self.latest.clear();
        self.drafter.reset();
    }
}
