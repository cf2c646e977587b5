//! From a model and settings to engines that are ready for their first step.
//! Invariant: no other crate above the `Executor` trait knows one device from another.

mod cost;
mod device;
mod draft_model;
mod limits;
mod loader;
mod pooling;
mod quantization;
mod settings;
mod speculation;
mod tiers;

pub use baton_cuda::report as gpu_report;
pub use baton_tiers::TierSettings;
pub use device::Device;
pub use loader::Loader;
pub use quantization::Quantization;
pub use settings::{EngineSettings, KvCacheDType, LoraSettings};
pub use speculation::SpeculativeConfig;
