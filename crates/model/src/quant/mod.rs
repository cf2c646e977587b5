//! Quantized weights: what a config declares, and how each publisher stores them.
//!
//! A matrix's own tensors show whether it is quantized and how, so the lists of layers to ignore
//! need no reading. The config says which schemes may occur, and a matrix that fits none of them is
//! refused. Where several fit, the layers that each is declared for decide.

mod config;
mod declared;
mod fp4;
mod fp8;
mod int;
pub mod minifloat;
mod packed;
mod publishers;
mod targets;

pub(crate) use self::declared::Quantization;
pub use self::{
    declared::QuantMethod,
    fp8::Fp8Weight,
    packed::{PackedFormat, PackedWeight, ScaleType},
};

const REMEDY: &str =
    "use a checkpoint in bf16, f16, f32, FP8, MXFP4, NVFP4, or integers of 4 or 8 bits";
