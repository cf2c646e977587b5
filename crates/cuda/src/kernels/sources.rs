//! Which kernels a model needs, and with which constants.

use baton_core::{
    LOGIT_BIASES_MAX, LOGPROB_FLOOR, PAGE_TOKENS, STOP_TOKENS_MAX, TOP_LOGPROBS_MAX,
    TREE_DEPTH_MAX, TREE_NODES_MAX,
};
use baton_model::ExpertsSpec;

use super::{Family, Shape};
use crate::{
    attention::{self, SEGMENT_KEYS},
    compile::{Source, kernel_file},
    product::TILE_WIDTHS,
};

// `step.cuh` and the KV layout are written for this size.
const _: () = assert!(PAGE_TOKENS == 16);

impl Shape {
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

/// `router`, `route`, `dispatch`, `unsort` and `combine`.
pub fn routing(hidden: usize, experts: &ExpertsSpec) -> [Source; 5] {
    let sizes = [("HIDDEN", hidden), ("EXPERTS", experts.count), ("TOP_K", experts.top_k)];
    let files = [
        (kernel_file!("router.cu"), "router"),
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

pub fn quantize_weights() -> Source {
    plain(kernel_file!("quantize_weights.cu"), "quantize_weights")
}

pub fn linear(tile_n: usize, fp8: bool) -> Source {
    let sizes = [("TILE_N", tile_n), ("FP8", fp8.into())];
    Source { wgmma_widths: vec![tile_n], ..sized(kernel_file!("linear.cu"), "linear", &sizes) }
}

/// Those that every model needs.
pub(super) fn common(shape: Shape, family: Family, fp8_weights: bool) -> Vec<Source> {
    let mut sources =
        vec![sample(), shape.attention(family), set_up_slots(), begin_step(), activate()];
    sources.extend([shape.embed(), shape.add_norm(), shape.rope_append(), gather()]);
    if family == Family::Hopper {
        sources.extend(TILE_WIDTHS.map(|width| linear(width, false)));
    }
    if fp8_weights {
        sources.extend(TILE_WIDTHS.map(|width| linear(width, true)));
    }
    sources
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs};

    use rayon::prelude::*;

    use super::*;

    /// Attention keeps a few values of its outer loop in memory; an accumulator would be far more.
    const SPILLED_BYTES_MAX: u32 = 128;
    const LLAMA_8B: Shape =
        Shape { hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, fp8_kv: false };
    const ODD: Shape = Shape { hidden: 584, heads: 9, kv_heads: 3, head_dim: 48, fp8_kv: false };

    #[test]
    fn every_kernel_compiles_cleanly() {
        let experts = ExpertsSpec { count: 128, top_k: 8, intermediate_size: 768, normalize: true };
        let mut ampere = common(LLAMA_8B, Family::Portable, false);
        ampere.push(grouped_portable());
        ampere.extend(routing(6144, &experts));
        let mut hopper = common(LLAMA_8B, Family::Hopper, false);
        let fp8 = Shape { fp8_kv: true, ..LLAMA_8B };
        hopper.extend([
            quantize(),
            quantize_weights(),
            linear(48, true),
            linear(256, true),
            fp8.rope_append(),
            fp8.attention(Family::Hopper),
        ]);
        hopper.extend([ODD.add_norm(), ODD.rope_append(), grouped_portable()]);
        hopper.extend([fp8.fork_kv(), ODD.accept(), ODD.tap(), ODD.join(), spread_logits()]);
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
