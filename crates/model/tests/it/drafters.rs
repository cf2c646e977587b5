//! Drafters that fit their model, and those that do not.

use baton_model::{Decoder, DraftModel, InputJoin, Model, ModelError};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::folder::{Folder, fixture};

const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

fn target(name: &str) -> Model {
    Model::open(&fixture(name)).unwrap()
}

fn head(folder: &Folder, model: &str) -> Result<DraftModel, ModelError> {
    DraftModel::eagle3(&folder.path(""), &target(model))
}

fn published(with: Value) -> Folder {
    Folder::of("mimo-eagle3").config(&[], with)
}

#[track_caller]
fn refused(drafter: Result<DraftModel, ModelError>, reason: &str) {
    let Err(error) = drafter else { panic!("it loads despite {reason:?}") };
    assert!(error.to_string().contains(reason), "{error}");
}

#[test]
fn top_level_taps_name_inputs_of_layers_and_those_of_specforge_name_outputs() {
    for (config, want) in [
        (json!({}), [2, 3, 4]),
        (json!({"architectures": ["LlamaForCausalLM"], TAPS: null}), [2, 3, 4]),
        (json!({"eagle_config": {TAPS: [1, 3, 5], "use_aux_hidden_state": true}}), [2, 4, 6]),
        (json!({"eagle_config": {TAPS: [1, 3, 6]}}), [2, 4, 7]),
        (json!({"eagle_config": {TAPS: [3, 5, 7]}}), [3, 5, 7]), // 7 is no layer's output
        (json!({"eagle_config": {TAPS: [1, 3, 5]}, TAPS: [7, 0, 2]}), [0, 2, 7]),
    ] {
        assert_eq!(head(&published(config), "mimo").unwrap().taps(), want);
    }
}

#[test]
fn a_head_borrows_what_it_lacks_and_has_its_formats_default_residual() {
    let describe = |x: DraftModel| {
        let join = x.states.as_ref().map(|states| &states.join);
        let normed = matches!(join, Some(InputJoin::Attention { normed_residual: true }));
        (x.shares_embedding, x.shares_head, x.head_size(), normed)
    };
    assert_eq!(describe(head(&published(json!({})), "mimo").unwrap()), (true, false, 200, false));
    let other = Folder::of("llama-eagle3").config(&["norm_before_residual"], json!({}));
    assert_eq!(describe(head(&other, "llama").unwrap()), (false, false, 320, true));
    let headless = other.tensors(|x| drop(x.remove("lm_head.weight")));
    assert_eq!(describe(head(&headless, "llama").unwrap()), (false, true, 320, true));
}

#[test]
fn a_head_for_another_model_or_of_another_kind_is_refused() {
    let plain = published(json!({}));
    refused(head(&plain, "qwen2"), "its vocabulary size is 320 and the model's is 328");
    refused(head(&plain, "llama3"), "its hidden size is 64 and the model's is 96");
    refused(head(&plain, "llama"), "layers [-1, 1, 2], which must differ and be from 0");
    for (config, reason) in [
        (json!({"target_hidden_size": 128}), "`target_hidden_size` is 128"),
        (json!({TAPS: [1, 2, 8]}), "to the model's 7"),
        (json!({TAPS: [1, 2, 2]}), "must differ"),
        (json!({TAPS: [1, 2]}), "`fc.weight` is [64, 192] but config.json needs [64, 128]"),
        (json!({"draft_vocab_size": 199}), "`d2t` is [200]"),
        (json!({"num_hidden_layers": 2}), "a 2-layer llama head is not supported"),
        (json!({"fc_norm": true}), "`fc_norm: true` is not supported"),
        (json!({"eagle_config": {"use_aux_hidden_state": false}}), "`use_aux_hidden_state: false`"),
    ] {
        refused(head(&published(config), "mimo"), reason);
    }
    refused(head(&plain.remove("model.safetensors"), "mimo"), "in the safetensors format");
}

#[test]
fn a_head_with_a_missing_strange_or_damaged_tensor_is_refused() {
    let plain = || Folder::of("mimo-eagle3");
    for name in ["fc.weight", "midlayer.hidden_norm.weight", "lm_head.weight", "d2t"] {
        let lacking = plain().tensors(|x| drop(x.remove(name)));
        refused(head(&lacking, "mimo"), &format!("lack the tensor `{name}`"));
    }
    let extra = plain().tensors(|x| drop(x.insert("mask_hidden".into(), x["norm.weight"].clone())));
    refused(head(&extra, "mimo"), "`mask_hidden` is not supported");
    let offsets = |offsets: [i64; 2]| {
        let bytes = offsets.map(i64::to_le_bytes);
        plain().tensors(|x| x.get_mut("d2t").unwrap().2[..16].copy_from_slice(bytes.as_flattened()))
    };
    refused(head(&offsets([-1, 0]), "mimo"), "token -1 of row 0");
    refused(head(&offsets([0, 319]), "mimo"), "token 320 of row 1");
    refused(head(&offsets([0, i64::MAX]), "mimo"), "of row 1");
    refused(head(&offsets([0, -1]), "mimo"), "token 0 of row 1");
    let floats = plain().tensors(|x| x.get_mut("d2t").unwrap().0 = Dtype::F64);
    refused(head(&floats, "mimo"), "must hold 32-bit or 64-bit integers");
}

#[test]
fn a_model_whose_prediction_layer_is_absent_or_broken_serves_but_does_not_draft() {
    refused(
        DraftModel::mtp(&target("qwen2")),
        "this qwen2 model has no multi-token prediction layer",
    );
    let none = Folder::of("mimo").config(&[], json!({"num_nextn_predict_layers": 0}));
    refused(DraftModel::mtp(&none.open()), "this mimo model has no multi-token prediction layer");
    let name = "model.mtp_layers.0.input_proj.weight";
    let broken = Folder::of("mimo").tensors(|x| drop(x.remove(name)));
    refused(DraftModel::mtp(&broken.open()), name);
    for name in ["qwen3.5", "nemotron-h"] {
        let tuned = Folder::of(name).tensors(|x| x.retain(|name, _| !name.starts_with("mtp.")));
        refused(DraftModel::mtp(&tuned.open()), "has no multi-token prediction layer");
    }
    let other = Folder::of("nemotron-h").config(&[], json!({"mtp_hybrid_override_pattern": "ME"}));
    refused(DraftModel::mtp(&other.open()), "mtp_hybrid_override_pattern");
}

/// As in Qwen's checkpoints, the layer is in FP8 and its projection is not.
#[test]
fn a_prediction_layer_may_be_quantized() {
    let folder = Folder::of("fp8-block-128-hybrid").tensors(|x| {
        for (name, tensor) in x.clone() {
            let of_first =
                name.strip_prefix("model.layers.0.").filter(|x| !x.starts_with("linear"));
            let of_second = name.strip_prefix("model.layers.1.").filter(|x| x.starts_with("self"));
            x.extend(of_first.or(of_second).map(|rest| (format!("mtp.layers.0.{rest}"), tensor)));
        }
        for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
            x.insert(format!("mtp.{name}.weight"), x["model.norm.weight"].clone());
        }
        x.insert("mtp.fc.weight".into(), (Dtype::BF16, vec![256, 512], vec![0; 256 * 512 * 2]));
    });
    let model = folder.open();
    let values = |x: &Decoder| x.attentions().next().unwrap().q.weight.to_f32();
    assert_eq!(values(&DraftModel::mtp(&model).unwrap().decoder), values(&model.decoder));
}

#[test]
fn a_draft_model_must_number_its_tokens_as_the_model_does() {
    let open = |folder: &Folder| DraftModel::standalone(&folder.path(""), &target("llama"));
    refused(open(&Folder::of("qwen2")), "its vocabulary size is 328 and the model's is 320");
    refused(open(&Folder::of("qwen3.5")), "a draft_model cannot have recurrent layers");
    let tokenizer = |change: fn(&mut Value)| {
        Folder::of("llama3").edit("tokenizer.json", |bytes| {
            let mut tokenizer = serde_json::from_slice(bytes).unwrap();
            change(&mut tokenizer);
            *bytes = serde_json::to_vec_pretty(&tokenizer).unwrap();
        })
    };
    assert!(open(&tokenizer(|_| {})).is_ok());
    let swapped = tokenizer(|x| {
        let vocabulary = &mut x["model"]["vocab"];
        (vocabulary["!"], vocabulary["\""]) = (json!(4), json!(3));
    });
    refused(open(&swapped), r#"has "\"" as token 3, where the model's has "!""#);
    let renamed = tokenizer(|x| x["added_tokens"][2]["content"] = json!("</s>"));
    refused(open(&renamed), r#"has "</s>" as token 2"#);
}
