//! RoPE for latent attention and its indexer.

use std::sync::Arc;

use baton_model::{Pairing, Rope};

use super::Heads;
use crate::{
    error::Result,
    layers::{Pass, embedding::Positions},
    runtime::{
        Address, Kernel, Launch, Loader, Source,
        kernels::{File, rotary::Rotary, turn_heads},
    },
};

/// A kernel with the macro that `rotary.cuh` needs.
pub fn source(file: File, rope_dim: usize) -> Source {
    Source::new(file).with("ROPE_DIM", rope_dim)
}

pub struct Rotation {
    positions: Positions,
    rope: Arc<Rope>,
    pairing: Pairing,
    kernel: Kernel,
}

impl Rotation {
    pub fn new(loader: &Loader, positions: &Positions, rope: &Arc<Rope>, pairing: Pairing) -> Self {
        let kernel = loader.overlapping(source(turn_heads::FILE, 2 * rope.inv_freq.len()));
        Self { positions: positions.clone(), rope: rope.clone(), pairing, kernel }
    }

    pub fn places(&self) -> Address {
        self.positions.places(super::GROUP)
    }

    /// As a kernel takes it.
    pub fn argument(&self) -> Rotary {
        Rotary {
            turns: self.positions.turns(&self.rope),
            all_pairs: self.positions.pairs() as u32,
            is_interleaved: self.pairing == Pairing::Interleaved,
        }
    }

    /// Copies `width` values of each of a token's `heads`, and turns the first of them. In `to`, the
    /// next token's heads follow this one's.
    pub fn turn(
        &self,
        pass: &Pass,
        [heads, width]: [usize; 2],
        from: Heads,
        to: Heads,
    ) -> Result<()> {
        let args = turn_heads::Args {
            from: from.first,
            to: to.first,
            rotary: self.argument(),
            tokens: pass.rows() as u32,
            heads: heads as u32,
            width: width as u32,
            from_token_stride: from.token_stride as u32,
            from_head_stride: from.head_stride as u32,
            to_head_stride: to.head_stride as u32,
        };
        let launch = Launch::covering(pass.rows() * heads * width / 8, 256);
        self.kernel.launch(pass.stream, launch, &args)
    }
}
