//! Checkpoints in integers and FP4. The executors' tests hold their values to `transformers`.

use std::{collections::HashSet, fs};

use baton_model::{Model, PackedFormat, PackedWeight, QuantMethod, Weight};
use half::{bf16, f16};
use safetensors::Dtype;
use serde_json::json;

use crate::folder::{Folder, Tensors, attention, fixture};

const Q: &str = "model.layers.0.self_attn.q_proj";
const EXPERT: &str = "model.layers.0.mlp.experts.3.up_proj";
const MODELS: [&str; 10] = [
    "awq",
    "gptq",
    "gptq-dynamic",
    "gptq-moe",
    "compressed-int4-moe",
    "compressed-mixed",
    "compressed-mxfp4",
    "compressed-nvfp4",
    "modelopt-nvfp4-moe",
    "modelopt-mixed",
];

fn packed(weight: &Weight) -> Option<&PackedWeight> {
    if let Weight::Packed(weight) = weight { Some(weight) } else { None }
}

fn values(model: &Model) -> Vec<Vec<f32>> {
    model.tensors().iter().map(Weight::to_f32).collect()
}

/// With `bytes` at the start of a tensor.
fn overwritten(model: &str, name: &str, bytes: &[u8]) -> Folder {
    Folder::of(model).tensors(|x| x.get_mut(name).unwrap().2[..bytes.len()].copy_from_slice(bytes))
}

/// The same weights as those of a model with bf16 scales for groups of 128.
fn in_groups_of_64(model: &str) -> Folder {
    Folder::of(model).tensors(|tensors| {
        for (_, (_, shape, bytes)) in tensors.iter_mut().filter(|x| x.0.ends_with("weight_scale")) {
            shape[1] *= 2;
            *bytes = bytes.chunks(2).flat_map(|scale| scale.repeat(2)).collect();
        }
    })
}

#[test]
fn each_layer_gets_the_format_that_its_tensors_have() {
    let int = |bits, group, symmetric| Some(PackedFormat::Int { bits, group, symmetric });
    let check = |name, want: &[Option<PackedFormat>]| {
        let decoder = Model::open(&fixture(name)).unwrap().decoder;
        let linears = decoder.linears().chain([&decoder.head.linear]);
        let mut got: Vec<_> =
            linears.map(|x| packed(&x.weight).map(PackedWeight::format)).collect();
        got.dedup();
        assert_eq!(got, want, "{name}");
    };
    check("awq", &[int(4, 64, false), None]);
    check("gptq", &[int(4, 32, true)]);
    let usual = int(4, 32, false);
    check("gptq-dynamic", &[usual, None, usual, int(4, 64, false), int(8, 32, false), None]);
    check("compressed-nvfp4", &[Some(PackedFormat::Nvfp4)]);
    let nvfp4 = Some(PackedFormat::Nvfp4);
    check("modelopt-nvfp4-moe", &[None, nvfp4, None, nvfp4, None]);
}

#[test]
fn any_run_of_rows_is_handed_out_in_one_layout() {
    for name in MODELS {
        let model = Model::open(&fixture(name)).unwrap();
        for weight in model.tensors().iter().filter_map(packed).take(14) {
            let (format, inputs, groups) = (weight.format(), weight.shape()[1], weight.groups());
            let (view, rows) = (weight.rows(3..29).every_second_row(1), 2..12);
            let mut codes = vec![0; rows.len() * inputs * format.bits() as usize / 8];
            let mut scales = vec![bf16::ZERO; rows.len() * groups];
            let mut zero_points = vec![0; scales.len()];
            view.write_codes(rows.clone(), &mut codes);
            view.write_scales(rows.clone(), &mut scales);
            view.write_zero_points(rows.clone(), &mut zero_points);
            let zero_points =
                matches!(format, PackedFormat::Int { symmetric: false, .. }).then_some(zero_points);
            let (shape, order) = ([rows.len(), inputs], view.column_order().cloned());
            let rebuilt = PackedWeight::from_parts(
                format,
                shape,
                codes,
                scales,
                zero_points,
                view.row_scale(0),
                order,
            );
            let want = rows.flat_map(|row| weight.rows(4 + 2 * row..5 + 2 * row).to_f32());
            // Only rounding the scales to bf16 sets them apart.
            let is_close = |(got, want): (f32, f32)| (got - want).abs() <= want.abs() / 256.0;
            assert!(rebuilt.to_f32().into_iter().zip(want).all(is_close), "{name}: {format:?}");
        }
    }
}

#[test]
fn only_scattered_groups_give_a_column_order() {
    let order = |name| {
        let q = attention(&Model::open(&fixture(name)).unwrap().decoder, 0).q;
        packed(&q.weight).unwrap().column_order().is_some()
    };
    assert_eq!(
        ["gptq", "compressed-mixed", "gptq-dynamic", "awq"].map(order),
        [true, true, false, false]
    );
}

#[test]
fn a_first_version_zero_point_of_fifteen_stands_for_zero() {
    let folder = overwritten("gptq-moe", &format!("{Q}.qzeros"), &[0x3f]);
    let (q, mut zero_points) = (attention(&folder.open().decoder, 0).q, [9; 4]);
    packed(&q.weight).unwrap().write_zero_points(0..2, &mut zero_points);
    assert_eq!([zero_points[0], zero_points[2]], [0, 4]);
}

#[test]
fn symmetric_zero_points_of_the_second_version_may_be_declared_as_the_first() {
    let stored_as = |byte| {
        Folder::of("gptq").tensors(|tensors| {
            let zero_points = tensors.iter_mut().filter(|(name, _)| name.ends_with(".qzeros"));
            zero_points.for_each(|(_, (.., bytes))| bytes.fill(byte));
        })
    };
    assert!(values(&stored_as(0x88).open()) == values(&Folder::of("gptq").open()));
    stored_as(0x87).refused(&["qzeros", "symmetric"]);
}

#[test]
fn targets_decide_whether_a_layer_may_lack_a_tensor() {
    let model = "compressed-int4-moe";
    let want = values(&Folder::of(model).open());
    let plain = json!({"num_bits": 4, "group_size": 64});
    for (key, value, tensor) in [
        ("symmetric", json!(false), "weight_zero_point"),
        ("actorder", json!("group"), "weight_g_idx"),
    ] {
        let mut demanding = plain.clone();
        demanding[key] = value;
        // The targets of the scheme that does without the tensor, and of the one that needs it.
        for (without, with, loads) in [
            ("Linear", "lm_head", true),
            ("Linear", "re:self_attn", true),
            ("re:(?!lm_head)", "Linear", true),
            ("Linear", "re:.*q_proj$", false),
            ("re:.*", Q, false),
            ("Linear", "Linear", false),
            ("re:(", "another.name", false),
        ] {
            let groups = json!({
                "a": {"targets": [with], "weights": demanding},
                "b": {"targets": [without], "weights": plain},
            });
            let folder = in_groups_of_64(model).declaring("/config_groups", groups);
            if loads {
                assert!(values(&folder.open()) == want, "{without}, {with}");
            } else {
                folder.refused(&["lack", &format!("{Q}.{tensor}")]);
            }
        }
    }
}

#[test]
fn a_quantizers_own_file_stands_in_for_the_config() {
    let awq = json!({"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM"});
    let gptq = json!({"bits": 4, "group_size": 32, "desc_act": true});
    for (name, file, config) in
        [("awq", "quant_config.json", awq), ("gptq", "quantize_config.json", gptq)]
    {
        let undeclared = Folder::of(name).config(&["quantization_config"], json!({}));
        undeclared.refused(&["qweight", "quantization_config"]);
        let model = undeclared.write(file, format!("\u{feff}{config}\r\n")).open();
        assert!(values(&model) == values(&Folder::of(name).open()));
    }
    Folder::of("modelopt-nvfp4-moe")
        .remove("hf_quant_config.json")
        .refused(&["U8", "quantization_config"]);
    let stray = Folder::of("llama").write("quantize_config.json", r#"{"bits": 3}"#);
    assert_eq!(stray.open().quant_method, None);
}

#[test]
fn modelopt_is_known_without_a_quant_method() {
    for declared in
        [json!({"quant_algo": "NVFP4"}), json!({"quantization": {"quant_algo": "NVFP4"}})]
    {
        let folder = Folder::of("modelopt-nvfp4-moe").remove("hf_quant_config.json");
        let model = folder.config(&[], json!({"quantization_config": declared})).open();
        assert_eq!(model.quant_method, Some(QuantMethod::ModelOpt));
    }
}

#[test]
fn the_fingerprint_covers_codes_scales_zero_points_and_orders() {
    let shift_by_one: fn(&mut Vec<u8>) = |bytes| bytes.rotate_left(4);
    let flip: fn(&mut Vec<u8>) = |bytes| bytes[0] ^= 1;
    for (model, layer, names) in [
        ("awq", Q, &["qweight", "scales", "qzeros"][..]),
        ("gptq-moe", Q, &["qweight", "scales", "qzeros", "g_idx"]),
        (
            "compressed-mixed",
            Q,
            &["weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"],
        ),
        ("compressed-nvfp4", Q, &["weight_packed", "weight_scale", "weight_global_scale"]),
        ("modelopt-nvfp4-moe", EXPERT, &["weight", "weight_scale", "weight_scale_2"]),
    ] {
        let mut seen = HashSet::from([Folder::of(model).open().fingerprint()]);
        for name in names {
            let change = if name.ends_with("g_idx") { shift_by_one } else { flip };
            let edit =
                |x: &mut Tensors| change(&mut x.get_mut(&format!("{layer}.{name}")).unwrap().2);
            assert!(
                seen.insert(Folder::of(model).tensors(edit).open().fingerprint()),
                "{model}: {name}"
            );
        }
    }
}

#[test]
fn a_matrix_counts_the_bytes_that_its_file_has() {
    for name in MODELS {
        let counted: usize = Folder::of(name).open().tensors().iter().map(Weight::size_bytes).sum();
        let file = fs::metadata(fixture(name).join("model.safetensors")).unwrap().len();
        assert!(
            (0.8..1.02).contains(&(counted as f64 / file as f64)),
            "{name}: {counted} of {file}"
        );
    }
}

#[test]
fn a_missing_or_misshapen_part_is_named() {
    for (model, layer, names) in [
        ("awq", Q, &["scales", "qzeros"][..]),
        ("gptq-moe", Q, &["scales", "qzeros", "g_idx"]),
        ("compressed-mixed", Q, &["weight_scale", "weight_zero_point", "weight_g_idx"]),
        ("compressed-mxfp4", Q, &["weight_scale"]),
        ("compressed-nvfp4", Q, &["weight_scale", "weight_global_scale"]),
        ("modelopt-nvfp4-moe", EXPERT, &["weight_scale", "weight_scale_2"]),
    ] {
        for name in names.iter().map(|name| format!("{layer}.{name}")) {
            Folder::of(model).tensors(|x| drop(x.remove(&name))).refused(&["lack", &name]);
            let doubled = Folder::of(model).tensors(|tensors| {
                let (_, shape, bytes) = tensors.get_mut(&name).unwrap();
                shape.insert(0, 2);
                bytes.extend_from_within(..);
            });
            doubled.refused(&[&name, "but config.json needs"]);
        }
    }
    let shape = format!("{Q}.weight_shape");
    overwritten("compressed-mixed", &shape, &[63]).refused(&[&shape, "[63, 64]"]);
    let codes = format!("{Q}.qweight");
    Folder::of("awq")
        .tensors(|x| x.get_mut(&codes).unwrap().0 = Dtype::F32)
        .refused(&[&codes, "F32"]);
}

#[test]
fn an_unusable_scale_is_named() {
    for (model, layer, name, bytes) in [
        ("awq", Q, "scales", &f16::NAN.to_le_bytes()[..]),
        ("gptq", Q, "scales", &f16::NEG_INFINITY.to_le_bytes()),
        ("compressed-mixed", Q, "weight_scale", &bf16::from_f32(2e9).to_le_bytes()),
        ("compressed-mxfp4", Q, "weight_scale", &[157]),
        ("compressed-mxfp4", Q, "weight_scale", &[255]),
        ("compressed-nvfp4", Q, "weight_scale", &[0x7f]),
        ("compressed-nvfp4", Q, "weight_scale", &[0xb8]),
        ("compressed-nvfp4", Q, "weight_global_scale", &0f32.to_le_bytes()),
        ("modelopt-nvfp4-moe", EXPERT, "weight_scale_2", &(-1f32).to_le_bytes()),
    ] {
        let name = format!("{layer}.{name}");
        overwritten(model, &name, bytes).refused(&[&name, "holds the scale"]);
    }
    overwritten("gptq", &format!("{Q}.scales"), &f16::NEG_ONE.to_le_bytes()).open();
}

#[test]
fn a_bad_index_of_groups_is_named() {
    let name = format!("{Q}.g_idx");
    for start in [vec![2], vec![-1], vec![i32::MAX], vec![0; 33], vec![-1; 64]] {
        let bytes: Vec<_> = start.into_iter().flat_map(i32::to_le_bytes).collect();
        overwritten("gptq", &name, &bytes)
            .refused(&[&name, "32 inputs in each of the groups 0 to 1"]);
    }
}

#[test]
fn tensors_that_contradict_the_config_are_named() {
    let weights = "/config_groups/group_0/weights";
    for (model, pointer, value, words) in [
        // Two groups of 96 would fit the 128 inputs' scales.
        ("awq", "/group_size", json!(96), &["qweight", "96, which does not divide the 128"][..]),
        ("awq", "/group_size", json!(32), &["scales", "needs [4, 128]"]),
        ("gptq", "/group_size", json!(8), &["no multiple of 16"]),
        ("gptq", "/bits", json!(8), &["qweight"]),
        ("gptq", "/quant_method", json!("awq"), &["qweight"]),
        ("gptq", "/quant_method", json!("compressed-tensors"), &["qweight"]),
        ("gptq-moe", "/sym", json!(true), &["qzeros", "symmetric"]),
        ("gptq-dynamic", "/dynamic", json!({}), &["model.layers.1.self_attn.qkv_proj.scales"]),
        (
            "compressed-int4-moe",
            &format!("{weights}/symmetric"),
            json!(false),
            &["weight_zero_point"],
        ),
        ("compressed-mxfp4", &format!("{weights}/group_size"), json!(16), &["weight_scale", "U8"]),
        ("compressed-mxfp4", &format!("{weights}/type"), json!("int"), &["weight_scale", "U8"]),
    ] {
        Folder::of(model).declaring(pointer, value).refused(words);
    }
    let second_version = Folder::of("gptq").edit("config.json", |bytes| {
        *bytes = str::from_utf8(bytes)
            .unwrap()
            .replace("\"bits\"", "\"format\": \"gptq_v2\", \"bits\"")
            .into();
    });
    second_version.refused(&["qzeros", "symmetric"]);
    let bias = format!("{Q}.bias");
    overwritten("gptq", &bias, &[1]).refused(&[&bias, "no place"]);
    let smoothing = (Dtype::F32, vec![1], vec![1; 4]);
    let smoothed = Folder::of("modelopt-mixed")
        .tensors(|x| drop(x.insert(format!("{Q}.pre_quant_scale"), smoothing)));
    smoothed.refused(&["pre_quant_scale"]);
}

#[test]
fn other_schemes_are_refused_from_the_config_alone() {
    let fp4 = |group| json!({"num_bits": 4, "type": "float", "group_size": group});
    let compressed = |weights| json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}});
    for (declared, word) in [
        (json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (json!({"quant_method": "awq", "backend": "llm-awq"}), "llm-awq"),
        (json!({"quant_method": "awq", "bits": 8}), "8-bit AWQ"),
        (json!({"quant_method": "gptq", "bits": 3}), "3-bit"),
        (json!({"quant_method": "gptq", "dynamic": {".*mlp": {"bits": 2}}}), "2-bit"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "gptq", "is_marlin_format": true}), "is_marlin_format"),
        (json!({"quant_method": "gptq", "pack_dtype": "int16"}), "int16"),
        (json!({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}), "NVFP4_AWQ"),
        (json!({"quant_algo": "NVFP4", "group_size": 32}), "`group_size` 32"),
        (
            json!({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}),
            "MXFP8",
        ),
        (compressed(json!({"num_bits": 2})), "2-bit"),
        (compressed(json!({"num_bits": 8, "strategy": "block"})), "block"),
        (compressed(fp4(64)), "`group_size` 64"),
    ] {
        let folder = Folder::of("llama").config(&[], json!({"quantization_config": declared}));
        let error = Model::check_config(&folder.path("")).unwrap_err().to_string();
        assert!(error.contains(word) && error.contains("not supported"), "{error}");
    }
}
