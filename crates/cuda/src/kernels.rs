//! Which kernels a model needs, and with which constants.

use std::path::Path;

use baton_core::{
    LOGIT_BIASES_MAX, LOGPROB_FLOOR, PAGE_TOKENS, STOP_TOKENS_MAX, TOP_LOGPROBS_MAX,
    TREE_DEPTH_MAX, TREE_NODES_MAX,
};
use baton_model::{ExpertsSpec, ModelSpec};
use rayon::prelude::*;

use crate::{
    CudaError,
    attention::{self, SEGMENT_KEYS},
    compile::{Source, kernel_file},
    driver::{Gpu, Kernel},
    error::Result,
    product::TILE_WIDTHS,
};

// `step.cuh` and the KV layout are written for this size.
const _: () = assert!(PAGE_TOKENS == 16);

const HEAD_DIM_MAX: usize = 128;
/// Routing keeps one choice in each lane of a warp.
const TOP_K_MAX: usize = 32;

/// Which instructions the products and attention use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `wgmma` and bulk copies.
    Hopper,
    /// `mma.sync` attention, and cuBLASLt for every product.
    Portable,
}

/// What is kept in FP8 (e4m3), which only Hopper's kernels can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fp8 {
    /// The layers' weights, with a scale for each output, and their inputs, with one for each token.
    pub weights: bool,
    /// Keys and values, unscaled.
    pub kv: bool,
}

impl Fp8 {
    pub(crate) fn check(self, spec: &ModelSpec, family: Family) -> Result<()> {
        let refusal = match (family, self) {
            (Family::Portable, Self { weights: true, .. }) => {
                "--quantization fp8 needs a Hopper GPU"
            }
            (Family::Portable, Self { kv: true, .. }) => "--kv-cache-dtype fp8 needs a Hopper GPU",
            _ if self.weights && spec.experts.is_some() => {
                "--quantization fp8 does not cover experts"
            }
            _ => return Ok(()),
        };
        Err(CudaError::Unavailable(format!("{refusal}; leave it out")))
    }
}

/// The sizes that kernels are compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub fp8_kv: bool,
}

impl Shape {
    /// Refuses what the kernels' 16-byte accesses and register tiles cannot take.
    pub fn of(spec: &ModelSpec, fp8: Fp8) -> Result<Self> {
        let unit = if fp8.weights { 16 } else { 8 };
        let multiples = [
            ("hidden_size", spec.hidden_size, unit),
            ("intermediate_size", spec.intermediate_size, unit),
            ("moe_intermediate_size", spec.experts.as_ref().map_or(0, |e| e.intermediate_size), 8),
            ("head_dim", spec.head_dim, 16),
        ];
        let refuse = |name, value, rule: String| {
            Err(CudaError::Unsupported(format!("{name} is {value}, and the GPU needs {rule}")))
        };
        if let Some((name, value, unit)) = multiples.into_iter().find(|(_, x, unit)| x % unit != 0)
        {
            return refuse(name, value, format!("a multiple of {unit}"));
        }
        let top_k = spec.experts.as_ref().map_or(0, |experts| experts.top_k);
        if top_k > TOP_K_MAX {
            return refuse("num_experts_per_tok", top_k, format!("at most {TOP_K_MAX}"));
        }
        if spec.head_dim > HEAD_DIM_MAX {
            return refuse("head_dim", spec.head_dim, format!("at most {HEAD_DIM_MAX}"));
        }
        let &ModelSpec { hidden_size, num_heads, num_kv_heads, head_dim, .. } = spec;
        Ok(Self {
            hidden: hidden_size,
            heads: num_heads,
            kv_heads: num_kv_heads,
            head_dim,
            fp8_kv: fp8.kv,
        })
    }

    /// Queries, keys and values are stored with zeros up to this size.
    pub fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(64)
    }

    /// Of one token's key, or value, for one head.
    pub fn kv_bytes(self) -> usize {
        self.padded_dim() * if self.fp8_kv { 1 } else { 2 }
    }

    pub fn qkv_heads(self) -> usize {
        self.heads + 2 * self.kv_heads
    }

    pub fn norm_threads(self) -> usize {
        self.hidden.div_ceil(16).next_multiple_of(32).min(1024)
    }

    fn source(self, file: (&'static str, &'static str), entry: &'static str) -> Source {
        let sizes = [
            ("HIDDEN", self.hidden),
            ("HEADS", self.heads),
            ("KV_HEADS", self.kv_heads),
            ("HEAD_DIM", self.head_dim),
            ("PADDED_DIM", self.padded_dim()),
            ("NORM_THREADS", self.norm_threads()),
            ("FP8_KV", self.fp8_kv.into()),
            ("SEGMENT_KEYS", SEGMENT_KEYS),
            ("RING_STAGES", attention::ring_stages(self)),
        ];
        sized(file, entry, &sizes)
    }

    pub fn embed(self) -> Source {
        self.source(kernel_file!("embed.cu"), "embed")
    }

    pub fn add_norm(self) -> Source {
        self.source(kernel_file!("add_norm.cu"), "add_norm")
    }

    pub fn rope_append(self) -> Source {
        self.source(kernel_file!("rope_append.cu"), "rope_append")
    }

    pub fn fork_kv(self) -> Source {
        self.source(kernel_file!("fork_kv.cu"), "fork_kv")
    }

    pub fn accept(self) -> Source {
        sampling(self.source(kernel_file!("accept.cu"), "accept"))
    }

    pub fn tap(self) -> Source {
        self.source(kernel_file!("tap.cu"), "tap")
    }

    pub fn join(self) -> Source {
        self.source(kernel_file!("join.cu"), "join")
    }

    pub fn attention(self, family: Family) -> Source {
        match family {
            Family::Hopper => Source {
                wgmma_widths: vec![self.padded_dim(), attention::TILE_KEYS],
                ..self.source(kernel_file!("attention_hopper.cu"), "attention")
            },
            Family::Portable => self.source(kernel_file!("attention_portable.cu"), "attention"),
        }
    }
}

fn plain(file: (&'static str, &'static str), entry: &'static str) -> Source {
    Source { file, entry, constants: Vec::new(), wgmma_widths: Vec::new() }
}

fn sized(
    file: (&'static str, &'static str),
    entry: &'static str,
    sizes: &[(&'static str, usize)],
) -> Source {
    let constants = sizes.iter().map(|&(name, size)| (name, size.to_string())).collect();
    Source { constants, ..plain(file, entry) }
}

fn sampling(mut source: Source) -> Source {
    source.constants.extend([
        ("LOGIT_BIASES_MAX", LOGIT_BIASES_MAX.to_string()),
        ("STOP_TOKENS_MAX", STOP_TOKENS_MAX.to_string()),
        ("TOP_LOGPROBS_MAX", TOP_LOGPROBS_MAX.to_string()),
        ("LOGPROB_FLOOR", format!("{LOGPROB_FLOOR:?}f")),
        ("TREE_NODES_MAX", TREE_NODES_MAX.to_string()),
        ("TREE_DEPTH_MAX", TREE_DEPTH_MAX.to_string()),
    ]);
    source
}

pub fn begin_step() -> Source {
    plain(kernel_file!("begin_step.cu"), "begin_step")
}

pub fn activate() -> Source {
    plain(kernel_file!("activate.cu"), "activate")
}

pub fn set_up_slots() -> Source {
    sampling(plain(kernel_file!("set_up_slots.cu"), "set_up_slots"))
}

pub fn sample() -> Source {
    sampling(plain(kernel_file!("sample.cu"), "sample"))
}

pub fn gather() -> Source {
    plain(kernel_file!("gather.cu"), "gather")
}

pub fn spread_logits() -> Source {
    plain(kernel_file!("spread_logits.cu"), "spread_logits")
}

/// `route`, `dispatch`, `unsort` and `combine`.
pub fn routing(hidden: usize, experts: &ExpertsSpec) -> [Source; 4] {
    let sizes = [("HIDDEN", hidden), ("EXPERTS", experts.count), ("TOP_K", experts.top_k)];
    let files = [
        (kernel_file!("route.cu"), "route"),
        (kernel_file!("dispatch.cu"), "dispatch"),
        (kernel_file!("unsort.cu"), "unsort"),
        (kernel_file!("combine.cu"), "combine"),
    ];
    files.map(|(file, entry)| sized(file, entry, &sizes))
}

pub fn grouped_portable() -> Source {
    plain(kernel_file!("grouped_portable.cu"), "grouped")
}

pub fn quantize() -> Source {
    plain(kernel_file!("quantize.cu"), "quantize")
}

pub fn linear(tile_n: usize, fp8: bool) -> Source {
    let sizes = [("TILE_N", tile_n), ("FP8", fp8.into())];
    Source { wgmma_widths: vec![tile_n], ..sized(kernel_file!("linear.cu"), "linear", &sizes) }
}

fn sources(shape: Shape, family: Family, fp8_weights: bool) -> Vec<Source> {
    let mut sources =
        vec![sample(), shape.attention(family), set_up_slots(), begin_step(), activate()];
    sources.extend([shape.embed(), shape.add_norm(), shape.rope_append()]);
    if family == Family::Hopper {
        sources.extend(TILE_WIDTHS.map(|width| linear(width, false)));
    }
    if fp8_weights {
        sources.extend(TILE_WIDTHS.map(|width| linear(width, true)));
    }
    sources
}

/// Turns sources into kernels for one GPU, from any thread.
#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub gpu: &'a Gpu,
    pub family: Family,
    pub cache: Option<&'a Path>,
    pub dependent_launch: bool,
}

impl Loader<'_> {
    /// Compiles whatever the cache lacks on all cores. A failure shows when the kernel is loaded.
    pub fn warm_cache(&self, shape: Shape, fp8_weights: bool) {
        if self.cache.is_some() {
            sources(shape, self.family, fp8_weights).into_par_iter().for_each(|source| {
                let _ = source.cubin(self.gpu.capability, self.cache);
            });
        }
    }

    /// For a kernel that calls `wait_for_inputs`.
    pub fn overlapping(&self, source: Source) -> Result<Kernel> {
        self.load(source, self.dependent_launch && self.gpu.capability >= 90)
    }

    /// For a kernel that starts only when everything before it has ended.
    pub fn ordered(&self, source: Source) -> Result<Kernel> {
        self.load(source, false)
    }

    fn load(&self, source: Source, overlaps: bool) -> Result<Kernel> {
        let cubin = source.cubin(self.gpu.capability, self.cache)?;
        self.gpu.bind()?;
        Kernel::load(self.gpu, &cubin, source.entry, overlaps)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs};

    use super::*;

    /// Attention keeps a few values of its outer loop in memory; an accumulator would be far more.
    const SPILLED_BYTES_MAX: u32 = 128;
    const LLAMA_8B: Shape =
        Shape { hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, fp8_kv: false };
    const ODD: Shape = Shape { hidden: 584, heads: 9, kv_heads: 3, head_dim: 48, fp8_kv: false };

    #[test]
    fn every_kernel_compiles_cleanly() {
        let experts = ExpertsSpec { count: 128, top_k: 8, intermediate_size: 768, normalize: true };
        let mut ampere = sources(LLAMA_8B, Family::Portable, false);
        ampere.push(grouped_portable());
        let mut hopper = sources(LLAMA_8B, Family::Hopper, false);
        let fp8 = Shape { fp8_kv: true, ..LLAMA_8B };
        hopper.extend([
            quantize(),
            linear(48, true),
            linear(256, true),
            fp8.rope_append(),
            fp8.attention(Family::Hopper),
        ]);
        hopper.extend([ODD.add_norm(), ODD.rope_append(), grouped_portable()]);
        hopper.extend([
            fp8.fork_kv(),
            ODD.accept(),
            ODD.tap(),
            ODD.join(),
            gather(),
            spread_logits(),
        ]);
        hopper.extend(routing(2048, &experts));
        hopper.extend([Family::Hopper, Family::Portable].map(|family| ODD.attention(family)));

        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels")).unwrap();
        let names = folder.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let on_disk: BTreeSet<_> = names.filter(|name| name.ends_with(".cu")).collect();
        assert_eq!(on_disk, hopper.iter().map(|source| source.file.0.to_owned()).collect());

        let jobs =
            hopper.par_iter().map(|source| (source, 90)).chain(ampere.par_iter().map(|s| (s, 80)));
        jobs.for_each(|(source, capability)| {
            let log = source.compile(capability).unwrap_or_else(|error| panic!("{error}")).log;
            let (before, _) = log.split_once(" bytes spill stores").unwrap();
            let spilled: u32 = before.rsplit(' ').next().unwrap().parse().unwrap();
            let clean = spilled <= SPILLED_BYTES_MAX
                && !log.contains("warning")
                && !log.contains("Performance Loss");
            assert!(clean, "{} for sm_{capability}: {log}", source.file.0);
        });
    }
}
