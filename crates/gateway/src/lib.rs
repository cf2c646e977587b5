//! The request pipeline behind every front: prepare, route, stream.
//! Invariant: no engine and no model folder. All that a gateway knows of a model, it has from a
//! worker.

mod answer;
mod error;
mod fleet;
mod gateway;
mod generation;
mod link;
mod metrics;
mod model;
mod output;
mod prepare;
mod request;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod transport;

pub use error::{Error, ErrorKind};
pub use gateway::Gateway;
pub use generation::Generation;
pub use link::LinkError;
pub use output::{
    Chunk, Finish, FinishReason, Logprob, ModelCard, TokenLogprobs, Tokenized, Usage,
};
pub use prepare::check_request_id;
pub use request::{GenerateRequest, Prompt, Sampling};
