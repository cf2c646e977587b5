//! The gRPC and HTTP fronts of the gateway.
//! Invariant: a front only translates; whatever decides an answer lives in `baton-gateway`.

pub mod access;
pub mod grpc;
pub mod http;
mod images;
mod json;
mod kserve;
mod openai;
mod refusals;
mod rpc;
mod uploads;

pub use kserve::rows as kserve_rows;
pub use refusals::Refusals;

/// Fails, with the reason, while a process should be sent no requests.
pub type Readiness = std::sync::Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// What a process reports about itself, whichever of gateway and worker it holds.
pub trait Monitor: Send + Sync {
    /// Fails, with the reason, when only a restart will help.
    fn liveness(&self) -> Result<(), String>;

    /// Every metric of the process, in Prometheus's text format.
    fn metrics(&self) -> String;
}
