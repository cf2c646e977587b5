//! Checkpoints that are stored in FP8. The executors' tests hold their values to `transformers`.

use std::collections::HashSet;

use baton_model::{KvScales, Model, Weight};
use safetensors::Dtype;
use serde_json::json;

use crate::folder::{Folder, Tensors, attention};

const Q: &str = "model.layers.0.self_attn.q_proj.weight";
const Q_SCALE: &str = "model.layers.0.self_attn.q_proj.weight_scale";

fn with_scales(shape: &[usize], scale: f32) -> Folder {
    let bytes = scale.to_le_bytes().repeat(shape.iter().product());
    Folder::of("fp8-tensor")
        .tensors(|x| drop(x.insert(Q_SCALE.into(), (Dtype::F32, shape.into(), bytes))))
}

#[test]
fn a_value_is_its_e4m3_number_times_its_scale() {
    let want = [0.0, 1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -448.0].map(|x| x * 0.25);
    for shape in [&[][..], &[1], &[1, 1], &[64], &[64, 1]] {
        let folder = with_scales(shape, 0.25).tensors(|tensors| {
            tensors.get_mut(Q).unwrap().2[64..70].copy_from_slice(&[0, 1, 8, 0x38, 0x7e, 0xfe]);
        });
        let Weight::Fp8(q) = attention(&folder.open().decoder, 0).q.weight else { panic!() };
        assert_eq!(q.row_scale(63), Some(0.25));
        assert_eq!(q.rows(1..3).to_f32()[..6], want);
    }
}

#[test]
fn an_embedding_in_fp8_is_widened() {
    const TABLE: &str = "model.embed_tokens.weight";
    let folder = Folder::of("fp8-tensor").tensors(|tensors| {
        let (dtype, shape, bytes) = tensors.get_mut(TABLE).unwrap();
        (*dtype, *bytes) = (Dtype::F8_E4M3, vec![0x38; shape.iter().product()]);
        tensors
            .insert(format!("{TABLE}_scale"), (Dtype::F32, vec![], 0.25f32.to_le_bytes().into()));
    });
    let decoder = folder.open().decoder;
    assert_eq!(decoder.embedding.table.rows(7..8).to_f32(), vec![0.25; decoder.hidden_size]);
}

#[test]
fn ignored_layers_keep_their_type() {
    let decoder = Folder::of("compressed-tensor").open().decoder;
    let [first, second] = [0, 1].map(|layer| attention(&decoder, layer));
    let linears = [first.q, first.kv.unwrap().k, second.kv.unwrap().k];
    assert_eq!(linears.map(|x| matches!(x.weight, Weight::Fp8(_))), [true, false, true]);
}

#[test]
fn kv_scales_are_read_under_each_name_and_leave_the_fingerprint_alone() {
    let plain = Folder::of("llama").open();
    assert_eq!(plain.decoder.kv_scales_digest(), None);
    let check = |stored: &[(&str, &[f32])], want: Option<(f32, f32)>| {
        let folder = Folder::of("llama").tensors(|tensors| {
            for (name, values) in stored {
                let bytes = values.iter().flat_map(|x| x.to_le_bytes()).collect();
                let tensor = (Dtype::F32, vec![values.len()], bytes);
                tensors.insert(format!("model.layers.1.self_attn.{name}"), tensor);
            }
        });
        let model = folder.open();
        let got = [0, 1].map(|layer| attention(&model.decoder, layer).kv.unwrap().scales);
        assert_eq!(got, [None, want.map(|(k, v)| KvScales { k, v })], "{stored:?}");
        assert_eq!(model.fingerprint(), plain.fingerprint());
        model.decoder.kv_scales_digest()
    };
    let usual = check(&[("k_scale", &[2.0]), ("v_scale", &[0.5])], Some((2.0, 0.5)));
    let nested = check(&[("k_proj.k_scale", &[2.0]), ("v_proj.v_scale", &[0.5])], Some((2.0, 0.5)));
    let joint = check(&[("kv_scale", &[3.0])], Some((3.0, 3.0)));
    assert!(usual.is_some() && usual == nested && usual != joint);
    check(&[("k_scale", &[1.5, 4.0])], Some((4.0, 1.0))); // one for each head
    check(&[("k_scale", &[0.0]), ("v_scale", &[f32::NAN])], None);
}

#[test]
fn fused_experts_have_the_same_weights_as_separate_ones() {
    let fuse = |tensors: &mut Tensors| {
        for (layer, suffix) in [0, 1].into_iter().flat_map(|x| [(x, ""), (x, "_scale_inv")]) {
            let prefix = format!("model.layers.{layer}.mlp.experts");
            for (name, parts) in [("gate_up", &["gate", "up"][..]), ("down", &["down"])] {
                let names = (0..4).flat_map(|expert| parts.iter().map(move |part| (expert, part)));
                let taken: Vec<_> = names
                    .map(|(expert, part)| format!("{prefix}.{expert}.{part}_proj.weight{suffix}"))
                    .map(|name| tensors.remove(&name).unwrap())
                    .collect();
                let (dtype, shape, _) = &taken[0];
                let shape = vec![4, parts.len() * shape[0], shape[1]];
                let bytes = taken.iter().flat_map(|x| x.2.clone()).collect();
                tensors.insert(format!("{prefix}.{name}_proj{suffix}"), (*dtype, shape, bytes));
            }
        }
    };
    let separate = Folder::of("fp8-block-moe").open();
    let fused = Folder::of("fp8-block-moe").tensors(fuse).open();
    assert!(fused.decoder.moes().count() == 2);
    let values = |model: &Model| model.tensors().iter().map(|x| x.to_f32()).collect::<Vec<_>>();
    assert!(values(&fused) == values(&separate));
    assert_eq!(fused.fingerprint(), separate.fingerprint());
}

#[test]
fn the_fingerprint_covers_every_scale_of_the_weights() {
    for model in ["fp8-tensor", "compressed-channel", "compressed-block"] {
        let mut names = Vec::new();
        let plain = Folder::of(model).tensors(|tensors| names.extend(tensors.keys().cloned()));
        let mut seen = HashSet::from([plain.open().fingerprint()]);
        for name in names.iter().filter(|name| name.ends_with("weight_scale")) {
            let changed =
                Folder::of(model).tensors(|x| *x.get_mut(name).unwrap().2.last_mut().unwrap() ^= 1);
            assert!(seen.insert(changed.open().fingerprint()), "{name} went unnoticed");
        }
        assert_eq!(seen.len(), 15);
    }
}

#[test]
fn older_spellings_load() {
    Folder::of("compressed-channel").declaring("/format", json!("naive-quantized")).open();
    let renamed = Folder::of("compressed-channel").edit("config.json", |bytes| {
        *bytes = str::from_utf8(bytes)
            .unwrap()
            .replace("quantization_config", "compression_config")
            .into();
    });
    assert!(renamed.open().tensors().iter().any(|x| matches!(x, Weight::Fp8(_))));
    let with = |name: &str, byte| {
        let tensor = (Dtype::F8_E4M3, vec![1], vec![byte]);
        Folder::of("fp8-tensor")
            .tensors(|x| drop(x.insert(format!("model.layers.0.{name}"), tensor)))
    };
    for name in ["self_attn.kv_scale", "self_attn.k_proj.output_scale"] {
        with(name, 1).open();
    }
    with("mlp.up_proj.weight_zero_point", 0).open();
    with("mlp.up_proj.weight_zero_point", 1).refused(&["weight_zero_point", "not supported"]);
}

#[test]
fn missing_misshapen_or_senseless_scales_are_named() {
    Folder::of("fp8-tensor").tensors(|x| drop(x.remove(Q_SCALE))).refused(&["lack", Q_SCALE]);
    for shape in [&[0][..], &[2], &[2, 2], &[1, 64], &[64, 1, 1]] {
        with_scales(shape, 1.0).refused(&[Q_SCALE, "neither"]);
    }
    for scale in [f32::NAN, f32::INFINITY, -1.0] {
        with_scales(&[], scale).refused(&[Q_SCALE, "quantize the model again"]);
    }
    Folder::of("fp8-block-moe")
        .declaring("/weight_block_size", json!([32, 16]))
        .refused(&["weight_scale_inv"]);
    Folder::of("fp8-block-moe")
        .declaring("/weight_block_size", json!([0, 32]))
        .refused(&["weight_block_size"]);
    let undeclared = Folder::of("fp8-tensor").config(&["quantization_config"], json!({}));
    undeclared.refused(&["F8_E4M3", "quantization_config"]);
    let retyped = |dtype| Folder::of("fp8-tensor").tensors(|x| x.get_mut(Q).unwrap().0 = dtype);
    retyped(Dtype::F8_E5M2).refused(&[Q, "F8_E5M2"]);
}

#[test]
fn other_kinds_of_quantization_are_refused_by_name() {
    for method in ["bitsandbytes", "fbgemm_fp8", "mxfp8"] {
        Folder::of("fp8-tensor")
            .declaring("/quant_method", json!(method))
            .refused(&[method, "not supported"]);
    }
    Folder::of("fp8-block-moe").declaring("/fmt", json!("e5m2")).refused(&["e5m2"]);
    for (pointer, value, word) in [
        ("/format", json!("marlin-24"), "marlin-24"),
        ("/sparsity_config", json!({"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("/transform_config", json!({"config_groups": {}}), "transform_config"),
        ("/config_groups/group_0/weights/num_bits", json!(6), "6-bit"),
        ("/config_groups/group_0/weights/symmetric", json!(false), "symmetric"),
        ("/config_groups/group_0/weights/strategy", json!("group"), "\"group\""),
    ] {
        Folder::of("compressed-channel")
            .declaring(pointer, value)
            .refused(&[word, "not supported"]);
    }
}
