//! The request pipeline behind every front: prepare, route, stream.
//! Invariant: no engine and no model folder. All that a gateway knows of a model, it has from a
//! worker.

mod active;
mod admin;
mod answer;
mod batch;
mod checked_grammars;
mod choices;
mod connection;
mod constraints;
mod dial;
mod dispatcher;
mod error;
mod fingerprint;
mod fleet;
mod gateway;
mod generation;
mod held;
mod images;
mod jobs;
mod link;
mod metrics;
mod model;
mod observation;
mod output;
mod parser;
mod pooling;
mod prepare;
mod reasoning;
mod request;
mod routed;
mod sessions;
mod siblings;
mod sync;
mod tenant;
mod tensors;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod text;
pub mod transport;
mod vision;

pub use active::RequestStatus;
pub use admin::{WeightsSource, WeightsUpdate, WorkerReply};
pub use baton_grammar::Constraint;
pub use baton_router::{REMOTE_PREFILL_MIN_TOKENS_DEFAULT, WorkerState};
pub use baton_telemetry::TraceContext;
pub use choices::{CHOICES_MAX, ChoiceChunk, Choices, Fanout, N_MAX};
pub use error::{Error, ErrorKind};
pub use fleet::{RepositoryStatus, WorkerStatus};
pub use gateway::Gateway;
pub use generation::Generation;
pub use held::HeldAnswers;
pub use images::REQUEST_IMAGES_MAX;
pub use link::LinkError;
pub use observation::REQUESTS_LOG;
pub use output::{
    Chunk, Echo, Finish, FinishReason, Logprob, ModelCard, Stop, TokenLogprobs, Tokenized,
    ToolCallDelta, Usage,
};
pub use pooling::{EmbedInput, EmbedRequest, INPUTS_MAX, Pooled, PoolingOptions, ScoreRequest};
pub use prepare::check_request_id;
pub use request::{GenerateRequest, Prompt, Sampling};
pub use routed::{RoutedExperts, RoutingOptions};
pub use sessions::{Opening, Place, Reply, Sessions, restore_answer, restore_message};
pub use tenant::Tenant;
pub use tensors::{InferRequest, TensorModelStatus, TensorModelVersion};
