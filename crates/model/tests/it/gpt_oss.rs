//! How gpt-oss is configured and stored. The executors' tests hold its arithmetic to `transformers`.

use std::{fs, path::Path};

use baton_model::{Activation, Model, Weight};
use serde_json::json;

use crate::folder::{Folder, describe};

const EXPERTS: &str = "model.layers.1.mlp.experts";

#[test]
fn the_published_configs_are_accepted() {
    let shapes = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/models/shapes");
    for name in ["gpt-oss-20b.json", "gpt-oss-120b.json"] {
        let folder =
            Folder::of("gpt-oss").write("config.json", fs::read(shapes.join(name)).unwrap());
        Model::check_config(&folder.path("")).unwrap();
    }
}

#[test]
fn missing_keys_have_the_defaults_of_transformers() {
    let keys = [
        "rope_parameters",
        "layer_types",
        "attention_bias",
        "max_position_embeddings",
        "rms_norm_eps",
    ];
    let sparse = Folder::of("gpt-oss").config(&keys, json!({}));
    assert!(describe(&sparse.open()) == describe(&Folder::of("gpt-oss").open()));
}

#[test]
fn the_limit_comes_from_the_config() {
    let with = |options| Folder::of("gpt-oss").config(&[], options);
    for (options, limit) in [(json!({}), 7.0), (json!({"swiglu_limit": 2.5}), 2.5)] {
        let decoder = with(options).open().decoder;
        let activation = decoder.moes().next().unwrap().experts[0].activation;
        assert_eq!(activation, Activation::ClampedSwiglu { limit });
    }
    with(json!({"swiglu_limit": -1})).refused(&["swiglu_limit", "above 0"]);
    with(json!({"swiglu_alpha": 1.0})).refused(&["swiglu_alpha", "not supported"]);
}

#[test]
fn a_transposed_expert_gives_any_run_of_its_rows() {
    let mut stack = Vec::new();
    let folder = Folder::of("gpt-oss").tensors(|tensors| {
        stack.clone_from(&tensors[&format!("{EXPERTS}.gate_up_proj")].2);
    });
    let decoder = folder.open().decoder;
    let up = &decoder.moes().nth(1).unwrap().experts[3].up.weight;
    assert!(matches!(up, Weight::Transposed(_)) && up.shape() == [40, 64]);
    // The stack is [5, 64, 80], and the odd columns are those of `up`.
    let values = stack.as_chunks::<2>().0;
    let stored = |row: usize, input: usize| values[(3 * 64 + input) * 80 + 2 * row + 1];
    let want: Vec<_> = (7..10).flat_map(|row| (0..64).flat_map(move |x| stored(row, x))).collect();
    assert_eq!(up.rows(7..10).bytes(), want);
    assert_eq!(up.to_f32()[7 * 64..10 * 64], up.rows(7..10).to_f32());
}

#[test]
fn a_missing_tensor_or_a_wrong_shape_is_named() {
    for (fixture, name) in [
        ("gpt-oss", "model.layers.0.self_attn.sinks".to_owned()),
        ("gpt-oss", "model.layers.0.mlp.router.bias".to_owned()),
        ("gpt-oss", format!("{EXPERTS}.down_proj_bias")),
        ("gpt-oss-mxfp4", format!("{EXPERTS}.down_proj_scales")),
        ("gpt-oss-mxfp4", format!("{EXPERTS}.gate_up_proj_blocks")),
    ] {
        Folder::of(fixture).tensors(|x| drop(x.remove(&name))).refused(&["lack", &name]);
    }
    let name = format!("{EXPERTS}.down_proj");
    let untransposed = Folder::of("gpt-oss").tensors(|x| x.get_mut(&name).unwrap().1.swap(1, 2));
    untransposed.refused(&[&name, "needs [5, 40, 64]"]);
    let more = Folder::of("gpt-oss-mxfp4").config(&[], json!({"num_local_experts": 9}));
    more.refused(&["router.weight", "needs [9, 96]"]);
}
