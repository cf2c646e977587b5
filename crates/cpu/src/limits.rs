//! Holds a plan to the limits that a device with captured graphs has. The CPU could run any plan,
//! but by refusing the same ones it lets a test without a GPU catch a wrong schedule.

use std::collections::HashSet;

use baton_core::{BatchExecutionDescriptor, BatchMode, Row, RowInput, StepPlan, TokenId};
use baton_engine::ExecutorConfig;

pub(crate) struct Limits {
    pub config: ExecutorConfig,
    pub vocab_size: usize,
    pub kv_pages: u32,
    /// Only a rank of a group runs steps with no rows.
    pub grouped: bool,
}

fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}

impl Limits {
    pub fn check(
        &self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), &'static str> {
        require(self.grouped || !plan.rows.is_empty(), "it has no rows")?;
        self.check_descriptor(plan, descriptor)?;
        let mut slots = HashSet::new();
        require(plan.rows.iter().all(|row| slots.insert(row.slot)), "a slot has two rows")?;
        let in_range =
            slots.iter().chain(&plan.setups.slots).all(|x| x.0 < self.config.max_num_seqs);
        require(in_range, "a slot does not exist")?;
        let setups = &plan.setups;
        self.check_tokens(setups.history.iter().chain(&setups.banned).flatten())?;
        self.check_tokens(setups.logit_bias.iter().flatten().map(|(token, _)| token))?;
        plan.rows.iter().try_for_each(|row| self.check_row(row))
    }

    fn check_descriptor(
        &self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), &'static str> {
        let config = &self.config;
        let known = descriptor.mode == BatchMode::Eager || config.capture.contains(&descriptor);
        require(known, "the descriptor was not captured")?;
        let shape = plan.shape();
        require(descriptor.fits(shape), "it does not fit the descriptor")?;
        require(shape.num_tokens <= config.max_num_batched_tokens, "it has too many tokens")?;
        require(shape.num_reqs <= config.max_num_seqs, "too many positions need logits")
    }

    fn check_row(&self, row: &Row) -> Result<(), &'static str> {
        require(row.input.num_tokens() > 0, "a row is empty")?;
        require(row.num_logits() <= row.input.num_tokens(), "a row has more logits than tokens")?;
        require(row.input.end_max() <= self.config.max_model_len, "a row passes the context")?;
        require(row.new_pages.iter().all(|page| page.0 < self.kv_pages), "a page does not exist")?;
        if let RowInput::Chunk { tokens, .. } = &row.input {
            self.check_tokens(tokens)?;
        }
        self.check_tokens(&row.score)
    }

    fn check_tokens<'a>(
        &self,
        tokens: impl IntoIterator<Item = &'a TokenId>,
    ) -> Result<(), &'static str> {
        let known = tokens.into_iter().all(|&token| (token as usize) < self.vocab_size);
        require(known, "a token is outside the vocabulary")
    }
}
