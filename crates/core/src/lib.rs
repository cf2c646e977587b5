//! Requests, the KV pool, the scheduler and graph dispatch.
//! Invariant: no clock, socket, async runtime or device, so any run replays from its inputs.

mod descriptor;
mod hash;
mod ids;
pub mod noise;
mod plan;
mod request;
mod sampling;
mod validate;

pub use descriptor::{BatchExecutionDescriptor, BatchMode};
pub use hash::{CacheKey, PageHash};
pub use ids::{PAGE_TOKENS, PageId, RequestId, SlotId, TokenId};
pub use plan::{Logprobs, Row, RowInput, RowOutput, SampledToken, StepOutput, StepPlan, TokenMask};
pub use request::{FinishReason, Request, RequestOutput};
pub use sampling::{
    LOGIT_BIASES_MAX, LOGPROB_FLOOR, STOP_TOKENS_MAX, SamplingParams, SlotSetups, TEMPERATURE_MIN,
    TOP_LOGPROBS_MAX,
};
pub use validate::{InvalidRequest, RequestLimits};
