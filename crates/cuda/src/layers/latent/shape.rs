//! The sizes that latent attention's kernels are compiled for, and what follows from them.

use baton_core::PAGE_TOKENS;
use baton_model as model;

use crate::{
    CudaError,
    error::Result,
    layers::builder::require_multiple,
    runtime::{Source, kernels::File},
};

const LATENT_DIM_MAX: usize = 512;
/// The tensor cores read entries in atoms of this many dimensions. The rotary key has one.
const ATOM_DIM: usize = 64;
/// Both sizes are part of the arithmetic, which `latent_work.cuh` describes.
pub const TILE_KEYS: usize = 64;
pub const SEGMENT_KEYS: usize = 1024;
pub const BLOCK_QUERIES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentShape {
    pub heads: usize,
    pub latent_dim: usize,
    pub rope_dim: usize,
    /// For sparse attention, the most keys that a token reads.
    pub top_k: Option<usize>,
}

impl LatentShape {
    /// Refuses what the kernels' register tiles cannot take.
    pub fn of(spec: &model::Latent, top_k: Option<usize>) -> Result<Self> {
        let &model::Latent { heads, latent_dim, rope_dim, .. } = spec;
        require_size("kv_lora_rank", latent_dim, 8, LATENT_DIM_MAX)?;
        require_size("qk_rope_head_dim", rope_dim, 16, ATOM_DIM)?;
        require_size("qk_nope_head_dim", spec.nope_dim, 8, 256)?;
        require_multiple("v_head_dim", spec.value_dim, 8)?;
        Ok(Self { heads, latent_dim, rope_dim, top_k })
    }

    /// Latents are stored with zeros up to this size.
    pub fn padded_latent(self) -> usize {
        self.latent_dim.next_multiple_of(2 * ATOM_DIM)
    }

    /// Of one head, with the keys' projection absorbed.
    pub fn query_dim(self) -> usize {
        self.latent_dim + self.rope_dim
    }

    /// Of one page in one layer.
    pub fn page_bytes(self) -> usize {
        PAGE_TOKENS * (self.padded_latent() + ATOM_DIM) * 2
    }

    /// How many keys a token at `position` reads.
    pub fn keys_at(self, position: usize) -> usize {
        self.top_k.unwrap_or(usize::MAX).min(position + 1)
    }

    /// The blocks that take an item together. Two share their copies if a token's heads fill both.
    pub fn item_blocks(self) -> usize {
        1 + usize::from(self.top_k.is_none() && self.heads.is_multiple_of(2 * BLOCK_QUERIES))
    }

    /// A kernel with the macros that `latent_work.cuh` needs.
    pub fn source(self, file: File) -> Source {
        Source::new(file)
            .with("HEADS", self.heads)
            .with("LATENT_DIM", self.latent_dim)
            .with("ROPE_DIM", self.rope_dim)
            .with("TOP_K", self.top_k.unwrap_or(0))
            .with("SEGMENT_KEYS", SEGMENT_KEYS)
    }
}

pub fn require_size(name: &str, value: usize, unit: usize, max: usize) -> Result<()> {
    if !(1..=max).contains(&value) {
        let why = format!("{name} is {value}, and the GPU needs from {unit} to {max}");
        return Err(CudaError::Unsupported(why));
    }
    require_multiple(name, value, unit)
}
