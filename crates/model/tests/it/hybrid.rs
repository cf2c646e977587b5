//! The forms in which hybrid models are stored. The executors' tests hold their arithmetic to
//! `transformers`.

use std::{fs, path::Path};

use baton_model::{Linear, Model, Weight};
use serde_json::json;

use crate::folder::{Folder, Tensors, attention, describe, rename};

#[track_caller]
fn assert_same(got: &Folder, name: &str) {
    assert!(describe(&got.open()) == describe(&Folder::of(name).open()), "{name}");
}

/// Replaces these `parts` of six experts with one tensor.
fn stack_experts(tensors: &mut Tensors, experts: &str, parts: &[&str], name: &str) {
    let names = (0..6).flat_map(|x| parts.iter().map(move |part| format!("{experts}.{x}.{part}")));
    let taken: Vec<_> = names.map(|x| tensors.remove(&format!("{x}.weight")).unwrap()).collect();
    let (dtype, shape, _) = &taken[0];
    let bytes = taken.iter().flat_map(|(.., bytes)| bytes.clone()).collect();
    let shape = vec![6, parts.len() * shape[0], shape[1]];
    tensors.insert(format!("{experts}.{name}"), (*dtype, shape, bytes));
}

#[test]
fn the_published_configs_are_accepted() {
    for name in ["qwen3.5-27b", "qwen3.5-35b-a3b"] {
        let shapes = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/models/shapes");
        let config = fs::read(shapes.join(format!("{name}.json"))).unwrap();
        Model::check_config(&Folder::of("qwen3.5").write("config.json", config).path("")).unwrap();
    }
}

#[test]
fn qwens_text_model_is_the_same_alone_and_beside_a_prediction_layer() {
    for name in ["qwen3.5", "qwen3.5-moe"] {
        let text = Folder::of(name).read_config()["text_config"].to_string();
        let alone = Folder::of(name).write("config.json", text).tensors(|tensors| {
            tensors.retain(|name, _| !name.contains("visual") && !name.starts_with("mtp."));
            rename(tensors, "language_model.", "");
        });
        assert_same(&alone, name);
    }
}

#[test]
fn qwens_experts_may_be_stacked() {
    let stacked = Folder::of("qwen3.5-moe").tensors(|tensors| {
        for experts in [0, 1].map(|x| format!("model.language_model.layers.{x}.mlp.experts")) {
            stack_experts(tensors, &experts, &["gate_proj", "up_proj"], "gate_up_proj");
            stack_experts(tensors, &experts, &["down_proj"], "down_proj");
        }
    });
    assert_same(&stacked, "qwen3.5-moe");
}

#[test]
fn nemotron_is_the_same_as_transformers_holds_it() {
    let kinds = ["linear_attention", "moe", "full_attention", "mlp", "mamba"];
    let listed = json!({"layers_block_type": kinds});
    let held = Folder::of("nemotron-h")
        .config(&["hybrid_override_pattern", "num_hidden_layers"], listed)
        .tensors(|tensors| {
            rename(tensors, "backbone.", "model.");
            for name in ["up_proj", "down_proj"] {
                stack_experts(tensors, "model.layers.1.mixer.experts", &[name], name);
            }
        });
    assert_same(&held, "nemotron-h");
}

#[test]
fn a_bare_infinity_in_a_config_is_null() {
    let config = Folder::of("nemotron-h").read_config().to_string();
    let with = |limit| {
        let note = r#""note": "\" Infinity \\""#;
        config.replacen('{', &format!(r#"{{{note}, "time_step_limit": [0.0, {limit}], "#), 1)
    };
    let model = Folder::of("nemotron-h").write("config.json", with("Infinity")).open();
    assert_eq!(model.text_files().next(), Some(("config.json", with("null").as_str())));
}

#[test]
fn what_would_be_run_wrongly_is_refused() {
    for (with, word) in [
        (json!({"attn_output_gate": false}), "attn_output_gate"),
        (json!({"hidden_act": "gelu"}), "hidden_act"),
        (json!({"linear_num_key_heads": 3}), "must divide the 4 heads"),
        (json!({"linear_key_head_dim": u32::MAX}), "linear_key_head_dim"),
        (json!({"full_attention_interval": 4}), "no attention layer"),
        (json!({"layer_types": ["full_attention", "conv", "conv"]}), "\"conv\""),
    ] {
        Folder::of("qwen3.5").text_config(with).refused(&[word]);
    }
    for (with, word) in [
        (json!({"moe_latent_size": 32}), "moe_latent_size"),
        (json!({"n_group": 2}), "n_group"),
        (json!({"mlp_hidden_act": "silu"}), "mlp_hidden_act"),
        (json!({"hybrid_override_pattern": "ME*-X"}), "\"X\""),
        (json!({"hybrid_override_pattern": ""}), "no attention layer"),
    ] {
        Folder::of("nemotron-h").config(&[], with).refused(&[word]);
    }
}

#[test]
fn rows_of_each_head_are_views_in_every_format() {
    for name in ["llama-linear", "fp8-block-128", "awq", "compressed-nvfp4"] {
        let whole = attention(&Folder::of(name).open().decoder, 0).q;
        let period = whole.outputs() / 2;
        let halves = whole.rows_of_each(period, period / 2..period);
        let rows = |linear: &Linear| -> Vec<_> {
            let (weights, biases) =
                (linear.weight.to_f32(), linear.bias.as_ref().map(|x| x.to_f32()));
            let bias = |row: usize| biases.as_ref().map(|biases| biases[row]);
            weights
                .chunks(linear.inputs())
                .zip(0..)
                .map(|(x, row)| (x.to_vec(), bias(row)))
                .collect()
        };
        let all = rows(&whole);
        let want = [&all[period / 2..period], &all[period + period / 2..]].concat();
        assert_eq!(rows(&halves), want, "{name}");
        assert_eq!(rows(&halves.rows(1..period - 3)), want[1..period - 3], "{name}");
        assert_eq!(halves.runs().iter().flat_map(rows).collect::<Vec<_>>(), want, "{name}");
        let is_dense = |linear: &Linear| matches!(linear.weight, Weight::Dense(_));
        assert_eq!(is_dense(&halves.runs()[1]), is_dense(&whole), "{name}");
    }
}
