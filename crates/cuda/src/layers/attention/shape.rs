//! The sizes that attention's kernels are compiled for, and what follows from them.

use baton_core::PAGE_TOKENS;

use crate::{
    CudaError,
    error::Result,
    layers::builder::require_multiple,
    runtime::{Source, kernels::File},
};

const HEAD_DIM_MAX: usize = 512;
/// Both sizes are part of the arithmetic, which `attention.cuh` describes.
pub const TILE_KEYS: usize = 128;
pub const SEGMENT_KEYS: usize = 1024;
/// The tensor cores read heads in atoms of this many dimensions.
pub const ATOM_DIM: usize = 64;
/// The most dimensions of a tile that shared memory holds in one piece.
pub const SLICE_DIM_MAX: usize = 128;
/// The most dimensions of output that one warp sums.
const BAND_DIM_MAX: usize = 256;
/// Room for the sums of split items. Narrow heads count it in queries of one KV head.
const NARROW_PARTIALS_MAX: usize = 49_152;
const WIDE_PARTIALS_BYTES: usize = 64 << 20;

const _: () =
    assert!(SEGMENT_KEYS.is_multiple_of(TILE_KEYS) && TILE_KEYS.is_multiple_of(PAGE_TOKENS));

/// What an attention kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub fp8_kv: bool,
    pub has_sinks: bool,
    /// Whether the tokens of an image also see those that follow them in it.
    pub two_way: bool,
    /// As in [`LayerPlace`](baton_core::LayerPlace).
    pub interleave: usize,
}

impl HeadShape {
    /// Causal attention without sinks, over a bf16 cache that is not interleaved.
    pub const fn plain(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            fp8_kv: false,
            has_sinks: false,
            two_way: false,
            interleave: 1,
        }
    }

    /// Queries, keys and values are stored with zeros up to this size.
    pub fn padded_dim(self) -> usize {
        self.head_dim.next_power_of_two().max(ATOM_DIM)
    }

    /// Of one page in one layer.
    pub fn page_bytes(self) -> usize {
        self.kv_heads * 2 * PAGE_TOKENS * self.padded_dim() * if self.fp8_kv { 1 } else { 2 }
    }

    /// Refuses what the kernels' register tiles cannot take.
    pub fn check(self) -> Result<()> {
        if self.head_dim > HEAD_DIM_MAX {
            let why =
                format!("head_dim is {}, and the GPU needs at most {HEAD_DIM_MAX}", self.head_dim);
            return Err(CudaError::Unsupported(why));
        }
        require_multiple("head_dim", self.head_dim, 16)
    }

    /// A kernel with the macros that `kv.cuh` needs.
    pub fn source(self, file: File) -> Source {
        Source::new(file)
            .with("HEADS", self.heads)
            .with("KV_HEADS", self.kv_heads)
            .with("HEAD_DIM", self.head_dim)
            .with("PADDED_DIM", self.padded_dim())
            .with("INTERLEAVE", self.interleave)
            .with_flag("FP8_KV", self.fp8_kv)
    }

    /// Whether the kernels sum each tile apart, so that an item can be split by tile.
    pub fn is_wide(self) -> bool {
        self.padded_dim() > SLICE_DIM_MAX
    }

    /// How many queries of one KV head can have their sums over one part kept in a launch.
    pub fn partials_max(self) -> usize {
        match self.is_wide() {
            true => WIDE_PARTIALS_BYTES / (self.kv_heads * self.partial_bytes()),
            false => NARROW_PARTIALS_MAX,
        }
    }

    pub(super) fn partial_bytes(self) -> usize {
        (self.padded_dim() + 8) * 4
    }

    /// How many warps share a query's outputs.
    pub(super) fn bands(self) -> usize {
        self.padded_dim().div_ceil(BAND_DIM_MAX)
    }

    /// As many slices as fit in a Hopper multiprocessor beside the queries or the parked outputs.
    pub(super) fn ring_stages(self) -> usize {
        if self.padded_dim() == ATOM_DIM { 8 } else { 5 }
    }
}
