//! The sizes of a recurrent layer, as `recurrent.cuh` has them.

use baton_core::PAGE_TOKENS;

use crate::{
    CudaError,
    error::Result,
    layers::builder::require_multiple,
    runtime::{
        Source,
        kernels::{File, gated_norm},
    },
};

const SLAB_COLUMNS_MIN: usize = 32;
/// No piece of a state that a warp moves at once may cross from one page to the next.
const STATE_ALIGNMENT: usize = 512;

#[derive(Clone, Copy)]
pub struct RecurrentShape {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub taps: usize,
    /// Whether it is gated DeltaNet, and not Mamba-2.
    pub is_delta: bool,
    /// The most tokens that a row may leave uncommitted.
    pub lag: usize,
    /// Those that its state is cut into.
    pub lanes: usize,
}

impl RecurrentShape {
    pub fn check(self) -> Result<()> {
        let Self { key_dim, taps, .. } = self;
        if ![32, 64, 128, 256].contains(&key_dim) || taps > PAGE_TOKENS {
            return Err(CudaError::Unsupported(format!(
                "the recurrent layers have keys of {key_dim} and a convolution of {taps}, and the GPU needs 32, \
                 64, 128 or 256, and at most {PAGE_TOKENS}"
            )));
        }
        require_multiple("the size of a recurrent head's values", self.value_dim, SLAB_COLUMNS_MIN)
    }

    fn keys(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values(self) -> usize {
        self.heads * self.value_dim
    }

    /// Those of the convolution.
    pub fn channels(self) -> usize {
        2 * self.keys() + self.values()
    }

    /// The columns of a head's state that one block has.
    pub fn slab_columns(self) -> usize {
        if self.value_dim.is_multiple_of(64) { 64 } else { SLAB_COLUMNS_MIN }
    }

    /// The blocks that share a row's state.
    pub fn slabs(self) -> usize {
        self.values() / self.slab_columns()
    }

    /// In each lane.
    pub fn state_bytes(self) -> usize {
        let bytes = 4 * self.values() * self.key_dim + 2 * (self.taps - 1) * self.channels();
        (bytes / self.lanes).next_multiple_of(STATE_ALIGNMENT)
    }

    /// Of one slot's `Pending`.
    pub fn pending_bytes(self) -> usize {
        let token =
            2 * (self.keys() + self.values()) + 4 * self.heads * (1 + usize::from(self.is_delta));
        (2 * (self.taps + self.lag) * self.channels() + (PAGE_TOKENS + self.lag) * token)
            .next_multiple_of(16)
    }

    /// Of a `Page` in the shared memory of `recur.cu`.
    pub fn page_bytes(self) -> usize {
        let padded_token = 2 * (self.key_dim + 8) + self.slab_columns() + 8;
        PAGE_TOKENS * (2 * padded_token + 16) + 2 * 2 * PAGE_TOKENS * PAGE_TOKENS
    }

    /// How many pages of a long row `recur.cu` prepares at once. It has a warp for each, and room for twice as many.
    pub fn pages_a_batch(self) -> usize {
        if self.key_dim <= 128 { self.slab_columns() / 16 } else { 2 }
    }

    /// The values that one norm spans.
    fn normed(self) -> usize {
        if self.is_delta { self.value_dim } else { self.values() / self.key_heads }
    }

    fn norm_lanes(self) -> usize {
        (self.normed() / 8).next_power_of_two().min(32)
    }

    /// Those of `gated_norm.cu` for each token.
    pub fn norm_blocks(self) -> usize {
        (self.values() / self.normed() * self.norm_lanes()).div_ceil(128)
    }

    pub fn source(self, file: File) -> Source {
        Source::new(file)
            .with("HEADS", self.heads)
            .with("KEY_HEADS", self.key_heads)
            .with("KEY_DIM", self.key_dim)
            .with("VALUE_DIM", self.value_dim)
            .with("SLAB_COLUMNS", self.slab_columns())
            .with("TAPS", self.taps)
            .with("STATE_LANES", self.lanes)
            .with("LAG", self.lag)
            .with("PENDING_BYTES", self.pending_bytes())
            .with("PAGE_BYTES", self.page_bytes())
            .with_flag("DELTA", self.is_delta)
    }

    pub fn norm_source(self) -> Source {
        self.source(gated_norm::FILE)
            .with("NORMED", self.normed())
            .with("NORM_LANES", self.norm_lanes())
            .with("BLOCKS_A_TOKEN", self.norm_blocks())
    }
}
