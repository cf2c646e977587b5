//! The forms in which Gemma, Phi, Mistral 3 and OLMo 3 are stored. The executors' tests hold their
//! arithmetic to `transformers`.

use std::{collections::HashSet, sync::Arc};

use baton_core::CacheKind;
use baton_model::Overrides;
use serde_json::{Value, json};

use crate::folder::{Folder, Tensors, attention, describe, rename};

#[track_caller]
fn assert_same(got: &Folder, name: &str) {
    assert!(describe(&got.open()) == describe(&Folder::of(name).open()), "{name}");
}

#[test]
fn a_multimodal_model_and_its_text_model_alone_are_the_same() {
    for name in ["gemma3", "gemma4", "gemma4-moe", "gemma4-unified", "mistral3"] {
        let text = Folder::of(name).read_config()["text_config"].to_string();
        let alone = Folder::of(name).write("config.json", text).tensors(|tensors| {
            tensors.retain(|name, _| name.contains("language_model"));
            rename(tensors, "language_model.", "");
        });
        assert_same(&alone, name);
    }
    for name in ["gemma3", "mistral3"] {
        let as_held = Folder::of(name).tensors(|tensors| {
            rename(tensors, "language_model.lm_head", "lm_head");
            rename(tensors, "language_model.model.", "model.language_model.");
        });
        assert_same(&as_held, name);
    }
}

#[test]
fn the_fingerprint_covers_every_tensor_of_the_text_model_and_no_other() {
    for name in ["gemma4-moe", "gemma4-small", "gpt-oss", "gpt-oss-mxfp4", "mistral3", "phi3"] {
        let mut names = Vec::new();
        let plain = Folder::of(name).tensors(|tensors| names.extend(tensors.keys().cloned()));
        let mut seen = HashSet::from([plain.open().fingerprint()]);
        for tensor in &names {
            let flip = |x: &mut Tensors| *x.get_mut(tensor).unwrap().2.last_mut().unwrap() ^= 1;
            let is_new = seen.insert(Folder::of(name).tensors(flip).open().fingerprint());
            let is_text = !tensor.contains("vision") && !tensor.contains("multi_modal");
            assert_eq!(is_new, is_text, "{name}: {tensor}");
        }
    }
}

#[test]
fn rope_for_each_type_of_layer_has_an_old_and_a_new_spelling() {
    let by_type = |full: Value, sliding: f64| {
        let sliding = json!({"rope_type": "default", "rope_theta": sliding});
        let both = json!({"full_attention": full, "sliding_attention": sliding});
        json!({"rope_scaling": null, "rope_theta": null, "rope_parameters": both})
    };
    let linear = json!({"rope_type": "linear", "factor": 8, "rope_theta": 1e6});
    assert_same(&Folder::of("gemma3").text_config(by_type(linear, 1e4)), "gemma3");
    let mut overlaid = by_type(json!({"rope_type": "default", "rope_theta": 1e6}), 1e4);
    overlaid["rope_scaling"] = json!({"type": "linear", "factor": 8});
    assert_same(&Folder::of("gemma3").text_config(overlaid), "gemma3");
    let yarn = json!({
        "rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 256, "rope_theta": 5e5,
    });
    assert_same(&Folder::of("olmo3").config(&[], by_type(yarn.clone(), 5e5)), "olmo3");
    let nested = json!({"rope_scaling": by_type(yarn.clone(), 5e5)["rope_parameters"]});
    assert_same(&Folder::of("olmo3").config(&[], nested), "olmo3");
    let flat = Folder::of("olmo3").config(&["rope_scaling"], json!({"rope_parameters": yarn}));
    assert_same(&flat, "olmo3");

    let decoder = Folder::of("gemma3").open().decoder;
    let [first, second, third] = [0, 1, 2].map(|layer| attention(&decoder, layer).rope.unwrap());
    assert!(Arc::ptr_eq(&first, &third) && first != second);
}

#[test]
fn gemma4s_full_layers_have_the_heads_that_either_spelling_gives() {
    let listed = |heads: Value| {
        let with = json!({"global_head_dim": null, "per_layer_config": {"02": heads}});
        Folder::of("gemma4-moe").text_config(with)
    };
    assert_same(&listed(json!({"head_dim": 64, "num_key_value_heads": 1})), "gemma4-moe");
    listed(json!({"intermediate_size": 64})).refused(&["per_layer_config", "intermediate_size"]);
    let uneven = json!({"per_layer_config": {"1": {"head_dim": 64}}});
    Folder::of("gemma4-small").config(&[], uneven).refused(&["different heads"]);
}

#[test]
fn gemma4s_last_layers_read_earlier_kv_and_store_none() {
    let decoder = Folder::of("gemma4-small").open().decoder;
    let sources: Vec<_> = decoder.attentions().map(|x| (x.cache_layer, x.kv.is_some())).collect();
    assert_eq!(sources, [(0, true), (1, true), (2, true), (2, false), (1, false)]);
    let layers = decoder.cache_layers(|attention| attention.head_dim);
    let layers: Vec<_> = layers.iter().map(|layer| (layer.kind, layer.page_bytes)).collect();
    let window = CacheKind::Window(21);
    assert_eq!(layers, [(window, 32), (CacheKind::Full, 64), (window, 32)]);

    let published = Folder::of("gemma4-small").tensors(|tensors| {
        for name in ["k_proj", "v_proj", "k_norm"] {
            let [from, to] = [2, 3].map(|x| format!("model.layers.{x}.self_attn.{name}.weight"));
            tensors.insert(to, tensors[&from].clone());
        }
    });
    assert_same(&published, "gemma4-small");
    let too_many = Folder::of("gemma4-small").config(&[], json!({"num_kv_shared_layers": 4}));
    too_many.refused(&["num_kv_shared_layers", "layer 1"]);
}

#[test]
fn gemma4s_experts_may_be_stored_one_by_one() {
    let split = Folder::of("gemma4-moe").tensors(|tensors| {
        let stacks = [("gate_up_proj", &["gate", "up"][..]), ("down_proj", &["down"])];
        for (layer, (stack, parts)) in (0..3).flat_map(|layer| stacks.map(|x| (layer, x))) {
            let prefix = format!("model.language_model.layers.{layer}.experts");
            let (dtype, shape, bytes) = tensors.remove(&format!("{prefix}.{stack}")).unwrap();
            for (index, bytes) in bytes.chunks(bytes.len() / shape[0] / parts.len()).enumerate() {
                let (expert, part) = (index / parts.len(), parts[index % parts.len()]);
                let tensor = (dtype, vec![shape[1] / parts.len(), shape[2]], bytes.to_vec());
                tensors.insert(format!("{prefix}.{expert}.{part}_proj.weight"), tensor);
            }
        }
    });
    assert_same(&split, "gemma4-moe");
}

#[test]
fn the_context_limit_chooses_longropes_factors() {
    let folder = Folder::of("phi4-mini");
    let open = |context_limit| folder.open_with(&Overrides { context_limit, ..Default::default() });
    for (limit, numerics, positions, last_factor) in [
        (None, "rope-long", 4096, 17.531_25),
        (Some(257), "rope-long", 4096, 17.531_25),
        (Some(256), "rope-short", 256, 1.359_375),
    ] {
        let model = open(limit);
        assert_eq!(
            (model.decoder.numerics, model.decoder.max_positions),
            (Some(numerics), positions)
        );
        let rope = attention(&model.decoder, 0).rope.unwrap();
        assert_eq!((rope.inv_freq.len(), rope.magnitude), (24, 1.5f32.sqrt()));
        let unscaled = 1e4f32.powf(-23.0 / 24.0);
        assert!((rope.inv_freq[23] * last_factor / unscaled - 1.0).abs() < 1e-5, "{limit:?}");
        assert_eq!(model.fingerprint(), open(None).fingerprint());
    }
}

#[test]
fn an_override_reaches_the_text_model_of_a_multimodal_one() {
    let window = json!({"sliding_window": 9});
    for config in [json!({"text_config": window}), window] {
        let overrides =
            Overrides { config: config.as_object().unwrap().clone(), ..Default::default() };
        let decoder = Folder::of("gemma3").open_with(&overrides).decoder;
        assert_eq!(attention(&decoder, 0).window, Some(9));
    }
}
