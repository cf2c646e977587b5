//! Safetensors files, and the fingerprint.

use std::collections::HashSet;

use baton_model::{DType, Model, Weight};
use safetensors::Dtype;
use serde_json::json;

use crate::folder::{Folder, Tensors, describe, fixture, rename};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FIRST_SHARD: &str = "model-00001-of-00003.safetensors";
const SHARD: &str = "model-00002-of-00003.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn copy(tensors: &mut Tensors, from: &str, to: &str) {
    tensors.insert(to.into(), tensors[from].clone());
}

#[test]
fn a_tied_head_may_be_stored_under_either_name_or_both() {
    let want = Folder::of("llama").open().fingerprint();
    let both = Folder::of("llama").tensors(|tensors| copy(tensors, EMBEDDING, HEAD));
    assert!(both.open().decoder.head.tied);
    assert_eq!(both.open().fingerprint(), want);
    let head_only = both.tensors(|tensors| drop(tensors.remove(EMBEDDING)));
    assert_eq!(head_only.open().fingerprint(), want);
}

#[test]
fn a_stored_head_that_differs_is_used_as_transformers_does() {
    let folder = Folder::of("qwen3").config(&[], json!({"tie_word_embeddings": true}));
    assert!(!folder.open().decoder.head.tied);
}

#[test]
fn a_missing_unexpected_or_misshapen_tensor_is_named() {
    let llama = |with| Folder::of("llama").config(&[], with);
    llama(json!({"tie_word_embeddings": false})).refused(&["lack", HEAD]);
    llama(json!({"attention_bias": true})).refused(&["lack", "layers.0.self_attn.q_proj.bias"]);
    llama(json!({"num_hidden_layers": 3})).refused(&["lack", "layers.2."]);
    llama(json!({"num_hidden_layers": 1})).refused(&["not supported", "layers.1."]);
    llama(json!({"vocab_size": 321})).refused(&[EMBEDDING, "[320, 64]", "[321, 64]"]);
    Folder::of("llama-linear").config(&["mlp_bias"], json!({})).refused(&["down_proj.bias"]);

    let with_extra = |name| Folder::of("llama").tensors(|x| copy(x, "model.norm.weight", name));
    with_extra("lm_head.bias").refused(&["model.safetensors", "lm_head.bias"]);
    with_extra("model.layers.0.self_attn.rotary_emb.inv_freq").open();
    let integers = Folder::of("llama").tensors(|x| x.get_mut(EMBEDDING).unwrap().0 = Dtype::I16);
    integers.refused(&[EMBEDDING, "I16", "not supported"]);
}

#[test]
fn a_damaged_file_is_named() {
    let size = std::fs::metadata(fixture("llama3").join(SHARD)).unwrap().len() as usize;
    for len in [0, 4, 8, 100, size / 2, size - 1, size + 1] {
        let folder = Folder::of("llama3").edit(SHARD, |bytes| bytes.resize(len, 0));
        folder.refused(&[SHARD, "truncated"]);
    }
    Folder::of("llama3").edit(SHARD, |bytes| bytes[..8].fill(0xff)).refused(&[SHARD, "damaged"]);
    let pointer = "version https://git-lfs.github.com/spec/v1\n";
    Folder::of("llama3").write(SHARD, pointer).refused(&[SHARD, "git lfs pull"]);
    Folder::of("llama3").remove(SHARD).refused(&[SHARD, "missing"]);
    Folder::of("llama3").edit(INDEX, |bytes| bytes.truncate(50)).refused(&[INDEX]);
    let other = std::fs::read(fixture("llama3").join(FIRST_SHARD)).unwrap();
    Folder::of("llama3").write(SHARD, other).refused(&["lack"]);
}

#[test]
fn of_a_tensor_in_two_shards_the_one_that_the_index_names_is_used() {
    let want = Folder::of("llama3").open().fingerprint();
    // The head is in the first shard and the embedding in the second, so both orders are tried.
    let folder = Folder::of("llama3")
        .shard(FIRST_SHARD, |tensors| copy(tensors, HEAD, EMBEDDING))
        .shard(SHARD, |tensors| copy(tensors, EMBEDDING, HEAD));
    assert_eq!(folder.open().fingerprint(), want);
    let unlisted = folder.edit(INDEX, |bytes| {
        *bytes = str::from_utf8(bytes).unwrap().replace(HEAD, "other").into();
    });
    unlisted.refused(&[HEAD, SHARD, FIRST_SHARD, "names neither"]);
}

#[test]
fn a_single_file_beside_shards_is_refused_if_they_differ() {
    let want = Folder::of("llama").open().fingerprint();
    let weights = std::fs::read(fixture("llama").join("model.safetensors")).unwrap();
    let index = json!({"weight_map": {EMBEDDING: SHARD}}).to_string();
    // Saving a single file deletes the shards of an earlier save, but not their index.
    let folder = Folder::of("llama").write(INDEX, index);
    assert_eq!(folder.open().fingerprint(), want);
    let folder = folder.write(SHARD, weights);
    assert_eq!(folder.open().fingerprint(), want);
    let folder = folder.shard(SHARD, |tensors| tensors.get_mut(EMBEDDING).unwrap().2[0] ^= 1);
    folder.refused(&["model.safetensors", EMBEDDING, SHARD, "remove the older weights"]);
    let folder = folder.shard(SHARD, |tensors| rename(tensors, "model.", "other."));
    folder.refused(&[SHARD, "remove the older weights"]);
    folder.edit(SHARD, |bytes| bytes.truncate(100)).refused(&[SHARD, "truncated"]);
}

#[test]
fn modules_beside_the_decoder_are_left_aside() {
    let want = Folder::of("llama").open();
    for name in
        ["v_head.summary.weight", "v_head.summary.bias", "score.weight", "model.value_head.bias"]
    {
        let got = Folder::of("llama").tensors(|x| copy(x, "model.norm.weight", name)).open();
        assert!(describe(&got) == describe(&want) && got.fingerprint() == want.fingerprint());
    }
}

#[test]
fn an_index_cannot_lead_out_of_its_folder() {
    for name in ["../a.safetensors", "/a.safetensors", "a\\b.safetensors", "..", "config.json"] {
        let index = json!({"weight_map": {HEAD: name}}).to_string();
        Folder::of("llama3").write(INDEX, index).refused(&[INDEX, "same folder"]);
    }
}

#[test]
fn weights_keep_their_stored_type() {
    for (name, dtype) in
        [("llama", DType::Bf16), ("llama3", DType::F16), ("llama-linear", DType::F32)]
    {
        let model = Model::open(&fixture(name)).unwrap();
        let is_kept = |weight: &Weight| matches!(weight, Weight::Dense(x) if x.dtype() == dtype);
        assert!(model.tensors().iter().all(is_kept), "{name}");
    }
}

#[test]
fn the_fingerprint_covers_every_tensor_and_file() {
    let fresh = || Folder::of("qwen3");
    let mut names = Vec::new();
    let rewritten = fresh().tensors(|tensors| names.extend(tensors.keys().cloned()));
    let mut seen = HashSet::from([fresh().open().fingerprint()]);
    assert!(seen.contains(&rewritten.open().fingerprint()));

    let flip =
        |name: &String| fresh().tensors(|x| *x.get_mut(name).unwrap().2.last_mut().unwrap() ^= 1);
    let files = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"];
    let templates = ["chat_template.jinja", "chat_template.json", "special_tokens_map.json"];
    let changed = (names.iter().map(flip))
        .chain(files.iter().chain(&templates).map(|file| fresh().write(file, "{}")))
        .chain([fresh().config(&[], json!({"rms_norm_eps": 1e-5}))]);
    for (index, folder) in changed.enumerate() {
        assert!(seen.insert(folder.open().fingerprint()), "change {index} went unnoticed");
    }
}
