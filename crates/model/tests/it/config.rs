//! `config.json` in its many spellings.

use std::fs;

use baton_model::{Decoder, Model, Rope};
use serde_json::{Value, json};

use crate::folder::{Folder, attention, describe, fixture};

fn open(name: &str, without: &[&str], with: Value) -> Model {
    Folder::of(name).config(without, with).open()
}

fn decoder(name: &str, without: &[&str], with: Value) -> Decoder {
    open(name, without, with).decoder
}

fn rope(name: &str, with: Value) -> Rope {
    (*attention(&decoder(name, &[], with), 0).rope.unwrap()).clone()
}

#[test]
fn old_and_new_rope_spellings_are_the_same_model() {
    #[track_caller]
    fn check(name: &str, with: Value) {
        let respelled = open(name, &["rope_theta", "rope_scaling", "rope_parameters"], with);
        assert!(describe(&respelled) == describe(&open(name, &[], json!({}))), "{name}");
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
        let rope = rope("llama-yarn", json!({"rope_parameters": params}));
        let want: Vec<f32> = serde_json::from_value(variant["inv_freq"].clone()).unwrap();
        assert_eq!(rope.inv_freq.len(), want.len());
        for (got, want) in rope.inv_freq.iter().zip(want) {
            assert!(got.to_bits().abs_diff(want.to_bits()) <= 2, "{params}: {got} for {want}");
        }
        assert_eq!(rope.magnitude, variant["magnitude"].as_f64().unwrap() as f32, "{params}");
    }
}

#[test]
fn rope_hints_for_other_servers_are_ignored_as_in_transformers() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512});
    let want = rope("qwen3", json!({"rope_parameters": yarn}));
    for (key, value) in [
        ("attn_factor", json!(0.878_248_856)),
        ("extrapolation_factor", json!(1)),
        ("apply_yarn_scaling", json!(true)),
    ] {
        let mut hinted = yarn.clone();
        hinted[key] = value;
        assert_eq!(rope("qwen3", json!({"rope_parameters": hinted})), want, "{key}");
    }
}

#[test]
fn the_rope_table_rounds_angles_to_float32() {
    let rope = rope("llama-yarn", json!({}));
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
    assert_eq!(decoder("qwen2", &[], yarn).max_positions, 4 * 4096);
    assert_eq!(decoder("llama-yarn", &[], json!({})).max_positions, 2048); // declared already
    assert_eq!(decoder("llama3", &[], json!({})).max_positions, 4096);
}

#[test]
fn windows_follow_each_family() {
    #[track_caller]
    fn check(name: &str, without: &[&str], with: Value, want: &[Option<u32>]) {
        let decoder = decoder(name, without, with);
        assert_eq!(decoder.attentions().map(|layer| layer.window).collect::<Vec<_>>(), want);
    }
    let upper = json!(["full_attention", "sliding_attention"]);
    check("llama", &[], json!({"sliding_window": 8192}), &[None, None]);
    check("mistral", &[], json!({}), &[Some(24); 2]);
    let longer = json!({"max_position_embeddings": 4097});
    check("mistral", &["sliding_window"], longer, &[Some(4096); 2]);
    check("mistral", &["sliding_window"], json!({}), &[None; 2]); // it spans the context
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
    check("gemma3", &[], json!({}), &[Some(23), None, Some(23)]);
    check("ministral", &["layer_types"], json!({}), &[Some(20); 2]);
    check("olmo3", &["layer_types"], json!({}), &[Some(25); 2]);
    check("phi4-mini", &[], json!({}), &[None; 2]);
    check("smollm3", &[], json!({}), &[None, Some(26), None]);
    check("smollm3", &[], json!({"use_sliding_window": false}), &[None; 3]);
}

#[test]
fn absent_and_null_keys_take_the_defaults_of_transformers() {
    let nulls = json!({"num_key_value_heads": null, "head_dim": null});
    let llama = decoder("llama-linear", &[], nulls);
    assert_eq!((attention(&llama, 0).kv_heads, attention(&llama, 0).head_dim), (2, 32));
    assert_eq!((llama.max_positions, llama.head.norm.eps), (2048, 1e-6));
    let mixtral = |with| describe(&open("mixtral", &[], with));
    assert!(mixtral(json!({})) == mixtral(json!({"rms_norm_eps": 1e-5, "rope_theta": 1e6})));
    assert!(mixtral(json!({})) == mixtral(json!({"rms_norm_eps": null, "rope_theta": null})));
    assert!(mixtral(json!({})) != mixtral(json!({"rope_theta": 1e5})));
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
    check(json!({"architectures": ["LlamaForTokenClassification"]}), "TokenClassification");
    check(json!({"hidden_act": "gelu"}), "gelu");
    check(json!({"quantization_config": {"quant_method": "hqq"}}), "hqq");
    check(json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor");
    check(json!({"rope_parameters": {"partial_rotary_factor": 0.5}}), "partial_rotary_factor");
    check(json!({"rope_parameters": {"rope_type": "spiral"}}), "spiral");
    check(json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic");
    check(json!({"per_layer_config": {"0": {"head_dim": 16}}}), "per_layer_config");
    check(json!({"rope_scaling": {"type": "default", "mrope_section": [4]}}), "mrope_section");
    check(json!({"rope_parameters": {"full_attention": {"rope_theta": 9}}}), "full_attention");
    check(json!({"rope_interleaved": true}), "rope_interleaved");
    check(json!({"is_causal": false}), "is_causal");
    check(json!({"sliding_window": 64}), "sliding_window");
    check(json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention");
}

#[test]
fn an_unsupported_model_is_refused_from_its_config_alone_with_what_it_would_need() {
    #[track_caller]
    fn check(config: Value, words: &[&str]) {
        let folder = Folder::of("llama").remove("model.safetensors").remove("tokenizer.json");
        let folder = folder.write("config.json", config.to_string());
        folder.refused(words);
        let error = Model::check_config(&folder.path("")).unwrap_err().to_string();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
    check(
        json!({"model_type": "deepseek_v4", "compress_ratios": [4], "hc_mult": 4}),
        &["\"deepseek_v4\" is not supported", "need compressed attention; hyper-connections"],
    );
    let text = json!({"attention_chunk_size": 8192, "hc_mult": 0});
    check(json!({"model_type": "llama4", "text_config": text}), &["chunked attention. The"]);
    check(
        json!({"model_type": "gpt2", "quantization_config": {"quant_method": "quark"}}),
        &["weights quantized as quark"],
    );
    check(json!({"model_type": "gpt2"}), &["need a family", "gemma4, gemma4_text"]);
    let gemma = |text| json!({"model_type": "gemma4", "text_config": text});
    let mut packed = gemma(json!({"model_type": "gemma4_text"}));
    packed["quantization_config"] = json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"});
    check(packed, &["quant_algo", "W4A8_AWQ"]);
    check(gemma(json!({"use_bidirectional_attention": "all"})), &["use_bidirectional_attention"]);
    check(gemma(json!({"model_type": "mamba", "state_size": 16})), &["\"mamba\" is not supported"]);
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
    let longrope = json!({"type": "longrope", "short_factor": [1], "long_factor": [1]});
    check(json!({"rope_scaling": longrope}), "`short_factor` must list 16");
    check(json!({"layer_types": ["full_attention"]}), "layer_types");
    check(json!({"layer_types": ["full_attention", "sliding_attention"]}), "sliding_window");
    for text in ["", "[]", "{\"model_type\": \"lla"] {
        Folder::of("llama").write("config.json", text).refused(&["config.json", "JSON"]);
    }
}
