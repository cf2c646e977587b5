//! The models that KServe clients see.
//!
//! A Triton model is batched, keeps sequences or is decoupled, and tools decide from its
//! configuration what to send. So a served model does all three under its own name, and exactly one
//! under that name with a suffix.

use baton_gateway::Gateway;
use tonic::Status;

use crate::rpc::status;

/// Every model has this one version.
pub const VERSION: &str = "1";
/// Rows in one request.
const BATCH_SIZE_MAX: usize = 256;
const SUFFIXES: [(&str, Kind); 3] =
    [(":batch", Kind::Batch), (":sequence", Kind::Sequence), (":decoupled", Kind::Decoupled)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Any,
    Batch,
    Sequence,
    Decoupled,
}

impl Kind {
    /// Zero if tensors have no batch dimension.
    pub fn max_batch_size(self) -> usize {
        if self == Self::Decoupled { 0 } else { BATCH_SIZE_MAX }
    }

    pub fn keeps_sequences(self) -> bool {
        matches!(self, Self::Any | Self::Sequence)
    }

    pub fn streams(self) -> bool {
        matches!(self, Self::Any | Self::Decoupled)
    }
}

pub struct Model {
    /// As the client wrote it.
    pub name: String,
    /// The first name of the served model.
    pub served: String,
    pub kind: Kind,
}

impl Model {
    /// A served name that happens to end in a suffix means itself.
    pub fn find(gateway: &Gateway, name: &str, version: &str) -> Result<Self, Status> {
        let find = |name: &str| gateway.model_name(Some(name).filter(|name| !name.is_empty()));
        let split = |&(suffix, kind)| Some((name.strip_suffix(suffix)?, kind));
        let (served, kind) = match (find(name), SUFFIXES.iter().find_map(split)) {
            (Err(_), Some((stem, kind))) => (find(stem), kind),
            (served, _) => (served, Kind::Any),
        };
        let served = served.map_err(status)?;
        if !["", VERSION].contains(&version) {
            let message =
                format!("the model's only version is {VERSION}; ask for that or for none");
            return Err(Status::not_found(message));
        }
        let name = if name.is_empty() { &served } else { name }.to_owned();
        Ok(Self { name, served, kind })
    }
}
