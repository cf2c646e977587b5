//! The contract that every device implements.

use std::num::NonZeroU32;
use std::sync::Arc;

use baton_core::{
    AdapterLimits, BatchExecutionDescriptor, CacheGroups, CacheKind, DraftPlan, Placement,
    RoutingShape, Runner, SpeculationLimits, StepOutput, StepPlan, TokenId, TokenMask,
};

use crate::{
    Collective, ImageEncoder, JoinContext, MemoryPart, PageStore, SleepLevel, StagedWeights,
};

/// Steps that may be launched and not yet collected: the one running and the one behind it.
pub const STEPS_IN_FLIGHT_MAX: usize = 2;

/// The limits that an executor is built for.
#[derive(Clone, Debug)]
pub struct ExecutorConfig {
    /// The number of slots; without `speculation` it also bounds the positions that need logits.
    pub max_num_seqs: u32,
    pub max_num_batched_tokens: u32,
    /// No position reaches this.
    pub max_model_len: u32,
    /// The size of the KV pool, as tokens that have a page in every group, rounded down to pages.
    /// Unset, the executor sizes the pool from memory.
    pub kv_cache_tokens: Option<u64>,
    /// The descriptors to capture. Steps may use these and `Eager` ones.
    pub capture: Vec<BatchExecutionDescriptor>,
    /// Unset, no row is a tree.
    pub speculation: Option<SpeculationLimits>,
    /// Unset, no row has an adapter.
    pub adapters: Option<AdapterLimits>,
}

impl ExecutorConfig {
    /// The most positions of a step that need logits.
    pub fn logits_max(&self) -> u32 {
        self.speculation.map_or(self.max_num_seqs, |limits| limits.logits_max)
    }
}

#[derive(Clone, Debug)]
pub struct ExecutorInfo {
    /// For people: `cpu (avx2, 8 threads)` or `cuda:0 (NVIDIA H100 80GB HBM3)`.
    pub device: String,
    /// Device kind, data types and version of the arithmetic. With the model's fingerprint it
    /// makes the numerics class.
    pub numerics: String,
    /// Whether a row's bits are independent of its neighbours, chunk boundaries and padding.
    pub batch_invariant: bool,
    pub runner: Runner,
    /// Pages that the scheduler may hand out; scratch for padding is not among them.
    pub kv_pages: u32,
    /// The kind of each cache group. A slot has a page table for each.
    pub groups: Vec<CacheKind>,
    /// The pages of one sequence's recurrent state; zero if the model has none.
    pub state_pages: usize,
    /// The tokens of a step whose arithmetic takes about as long as reading the weights. Set only if
    /// a prompt costs less in such steps, beside decodes, than in large steps of its own.
    pub ridge_tokens: Option<NonZeroU32>,
    pub reports: Reports,
}

/// What an executor can return beside tokens and their raw log-probabilities. No plan asks for more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reports {
    /// Whether it follows every [`LogprobsMode`](baton_core::LogprobsMode).
    pub logprobs_modes: bool,
    /// Set if it fills [`RowOutput::routed_experts`](baton_core::RowOutput::routed_experts). Asking for
    /// them changes no bit of any row, so a device may as well write them in every step.
    pub routing: Option<RoutingShape>,
}

impl ExecutorInfo {
    pub fn cache_groups(&self) -> CacheGroups {
        CacheGroups::new(&self.groups).with_state(self.state_pages)
    }
}

/// The device failed. No page written by a step in flight may be cached, and the executor must not
/// be used again, unless it is in a group and [`Executor::leave`] succeeds.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct DeviceError(pub String);

/// Runs steps in the order of their launch. A launch is `forward` then `sample`, and neither waits
/// for the device. At most [`STEPS_IN_FLIGHT_MAX`] steps are launched and not yet collected. The
/// step before may be collected between the two, since masks follow from its tokens.
///
/// A slot's length, page tables and pending token live here, so a step can be launched before the
/// tokens of the one before it are known. Pages that a step touches stay reserved until it is
/// collected, even if their request is cancelled. A page's unwritten positions may hold anything,
/// NaN included.
///
/// A slot's recurrent state, if the model has one, moves as [`SlotState`](baton_core::SlotState)
/// does, and its bits depend only on the tokens before it. Rows of one step may read the same
/// snapshot, but no row writes pages that another reads. Trees are then chains.
///
/// A pooling model's rows ask for no logits. Those in [`StepPlan::pooled`] give a vector, whose bits
/// depend on its prompt alone. An encoder stores nothing in its pages, and offers enough of them for
/// every slot to have the longest prompt.
///
/// A rank of a group steps only between `join` and `leave`. Every rank then makes the same calls in
/// the same order with the same descriptors, `Eager` ones included, and each with its own plans.
/// Only `sample` may come before a `collect` on one rank and after it on another.
pub trait Executor: Send {
    fn info(&self) -> &ExecutorInfo;

    /// Starts the model on a plan, padded to `descriptor`. Only in a group may the plan have no
    /// rows: that is a padding step, which is sampled and collected like any other, and in which
    /// the rank's experts serve the other ranks.
    fn forward(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError>;

    /// Starts sampling for the latest `forward`. Rows and nodes without a mask may choose any token.
    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError>;

    /// Waits for the oldest step in flight.
    fn collect(&mut self) -> Result<StepOutput, DeviceError>;

    /// Runs the drafter that the executor was built with, and returns each row's drafts as the
    /// target's tokens. It blocks, and no step may be in flight.
    ///
    /// Drafts are sampled with the slot's settings and noise. Penalties count accepted tokens only.
    /// Nothing of the target changes, not even the states kept from its latest step, and in a group
    /// the other ranks take no part.
    fn draft(&mut self, _plan: &DraftPlan) -> Result<Vec<Vec<TokenId>>, DeviceError> {
        Err(DeviceError(format!("{} has no drafter", self.info().device)))
    }

    /// Fails if the device has. It is asked now and then while no step is in flight, and an error
    /// ends the process, in a group too.
    fn check_device(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// `None` if the executor takes no images. Otherwise a chunk's placeholders are fed as the
    /// features in [`StepPlan::images`].
    fn image_encoder(&self) -> Option<Arc<dyn ImageEncoder>> {
        None
    }

    /// `None` if the executor takes no adapters. Otherwise it keeps what [`StepPlan::adapters`] loads
    /// into a slot, and a row's bits depend on the weights in its own slot alone. A row without one
    /// has the bits of an executor that takes none. A drafter ignores adapters. Sleep empties the slots.
    fn adapter_limits(&self) -> Option<AdapterLimits> {
        None
    }

    /// Those of [`Self::info`], with room for any image that has to be computed in one step.
    fn cache_groups(&self) -> CacheGroups {
        let uncut = self.image_encoder().and_then(|x| x.support().bidirectional_tokens);
        self.info().cache_groups().with_uncut_chunks(uncut.unwrap_or(0))
    }

    /// `None` if the executor can take no part in a hand-off.
    fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        None
    }

    /// Whether it has [`Self::replace_weights`], [`Self::sleep`] and [`Self::wake`]. They are called
    /// with no step in flight. None moves what a captured graph or the page store points to, or
    /// changes [`Self::info`].
    fn is_reloadable(&self) -> bool {
        false
    }

    /// Hands `weights` back if [`Self::replace_weights`] can take them. It changes nothing, and steps may be in flight.
    fn check_weights(&mut self, weights: StagedWeights) -> Result<StagedWeights, DeviceError> {
        Ok(weights)
    }

    /// Computes with `weights` from now on, exactly as an executor that was built from them. They
    /// are of the same architecture, and include the drafter's and the image encoder's. If the old
    /// ones are asleep, this wakes their memory. The adapters' slots may be empty afterwards.
    fn replace_weights(&mut self, _weights: StagedWeights) -> Result<(), DeviceError> {
        Err(DeviceError(format!("{} cannot replace its weights", self.info().device)))
    }

    /// The host memory that [`SleepLevel::OffloadWeights`] takes.
    fn offloaded_bytes(&self) -> usize {
        0
    }

    /// After a refusal to wake the weights, the part of [`Self::offloaded_bytes`] that has left the host
    /// all the same.
    fn woken_bytes(&self) -> usize {
        0
    }

    /// Gives the memory of the pool and the weights back to the system. No step follows until both
    /// parts are awake, and nothing is then read of what the slots and pages held.
    fn sleep(&mut self, _level: SleepLevel) -> Result<(), DeviceError> {
        Err(DeviceError(format!("{} cannot sleep", self.info().device)))
    }

    /// Takes the memory of one part back, unless it has it. After an error the part may be woken again.
    fn wake(&mut self, _part: MemoryPart) -> Result<(), DeviceError> {
        Ok(())
    }

    /// The place in a group that this executor was built for.
    fn placement(&self) -> Placement {
        Placement::default()
    }

    /// Makes what the ranks need to find each other in the next epoch, in at most a few kilobytes.
    /// Only rank 0 is asked, and a ticket may go unused.
    fn ticket(&mut self) -> Result<Vec<u8>, DeviceError> {
        Ok(Vec::new())
    }

    /// Connects to the other ranks, which call this at about the same time, and captures whatever
    /// depends on the connection. Blocks until it is done or the epoch's abort fires.
    fn join(&mut self, _context: &JoinContext) -> Result<Box<dyn Collective>, DeviceError> {
        Err(DeviceError(format!("{} cannot join a group", self.info().device)))
    }

    /// Follows every `join`, failed or not, once its abort has fired and its collective has been
    /// dropped. Discards the steps in flight, a half-launched one included. Nothing is read
    /// afterwards of what the slots and pages hold.
    ///
    /// An error means that the device is beyond repair, and ends the process. Any other error of a
    /// rank only ends the epoch.
    fn leave(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }
}
