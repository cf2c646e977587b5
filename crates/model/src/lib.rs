//! Turns a Hugging Face folder or name into a model description and mapped weights.
//! Invariant: a family is data; nothing outside this crate branches on its name.

mod checkpoint;
mod config;
mod draft;
mod error;
mod experts;
mod family;
mod files;
mod generation;
mod hub;
mod json;
mod layout;
mod model;
mod overrides;
mod quantization;
mod rope;
mod scales;
mod spec;
mod tensor;
mod weights;

pub use draft::{DraftModel, InputJoin, StateInput};
pub use error::ModelError;
pub use files::TextFiles;
pub use generation::GenerationDefaults;
pub use hub::{Hub, locate, locate_head};
pub use model::Model;
pub use overrides::Overrides;
pub use spec::{ExpertsSpec, LayerSpec, ModelSpec, Rope};
pub use tensor::{DType, Tensor};
pub use weights::{GatedMlp, LayerWeights, Linear, Mlp, Weights};
