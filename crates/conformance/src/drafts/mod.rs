//! Checks of an executor's drafter, and the drafters that they run on.

mod following;
mod passes;

use baton_core::{DraftRow, PageId, SlotId, TokenId};
use baton_engine::ExecutorConfig;
use baton_model::{DraftModel, Model};
use serde::Deserialize;

pub use self::passes::{LogitError, measure_draft_logits};
use crate::{
    Backend, Fixture, Limits,
    fixture::{read_reference, reference_path, root},
    harness::config_with_states,
};

pub trait DraftBackend: Backend {
    fn build_with_drafter(
        &self,
        model: &Model,
        drafter: &DraftModel,
        config: &ExecutorConfig,
    ) -> Self::Executor;

    /// `[rows, head_size]`: the raw logits of the last pass of the latest plan, whose `rows` rows
    /// all asked for the same number of drafts.
    fn draft_logits(&self, executor: &mut Self::Executor, rows: usize) -> Vec<f32>;
}

/// A drafter and its target, with what `tools/models/tiny_drafters.py` recorded from PyTorch.
pub struct DraftFixture {
    pub name: String,
    pub target: Fixture,
    pub drafter: DraftModel,
    reference: DraftReference,
}

#[derive(Deserialize)]
struct DraftReference {
    /// How far PyTorch in bf16 is from itself in float32, over the logits that the cases have.
    bf16: LogitError,
    cases: Vec<DraftCase>,
}

#[derive(Deserialize)]
struct DraftCase {
    /// The last is pending.
    tokens: Vec<TokenId>,
    /// Greedy, and each far from a tie.
    drafts: Vec<TokenId>,
    /// For each pass, one in every `LOGIT_STRIDE`.
    logits: Vec<Vec<f32>>,
}

impl DraftFixture {
    /// Between them and [`Self::all_hybrid`] they have every option of [`DraftModel`].
    pub fn all() -> impl Iterator<Item = Self> {
        ["mimo-mtp", "mimo-eagle3", "llama-eagle3", "llama-draft-model", "glm-4-moe-mtp"]
            .into_iter()
            .map(Self::tiny)
    }

    /// The prediction layer of each family that has a recurrent state.
    pub fn all_hybrid() -> impl Iterator<Item = Self> {
        ["qwen3.5-mtp", "qwen3.5-moe-mtp", "qwen3-next-mtp", "nemotron-h-mtp"]
            .into_iter()
            .map(Self::tiny)
    }

    /// Prediction layers as DeepSeek's, with latent and with sparse attention.
    pub fn all_latent() -> impl Iterator<Item = Self> {
        ["deepseek-v3-mtp", "glm-5-mtp"].into_iter().map(Self::tiny)
    }

    /// `name` is the target's, then the method's.
    pub fn tiny(name: &str) -> Self {
        let (target, method) = match name.strip_suffix("-mtp") {
            Some(target) => (target, "mtp"),
            None => name.split_once('-').expect("the name has two parts"),
        };
        let target = Fixture::tiny(target);
        let drafter = match method {
            "mtp" => DraftModel::mtp(&target.model),
            "eagle3" => DraftModel::eagle3(&root().join(name), &target.model),
            _ => DraftModel::standalone(&root().join("qwen3"), &target.model),
        };
        let drafter = drafter.unwrap_or_else(|error| panic!("{error}"));
        Self {
            name: name.into(),
            target,
            drafter,
            reference: read_reference(&reference_path(name)),
        }
    }

    /// A fresh executor with the target and the drafter.
    fn executor<B: DraftBackend>(&self, backend: &B, limits: Limits) -> B::Executor {
        let model = &self.target.model;
        backend.build_with_drafter(
            model,
            &self.drafter,
            &config_with_states(backend, model, limits),
        )
    }

    /// The row that drafts after `tokens` from nothing. The latest step must have fed all but the
    /// last of them, from its token `first` on.
    fn row(&self, slot: u32, pages: &[PageId], tokens: &[TokenId], first: u32) -> DraftRow {
        let shifted = self.drafter.states.is_some();
        let len = tokens.len() as u32;
        DraftRow {
            slot: SlotId(slot),
            start: 0,
            tokens: tokens[usize::from(shifted)..].to_vec(),
            first_new_page: 0,
            new_pages: pages.to_vec(),
            states: if shifted { (first..first + len - 1).collect() } else { Vec::new() },
            drafts: 0,
            first_draft_at: len,
        }
    }
}

/// Every check of a drafter. Returns the error of its logits.
pub fn check_drafter(backend: &impl DraftBackend, fixture: &DraftFixture) -> LogitError {
    let error = check_draft_logits(backend, fixture);
    passes::check_noise(backend, fixture);
    following::check(backend, fixture);
    error
}

/// Holds the logits of several passes to the bar of the backend's precision.
pub fn check_draft_logits(backend: &impl DraftBackend, fixture: &DraftFixture) -> LogitError {
    let (error, bar) = measure_draft_logits(backend, fixture);
    assert!(error.meets(bar), "{}: {error:?} misses {bar:?}", fixture.name);
    passes::check_uneven_rows(backend, fixture);
    error
}
