//! The sizes and number formats that kernels are compiled for, and those that they cannot take.

use baton_model::ModelSpec;

use super::Family;
use crate::{CudaError, error::Result};

const HEAD_DIM_MAX: usize = 128;
/// Routing keeps one choice in each lane of a warp.
const TOP_K_MAX: usize = 32;

/// What is kept in FP8 (e4m3), which only Hopper's kernels can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fp8 {
    /// The layers' weights, with a scale for each output, and their inputs, with one for each token.
    pub weights: bool,
    /// Keys and values, unscaled.
    pub kv: bool,
}

impl Fp8 {
    pub(crate) fn check(self, spec: &ModelSpec, family: Family) -> Result<()> {
        let refusal = match (family, self) {
            (Family::Portable, Self { weights: true, .. }) => {
                "--quantization fp8 needs a Hopper GPU"
            }
            (Family::Portable, Self { kv: true, .. }) => "--kv-cache-dtype fp8 needs a Hopper GPU",
            _ if self.weights && spec.experts.is_some() => {
                "--quantization fp8 does not cover experts"
            }
            _ => return Ok(()),
        };
        Err(CudaError::Unavailable(format!("{refusal}; leave it out")))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub fp8_kv: bool,
}

impl Shape {
    /// Refuses what the kernels' 16-byte accesses and register tiles cannot take.
    pub fn of(spec: &ModelSpec, fp8: Fp8) -> Result<Self> {
        let unit = if fp8.weights { 16 } else { 8 };
        let multiples = [
            ("hidden_size", spec.hidden_size, unit),
            ("intermediate_size", spec.intermediate_size, unit),
            ("moe_intermediate_size", spec.experts.as_ref().map_or(0, |e| e.intermediate_size), 8),
            ("head_dim", spec.head_dim, 16),
        ];
        let refuse = |name, value, rule: String| {
            Err(CudaError::Unsupported(format!("{name} is {value}, and the GPU needs {rule}")))
        };
        if let Some((name, value, unit)) = multiples.into_iter().find(|(_, x, unit)| x % unit != 0)
        {
            return refuse(name, value, format!("a multiple of {unit}"));
        }
        let top_k = spec.experts.as_ref().map_or(0, |experts| experts.top_k);
        if top_k > TOP_K_MAX {
            return refuse("num_experts_per_tok", top_k, format!("at most {TOP_K_MAX}"));
        }
        if spec.head_dim > HEAD_DIM_MAX {
            return refuse("head_dim", spec.head_dim, format!("at most {HEAD_DIM_MAX}"));
        }
        let &ModelSpec { hidden_size, num_heads, num_kv_heads, head_dim, .. } = spec;
        Ok(Self {
            hidden: hidden_size,
            heads: num_heads,
            kv_heads: num_kv_heads,
            head_dim,
            fp8_kv: fp8.kv,
        })
    }

    /// Queries, keys and values are stored with zeros up to this size.
    pub fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(64)
    }

    /// Of one token's key, or value, for one head.
    pub fn kv_bytes(self) -> usize {
        self.padded_dim() * if self.fp8_kv { 1 } else { 2 }
    }

    pub fn qkv_heads(self) -> usize {
        self.heads + 2 * self.kv_heads
    }

    pub fn norm_threads(self) -> usize {
        self.hidden.div_ceil(16).next_multiple_of(32).min(1024)
    }
}
