//! Matrices on the GPU and the matmuls over them. Nothing else here knows how a weight is stored.

pub mod compact;
pub mod convert;
pub mod cublas;
mod format;
mod gemm;
pub mod grouped;
mod matrix;
pub mod narrow;
pub mod packed;
pub mod probe;
mod problem;
mod start;
pub mod tile;
pub mod tiled;
pub mod upload;

pub use format::{Format, Fp8Use, Operand, Packing};
pub use gemm::Gemm;
pub use matrix::{Linear, Matrix};
pub use narrow::Narrow;
pub use problem::{Groups, Operands, Output, Problem, TILE_ROWS_MAX, Use, room_for};
pub use start::start;
pub use upload::{Join, LOGITS_ALIGNMENT, Uploads};
