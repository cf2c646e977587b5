//! LoRA adapters as PEFT saves them. What they compute is for the conformance checks.

use baton_core::Adapter;
use baton_model::{AdapterTargets, Model};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::folder::{Folder, Tensors, fixture, rename};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const QUERY: &str = "base_model.model.model.layers.0.self_attn.q_proj";

fn adapter() -> Folder {
    Folder::of("adapters/llama")
}

fn with_config(key: &str, value: Value) -> Folder {
    adapter().edit(CONFIG, |bytes| {
        let mut config: Value = serde_json::from_slice(bytes).unwrap();
        config[key] = value;
        *bytes = config.to_string().into();
    })
}

fn with_tensors(change: impl FnOnce(&mut Tensors)) -> Folder {
    adapter().shard(WEIGHTS, change)
}

/// With one more module of rank 2, whose `lora_B` is filled with this byte.
fn with_module(name: &str, fill: u8) -> Folder {
    with_tensors(|tensors| {
        for (factor, fill) in [("lora_A", 0x3c), ("lora_B", fill)] {
            let name = format!("base_model.model.{name}.{factor}.weight");
            tensors.insert(name, (Dtype::BF16, vec![2, 2], vec![fill; 8]));
        }
    })
}

fn read(base: &str, folder: &Folder) -> Result<Adapter, String> {
    let targets = AdapterTargets::new(&Model::open(&fixture(base)).unwrap().decoder, 16, false);
    targets.read(&folder.path("")).map_err(|error| error.to_string())
}

#[test]
fn the_digest_follows_what_an_adapter_computes_and_not_how_it_is_written() {
    let windows = |bytes: &mut Vec<u8>| {
        *bytes = format!("\u{feff}{}", String::from_utf8_lossy(bytes)).replace('\n', "\r\n").into();
    };
    let widened = |tensors: &mut Tensors| {
        for (dtype, _, bytes) in tensors.values_mut() {
            *dtype = Dtype::F32;
            *bytes = bytes.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect();
        }
    };
    let one_bit = |tensors: &mut Tensors| tensors.values_mut().next().unwrap().2[0] ^= 1;
    let multimodal = |tensors: &mut _| rename(tensors, ".layers.", ".language_model.layers.");
    let want = read("llama", &adapter()).unwrap();
    for (at, (folder, is_same)) in [
        (adapter().edit(CONFIG, windows), true),
        (with_config("base_model_name_or_path", json!("/elsewhere")), true),
        (with_config("lora_dropout", json!(0.1)), true),
        (with_config("modules_to_save", json!([])), true),
        (with_config("init_lora_weights", json!("gaussian")), true),
        (with_tensors(widened), true),
        (with_tensors(multimodal), true),
        (with_module("model.vision_tower.layers.0.q_proj", 0), true),
        (with_config("lora_alpha", json!(4)), false),
        (with_config("use_rslora", json!(true)), false),
        (with_config("alpha_pattern", json!({"up_proj": 1})), false),
        (with_tensors(one_bit), false),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(read("llama", &folder).unwrap() == want, is_same, "case {at}");
    }
}

#[test]
fn what_is_not_supported_or_is_damaged_is_refused_by_name() {
    let extra = |name: &'static str| {
        with_tensors(|all| drop(all.insert(name.into(), (Dtype::BF16, vec![1], vec![0; 2]))))
    };
    let query_a = format!("{QUERY}.lora_A.weight");
    let not_finite = |all: &mut Tensors| all.get_mut(&query_a).unwrap().2[..2].fill(0xff);
    for (folder, want) in [
        (with_config("use_dora", json!(true)), "`use_dora` = true"),
        (with_config("modules_to_save", json!(["lm_head"])), "`modules_to_save`"),
        (with_config("bias", json!("lora_only")), "`bias`"),
        (with_config("lora_bias", json!(true)), "`lora_bias`"),
        (with_config("fan_in_fan_out", json!(true)), "`fan_in_fan_out`"),
        (with_config("alora_invocation_tokens", json!([5])), "`alora_invocation_tokens`"),
        (with_config("trainable_token_indices", json!([5])), "`trainable_token_indices`"),
        (with_config("layer_replication", json!([[0, 1]])), "`layer_replication`"),
        (with_config("use_something_new", json!(true)), "`use_something_new`"),
        (with_config("init_lora_weights", json!("pissa")), "changes the base's weights"),
        (with_config("peft_type", json!("IA3")), "only LORA"),
        (with_config("task_type", json!("SEQ_CLS")), "only CAUSAL_LM"),
        (with_config("r", json!(4)), "gives it the rank 4"),
        (with_config("r", json!(32)), "--max-lora-rank is 16"),
        (with_config("rank_pattern", json!({"(": 2})), "no pattern"),
        (extra("model.embed_tokens.lora_embedding_A"), "lora_embedding_A"),
        (with_module("lm_head", 0x3c), "`lm_head`"),
        (with_module("model.vision_tower.layers.0.q_proj", 0x3c), "vision_tower"),
        (with_module("model.layers.9.mlp.up_proj", 0x3c), "no linear layer `model.layers.9"),
        (with_tensors(|all| drop(all.remove(&query_a))), "lacks its lora_A"),
        (with_tensors(not_finite), "not finite"),
        (with_tensors(Tensors::clear), "none of the model's layers"),
        (adapter().edit(WEIGHTS, |bytes| bytes.truncate(bytes.len() - 9)), WEIGHTS),
        (adapter().remove(WEIGHTS), "safetensors format"),
        (adapter().remove(CONFIG), "that PEFT saved"),
    ] {
        let refusal = read("llama", &folder).unwrap_err();
        assert!(refusal.contains(want), "{want:?} is not in: {refusal}");
    }
}

#[test]
fn an_adapter_of_another_base_is_refused_with_that_bases_name() {
    for (base, adapter) in [("qwen2", "llama"), ("llama", "qwen3-moe"), ("mixtral", "qwen3-moe")] {
        let refusal = read(base, &Folder::of(&format!("adapters/{adapter}"))).unwrap_err();
        assert!(refusal.contains(&format!("for another base model ({adapter:?})")), "{refusal}");
    }
}
