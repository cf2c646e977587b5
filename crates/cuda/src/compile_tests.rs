//! Compiles every kernel, which needs NVRTC but no GPU.

use std::collections::BTreeSet;

use rayon::prelude::*;

use crate::{
    adapters, collective,
    layers::{
        attention::{HeadShape, append_source, attention_source, fold_source},
        latent::{HeadProduct, IndexShape, LatentShape, index_append_source, latent_source},
        moe::{self, MoeShape},
        recurrent::RecurrentShape,
        residual::{Variant, with_hidden},
    },
    linear::{
        Format, Operand, Packing, compact, narrow, packed as packed_matmuls, tile, tiled, upload,
    },
    runtime::{KernelSet, Source, kernels::*},
    sampler::with_limits,
};

/// Attention keeps a few values of its outer loop in memory; an accumulator would be far more.
const SPILLED_BYTES_MAX: u32 = 160;
const LLAMA_8B: HeadShape = HeadShape::plain(32, 8, 128);
const GEMMA_SLIDING: HeadShape = HeadShape { heads: 16, head_dim: 256, two_way: true, ..LLAMA_8B };
const GEMMA_FULL: HeadShape =
    HeadShape { kv_heads: 2, head_dim: 512, two_way: false, ..GEMMA_SLIDING };
const ODD: HeadShape = HeadShape { has_sinks: true, two_way: true, ..HeadShape::plain(9, 3, 48) };
const PLAIN_NORM: Variant = Variant {
    terms: 1,
    norms_terms: false,
    norms_sum: false,
    top_k: None,
    has_shared_expert: false,
    adds_features: false,
    views: 1,
};

const MOE: MoeShape = MoeShape { hidden: 6144, experts: 128, top_k: 8 };
const DELTA_NET: RecurrentShape = RecurrentShape {
    heads: 48,
    key_heads: 16,
    key_dim: 128,
    value_dim: 128,
    taps: 4,
    is_delta: true,
    lag: 8,
    lanes: 8,
};
const MAMBA: RecurrentShape =
    RecurrentShape { heads: 64, key_heads: 8, value_dim: 64, is_delta: false, ..DELTA_NET };
const PACKINGS: [Packing; 6] = [
    Packing { code: packed::Code::Int4, group: 128, has_zero_points: false },
    Packing { code: packed::Code::Mxfp4, group: 32, has_zero_points: false },
    Packing { code: packed::Code::Int4, group: 32, has_zero_points: true },
    Packing { code: packed::Code::Nvfp4, group: 16, has_zero_points: false },
    Packing { code: packed::Code::Int8, group: 128, has_zero_points: true },
    Packing { code: packed::Code::E4m3, group: 128, has_zero_points: false },
];

/// The widest tile of each height and every packing, but not every pair.
fn packed(kernel_set: KernelSet) -> impl Iterator<Item = Source> {
    let all = || packed_matmuls::Tile::all(kernel_set);
    let is_widest =
        |tile: &packed_matmuls::Tile| all().all(|x| x.m != tile.m || x.panels <= tile.panels);
    let tiles: Vec<_> = all().filter(is_widest).collect();
    let pairs = tiles.into_iter().zip(PACKINGS.into_iter().cycle());
    let pairs = pairs.zip([8192, 4096].into_iter().cycle());
    pairs.map(move |((tile, packing), k)| packed_matmuls::source(kernel_set, packing, k, tile))
}

/// What every GPU runs.
fn common(kernel_set: KernelSet) -> Vec<Source> {
    let without_sizes = [
        activate::FILE,
        begin_states::FILE,
        begin_step::FILE,
        checksum::FILE,
        compare_rows::FILE,
        copy_rows::FILE,
        cut_patches::FILE,
        gather::FILE,
        grouped_portable::FILE,
        mean_squares::FILE,
        norm_heads::FILE,
        output_gate::FILE,
        pause::FILE,
        per_layer_gate::FILE,
        per_layer_inputs::FILE,
        permute::FILE,
        place_patches::FILE,
        pool_patches::FILE,
        softcap::FILE,
        spread_logits::FILE,
        squared_relu::FILE,
        turn_patches::FILE,
    ];
    let mut sources = Vec::from(without_sizes.map(Source::new));
    sources.extend([sample::FILE, set_up_slots::FILE].map(|file| with_limits(Source::new(file))));
    sources.extend([with_hidden(Source::new(embed::FILE), 4096), PLAIN_NORM.source(4096)]);
    sources.extend([attention_source(LLAMA_8B, kernel_set), append_source(LLAMA_8B, 3, 64)]);
    sources.extend([route::FILE, unsort::FILE].map(|file| MOE.source(file)));
    sources.push(MOE.dispatch_source(Operand::Bf16));
    sources.extend([narrow::source(6144), collective::all_gather::source(8)]);
    sources.push(moe::mix_source(768, 8, true));
    let recurrent = if kernel_set == KernelSet::Hopper { DELTA_NET } else { MAMBA };
    sources.extend([
        recurrent.source(convolve::FILE),
        recurrent.source(recur::FILE),
        recurrent.norm_source(),
    ]);
    sources.extend(crate::encoder::sample_sources(kernel_set));
    sources.extend(packed(kernel_set).chain(adapters::sources()));
    sources
        .extend(PACKINGS.into_iter().filter_map(|packing| upload::source(Format::Packed(packing))));
    sources
}

/// DeepSeek's sizes, and odd ones.
fn latent() -> Vec<Source> {
    let dense = LatentShape { heads: 128, latent_dim: 512, rope_dim: 64, top_k: None };
    let sparse = LatentShape { top_k: Some(2048), ..dense };
    let odd = LatentShape { heads: 5, latent_dim: 40, rope_dim: 16, top_k: None };
    let index = IndexShape { heads: 64, head_dim: 128, top_k: 2048 };
    let products = [(192, 512, true), (512, 128, false)];
    let mut sources =
        Vec::from([dense, LatentShape { heads: 16, ..dense }, sparse, odd].map(latent_source));
    sources.extend(
        [fold_latent::FILE, latent_append::FILE, turn_heads::FILE].map(|file| dense.source(file)),
    );
    sources.extend([index_scores::FILE, choose_keys::FILE].map(|file| index.source(file)));
    sources.extend(
        products.map(|(inputs, outputs, transposed)| {
            HeadProduct { inputs, outputs, transposed }.source()
        }),
    );
    sources.push(index_append_source(128, 64));
    sources
}

fn hopper() -> Vec<Source> {
    let fp8 = |shape| HeadShape { fp8_kv: true, ..shape };
    let mut sources = common(KernelSet::Hopper);
    sources.extend(latent());
    sources.extend(tile::Variant::with_rows(Operand::Bf16, 8).map(tiled::source));
    let compact =
        |(rows, warp_strips, depth)| compact::source(compact::Variant { rows, warp_strips, depth });
    sources.extend([(1, 1, 4), (32, 1, 2), (64, 2, 1)].map(compact));
    sources.push(Source::new(compact_weights::FILE));
    let fp8_tiles = [
        (Operand::Fp8Rows, 48, None),
        (Operand::Fp8Rows, 256, None),
        (Operand::Fp8Blocks, 48, Some(8)),
        (Operand::Fp8Blocks, 64, Some(32)),
        (Operand::Fp8Blocks, 64, None),
        (Operand::Fp8Blocks, 256, None),
    ];
    sources.extend(fp8_tiles.map(|(operand, width, swapped_rows)| {
        tiled::source(tile::Variant { operand, width, swapped_rows })
    }));
    sources.push(MOE.dispatch_source(Operand::Fp8Blocks));
    sources
        .extend([quantize::FILE, quantize_blocks::FILE, quantize_weights::FILE].map(Source::new));
    sources.extend(packed(KernelSet::Portable).take(1));
    let shapes = [fp8(LLAMA_8B), ODD, GEMMA_SLIDING, GEMMA_FULL];
    sources.extend(shapes.map(|shape| attention_source(shape, KernelSet::Hopper)));
    sources.extend(shapes.map(fold_source));
    sources.extend([
        attention_source(ODD, KernelSet::Portable),
        append_source(fp8(GEMMA_FULL), 2, 256),
        append_source(ODD, 1, 0),
        fp8(GEMMA_FULL).source(fork_kv::FILE),
        with_limits(ODD.source(accept::FILE)),
        with_hidden(Source::new(join::FILE), 584),
        Variant {
            terms: 2,
            norms_terms: true,
            norms_sum: true,
            top_k: Some(8),
            has_shared_expert: true,
            adds_features: true,
            views: 1,
        }
        .source(2816),
        Variant { norms_sum: true, views: 4, ..PLAIN_NORM }.source(584),
    ]);
    sources
}

#[test]
fn every_kernel_compiles_cleanly() {
    let (hopper, ampere) = (hopper(), common(KernelSet::Portable));
    let kernels = FILES.iter().filter(|file| file.name.ends_with(".cu"));
    let all: BTreeSet<_> = kernels.map(|file| file.name).collect();
    assert_eq!(all, hopper.iter().map(|source| source.file.name).collect());

    let jobs = hopper.par_iter().map(|s| (s, 90)).chain(ampere.par_iter().map(|s| (s, 80)));
    let complaint = |(source, capability): (&Source, u32)| {
        let log = match source.compile(capability) {
            Ok(compiled) => compiled.log,
            Err(error) => return Some(error.to_string()),
        };
        let (before, _) = log.split_once(" bytes spill stores").unwrap();
        let spilled: u32 = before.rsplit(' ').next().unwrap().parse().unwrap();
        let is_clean = spilled <= SPILLED_BYTES_MAX
            && !log.contains("warning")
            && !log.contains("Performance Loss");
        (!is_clean).then(|| format!("{source} for sm_{capability}: {log}"))
    };
    let complaints: Vec<_> = jobs.filter_map(complaint).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}
