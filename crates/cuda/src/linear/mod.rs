//! Matrices on the GPU and the matmuls over them. Nothing else here knows how a weight is stored.

pub mod cublas;
mod gemm;
pub mod grouped;
mod matrix;
pub mod probe;
pub mod quantize;
pub mod tile;
pub mod tiled;
mod upload;

pub use gemm::{Gemm, Operands, Output, Problem, Use, room_for};
pub use matrix::{LOGITS_ALIGNMENT, Linear, Matrix, Uploads};
pub use upload::Join;
