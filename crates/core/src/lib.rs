//! Requests, the KV pool, the scheduler and graph dispatch.
//! Invariant: no clock, socket, async runtime or device, so any run replays from its inputs.

mod adapter;
mod admission;
mod agreement;
mod cache;
mod config;
mod copies;
mod descriptor;
mod dispatch;
mod draft_plan;
mod drafting;
mod ids;
mod image;
mod memory;
pub mod noise;
mod placement;
mod plan;
mod pooling;
mod request;
mod routing;
mod sampling;
mod scheduler;
mod shard;
mod state;
mod tree;
mod validate;

pub use adapter::{
    ADAPTER_RANK_MAX, Adapter, AdapterDigest, AdapterLimits, AdapterSlot, AdapterWeights, LowRank,
    StepAdapters,
};
pub use admission::{AdmissionController, Overloaded, StepSample};
pub use agreement::{Disagreement, GroupStep, PROPOSAL_WORDS, Proposal, agree, any_drafts};
pub use cache::{
    BlockKind, CacheGroups, CacheKey, CacheKind, CacheLayer, CacheLayout, GroupId, LayerPlace,
    PageChain, PageChanges, PageHash, PlaneSlice, PoolUsage, StateLanes, Tier, TierConfig,
    TierStats, page_names,
};
pub use config::{
    Backlog, ConfigError, QUEUED_REQUESTS_MAX, QUEUED_TOKENS_DEFAULT, QueueFull, SchedulerConfig,
};
pub use copies::{BlockPages, CopyEvent, CopyJob};
pub use descriptor::{BatchExecutionDescriptor, BatchMode};
pub use dispatch::{
    BatchShape, DispatchTable, MIXED_GRAPH_TOKENS_MAX, capture_list, capture_list_with_trees,
};
pub use draft_plan::{DraftLimits, DraftPlan, DraftRow};
pub use drafting::{DraftSequence, FedTokens};
pub use ids::{PAGE_TOKENS, PageId, RequestId, SlotId, TenantId, TokenId};
pub use image::{Image, ImageDigest, ImageFeatures, ImageSupport, PlacedImage, RowImages, Tile};
pub use memory::{Charge, MemoryBudget};
pub use placement::{Placement, RANKS_MAX};
pub use plan::{
    Logprobs, Row, RowInput, RowOutput, SampledToken, StepOutput, StepPlan, TableUpdate, TokenMask,
};
pub use pooling::{PooledRow, PoolingParams, Runner};
pub use request::{FinishReason, Request, RequestOutput};
pub use routing::RoutingShape;
pub use sampling::{
    LOGIT_BIASES_MAX, LOGPROB_FLOOR, LogprobsMode, STOP_TOKENS_MAX, SamplingParams, SlotSetups,
    TEMPERATURE_MIN, TOP_LOGPROBS_MAX,
};
pub use scheduler::{DecodeFirstScheduler, DraftRoom, PinnedPages, SchedulerStats};
pub use shard::{SHARDS_MAX, Shard};
pub use state::{
    PENDING_TOKENS_MAX, SlotState, StatePages, StateStep, StateUpdate, UNCOMMITTED_TOKENS_MAX,
};
pub use tree::{SpeculationLimits, TREE_DEPTH_MAX, TREE_NODES_MAX, TokenTree};
pub use validate::{InvalidRequest, RequestLimits};
