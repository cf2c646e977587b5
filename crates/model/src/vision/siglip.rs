//! SmolVLM and Gemma 3, whose towers are SigLIP's.

use baton_vision::{Layout, Markers};
use serde_json::{Value, json};

use super::{
    Parts, Sources,
    kit::{Vit, convolution, layer_norm},
};
use crate::{
    Encoder, HeadStage, ImageSight, Norm, PatchPositions, PixelOrder, Result, Tensor, Tower,
    TowerLayers, TowerSection, families::Module,
};

/// SmolVLM's processor lowers a longer edge to this.
const LONGEST_EDGE_MAX: u32 = 4096;

fn defaults(hidden: usize, heads: usize, patch: usize) -> Value {
    json!({
        "hidden_size": hidden, "num_attention_heads": heads, "patch_size": patch, "image_size": 224,
        "intermediate_size": 3072, "num_hidden_layers": 12, "hidden_act": "gelu_pytorch_tanh",
    })
}

pub(super) fn smolvlm(sources: Sources) -> Result<Parts> {
    let processor = json!({
        "resample": 1, "do_normalize": true, "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5], "do_image_splitting": true, "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
    });
    let sources = sources.with_defaults(defaults(1152, 16, 32), processor);
    let (vit, tile) = sizes(&sources)?;
    let found = sources.processor_size("max_image_size", "longest_edge")?;
    sources.check_size("max_image_size", found as usize, tile)?;
    let merge = sources.file.size("scale_factor")?.unwrap_or(2);
    let shape = [sources.root.config.hidden_size, vit.hidden * merge * merge];
    let projection =
        sources.module(&["connector"]).linear("modality_projection.proj", shape, false)?;
    let head = vec![HeadStage::Linear(projection, None)];
    let (placeholder, text) = sources.token("image", 128_257)?;
    let around = "<fake_token_around_image>";
    Ok(Parts {
        tower: tower(&sources, &sources.module(&["vision_model"]), merge, head)?,
        layout: Layout::Tiled {
            longest_edge: sources.processor_size("size", "longest_edge")?.min(LONGEST_EDGE_MAX),
            tile: tile as u32,
            split: sources.processor.require("do_image_splitting")?,
        },
        filter: sources.filter()?,
        placeholder,
        markers: Markers {
            template: text.clone(),
            placeholder: text,
            before: format!("{around}<global-img>"),
            after: around.into(),
        },
        sight: ImageSight::Causal,
        mrope: None,
    })
}

pub(super) fn gemma3(sources: Sources) -> Result<Parts> {
    let processor = json!({
        "resample": 2, "do_normalize": true, "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5], "size": {"height": 224, "width": 224},
    });
    let sources = sources.with_defaults(defaults(768, 12, 16), processor);
    sources.processor.refuse_unless("do_pan_and_scan", &[json!(false)])?;
    let (vit, side) = sizes(&sources)?;
    for key in ["width", "height"] {
        sources.check_size(key, sources.processor_size("size", key)? as usize, side)?;
    }
    let tokens = sources.file.size("mm_tokens_per_image")?.unwrap_or(256);
    let merge = side / vit.patch / tokens.isqrt();
    if merge == 0 || (side / vit.patch / merge).pow(2) != tokens {
        return Err(sources.file.invalid("`mm_tokens_per_image` does not fit the tower's patches"));
    }

    let projector = sources.module(&["multi_modal_projector"]);
    let norm =
        Norm { offset: 1.0, eps: vit.eps, ..projector.norm_of("mm_soft_emb_norm", vit.hidden)? };
    let outputs = sources.root.config.hidden_size;
    let stored = projector.tensor("mm_input_projection_weight", &[vit.hidden, outputs])?.to_f32();
    let rows = (0..outputs).flat_map(|output| stored[output..].iter().step_by(outputs).copied());
    let projection = Tensor::from_f32(&Vec::from_iter(rows), &[outputs, vit.hidden]);
    let head = vec![
        HeadStage::Mean(1.0),
        HeadStage::Norm(norm),
        HeadStage::Linear(projection.into(), None),
    ];

    let module = sources.module(&["vision_tower.vision_model", "vision_tower"]);
    let (placeholder, text) = sources.token("image", 262_144)?;
    let (begin, end) = (sources.token("boi", 255_999)?.1, sources.token("eoi", 256_000)?.1);
    Ok(Parts {
        tower: tower(&sources, &module, merge, head)?,
        layout: Layout::Fixed { side: side as u32 },
        filter: sources.filter()?,
        placeholder,
        markers: Markers {
            before: format!("\n\n{begin}"),
            after: format!("{end}\n\n"),
            template: begin,
            placeholder: text,
        },
        sight: ImageSight::AllLayers,
        mrope: None,
    })
}

/// With the side of a tile, in pixels.
fn sizes(Sources { config, .. }: &Sources) -> Result<(Vit, usize)> {
    Ok((Vit::read(config, "num_attention_heads")?, config.required_size("image_size")?))
}

/// `head` follows the tower's last norm.
fn tower(
    sources: &Sources,
    model: &Module,
    merge: usize,
    mut head: Vec<HeadStage>,
) -> Result<Tower> {
    let (vit, tile) = sizes(sources)?;
    let Vit { hidden, patch, eps, .. } = vit;
    let side = tile / patch;
    if side == 0 || !side.is_multiple_of(merge) {
        return Err(sources.config.invalid("the tower's patches do not make whole tokens"));
    }
    let mut blocks = Vec::new();
    for index in 0..sources.config.required_size("num_hidden_layers")? {
        let layer = model.child(&format!("encoder.layers.{index}"));
        let project = |name| layer.child("self_attn").linear(name, [hidden, hidden], true);
        let projections =
            [project("q_proj")?, project("k_proj")?, project("v_proj")?, project("out_proj")?];
        let names = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"];
        blocks.extend(vit.layer(&layer, projections, names)?);
    }
    head.insert(0, HeadStage::LayerNorm(layer_norm(model, "post_layernorm", hidden, eps)?));
    let embeddings = model.child("embeddings");
    let table = embeddings.tensor("position_embedding.weight", &[side * side, hidden])?;
    Ok(Tower {
        patch,
        merge,
        pixels: sources.pixels()?,
        order: PixelOrder::Planar { frames: 1 },
        embedding: convolution(&embeddings.child("patch_embedding"), &[hidden, 3, patch, patch])?,
        embedding_norms: None,
        positions: PatchPositions::Grid { table, side },
        rope: None,
        sections: vec![TowerSection { layers: TowerLayers::Encoder(Encoder { blocks }), head }],
    })
}
