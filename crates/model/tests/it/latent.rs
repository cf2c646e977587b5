//! DeepSeek, Kimi, GLM and MiniMax: the ways in which they are published, and their wrong configs.

use baton_model::{DraftModel, KeyChoice, Model};
use serde_json::{Value, json};

use crate::folder::{Folder, describe, rename};

#[track_caller]
fn assert_same(folder: &Folder, name: &str) {
    assert!(describe(&folder.open()) == describe(&Folder::of(name).open()));
}

/// A letter for each layer: it attends to all, has an indexer, or reuses one's choice.
fn key_choices(model: &Model) -> String {
    let letter = |keys: &KeyChoice| match keys {
        KeyChoice::All => 'A',
        KeyChoice::Indexed(_) => 'I',
        KeyChoice::Reused => 'R',
    };
    model.decoder.latents().map(|latent| letter(&latent.keys)).collect()
}

#[test]
fn kimi_is_deepseek_v3_alone_or_in_a_multimodal_model() {
    let kimi = Folder::of("deepseek-v3").config(&[], json!({"model_type": "kimi_k2"}));
    assert_same(&kimi, "deepseek-v3");

    let config = json!({
        "model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"],
        "tie_word_embeddings": false, "text_config": kimi.read_config(),
    });
    let wrapped = kimi.write("config.json", config.to_string()).tensors(|tensors| {
        rename(tensors, "model.", "language_model.model.");
        rename(tensors, "lm_head", "language_model.lm_head");
    });
    assert_same(&wrapped, "deepseek-v3");
}

#[test]
fn the_layers_that_share_an_indexer_are_listed_spelled_or_periodic() {
    let glm = |with| Folder::of("glm-5").config(&["indexer_types"], with);
    let model = Folder::of("glm-5").open();
    assert_eq!(key_choices(&model), "IRI");
    assert_same(&glm(json!({"index_topk_pattern": "FSF"})), "glm-5");
    assert_same(&glm(json!({"index_topk_freq": 2, "index_skip_topk_offset": 1})), "glm-5");
    // The third layer's indexer is then left aside.
    let rarer = glm(json!({"index_topk_freq": 4, "index_skip_topk_offset": 1}));
    assert_eq!(key_choices(&rarer.open()), "IRR");
    glm(json!({})).refused(&["layers.1.self_attn.indexer"]);

    let decoder = &model.decoder;
    let widths: Vec<_> = decoder.latent_cache_layers(|x| x).iter().map(|x| x.page_bytes).collect();
    assert_eq!(widths, [48, 48, 48, 32, 32]);
    assert_eq!(decoder.index_cache_layer(decoder.latents().last().unwrap()), 4);
}

#[test]
fn a_prediction_layer_is_found_by_its_tensors() {
    let published = Folder::of("deepseek-v3").tensors(|tensors| {
        for (own, copy) in [("model.embed_tokens", "embed_tokens"), ("lm_head", "shared_head.head")]
        {
            let tensor = tensors[&format!("{own}.weight")].clone();
            tensors.insert(format!("model.layers.2.{copy}.weight"), tensor);
        }
    });
    assert_same(&published, "deepseek-v3");
    assert_eq!(DraftModel::mtp(&published.open()).unwrap().decoder.latents().count(), 1);

    let dropped = published
        .config(&[], json!({"num_nextn_predict_layers": 1}))
        .tensors(|tensors| tensors.retain(|name, _| !name.starts_with("model.layers.2.")));
    let error = DraftModel::mtp(&dropped.open()).unwrap_err().to_string();
    assert!(error.contains("has no multi-token prediction layer"), "{error}");
    // An ordinary layer beyond the last is not taken for one.
    Folder::of("deepseek-v32").config(&[], json!({"num_hidden_layers": 1})).refused(&["no place"]);
}

#[test]
fn minimax_is_the_same_as_published_and_as_transformers_holds_it() {
    for key in ["rotary_dim", "partial_rotary_factor"] {
        assert_same(&Folder::of("minimax-m2").config(&[key], json!({})), "minimax-m2");
    }
    let fp8 = json!({"quant_method": "fp8", "fmt": "float8_e4m3fn"});
    let published = Folder::of("minimax-m2")
        .config(&[], json!({"num_mtp_modules": 3, "quantization_config": fp8}))
        .tensors(|tensors| {
            let norm = tensors["model.norm.weight"].clone();
            tensors.insert("model.layers.2.input_layernorm.weight".into(), norm);
        });
    assert_same(&published, "minimax-m2");
    let held = published.tensors(|x| rename(x, "block_sparse_moe.e_score", "mlp.e_score"));
    assert_same(&held, "minimax-m2");
}

#[test]
fn a_wrong_config_is_refused_by_its_key() {
    #[track_caller]
    fn check(name: &str, key: &str, value: Value) {
        Folder::of(name).config(&[], json!({key: value})).refused(&[key]);
    }
    check("deepseek-v3", "scoring_func", json!("softmax"));
    check("deepseek-v3", "topk_method", json!("group_limited_greedy"));
    check("deepseek-v3", "moe_layer_freq", json!(2));
    check("deepseek-v3", "n_group", json!(5)); // 12 experts
    check("deepseek-v3", "n_group", json!(12));
    check("deepseek-v3", "topk_group", json!(5));
    check("deepseek-v3", "qk_rope_head_dim", json!(15));
    check("deepseek-v3", "kv_lora_rank", json!(u32::MAX));
    check("deepseek-v32", "index_topk", json!(0));
    check("deepseek-v32", "index_head_dim", json!(8));
    check("glm-5", "indexer_types", json!(["full"]));
    check("glm-5", "mlp_layer_types", json!(["dense", "dense", "moe"]));
    check("minimax-m2", "rotary_dim", json!(64));
    check("minimax-m2", "qk_norm_type", json!("per_head"));
    let greedy = json!({"num_experts_per_tok": 7});
    Folder::of("deepseek-v3").config(&[], greedy).refused(&["must hold at least 7"]);
    let shared = json!({"indexer_types": ["shared", "full", "full"]});
    Folder::of("glm-5").config(&[], shared).refused(&["first layer needs an indexer"]);
}
