//! Holds a plan to the limits that an executor was built for. Kernels trust a plan, so a GPU needs
//! this; the CPU refuses the same plans, so that a test without a GPU catches a wrong schedule.

use baton_core::{
    BatchExecutionDescriptor, BatchMode, DraftLimits, DraftPlan, PAGE_TOKENS, PageId, Row,
    RowInput, StateUpdate, StepAdapters, StepPlan, TokenId, TokenMask, UNCOMMITTED_TOKENS_MAX,
};

use crate::ExecutorConfig;

#[derive(Clone, Debug)]
pub struct PlanLimits {
    pub config: ExecutorConfig,
    pub vocab_size: usize,
    pub kv_pages: u32,
    /// How many page tables a slot has.
    pub groups: usize,
    /// The pages of a recurrent state; zero if the model has none.
    pub state_pages: usize,
    /// Only a rank of a group runs steps with no rows.
    pub grouped: bool,
}

fn require(holds: bool, problem: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(problem) }
}

impl PlanLimits {
    /// An encoder has no cache. Its pages hold nothing, and there are enough that no request waits for one.
    pub fn of_encoder(config: &ExecutorConfig, vocab_size: usize) -> Self {
        let slot_pages = config.max_model_len.div_ceil(PAGE_TOKENS as u32) + 1;
        Self {
            config: config.clone(),
            vocab_size,
            kv_pages: config.max_num_seqs.saturating_mul(slot_pages),
            groups: 1,
            state_pages: 0,
            grouped: false,
        }
    }

    /// An error says what is wrong with the step.
    pub fn check(
        &self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), &'static str> {
        require(self.grouped || !plan.rows.is_empty(), "it has no rows")?;
        self.check_descriptor(plan, descriptor)?;
        let mut slots = plan.rows.iter().map(|row| &row.slot);
        let mut named = slots.clone().chain(&plan.setups.slots);
        require(named.all(|slot| slot.0 < self.config.max_num_seqs), "a slot does not exist")?;
        let mut taken = vec![false; self.config.max_num_seqs as usize];
        let distinct = slots.all(|slot| !std::mem::replace(&mut taken[slot.0 as usize], true));
        require(distinct, "a slot has two rows")?;
        require(
            plan.pooled.iter().all(|x| x.row < plan.rows.len()),
            "a pooled row does not exist",
        )?;
        require(
            plan.routed.iter().all(|&row| row < plan.rows.len()),
            "a routed row does not exist",
        )?;
        let is_chunk =
            |row| matches!(plan.rows.get(row), Some(Row { input: RowInput::Chunk { .. }, .. }));
        require(plan.images.iter().all(|x| is_chunk(x.row)), "images belong to no chunk")?;
        self.check_adapters(plan)?;
        let setups = &plan.setups;
        self.check_tokens(setups.history.iter().chain(&setups.banned).flatten())?;
        self.check_tokens(setups.logit_bias.iter().flatten().map(|(token, _)| token))?;
        plan.rows.iter().try_for_each(|row| self.check_row(row))
    }

    pub fn check_masks(plan: &StepPlan, masks: &[TokenMask]) -> Result<(), &'static str> {
        masks.iter().try_for_each(|mask| {
            let row = plan.rows.get(mask.row).filter(|row| row.sample);
            let row = row.ok_or("a mask belongs to no sampling row")?;
            require(mask.node < row.num_picks(), "a mask belongs to no node of its row")
        })
    }

    /// `model` is the drafter, and `step_tokens` counts the tokens of the latest step.
    pub fn check_drafts(
        &self,
        plan: &DraftPlan,
        model: DraftLimits,
        step_tokens: u32,
    ) -> Result<(), &'static str> {
        let config = &self.config;
        require(!plan.rows.is_empty(), "it has no rows")?;
        require(plan.num_tokens() <= config.max_num_batched_tokens, "it has too many tokens")?;
        let mut taken = vec![false; config.max_num_seqs as usize];
        plan.rows.iter().try_for_each(|row| {
            let taken = taken.get_mut(row.slot.0 as usize).ok_or("a slot does not exist")?;
            require(!std::mem::replace(taken, true), "a slot has two rows")?;
            require(!row.tokens.is_empty(), "a row is empty")?;
            let context = config.max_model_len.min(model.max_positions);
            require(row.end() <= context, "a row passes the context")?;
            let states = if model.reads_states { row.tokens.len() } else { 0 };
            require(row.states.len() == states, "a row has the wrong number of states")?;
            require(row.states.iter().all(|&x| x < step_tokens), "a state does not exist")?;
            self.check_pages(row.first_new_page, &row.new_pages)?;
            self.check_tokens(&row.tokens)
        })
    }

    fn check_adapters(&self, plan: &StepPlan) -> Result<(), &'static str> {
        let StepAdapters { loads, unloads, rows } = &plan.adapters;
        let one_each = rows.is_empty() || rows.len() == plan.rows.len();
        require(one_each, "it has adapters for the wrong number of rows")?;
        let (slots, max_rank) = self.config.adapters.map_or((0, 0), |it| (it.slots, it.max_rank));
        let loaded = loads.iter().map(|(slot, _)| slot);
        let mut named = rows.iter().flatten().chain(loaded).chain(unloads);
        require(named.all(|slot| slot.0 < slots), "an adapter's slot does not exist")?;
        let fit = loads.iter().all(|(_, weights)| weights.max_rank() <= max_rank);
        require(fit, "an adapter's rank is too high")
    }

    fn check_pages(&self, first: u32, pages: &[PageId]) -> Result<(), &'static str> {
        require(pages.iter().all(|page| page.0 < self.kv_pages), "a page does not exist")?;
        let table_pages = (self.config.max_model_len as usize).div_ceil(PAGE_TOKENS);
        require(first as usize + pages.len() <= table_pages, "a page table passes the context")
    }

    fn check_descriptor(
        &self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), &'static str> {
        let config = &self.config;
        let known = descriptor.mode == BatchMode::Eager || config.capture.contains(&descriptor);
        require(known, "the descriptor was not captured")?;
        require(descriptor.fits(plan.shape()), "it does not fit the descriptor")?;
        require(descriptor.num_tokens <= config.max_num_batched_tokens, "it has too many tokens")?;
        require(descriptor.num_reqs <= config.logits_max(), "too many positions need logits")
    }

    fn check_row(&self, row: &Row) -> Result<(), &'static str> {
        require(row.input.num_tokens() > 0, "a row is empty")?;
        self.check_state(row)?;
        require(row.num_logits() <= row.input.num_tokens(), "a row has more logits than tokens")?;
        require(row.input.end_max() <= self.config.max_model_len, "a row passes the context")?;
        let one_each = row.tables.is_empty() || row.tables.len() == self.groups;
        require(one_each, "a row has the wrong number of page tables")?;
        row.tables.iter().try_for_each(|table| self.check_pages(table.first, &table.pages))?;
        match &row.input {
            RowInput::Chunk { tokens, .. } => self.check_tokens(tokens)?,
            RowInput::Pending { .. } => {}
            RowInput::Tree { tree, .. } => {
                let limits =
                    self.config.speculation.ok_or("it has a tree, but speculation is off")?;
                require(limits.branches || tree.is_chain(), "a tree is more than a chain")?;
                require(row.sample && row.score.is_empty(), "a tree must sample and not score")?;
                self.check_tokens(tree.tokens())?;
            }
        }
        self.check_tokens(&row.score)
    }

    fn check_state(&self, row: &Row) -> Result<(), &'static str> {
        if self.state_pages == 0 {
            return require(row.state == StateUpdate::default(), "the model has no state");
        }
        let StateUpdate { read, write, uncommitted } = &row.state;
        for pages in read.iter().chain(write) {
            require(pages.len() == self.state_pages, "a state has the wrong number of pages")?;
            require(pages.iter().all(|page| page.0 < self.kv_pages), "a page does not exist")?;
        }
        match &row.input {
            RowInput::Chunk { start, tokens } => {
                let is_first = *start == 0 || read.is_some();
                require(!is_first || write.is_some(), "a first row has no pages for its state")?;
                let is_aligned = (*start as usize).is_multiple_of(PAGE_TOKENS);
                require(!is_first || is_aligned, "a snapshot is not at a boundary")?;
                let most = UNCOMMITTED_TOKENS_MAX.min(tokens.len() as u32 - 1);
                require(*uncommitted <= most, "a row has too many uncommitted tokens")
            }
            RowInput::Tree { tree, .. } if !tree.is_chain() => {
                Err("a state cannot follow branches")
            }
            _ => require(read.is_none() && *uncommitted == 0, "a decode has a chunk's state"),
        }
    }

    fn check_tokens<'a>(
        &self,
        tokens: impl IntoIterator<Item = &'a TokenId>,
    ) -> Result<(), &'static str> {
        let known = tokens.into_iter().all(|&token| (token as usize) < self.vocab_size);
        require(known, "a token is outside the vocabulary")
    }
}

#[cfg(test)]
mod tests {
    use baton_core::{SlotId, TokenTree};

    use super::*;

    #[track_caller]
    fn check(state_pages: usize, input: RowInput, state: StateUpdate, want: Result<(), &str>) {
        let config = ExecutorConfig {
            max_num_seqs: 1,
            max_num_batched_tokens: 64,
            max_model_len: 64,
            kv_cache_tokens: None,
            capture: Vec::new(),
            speculation: None,
            adapters: None,
        };
        let limits = PlanLimits {
            config,
            vocab_size: 8,
            kv_pages: 8,
            groups: 1,
            state_pages,
            grouped: false,
        };
        let (tables, score) = Default::default();
        let row = Row { slot: SlotId(0), input, tables, state, score, sample: true };
        assert_eq!(limits.check_row(&row), want);
    }

    #[test]
    fn a_row_must_suit_the_state_of_the_model() {
        let chunk = |start| RowInput::Chunk { start, tokens: vec![1; 20] };
        let pages = |ids: &[u32]| Some(ids.iter().copied().map(PageId).collect());
        let write = |ids| StateUpdate { write: pages(ids), ..StateUpdate::default() };
        let resume = StateUpdate { read: pages(&[2, 3]), ..write(&[0, 1]) };
        let leaving = |uncommitted| StateUpdate { uncommitted, ..resume.clone() };
        check(2, chunk(16), leaving(8), Ok(()));
        check(2, chunk(16), leaving(9), Err("a row has too many uncommitted tokens"));
        check(2, chunk(17), resume.clone(), Err("a snapshot is not at a boundary"));
        check(0, chunk(16), resume.clone(), Err("the model has no state"));
        check(2, chunk(0), write(&[0]), Err("a state has the wrong number of pages"));
        check(2, chunk(0), write(&[0, 8]), Err("a page does not exist"));
        check(2, chunk(0), StateUpdate::default(), Err("a first row has no pages for its state"));
        let pending = RowInput::Pending { position_max: 16 };
        check(2, pending, resume, Err("a decode has a chunk's state"));
        let mut tree = TokenTree::chain(1, &[2]);
        tree.push(0, 3);
        let branches = RowInput::Tree { start: 16, tree };
        check(2, branches, StateUpdate::default(), Err("a state cannot follow branches"));
    }
}
