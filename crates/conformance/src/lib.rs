//! Checks that every executor must pass. Each is a function that panics with what went wrong.
//! Invariant: a check reaches the device only through [`Backend`] and the executor contract.

mod adapters;
mod drafts;
mod fixture;
mod graphs;
mod handoff;
mod harness;
mod images;
mod intercepted;
mod invariance;
mod pooling;
mod reference;
mod rescoring;
mod sampling;
mod shards;
mod sharpness;
mod states;
mod trees;
mod weights;
mod windows;

use baton_core::PageId;
use baton_engine::{Executor, ExecutorConfig};
use baton_model::Model;

pub use adapters::{
    AdapterFixture, check_adapter_invariance, check_adapter_reference,
    check_unloaded_adapter_is_freed,
};
pub use drafts::{
    DraftBackend, DraftFixture, LogitError, check_draft_logits, check_drafter, measure_draft_logits,
};
pub use fixture::{Case, Fixture, Reference};
pub use graphs::{check_graphs_match_eager, check_padding_is_inert, check_unwritten_kv_is_ignored};
pub use handoff::check_hand_off;
pub use harness::{Limits, Sequence, engine, executor, greedy, plan, run};
pub use images::{
    ImageCase, ImageFixture, LogprobErrors, check_image_invariance, check_image_reference,
    check_image_shards, check_text_ignores_the_tower, check_tower_reference,
};
pub use invariance::{check_invariance, check_speculation};
pub use pooling::{
    PoolingBackend, PoolingFixture, VectorError, check_pooling_invariance, check_pooling_reference,
};
pub use reference::{Accuracy, check_reference, measure_accuracy};
pub use rescoring::check_rescoring;
pub use sampling::{check_extreme_sampling, check_masks};
pub use shards::{check_shards, mixed_answers};
pub use sharpness::check_fixture_is_sharp;
pub use states::check_states;
pub use trees::check_trees;
pub use weights::{
    ReloadBackend, check_new_weights, check_sleep, save_checkpoint, save_partly_trained,
};
pub use windows::check_pages_outside_windows_are_ignored;

/// Builds executors of one kind, and reaches into them as only a test may.
///
/// All checks but [`check_reference`] and [`check_fixture_is_sharp`] compare bits, so they need
/// executors that are batch-invariant. A check keeps at most one executor alive at a time.
pub trait Backend {
    type Executor: Executor + 'static;

    fn precision(&self) -> Precision;

    fn build(&self, model: &Model, config: &ExecutorConfig) -> Self::Executor;

    /// Whether it verifies drafts that are more than a chain.
    fn takes_branches(&self, fixture: &Fixture) -> bool {
        !fixture.has_state()
    }

    /// Fills every KV page, the page that padding points at and all activations with NaN.
    /// No step is in flight, and no sequence continues afterwards.
    fn poison(&self, executor: &mut Self::Executor);

    /// A page's keys and values in every plane, in any fixed layout. No step is in flight.
    fn read_page(&self, executor: &mut Self::Executor, page: PageId) -> Vec<u8>;
}

/// The coarsest type that an executor's activations or KV pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The reference's greedy tokens, and its log-probabilities within 0.001.
    Float32,
    /// At most 1.5 times the error of `transformers` in bf16.
    Bf16,
}
