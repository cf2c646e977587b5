//! `config.json` in its many spellings.

use std::fs;

use baton_model::{Model, ModelSpec};
use serde_json::{Value, json};

use crate::folder::{Folder, fixture};

fn spec(name: &str, without: &[&str], with: Value) -> ModelSpec {
    Folder::of(name).config(without, with).open().spec
}

#[test]
fn old_and_new_rope_spellings_are_the_same_model() {
    #[track_caller]
    fn check(name: &str, with: Value) {
        let respelled = spec(name, &["rope_theta", "rope_scaling", "rope_parameters"], with);
        assert_eq!(respelled, Model::open(&fixture(name)).unwrap().spec);
    }
    check("llama", json!({"rope_parameters": {"rope_type": "default", "rope_theta": 100000}}));
    check("llama", json!({"rope_parameters": {"rope_theta": 1e5}, "rope_theta": 5}));
    check("llama", json!({"rope_scaling": {}, "rope_theta": 1e5, "partial_rotary_factor": 1.0}));
    check("qwen3", json!({"rope_theta": 1000000, "rope_scaling": null}));
    check("llama-linear", json!({"rope_parameters": {"rope_type": "linear", "factor": 3}}));
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 512});
    check("llama-yarn", json!({"rope_theta": 50000, "rope_scaling": yarn}));
    let yarn = json!({"rope_type": "yarn", "factor": null, "rope_theta": 50000, "beta_fast": 0});
    check("llama-yarn", json!({"rope_parameters": yarn, "original_max_position_embeddings": 512}));
}

#[test]
fn rope_frequencies_are_those_of_transformers() {
    let variants = fs::read(fixture("reference/rope.json")).unwrap();
    for variant in serde_json::from_slice::<Vec<Value>>(&variants).unwrap() {
        let params = &variant["rope_parameters"];
        let rope = spec("llama-yarn", &[], json!({"rope_parameters": params})).rope;
        let want: Vec<f32> = serde_json::from_value(variant["inv_freq"].clone()).unwrap();
        assert_eq!(rope.inv_freq.len(), want.len());
        for (got, want) in rope.inv_freq.iter().zip(want) {
            assert!(got.to_bits().abs_diff(want.to_bits()) <= 2, "{params}: {got} for {want}");
        }
        assert_eq!(rope.magnitude, variant["magnitude"].as_f64().unwrap() as f32, "{params}");
    }
}

#[test]
fn the_rope_table_rounds_angles_to_float32() {
    let rope = Model::open(&fixture("llama-yarn")).unwrap().spec.rope;
    let (pairs, table) = (rope.inv_freq.len(), rope.table(99_999..100_001));
    assert_eq!(table.len(), 4 * pairs);
    for (pair, frequency) in rope.inv_freq.iter().enumerate() {
        let (sin, cos) = (100_000.0 * frequency).sin_cos();
        assert!((table[2 * pairs + pair] - cos * rope.magnitude).abs() < 1e-6);
        assert!((table[3 * pairs + pair] - sin * rope.magnitude).abs() < 1e-6);
    }
}

#[test]
fn yarn_lengthens_the_context() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0}});
    assert_eq!(spec("qwen2", &[], yarn).max_positions, 4 * 4096);
    assert_eq!(spec("llama-yarn", &[], json!({})).max_positions, 2048); // declared already
    assert_eq!(spec("llama3", &[], json!({})).max_positions, 4096);
}

#[test]
fn windows_follow_each_family() {
    #[track_caller]
    fn check(name: &str, without: &[&str], with: Value, want: &[Option<u32>]) {
        let layers = spec(name, without, with).layers;
        assert_eq!(layers.iter().map(|layer| layer.window).collect::<Vec<_>>(), want);
    }
    let upper = json!(["full_attention", "sliding_attention"]);
    check("llama", &[], json!({"sliding_window": 8192}), &[None, None]);
    check("mistral", &[], json!({}), &[Some(24); 2]);
    check("mistral", &["sliding_window"], json!({}), &[Some(4096); 2]);
    check("mistral", &[], json!({"sliding_window": null}), &[None, None]);
    check("mistral", &[], json!({"layer_types": upper}), &[None, Some(24)]);
    check("qwen2", &[], json!({}), &[None, Some(40), Some(40)]);
    check("qwen2", &[], json!({"max_window_layers": 0}), &[Some(40); 3]);
    check("qwen2", &["max_window_layers"], json!({}), &[None; 3]);
    check("qwen2", &["use_sliding_window"], json!({}), &[None; 3]);
    check("qwen3", &[], json!({"max_window_layers": 0}), &[Some(19), None]);
    check("mixtral", &[], json!({}), &[Some(21); 2]);
    check("mixtral", &["sliding_window"], json!({}), &[None; 2]);
    check("qwen3-moe", &[], json!({"sliding_window": 9}), &[None; 3]);
    let used = json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 2});
    check("qwen3-moe", &[], used, &[Some(9); 3]);
}

#[test]
fn absent_and_null_keys_take_the_defaults_of_transformers() {
    let nulls = json!({"num_key_value_heads": null, "head_dim": null});
    let llama = spec("llama-linear", &[], nulls);
    assert_eq!((llama.num_kv_heads, llama.head_dim), (2, 32));
    assert_eq!((llama.max_positions, llama.rms_norm_eps), (2048, 1e-6));
    let mixtral = spec("mixtral", &[], json!({}));
    assert_eq!(mixtral, spec("mixtral", &[], json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6})));
    // Qwen3's heads are 128 wide unless it says otherwise, and Mistral has 8 KV heads.
    Folder::of("qwen3").config(&["head_dim"], json!({})).refused(&["q_norm", "[128]"]);
    Folder::of("mistral").config(&["num_key_value_heads"], json!({})).refused(&["is 8"]);
}

#[track_caller]
fn check_refused(with: Value, words: &[&str]) {
    Folder::of("llama").config(&[], with).refused(&[&["config.json"], words].concat());
}

#[test]
fn unsupported_arithmetic_is_refused_by_name() {
    let check = |with, word| check_refused(with, &[word, "not supported"]);
    check(json!({"model_type": "gemma2"}), "gemma2");
    check(json!({"architectures": ["LlamaForSequenceClassification"]}), "SequenceClassification");
    check(json!({"hidden_act": "gelu"}), "gelu");
    check(json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config");
    check(json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor");
    check(json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor");
    check(json!({"rope_parameters": {"rope_type": "spiral"}}), "spiral");
    check(json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic");
    check(json!({"rope_scaling": {"rope_type": "longrope", "long_factor": [1]}}), "longrope");
    check(json!({"rope_scaling": {"type": "default", "mrope_section": [4]}}), "mrope_section");
    check(json!({"rope_parameters": {"full_attention": {"rope_theta": 9}}}), "full_attention");
    check(json!({"rope_interleaved": true}), "rope_interleaved");
    check(json!({"is_causal": false}), "is_causal");
    check(json!({"sliding_window": 64}), "sliding_window");
    check(json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention");
}

#[test]
fn a_wrong_value_is_named() {
    let check = |with, word| check_refused(with, &[word]);
    for key in ["model_type", "hidden_size", "num_attention_heads", "num_hidden_layers"] {
        for value in [json!(null), json!(0), json!(-1), json!(1.5), json!([]), json!(1u64 << 40)] {
            check(json!({key: value}), key);
        }
    }
    check(json!({"num_hidden_layers": u32::MAX}), "num_hidden_layers");
    check(json!({"num_key_value_heads": 3}), "num_key_value_heads");
    check(json!({"head_dim": 33}), "head_dim");
    check(json!({"rms_norm_eps": -1}), "rms_norm_eps");
    check(json!({"rope_theta": 1e300}), "rope_theta");
    check(json!({"tie_word_embeddings": "yes"}), "tie_word_embeddings");
    check(json!({"rope_scaling": {"type": "linear"}}), "factor");
    check(json!({"rope_scaling": {"type": "linear", "factor": 0}}), "factor");
    check(json!({"rope_scaling": {"type": "llama3", "factor": 8}}), "low_freq_factor");
    check(json!({"layer_types": ["full_attention"]}), "layer_types");
    check(json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_window");
    for text in ["", "[]", "{\"model_type\": \"lla"] {
        Folder::of("llama").write("config.json", text).refused(&["config.json", "JSON"]);
    }
}
