//! The engine behind gRPC.
//! Invariant: prompts and answers are token ids, never text, and nothing on a link can block the step loop.

mod debug;
mod describe;
mod group;
mod link;
mod metrics;
mod requests;
mod vocabulary;
mod worker;

pub use baton_engine::STALL_LIMIT_DEFAULT;
pub use group::GroupConfig;
pub use metrics::register_metrics;
pub use worker::{ModelCard, Worker};
