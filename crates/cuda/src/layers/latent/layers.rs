//! What a model's latent layers have in common: their parts of a page, and the plans of their work.

use baton_core::{CacheLayer, PAGE_TOKENS};
use baton_model::{Decoder, KeyChoice};

use super::{LatentShape, Planner};
use crate::{CudaError, error::Result, layers::Builder, runtime::KernelSet};

#[derive(Clone, Copy)]
pub struct LatentLayer {
    /// An index into [`LatentLayers::planners`].
    pub planner: usize,
    /// Where among the cache's layers any indexer's keys are.
    pub index_cache_layer: usize,
}

/// It is empty for a model without latent attention.
#[derive(Default)]
pub struct LatentLayers {
    pub each: Vec<LatentLayer>,
    pub cache: Vec<CacheLayer>,
    pub planners: Vec<Planner>,
}

impl LatentLayers {
    pub fn new(builder: &Builder, decoder: &Decoder) -> Result<Self> {
        let cache = decoder.latent_cache_layers(|values| PAGE_TOKENS * values * 2);
        let (mut all, mut top_k) = (Self { cache, ..Self::default() }, None);
        for spec in decoder.latents() {
            check_options(builder)?;
            top_k = spec.indexer().map(|indexer| indexer.top_k).or(top_k);
            let shape = LatentShape::of(
                &spec.part(builder.shard),
                top_k.filter(|_| !matches!(spec.keys, KeyChoice::All)),
            )?;
            all.cache[spec.cache_layer].page_bytes = shape.page_bytes();
            let planner = all.planners.iter().position(|x| x.shape == shape).unwrap_or_else(|| {
                let multiprocessors = builder.loader.gpu.multiprocessors;
                all.planners.push(Planner::new(shape, &builder.limits, multiprocessors));
                all.planners.len() - 1
            });
            all.each
                .push(LatentLayer { planner, index_cache_layer: decoder.index_cache_layer(spec) });
        }
        Ok(all)
    }
}

fn check_options(builder: &Builder) -> Result<()> {
    let why = if builder.loader.kernel_set != KernelSet::Hopper {
        "latent attention needs a Hopper GPU, or --device cpu"
    } else if builder.fp8.kv {
        "the GPU keeps latent attention's cache only in bf16; leave out --kv-cache-dtype fp8"
    } else if builder.limits.branches {
        "the GPU cannot verify drafts that branch with latent attention; use ngram or mtp, not lookahead"
    } else {
        return Ok(());
    };
    Err(CudaError::Unsupported(why.into()))
}
