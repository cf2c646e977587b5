//! Launches `two_way_attention.cu`.

use std::f32::consts::LOG2_E;

use baton_model as model;

use super::{Pass, padding::ALIGNMENT};
use crate::{
    CudaError,
    error::Result,
    runtime::{Address, Kernel, KernelSet, Launch, Loader, Source, kernels::two_way_attention},
};

pub const HEAD_DIM_MAX: usize = 128;
/// Three stages of 64 keys and values, for each 64 dimensions.
const RING_BYTES: usize = 3 * 2 * 64 * 128;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub count: usize,
    pub dim: usize,
    pub scale: f32,
}

impl Heads {
    pub fn of(&model::Attention { heads, head_dim, scale, .. }: &model::Attention) -> Self {
        Self { count: heads, dim: head_dim, scale }
    }

    /// The values from one head to the next. Those past `dim` are zeros.
    pub fn stride(self) -> usize {
        self.dim.next_multiple_of(ALIGNMENT)
    }

    /// Of a row of queries.
    pub fn width(self) -> usize {
        self.count * self.stride()
    }
}

pub(super) fn source(kernel_set: KernelSet, stride: usize, warpgroups: usize) -> Source {
    Source::new(two_way_attention::FILE)
        .with("HEAD_DIM", stride)
        .with("WARPGROUPS", warpgroups)
        .with_flag("ON_HOPPER", kernel_set == KernelSet::Hopper)
        .with_wgmma(&[64, stride])
}

pub struct TwoWayAttention {
    pub heads: Heads,
    /// With one warpgroup, and with two.
    kernels: [Kernel; 2],
}

impl TwoWayAttention {
    pub fn new(loader: &Loader, heads: Heads) -> Result<Self> {
        if heads.dim > HEAD_DIM_MAX {
            return Err(CudaError::Unsupported(format!(
                "an encoder's heads have {} dimensions, and the GPU takes at most {HEAD_DIM_MAX}",
                heads.dim
            )));
        }
        let source = |warpgroups| source(loader.kernel_set, heads.stride(), warpgroups);
        Ok(Self { heads, kernels: [1, 2].map(|warpgroups| loader.overlapping(source(warpgroups))) })
    }

    /// Each row of `qkv` has a token's queries, keys and values. The biases are in f32.
    pub fn run(
        &self,
        pass: &Pass,
        qkv: Address,
        [query_bias, value_bias]: [Option<Address>; 2],
        out: Address,
    ) -> Result<()> {
        let (items, count, warpgroups) = pass.sequences.items();
        let (heads, scale) = (self.heads.count as u32, self.heads.scale * LOG2_E);
        let args =
            two_way_attention::Args { items, qkv, query_bias, value_bias, out, heads, scale };
        let launch = Launch {
            shared_bytes: 1024 + RING_BYTES * self.heads.dim.div_ceil(64),
            ..Launch::new(count * self.heads.count, 128 * warpgroups)
        };
        self.kernels[warpgroups - 1].launch(pass.stream, launch, &args)
    }
}
