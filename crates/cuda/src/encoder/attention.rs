//! Launches `two_way_attention.cu`.

use std::f32::consts::LOG2_E;

use baton_model as model;

use super::{Pass, padding::ALIGNMENT, sequences::SHORT_ITEM_QUERIES};
use crate::{
    CudaError,
    error::Result,
    runtime::{Address, Kernel, KernelSet, Launch, Loader, Source, kernels::two_way_attention},
};

pub const HEAD_DIM_MAX: usize = 128;
/// Of 64 keys and values, for each 64 dimensions.
const STAGE_BYTES: usize = 2 * 64 * 128;
/// With wider heads, four warpgroups would run out of registers.
const WIDE_BLOCK_DIM_MAX: usize = 80;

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

/// The tiles by which a block's warpgroups may be apart. Each costs two more stages.
fn slack(warpgroups: usize) -> usize {
    usize::from(warpgroups > 2)
}

pub(super) fn source(kernel_set: KernelSet, stride: usize, warpgroups: usize) -> Source {
    Source::new(two_way_attention::FILE)
        .with("HEAD_DIM", stride)
        .with("WARPGROUPS", warpgroups)
        .with("SLACK", slack(warpgroups))
        .with_flag("ON_HOPPER", kernel_set == KernelSet::Hopper)
        .with_wgmma(&[64, stride])
}

pub struct TwoWayAttention {
    pub heads: Heads,
    /// For short sequences and for long ones, each with the warpgroups of a block.
    kernels: [(usize, Kernel); 2],
}

impl TwoWayAttention {
    pub fn new(loader: &Loader, heads: Heads) -> Result<Self> {
        if heads.dim > HEAD_DIM_MAX {
            return Err(CudaError::Unsupported(format!(
                "an encoder's heads have {} dimensions, and the GPU takes at most {HEAD_DIM_MAX}",
                heads.dim
            )));
        }
        let fits_four = loader.kernel_set == KernelSet::Hopper && heads.dim <= WIDE_BLOCK_DIM_MAX;
        let kernel = |warpgroups| {
            (warpgroups, loader.overlapping(source(loader.kernel_set, heads.stride(), warpgroups)))
        };
        Ok(Self { heads, kernels: [1, if fits_four { 4 } else { 2 }].map(kernel) })
    }

    /// Each row of `qkv` has a token's queries, keys and values. The biases are in f32.
    pub fn run(
        &self,
        pass: &Pass,
        qkv: Address,
        [query_bias, value_bias]: [Option<Address>; 2],
        out: Address,
    ) -> Result<()> {
        let (items, count, queries) = pass.sequences.items();
        let &(warpgroups, ref kernel) = &self.kernels[usize::from(queries > SHORT_ITEM_QUERIES)];
        let parts = queries / (warpgroups * SHORT_ITEM_QUERIES);
        let args = two_way_attention::Args {
            items,
            qkv,
            query_bias,
            value_bias,
            out,
            heads: self.heads.count as u32,
            parts: parts as u32,
            scale: self.heads.scale * LOG2_E,
        };
        let stages = 3 + 2 * slack(warpgroups);
        let launch = Launch {
            shared_bytes: 1024 + stages * STAGE_BYTES * self.heads.dim.div_ceil(64),
            ..Launch::new(count * parts * self.heads.count, 128 * warpgroups)
        };
        kernel.launch(pass.stream, launch, &args)
    }
}
