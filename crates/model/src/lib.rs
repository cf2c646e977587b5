//! Turns a Hugging Face folder or name into a model description and mapped weights.
//! Invariant: a family is data; nothing outside this crate branches on its name.

mod spec;
mod tensor;
mod weights;

pub use spec::{LayerSpec, ModelSpec, Rope};
pub use tensor::{DType, Tensor};
pub use weights::{LayerWeights, Linear, Weights};
