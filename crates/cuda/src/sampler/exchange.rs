//! The host's side of one step's sampling: the tasks that go to `sample.cu`, and their outcomes.

use baton_core::{
    Logprobs, RowInput, RowOutput, SampledToken, StepOutput, StepPlan, TokenId, TokenMask,
    TokenTree,
};

use crate::{
    error::Result,
    runtime::{
        Gpu, Pinned,
        kernels::{
            NONE,
            sample::{Outcome, Role, Task},
        },
    },
    step::{Limits, Purpose, logit_rows, place, words_of},
};

/// Orders up to this size, which is a million tokens of history, need no allocation.
const INPUT_WORDS: usize = 1 << 20;

const SCORE: u32 = Role::Score as u32;
const NEXT: u32 = Role::Next as u32;
const NODE: u32 = Role::Node as u32;
const DRAFT: u32 = Role::Draft as u32;

impl Outcome {
    fn logprobs(&self) -> Option<Logprobs> {
        self.top.get(..self.alternatives as usize).map(|top| Logprobs {
            chosen: self.logprob,
            top: top.iter().map(|entry| (entry.token, entry.value)).collect(),
        })
    }

    fn sampled(&self) -> SampledToken {
        SampledToken { id: self.token, logprobs: self.logprobs() }
    }
}

/// It must not be reused until its step has ended.
pub struct Exchange {
    pub(super) setups: Pinned,
    pub(super) input: Pinned,
    pub(super) results: Pinned,
    /// Each with the index of its row in the plan.
    tasks: Vec<(usize, Task)>,
    /// The same.
    trees: Vec<(usize, TokenTree)>,
    rows: usize,
}

impl Exchange {
    pub fn new(gpu: &Gpu, limits: &Limits) -> Result<Self> {
        Self::with_room(gpu, limits, INPUT_WORDS)
    }

    /// A drafter has no settings of its own, and no masks.
    pub fn for_drafts(gpu: &Gpu, limits: &Limits) -> Result<Self> {
        Self::with_room(gpu, limits, limits.logits * words_of::<Task>())
    }

    fn with_room(gpu: &Gpu, limits: &Limits, input_words: usize) -> Result<Self> {
        Ok(Self {
            setups: Pinned::new(gpu, input_words)?,
            input: Pinned::new(gpu, input_words)?,
            results: Pinned::new(gpu, limits.logits * words_of::<Outcome>())?,
            tasks: Vec::new(),
            trees: Vec::new(),
            rows: 0,
        })
    }

    pub(super) fn begin(&mut self, plan: &StepPlan) {
        self.rows = plan.rows.len();
        self.tasks.clear();
        self.tasks.extend(logit_rows(plan).map(|logits| {
            let (role, argument) = match logits.purpose {
                Purpose::Score(token) => (SCORE, token),
                Purpose::Next => (NEXT, 0),
                Purpose::Node => (NODE, 0),
            };
            let slot = plan.rows[logits.row].slot.0;
            (logits.row, Task { slot, token: logits.token, role, argument, mask_at: NONE })
        }));
        self.trees.clear();
        for (index, row) in plan.rows.iter().enumerate() {
            if let RowInput::Tree { tree, .. } = &row.input {
                self.trees.push((index, tree.clone()));
            }
        }
    }

    /// For a drafter's pass, whose sampling rows guess the tokens at `positions`.
    pub fn begin_drafts(&mut self, plan: &StepPlan, positions: impl Iterator<Item = u32>) {
        self.begin(plan);
        for ((_, task), position) in self.tasks.iter_mut().zip(positions) {
            (task.role, task.argument) = (DRAFT, position);
        }
    }

    pub(super) fn num_tasks(&self) -> usize {
        self.tasks.len()
    }

    /// The step's rows, if any of them is a tree.
    pub fn rows_with_trees(&self) -> Option<usize> {
        (!self.trees.is_empty()).then_some(self.rows)
    }

    /// Replaces the contents of `words` with every task, then the masks.
    pub(super) fn encode_tasks(&mut self, masks: &[TokenMask], vocab: usize, words: &mut Vec<u32>) {
        words.clear();
        words.resize(self.tasks.len() * words_of::<Task>(), 0);
        for mask in masks {
            // Tasks are in the order of their rows, and those of a tree in the order of its nodes.
            let first = self.tasks.partition_point(|&(row, _)| row < mask.row);
            let own = self.tasks[first..].iter_mut().take_while(|(row, _)| *row == mask.row);
            let mut picks = own.filter(|(_, task)| task.role != SCORE);
            let Some((_, task)) = picks.nth(mask.node as usize) else { continue };
            task.mask_at = words.len() as u32;
            let allowed = mask.allowed.iter().copied().chain(std::iter::repeat(0));
            words.extend(allowed.take(vocab.div_ceil(32)));
        }
        for (index, &(_, task)) in self.tasks.iter().enumerate() {
            place(words, index * words_of::<Task>(), task);
        }
    }

    fn outcomes(&self) -> &[Outcome] {
        &bytemuck::cast_slice(self.results.words())[..self.tasks.len()]
    }

    /// Each task's token, once the step has ended.
    pub fn picks(&self) -> impl Iterator<Item = TokenId> {
        self.outcomes().iter().map(|outcome| outcome.token)
    }

    /// What the step yielded, once it has ended.
    pub fn output(&self) -> StepOutput {
        let (mut rows, outcomes) = (vec![RowOutput::default(); self.rows], self.outcomes());
        for (&(row, task), outcome) in self.tasks.iter().zip(outcomes) {
            match task.role {
                SCORE => rows[row].scores.extend(outcome.logprobs()),
                NODE => rows[row].picks.push(outcome.token),
                _ => rows[row].tokens.push(outcome.sampled()),
            }
        }
        for (index, tree) in &self.trees {
            let nodes = &outcomes[self.tasks.partition_point(|(row, _)| row < index)..];
            let row = &mut rows[*index];
            let path = tree.accept(&row.picks).into_iter();
            row.tokens.extend(path.map(|node| nodes[node as usize].sampled()));
        }
        StepOutput { rows }
    }
}
