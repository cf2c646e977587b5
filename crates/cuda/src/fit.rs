//! Refuses, before any weight is read, a model that cannot be split as asked or cannot fit its GPUs.

use baton_core::{AdapterLimits, CacheKind, CacheLayer, PAGE_TOKENS, Shard};
use baton_engine::ExecutorConfig;
use baton_model::{Decoder, DraftModel, Linear, Model, Op, Weight};

use crate::{
    CudaError, CudaOptions, adapters,
    error::Result,
    layers::attention::shape_of,
    linear::{Format, Fp8Use, compact::CopyLimits},
    runtime::{Gpu, KernelSet},
    tower,
};

/// A size is recommended if its weights leave a tenth of the memory for scratch and the KV pool.
const WEIGHTS_PERCENT_MAX: usize = 90;

/// For a shard on each GPU of `ordinals`.
pub fn check(
    model: &Model,
    config: &ExecutorConfig,
    options: &CudaOptions,
    ordinals: &[usize],
) -> Result<()> {
    let (decoder, count) = (&model.decoder, ordinals.len());
    decoder
        .check_split(count, |shard| check_shard(decoder, options, shard))
        .map_err(CudaError::DoesNotFit)?;
    for &ordinal in ordinals {
        let gpu = Gpu::open(ordinal)?;
        let (free, total) = gpu.memory()?;
        let share = if config.kv_cache_tokens.is_some() { 1.0 } else { options.memory_utilization };
        let sharers = ordinals.iter().filter(|&&other| other == ordinal).count();
        let room = free.min((total as f64 * share) as usize) / sharers;
        let tower = tower_bytes(model, config, options.kernel_set(&gpu));
        let tower = if ordinal == ordinals[0] { tower / sharers } else { 0 };
        let fits = check_room(decoder, tower, options, count, room);
        fits.and_then(|()| check_adapters(decoder, config.adapters, options, count, room - tower))
            .map_err(|why| {
                CudaError::DoesNotFit(format!("the model does not fit cuda:{ordinal}: {why}"))
            })?;
    }
    Ok(())
}

fn tower_bytes(model: &Model, config: &ExecutorConfig, kernels: KernelSet) -> usize {
    let sizes = [model.decoder.hidden_size, config.max_model_len as usize];
    let vision = tower::vision_of(model).ok().flatten();
    vision.map_or(0, |vision| tower::least_bytes(vision, kernels, sizes))
}

/// What compact copies of the weights may take of `gpu`, before anything is on it.
pub fn copy_limits(
    gpu: &Gpu,
    (model, drafter): (&Model, Option<&DraftModel>),
    config: &ExecutorConfig,
    options: &CudaOptions,
    shard: Shard,
) -> Result<Option<CopyLimits>> {
    let (free, total) = gpu.memory()?;
    let room = free.min((total as f64 * options.memory_utilization) as usize);
    let room = room.saturating_sub(tower_bytes(model, config, options.kernel_set(gpu)));
    let drafter = drafter.map(|drafter| &drafter.decoder);
    let bytes_max = room_for_copies((&model.decoder, drafter), config, options, room);
    let can = options.kernel_set(gpu) == KernelSet::Hopper && shard.is_whole();
    Ok(options.compact_size_min.filter(|_| can).map(|size_min| CopyLimits { bytes_max, size_min }))
}

/// A quarter of what the weights and adapters leave. It is nothing unless half of that holds the pool that
/// was asked for, or else one whole context.
fn room_for_copies(
    (decoder, drafter): (&Decoder, Option<&Decoder>),
    config: &ExecutorConfig,
    options: &CudaOptions,
    room: usize,
) -> usize {
    let adapters = config.adapters.map_or(0, |AdapterLimits { slots, max_rank }| {
        let shares_experts = options.placement.shares_experts();
        slots as usize * adapters::slot_bytes(decoder, max_rank, 1, shares_experts)
    });
    let (mut spare, mut layers) = (room.saturating_sub(adapters), Vec::new());
    for decoder in [decoder].into_iter().chain(drafter) {
        spare = spare.saturating_sub(weight_bytes(decoder, options, 1));
        layers.extend(decoder.cache_layers(|it| shape_of(it, options.fp8.kv).page_bytes()));
        layers.extend(decoder.latent_cache_layers(|values| 2 * PAGE_TOKENS * values));
    }
    let layer_bytes = |layer: &CacheLayer| {
        let tokens = match (config.kv_cache_tokens, layer.kind) {
            (Some(tokens), _) => tokens as usize,
            (None, CacheKind::Window(window)) => window as usize,
            (None, _) => config.max_model_len as usize,
        };
        tokens.div_ceil(PAGE_TOKENS).saturating_mul(layer.page_bytes)
    };
    let pool = layers.iter().map(layer_bytes).fold(0, usize::saturating_add);
    if pool <= spare / 2 { spare / 4 } else { 0 }
}

/// The sizes at which the model can run.
pub fn shard_counts(decoder: &Decoder, options: &CudaOptions) -> Vec<usize> {
    decoder.shard_counts(|shard| check_shard(decoder, options, shard))
}

/// Why the GPU cannot run `shard` with the bits of the whole.
fn check_shard(decoder: &Decoder, options: &CudaOptions, shard: Shard) -> Result<(), String> {
    let layers = decoder.cache_layers(|attention| shape_of(attention, options.fp8.kv).page_bytes());
    // Latent attention has no such layers, and every shard keeps its whole pages.
    if !layers.is_empty() {
        decoder.cache_layout(&layers, shard)?;
    }
    let keeps_format = |op: &Op| match op {
        Op::Attention(whole) => {
            let inputs = whole.linears().count() - 1;
            format(whole.linears().take(inputs)) == format(whole.part(shard).linears().take(inputs))
        }
        Op::Latent(whole) => {
            let stacked = |q: &Linear| match whole.q_down {
                Some(_) => format([q].into_iter().chain(whole.indexer().map(|indexer| &indexer.q))),
                None => format([&whole.kv_down, q]),
            };
            stacked(&whole.q) == stacked(&whole.part(shard).q)
        }
        Op::Recurrent(whole) => {
            let part = whole.part(shard);
            format([&whole.q, &whole.k, &whole.v, &whole.gate])
                == format([&part.q, &part.k, &part.v, &part.gate])
        }
        // Their columns are split at whole blocks.
        Op::Mlp(_) | Op::Moe(_) | Op::PerLayerGate(_) | Op::Sum(_) => true,
    };
    match decoder.ops().all(keeps_format) {
        true => Ok(()),
        false => Err("a shard's heads would end within a block of FP8 weights".into()),
    }
}

/// Of the one matrix that is stacked from `parts`.
fn format<'a>(parts: impl IntoIterator<Item = &'a Linear>) -> Format {
    let runs = parts.into_iter().flat_map(|part| part.weight.runs()).collect();
    Format::suiting(&[runs], Fp8Use::StoredWeights)
}

/// `tower` is the bytes that the vision tower needs on this GPU.
fn check_room(
    decoder: &Decoder,
    tower: usize,
    options: &CudaOptions,
    count: usize,
    room: usize,
) -> Result<(), String> {
    let bytes = |size| weight_bytes(decoder, options, size) + tower;
    let needed = bytes(count);
    if needed <= room {
        return Ok(());
    }
    let fits = |&size: &usize| 100 * bytes(size) <= WEIGHTS_PERCENT_MAX * room;
    let remedy = match shard_counts(decoder, options).into_iter().find(fits) {
        Some(size) => format!("use --tensor-parallel-size {size}"),
        None => {
            "no --tensor-parallel-size is enough, so use a quantized checkpoint, or spread its \
                 experts over more GPUs with --data-parallel-size and --enable-expert-parallel"
                .into()
        }
    };
    let without_tower = if needed - tower <= room {
        ", or leave out the vision tower with --language-model-only"
    } else {
        ""
    };
    let mib = |bytes: usize| bytes.div_ceil(1 << 20);
    Err(format!(
        "its weights need {} MiB there, and other programs and --gpu-memory-utilization leave {} MiB; {remedy}{without_tower}",
        mib(needed),
        mib(room)
    ))
}

/// For weights that fit by themselves.
fn check_adapters(
    decoder: &Decoder,
    limits: Option<AdapterLimits>,
    options: &CudaOptions,
    count: usize,
    room: usize,
) -> Result<(), String> {
    let Some(AdapterLimits { slots, max_rank }) = limits else { return Ok(()) };
    let each = adapters::slot_bytes(decoder, max_rank, count, options.placement.shares_experts());
    let left = room - weight_bytes(decoder, options, count);
    if slots as usize * each <= left {
        return Ok(());
    }
    Err(format!(
        "{slots} adapters of rank {max_rank} need {} MiB each, and its weights leave {} MiB; lower \
         --max-loras or --max-lora-rank",
        each.div_ceil(1 << 20),
        left >> 20
    ))
}

/// The least that each of `count` shards holds.
fn weight_bytes(decoder: &Decoder, options: &CudaOptions, count: usize) -> usize {
    let values = |linear: &Linear| linear.outputs() * linear.inputs();
    let bytes = |linear: &Linear| match linear.weight.runs()[0] {
        Weight::Fp8(_) | Weight::Packed(_) => linear.weight.size_bytes(),
        _ => values(linear) * if options.fp8.weights { 1 } else { 2 },
    };
    let mut split: usize = decoder.linears().map(bytes).sum();
    for experts in decoder.moes().map(|moe| &moe.experts) {
        let held = options.placement.experts(experts.len());
        let others = experts[..held.start].iter().chain(&experts[held.end..]);
        split -= others.flat_map(|expert| expert.linears()).map(bytes).sum::<usize>();
    }
    let head = if decoder.head.tied && count == 1 { 0 } else { 2 * values(&decoder.head.linear) };
    2 * decoder.vocab_size * decoder.hidden_size + (split + head) / count
}

#[cfg(test)]
mod tests {
    use baton_conformance::{Fixture, ImageFixture, Limits};

    use super::*;

    #[test]
    fn a_model_that_is_too_large_is_refused_with_the_size_that_fits() {
        let (decoder, options) = (Fixture::tiny("qwen3-moe").model.decoder, CudaOptions::default());
        let bytes = |count| weight_bytes(&decoder, &options, count);
        let refusal = |count, room| check_room(&decoder, 0, &options, count, room).unwrap_err();
        check_room(&decoder, 0, &options, 2, bytes(2)).unwrap();
        assert!(refusal(1, bytes(1) - 1).ends_with("use --tensor-parallel-size 2"));
        assert!(refusal(2, bytes(2) - 1).ends_with("use --tensor-parallel-size 4"));
        assert!(refusal(1, bytes(8) - 1).contains("no --tensor-parallel-size is enough"));
    }

    #[test]
    fn adapters_that_do_not_fit_beside_the_weights_are_refused() {
        let (decoder, options) = (Fixture::tiny("qwen3-moe").model.decoder, CudaOptions::default());
        let room =
            weight_bytes(&decoder, &options, 1) + 4 * adapters::slot_bytes(&decoder, 16, 1, false);
        let check = |slots, max_rank| {
            check_adapters(&decoder, Some(AdapterLimits { slots, max_rank }), &options, 1, room)
        };
        assert_eq!([check(4, 16), check(4, 8), check(2, 32)], [Ok(()), Ok(()), Ok(())]);
        for refused in [check(5, 16), check(3, 17)] {
            assert!(refused.unwrap_err().ends_with("lower --max-loras or --max-lora-rank"));
        }
    }

    #[test]
    fn copies_leave_room_for_a_context_or_the_pool_that_was_asked_for() {
        let (decoder, options) = (Fixture::tiny("llama").model.decoder, CudaOptions::default());
        let layers = decoder.cache_layers(|it| shape_of(it, false).page_bytes());
        let page_bytes: usize = layers.iter().map(|layer| layer.page_bytes).sum();
        let room = weight_bytes(&decoder, &options, 1) + 40 * page_bytes;
        let config = Limits::new(4, 64, 64).executor_config();
        let pages = |max_model_len, kv_cache_tokens| {
            let config = ExecutorConfig { max_model_len, kv_cache_tokens, ..config.clone() };
            room_for_copies((&decoder, None), &config, &options, room) / page_bytes
        };
        assert_eq!(room_for_copies((&decoder, Some(&decoder)), &config, &options, room), 0);
        assert_eq!([pages(320, None), pages(321, None)], [10, 0]);
        assert_eq!(
            [pages(16, Some(320)), pages(16, Some(336)), pages(16, Some(u64::MAX))],
            [10, 0, 0]
        );
    }

    #[test]
    fn a_tower_counts_towards_the_weights() {
        let (model, options) = (ImageFixture::tiny("qwen3-vl").model, CudaOptions::default());
        let vision = tower::vision_of(&model).unwrap().unwrap();
        let bytes = |set| [10, 11].map(|context| tower::least_bytes(vision, set, [32, context]));
        let ([shorter, tower], portable) = (bytes(KernelSet::Hopper), bytes(KernelSet::Portable));
        // A token has its features, and four patches, each with 16 states and 96 values of pixels.
        assert_eq!(tower - shorter, 2 * (32 * vision.tokens.planes + 4 * (16 + 96)));
        assert!(portable[0] == portable[1] && portable[0] > tower);
        let text = weight_bytes(&model.decoder, &options, 1);
        let check = |room| check_room(&model.decoder, tower, &options, 1, room);
        check(text + tower).unwrap();
        assert!(check(text).unwrap_err().ends_with("--language-model-only"));
        assert!(!check(text - 1).unwrap_err().contains("--language-model-only"));
    }

    #[test]
    fn a_split_within_a_block_of_fp8_weights_is_refused() {
        let sizes =
            |name| shard_counts(&Fixture::tiny(name).model.decoder, &CudaOptions::default());
        assert_eq!(sizes("fp8-block-128"), [1]);
        assert_eq!(sizes("fp8-block-128-hybrid"), [1, 2, 4, 6, 8]);
    }
}
