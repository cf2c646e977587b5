//! Gemma 4, whose tower has layers like those of its decoder, and the unified Gemma 4, which has none.

use baton_vision::{Layout, Markers};
use serde_json::{Value, json};

use super::{Parts, Sources, kit};
use crate::{
    Affine, Branch, Clamp, ClampedBranch, HeadNorm, HeadStage, ImageSight, Linear, Mlp, Norm, Op,
    PatchPositions, PixelOrder, Result, Tensor, Tower, TowerLayers, TowerSection, config::Fields,
    families::Module,
};

pub(super) fn read(sources: Sources) -> Result<Parts> {
    let config = json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "head_dim": 64,
        "num_attention_heads": 12, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3, "patch_size": 16, "position_embedding_size": 10_240,
    });
    parts(sources, config, tower, false)
}

pub(super) fn read_unified(sources: Sources) -> Result<Parts> {
    let config = json!({
        "patch_size": 16, "pooling_kernel_size": 3, "mm_embed_dim": 3840, "mm_posemb_size": 1120,
        "rms_norm_eps": 1e-6,
    });
    parts(sources, config, unified_embedder, true)
}

/// `config` and `both_ways` are the family's defaults. `tower` gets the most tokens of an image.
fn parts(
    sources: Sources,
    config: Value,
    tower: fn(&Sources, usize) -> Result<Tower>,
    both_ways: bool,
) -> Result<Parts> {
    let processor = json!({
        "resample": 3, "do_normalize": false, "image_mean": [0, 0, 0], "image_std": [1, 1, 1],
        "patch_size": 16, "pooling_kernel_size": 3, "max_soft_tokens": 280,
    });
    let sources = sources.with_defaults(config, processor);
    let tokens = sources.processor.required_size("max_soft_tokens")?;
    for key in ["patch_size", "pooling_kernel_size"] {
        let found = sources.processor.required_size(key)?;
        sources.check_size(key, found, sources.config.required_size(key)?)?;
    }
    let (placeholder, text) = sources.token("image", 258_880)?;
    let defaults = json!({"use_bidirectional_attention": both_ways.then_some("vision")});
    let text_config = Fields::clone(sources.root.config).with_defaults(defaults);
    let both_ways = text_config.get::<Value>("use_bidirectional_attention")?;
    Ok(Parts {
        tower: tower(&sources, tokens)?,
        layout: Layout::Budget { tokens: tokens as u32 },
        filter: sources.filter()?,
        placeholder,
        markers: Markers {
            template: text.clone(),
            placeholder: text,
            before: sources.token("boi", 255_999)?.1,
            after: sources.token("eoi", 258_882)?.1,
        },
        sight: match both_ways.is_some_and(|value| value == "vision") {
            true => ImageSight::WindowLayers,
            false => ImageSight::Causal,
        },
        mrope: None,
    })
}

/// An image has at most `tokens`.
fn tower(sources: &Sources, tokens: usize) -> Result<Tower> {
    let (config, model) = (&sources.config, sources.module(&["vision_tower"]));
    let size = |key| config.required_size(key);
    let (hidden, patch, merge) =
        (size("hidden_size")?, size("patch_size")?, size("pooling_kernel_size")?);
    let mut branches = Vec::new();
    for index in 0..size("num_hidden_layers")? {
        branches.extend(layer(config, &model.child(&format!("encoder.layers.{index}")))?);
    }

    let mut head = vec![HeadStage::Mean((hidden as f32).sqrt())];
    if config.flag("standardize")? {
        let take = |name| model.tensor(name, &[hidden]);
        head.push(HeadStage::Standardize { bias: take("std_bias")?, scale: take("std_scale")? });
    }
    let shape = [sources.root.config.hidden_size, hidden];
    let projection =
        sources.module(&["embed_vision"]).linear("embedding_projection", shape, false)?;
    head.extend([
        HeadStage::Norm(unweighted_norm(config, &model)?),
        HeadStage::Linear(projection, None),
    ]);

    // An image one token high has the longest side.
    let (embedder, rows, longest) =
        (model.child("patch_embedder"), size("position_embedding_size")?, tokens * merge);
    check_room(sources, longest, rows)?;
    let tables = embedder.tensor("position_embedding_table", &[2, rows, hidden])?;
    let [columns, rows] = [0, 1].map(|axis| tables.entry(axis).rows(0..longest));
    let centre =
        |Affine { scale, offset }| Affine { scale: 2.0 * scale, offset: 2.0 * offset - 1.0 };
    Ok(Tower {
        patch,
        merge,
        pixels: sources.pixels()?.map(centre),
        order: PixelOrder::Interleaved,
        embedding: embedder.linear("input_proj", [hidden, 3 * patch * patch], false)?,
        embedding_norms: None,
        positions: PatchPositions::Axes { columns, rows },
        rope: Some(sources.axial_rope(100.0, size("head_dim")?, true)?),
        sections: vec![TowerSection { layers: TowerLayers::Branches(branches), head }],
    })
}

/// Each token is one large patch.
fn unified_embedder(sources: &Sources, tokens: usize) -> Result<Tower> {
    let (config, model) = (&sources.config, sources.module(&["vision_embedder", "embed_vision"]));
    let size = |key| config.required_size(key);
    let (hidden, rows) = (size("mm_embed_dim")?, size("mm_posemb_size")?);
    let patch = size("patch_size")? * size("pooling_kernel_size")?;
    check_room(sources, tokens, rows)?;
    let (inputs, norm) =
        (3 * patch * patch, |name, width| kit::layer_norm(&model, name, width, 1e-5));
    let table = model.tensor("pos_embedding", &[rows, 2, hidden])?.rows(0..tokens).to_f32();
    let [columns, rows] = [0, 1].map(|axis| {
        let values = Vec::from_iter(table.chunks(hidden).skip(axis).step_by(2)).concat();
        Tensor::from_f32(&values, &[tokens, hidden])
    });
    let projector = sources.module(&["embed_vision.multimodal_embedder", "embed_vision"]);
    let shape = [sources.root.config.hidden_size, hidden];
    let head = vec![
        HeadStage::LayerNorm(norm("pos_norm", hidden)?),
        HeadStage::Norm(unweighted_norm(config, &model)?),
        HeadStage::Linear(projector.linear("embedding_projection", shape, false)?, None),
    ];
    Ok(Tower {
        patch,
        merge: 1,
        pixels: sources.pixels()?,
        order: PixelOrder::Interleaved,
        embedding: model.linear("patch_dense", [hidden, inputs], true)?,
        embedding_norms: Some([norm("patch_ln1", inputs)?, norm("patch_ln2", hidden)?]),
        positions: PatchPositions::Axes { columns, rows },
        rope: None,
        sections: vec![TowerSection { layers: TowerLayers::Branches(Vec::new()), head }],
    })
}

/// The longest side of an image, in patches, must not pass the `rows` of the table of positions.
fn check_room(sources: &Sources, longest: usize, rows: usize) -> Result<()> {
    if longest <= rows {
        return Ok(());
    }
    Err(sources.processor.invalid("`max_soft_tokens` is more than the tower has room for"))
}

fn unweighted_norm(config: &Fields, module: &Module) -> Result<Norm> {
    Ok(Norm { eps: config.required_positive("rms_norm_eps")? as f32, ..module.unweighted_norm() })
}

fn layer(config: &Fields, layer: &Module) -> Result<[ClampedBranch; 2]> {
    let size = |key| config.required_size(key);
    let (hidden, inner) = (size("hidden_size")?, size("intermediate_size")?);
    let (heads, head_dim) = (size("num_attention_heads")?, size("head_dim")?);
    let (plain, is_clamped) =
        (unweighted_norm(config, layer)?, config.flag("use_clipped_linears")?);
    let norm = |name, width| layer.norm_of(name, width).map(|norm| Norm { eps: plain.eps, ..norm });
    let mut clamps = Vec::new();
    let mut linear = |name: &str, shape| -> Result<Linear> {
        let module = layer.child(name);
        let bounds = |side: &str| -> Result<_> {
            let bound = |end| module.tensor(&format!("{side}_{end}"), &[]).map(|x| x.to_f32()[0]);
            Ok(if is_clamped { [bound("min")?, bound("max")?] } else { [f32::MIN, f32::MAX] })
        };
        clamps.push(Clamp { input: bounds("input")?, output: bounds("output")? });
        module.linear("linear", shape, false)
    };

    let width = heads * head_dim;
    let projections = [
        linear("self_attn.q_proj", [width, hidden])?,
        linear("self_attn.k_proj", [width, hidden])?,
        linear("self_attn.v_proj", [width, hidden])?,
        linear("self_attn.o_proj", [hidden, width])?,
    ];
    let mut attention = kit::attention(heads, projections);
    attention.scale = 1.0;
    attention.q_norm = Some(HeadNorm::EachHead(norm("self_attn.q_norm", head_dim)?));
    if let Some(kv) = &mut attention.kv {
        kv.k_norm = Some(HeadNorm::EachHead(norm("self_attn.k_norm", head_dim)?));
        kv.v_norm = Some(HeadNorm::EachHead(plain.clone()));
    }
    let mlp = Mlp {
        gate: Some(linear("mlp.gate_proj", [inner, hidden])?),
        up: linear("mlp.up_proj", [inner, hidden])?,
        down: linear("mlp.down_proj", [hidden, inner])?,
        activation: kit::activation(config, "hidden_activation")?,
    };
    let branch = |pre, op, post, clamps: &[Clamp]| -> Result<_> {
        let branch = Branch { pre: Some(norm(pre, hidden)?), op, post: Some(norm(post, hidden)?) };
        Ok(ClampedBranch { branch, clamps: clamps.into() })
    };
    let (of_attention, of_mlp) = clamps.split_at(4);
    Ok([
        branch(
            "input_layernorm",
            Op::Attention(attention),
            "post_attention_layernorm",
            of_attention,
        )?,
        branch("pre_feedforward_layernorm", Op::Mlp(mlp), "post_feedforward_layernorm", of_mlp)?,
    ])
}
