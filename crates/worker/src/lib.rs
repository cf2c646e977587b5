//! The engine, and a model repository, behind gRPC.
//! Invariant: prompts and answers are token ids, never text, and nothing on a link can block the step loop.

mod adapters;
mod admin;
mod debug;
mod describe;
mod group;
mod handoff;
mod images;
mod link;
mod metrics;
mod process;
mod repository;
mod requests;
mod spans;
mod vocabulary;
mod worker;

pub use adapters::{ADAPTERS_MAX, AdapterReader, AdapterSettings, check_adapter_name};
pub use admin::{NewWeights, Reloader, ServedTensors, WeightsSource};
pub use baton_engine::STALL_LIMIT_DEFAULT;
pub use group::GroupConfig;
pub use handoff::frames as hand_off_frames;
pub use handoff::{HandOffConfig, KvTransport, TRANSFER_STREAMS_DEFAULT};
pub use images::ImageSettings;
pub use metrics::register_metrics;
pub use process::WorkerProcess;
pub use repository::RepositoryWorker;
pub use worker::{ModelCard, Worker};
