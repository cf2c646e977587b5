//! Mixtures of experts, and Granite's multipliers.

use baton_model::{Model, Moe, Op, Weight};
use serde_json::{Value, json};

use crate::folder::{Folder, Tensors, attention, describe, fixture, rename};

fn open(name: &str) -> Model {
    Model::open(&fixture(name)).unwrap()
}

/// Joins the experts of `layers` as `transformers` 5 holds them.
fn fuse(tensors: &mut Tensors, layers: &[usize], count: usize, [gate, up, down]: [&str; 3]) {
    for layer in layers {
        let prefix = format!("model.layers.{layer}.mlp.experts");
        for (name, parts) in [("gate_up_proj", &[gate, up][..]), ("down_proj", &[down])] {
            let stored: Vec<_> = (0..count)
                .flat_map(|expert| parts.iter().map(move |part| format!("{expert}.{part}.weight")))
                .map(|name| tensors.remove(&format!("{prefix}.{name}")).unwrap())
                .collect();
            let (dtype, shape, _) = &stored[0];
            let shape = vec![count, parts.len() * shape[0], shape[1]];
            let bytes = stored.iter().flat_map(|(_, _, bytes)| bytes).copied().collect();
            tensors.insert(format!("{prefix}.{name}"), (*dtype, shape, bytes));
        }
    }
}

#[test]
fn published_and_resaved_layouts_are_the_same_model() {
    #[track_caller]
    fn check(name: &str, resave: impl FnOnce(&mut Tensors)) {
        let (got, want) = (Folder::of(name).tensors(resave).open(), open(name));
        assert!(describe(&got) == describe(&want));
        assert_eq!(got.fingerprint(), want.fingerprint());
    }
    check("qwen3-moe", |tensors| fuse(tensors, &[0, 2], 16, ["gate_proj", "up_proj", "down_proj"]));
    check("mixtral", |tensors| {
        rename(tensors, "block_sparse_moe", "mlp");
        fuse(tensors, &[0, 1], 5, ["w1", "w3", "w2"]);
    });
    check("granite-moe", |tensors| {
        rename(tensors, "router.layer", "router");
        rename(tensors, "input_linear.weight", "experts.gate_up_proj");
        rename(tensors, "output_linear.weight", "experts.down_proj");
    });
}

#[test]
fn the_fingerprint_covers_the_router_and_every_expert() {
    let want = open("granite-moe").fingerprint();
    for part in ["router.layer", "input_linear", "output_linear"] {
        let name = format!("model.layers.1.block_sparse_moe.{part}.weight");
        let flip = |x: &mut Tensors| *x.get_mut(&name).unwrap().2.last_mut().unwrap() ^= 1;
        assert_ne!(Folder::of("granite-moe").tensors(flip).open().fingerprint(), want, "{name}");
    }
}

#[test]
fn transposed_experts_stay_in_their_file_and_are_in_the_fingerprint() {
    let (folder, want) = ("images/qwen3-vl-moe", open("images/qwen3-vl-moe"));
    let expert = &want.decoder.moes().next().unwrap().experts[3];
    assert!([&expert.up, &expert.down].iter().all(|it| matches!(it.weight, Weight::Transposed(_))));
    for part in ["gate_up_proj", "down_proj"] {
        let name = format!("model.language_model.layers.1.mlp.experts.{part}");
        let flip = |x: &mut Tensors| *x.get_mut(&name).unwrap().2.last_mut().unwrap() ^= 1;
        assert_ne!(Folder::of(folder).tensors(flip).open().fingerprint(), want.fingerprint());
    }
}

#[test]
fn routing_follows_each_family() {
    #[track_caller]
    fn check(name: &str, without: &[&str], with: Value, want: (usize, usize, usize, bool)) {
        let decoder = Folder::of(name).config(without, with).open().decoder;
        let Moe { router, experts, .. } = decoder.moes().next().unwrap();
        assert_eq!((experts.len(), router.top_k, experts[0].up.outputs(), router.normalize), want);
    }
    check("qwen3-moe", &[], json!({}), (16, 4, 32, false));
    check("qwen3-moe", &[], json!({"norm_topk_prob": true}), (16, 4, 32, true));
    check("qwen3-moe", &["num_experts"], json!({"num_local_experts": 16}), (16, 4, 32, false));
    check("qwen3-moe", &["num_experts_per_tok"], json!({}), (16, 8, 32, false));
    check("qwen3-moe", &[], json!({"shared_expert_intermediate_size": 0}), (16, 4, 32, false));
    check("mixtral", &[], json!({"norm_topk_prob": false}), (5, 2, 80, true));
    check("mixtral", &[], json!({"mlp_only_layers": [0]}), (5, 2, 80, true));
    check("granite-moe", &[], json!({"num_experts_per_tok": 7}), (7, 7, 48, true));
    assert_eq!(open("granite").decoder.moes().count(), 0);
}

#[test]
fn layers_are_dense_where_the_config_says() {
    let sparse = |model: Model| -> Vec<_> {
        model.decoder.blocks.chunks(2).map(|x| matches!(x[1].branch.op, Op::Moe(_))).collect()
    };
    assert_eq!(sparse(open("qwen3-moe")), [true, false, true]);

    // Its dense layer and the one after it, of which every second has experts.
    let stepped = Folder::of("qwen3-moe")
        .config(&["mlp_only_layers"], json!({"num_hidden_layers": 2, "decoder_sparse_step": 2}))
        .tensors(|tensors| {
            tensors.retain(|name, _| !name.contains("layers.0."));
            rename(tensors, "layers.1.", "layers.0.");
            rename(tensors, "layers.2.", "layers.1.");
        });
    assert_eq!(sparse(stepped.open()), [false, true]);

    let all_dense = stepped
        .config(&[], json!({"num_hidden_layers": 1}))
        .tensors(|tensors| tensors.retain(|name, _| !name.contains("layers.1.")));
    assert_eq!(sparse(all_dense.open()), [false]);
}

#[test]
fn only_granite_has_multipliers_and_each_is_one_unless_stated() {
    #[track_caller]
    fn check(name: &str, without: &[&str], with: Value, want: [f32; 4]) {
        let x = Folder::of(name).config(without, with).open().decoder;
        let got =
            [x.embedding.scale, attention(&x, 0).scale, x.blocks[0].branch_scale, x.head.scale];
        assert_eq!(got, want);
    }
    let keys =
        ["embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"];
    check("granite", &[], json!({}), [1.6, 0.14, 0.7, 0.8]);
    check("granite", &keys, json!({}), [1.0; 4]);
    check("granite-moe", &keys, json!({"logits_scaling": 8}), [1.0, 1.0, 1.0, 0.125]);
    check("qwen3", &[], json!({"residual_multiplier": 2}), [1.0, 0.125, 1.0, 1.0]);
}

#[test]
fn a_wrong_or_unsupported_option_is_named() {
    #[track_caller]
    fn check(name: &str, with: Value, words: &[&str]) {
        Folder::of(name).config(&[], with).refused(words);
    }
    for key in
        ["num_experts", "num_experts_per_tok", "moe_intermediate_size", "decoder_sparse_step"]
    {
        for value in [json!(0), json!(-1), json!("8"), json!(1u64 << 40)] {
            check("qwen3-moe", json!({key: value}), &["config.json", key]);
        }
    }
    for value in [json!(0), json!(-2), json!(1e-45), json!("6")] {
        check("granite", json!({"logits_scaling": value}), &["logits_scaling"]);
    }
    check("qwen3-moe", json!({"num_experts": null}), &["num_experts", "missing"]);
    check("qwen3-moe", json!({"num_local_experts": 8}), &["num_local_experts", "is 16"]);
    check("qwen3-moe", json!({"mlp_only_layers": "1"}), &["mlp_only_layers"]);
    check("qwen3-moe", json!({"mlp_only_layers": []}), &["lack", "layers.1.mlp.experts.0."]);
    check("qwen3-moe", json!({"model_type": "qwen2_moe"}), &["qwen2_moe", "not supported"]);
    check("mixtral", json!({"num_experts_per_tok": 6}), &["num_experts_per_tok", "only 5"]);
    check("mixtral", json!({"num_local_experts": u32::MAX}), &["lack", "experts.5."]);
    let mixed = json!({"layer_types": ["full_attention", "sliding_attention"]});
    check("mixtral", mixed, &["layer_types", "not supported"]);
    check("granite-moe", json!({"intermediate_size": 64}), &["input_linear", "[7, 128, 128]"]);
    let shared = "shared_intermediate_size";
    check("granite-moe", json!({shared: 64}), &[shared, "not supported"]);
}

#[test]
fn a_missing_expert_or_an_expert_with_a_bias_is_named() {
    let weight = "model.layers.1.block_sparse_moe.experts.4.w2.weight";
    Folder::of("mixtral").tensors(|x| drop(x.remove(weight))).refused(&["lack", weight]);
    let bias = weight.replace("weight", "bias");
    let add_bias = |x: &mut Tensors| drop(x.insert(bias.clone(), x["model.norm.weight"].clone()));
    Folder::of("mixtral").tensors(add_bias).refused(&[&bias, "not supported"]);
}
