//! Qwen3-VL, and Qwen3.5, which has the same tower without DeepStack.

use std::mem;

use baton_vision::{Layout, Markers};
use serde_json::json;

use super::{
    Parts, Sources,
    kit::{Vit, convolution, layer_norm},
};
use crate::{
    Activation, Encoder, HeadStage, ImageSight, Mrope, PatchPositions, PixelOrder, Result, Tower,
    TowerLayers, TowerSection, rope::RopeConfig,
};

pub(super) fn qwen3_5(sources: Sources) -> Result<Parts> {
    read(sources, &[], [11, 11, 10], 248_056)
}

pub(super) fn qwen3_vl(sources: Sources) -> Result<Parts> {
    let deepstack = sources.config.get("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]);
    read(sources, &deepstack, [24, 20, 20], 151_655)
}

/// `sections` and `token` are the family's defaults.
fn read(sources: Sources, deepstack: &[usize], sections: [usize; 3], token: u32) -> Result<Parts> {
    let config = json!({
        "depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh", "num_heads": 16,
        "intermediate_size": 4304, "patch_size": 16, "spatial_merge_size": 2,
        "temporal_patch_size": 2, "num_position_embeddings": 2304,
    });
    let processor = json!({
        "resample": 3, "do_normalize": true, "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711], "patch_size": 14, "merge_size": 2,
        "size": {"shortest_edge": 3136, "longest_edge": 1_003_520},
    });
    let sources = sources.with_defaults(config, processor);
    let (tower, processor) = (tower(&sources, deepstack)?, &sources.processor);
    for (key, needed) in [("patch_size", tower.patch), ("merge_size", tower.merge)] {
        sources.check_size(key, processor.required_size(key)?, needed)?;
    }
    let bound = |key, edge| match processor.size(key)? {
        Some(pixels) => Ok(pixels as u32),
        None => sources.processor_size("size", edge),
    };
    let (placeholder, text) = sources.token("image", token)?;
    let sections = RopeConfig::mrope_sections(sources.root.config)?.unwrap_or(sections);
    Ok(Parts {
        tower,
        layout: Layout::Native {
            min_pixels: bound("min_pixels", "shortest_edge")?,
            max_pixels: bound("max_pixels", "longest_edge")?,
        },
        filter: sources.filter()?,
        placeholder,
        markers: Markers {
            template: text.clone(),
            placeholder: text,
            before: String::new(),
            after: String::new(),
        },
        sight: ImageSight::Causal,
        mrope: Some(Mrope { sections }),
    })
}

/// `deepstack` lists the layers after which a merger of their own reads the states.
fn tower(sources: &Sources, deepstack: &[usize]) -> Result<Tower> {
    let (config, text, model) = (&sources.config, sources.root.config, sources.module(&["visual"]));
    let vit = Vit::read(config, "num_heads")?;
    let Vit { hidden, heads, patch, eps, .. } = vit;
    let (depth, merge) =
        (config.required_size("depth")?, config.required_size("spatial_merge_size")?);
    let is_ordered = deepstack.is_sorted_by(|a, b| a < b) && deepstack.last() < Some(&depth);
    if !is_ordered || deepstack.len() >= text.num_layers {
        return Err(config.invalid("`deepstack_visual_indexes` does not fit the layers"));
    }
    let joined = hidden * merge * merge;
    let merger = |name: &str, norm_width| -> Result<_> {
        let module = model.child(name);
        let first = module.linear("linear_fc1", [joined, joined], true)?;
        Ok(vec![
            HeadStage::LayerNorm(layer_norm(&module, "norm", norm_width, eps)?),
            HeadStage::Linear(first, Some(Activation::Gelu)),
            HeadStage::Linear(module.linear("linear_fc2", [text.hidden_size, joined], true)?, None),
        ])
    };
    let section =
        |blocks, head| TowerSection { layers: TowerLayers::Encoder(Encoder { blocks }), head };
    let (mut sections, mut blocks) = (Vec::new(), Vec::new());
    for index in 0..depth {
        let layer = model.child(&format!("blocks.{index}"));
        let qkv = layer.linear("attn.qkv", [3 * hidden, hidden], true)?;
        let [q, k, v] = [0, 1, 2].map(|part| qkv.rows(part * hidden..(part + 1) * hidden));
        let o = layer.linear("attn.proj", [hidden, hidden], true)?;
        let names = ["norm1", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"];
        blocks.extend(vit.layer(&layer, [q, k, v, o], names)?);
        if deepstack.contains(&index) {
            let head = merger(&format!("deepstack_merger_list.{}", sections.len()), joined)?;
            sections.push(section(mem::take(&mut blocks), head));
        }
    }
    sections.push(section(blocks, merger("merger", hidden)?));

    let (frames, rows) = (
        config.required_size("temporal_patch_size")?,
        config.required_size("num_position_embeddings")?,
    );
    let table = model.tensor("pos_embed.weight", &[rows, hidden])?;
    Ok(Tower {
        patch,
        merge,
        pixels: sources.pixels()?,
        order: PixelOrder::Planar { frames },
        embedding: convolution(
            &model.child("patch_embed.proj"),
            &[hidden, 3, frames, patch, patch],
        )?,
        embedding_norms: None,
        positions: PatchPositions::Grid { table, side: rows.isqrt() },
        rope: Some(sources.axial_rope(1e4, hidden / heads, false)?),
        sections,
    })
}
