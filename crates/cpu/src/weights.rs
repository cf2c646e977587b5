//! All that an executor computes with, built apart from it so that it can be replaced.

use std::{num::NonZeroUsize, sync::Arc, thread};

use baton_core::{CacheLayout, Shard};
use baton_engine::{DeviceError, ImageEncoder, ShardLink, StagedWeights};
use baton_model::{DraftModel, Model};

use crate::{
    CpuOptions, Isa, KvDType, Machine,
    decoder::{Decoder, Shared},
    draft::DraftWeights,
    group::Group,
    kv::cache_layers,
    memory::Arena,
    pool::Pool,
    pooler::Pooler,
    tower::Tower,
};

/// One shard's.
pub(crate) struct Weights {
    pub machine: Machine,
    pub threads: NonZeroUsize,
    pub decoder: Decoder,
    pub pooler: Option<Pooler>,
    /// Only the first shard has these two.
    pub draft_weights: Option<DraftWeights>,
    pub tower: Option<Arc<dyn ImageEncoder>>,
}

impl Weights {
    pub fn new(
        model: &Model,
        drafter: Option<&DraftModel>,
        options: &CpuOptions,
        group: &Group,
    ) -> Result<Self, DeviceError> {
        let shard = group.shards.shard;
        let all_threads = options.threads.or_else(|| thread::available_parallelism().ok());
        let all_threads = all_threads.unwrap_or(NonZeroUsize::MIN);
        let threads =
            NonZeroUsize::new(all_threads.get() / shard.count).unwrap_or(NonZeroUsize::MIN);
        let isa = options.isa.unwrap_or_else(Isa::best);
        let machine_of = |threads| {
            let pool = Pool::new(threads).map_err(|error| {
                DeviceError(format!("cannot start {threads} threads ({error}); lower --threads"))
            })?;
            Ok::<_, DeviceError>(Machine { isa, pool, weights: Arena::default() })
        };
        let mut machine = machine_of(threads)?;
        let tower = match model.vision.as_ref().filter(|_| shard.index == 0) {
            Some(vision) => Some(Arc::new(Tower::new(machine_of(all_threads)?, vision)?) as _),
            None => None,
        };
        let decoder = Decoder::new(&mut machine, &model.decoder, group, Shared::default())?;
        let pooler =
            model.pooler.as_ref().map(|(x, _)| Pooler::new(&mut machine, x)).transpose()?;
        let drafter = drafter.filter(|_| shard.index == 0);
        let draft_weights =
            drafter.map(|x| DraftWeights::new(&mut machine, x, &decoder)).transpose()?;
        Ok(Self { machine, threads, decoder, pooler, draft_weights, tower })
    }
}

/// What an executor builds for a drafter besides its weights. One that replaces it must have the same.
#[derive(Debug, PartialEq, Eq)]
pub struct DrafterShape {
    pages: CacheLayout,
    /// The number and the size of each layer's KV heads.
    heads: Vec<(usize, usize)>,
    taps: Vec<usize>,
    max_positions: usize,
}

impl DrafterShape {
    pub fn of(drafter: &DraftModel) -> Self {
        let decoder = &drafter.decoder;
        Self {
            pages: CacheLayout::new(&cache_layers(decoder, KvDType::F32)),
            heads: decoder.attentions().map(|it| (it.kv_heads, it.head_dim)).collect(),
            taps: drafter.taps().to_vec(),
            max_positions: decoder.max_positions,
        }
    }
}

/// Copies a model's weights for a [`CpuExecutor`](crate::CpuExecutor) with these `options` and so
/// many `shards`, which meanwhile keeps its own. Its drafter must have the [`DrafterShape`] of `drafter`.
pub fn stage_weights(
    model: &Model,
    drafter: Option<&DraftModel>,
    options: &CpuOptions,
    shards: usize,
) -> Result<StagedWeights, DeviceError> {
    let stage = |shard| {
        let mut shards = ShardLink::default();
        shards.shard = shard;
        let group = Group { placement: options.placement, exchange: None, shards };
        Ok(Box::new(Weights::new(model, drafter, options, &group)?) as _)
    };
    Shard::all(shards).map(stage).collect::<Result<_, _>>().map(StagedWeights)
}
