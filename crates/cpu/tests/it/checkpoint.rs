//! Real checkpoints: SmolLM2-135M-Instruct, and with the feature `large-models` Granite 3.1.

use std::{fs, os::unix::fs::symlink, sync::LazyLock};

use baton_conformance::*;
use baton_core::{FinishReason, Request};
use baton_cpu::KvDType;
use baton_model::Model;

use crate::Cpu;

static SMOL: LazyLock<Fixture> = LazyLock::new(Fixture::smollm2);

#[test]
fn it_agrees_with_transformers() {
    for kv_dtype in [KvDType::F32, KvDType::Bf16] {
        println!("{kv_dtype:?}: {:?}", check_reference(&Cpu::new(kv_dtype), &SMOL));
    }
}

#[test]
fn it_notices_wrong_rope_a_wrong_window_and_a_wrong_page() {
    // The chat prompt alone, since each mistake costs a pass over the cases.
    let mut fixture = SMOL.clone();
    fixture.reference.cases.retain(|case| case.prompt_len == 37);
    check_fixture_is_sharp(&Cpu::default(), &fixture);
}

#[test]
fn a_request_gives_the_same_bits_however_it_is_scheduled() {
    check_invariance(&Cpu::default(), &SMOL);
}

#[test]
fn nan_in_unwritten_kv_is_ignored() {
    check_unwritten_kv_is_ignored(&Cpu::default(), &SMOL);
}

#[test]
fn settings_that_leave_one_candidate_are_greedy() {
    check_extreme_sampling(&Cpu::default(), &SMOL);
}

#[test]
fn a_resaved_folder_gives_the_same_logits_and_ends_at_its_own_stop_tokens() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["model.safetensors", "tokenizer.json"] {
        let target = fs::canonicalize(SMOL.folder.join(file)).unwrap();
        symlink(target, folder.path().join(file)).unwrap();
    }
    let config = fs::read_to_string(SMOL.folder.join("config.json")).unwrap();
    let new_style = r#""rope_parameters": {"rope_type": "default", "rope_theta": 100000}"#;
    let config = config.replace(r#""rope_theta": 100000"#, new_style);
    assert!(config.contains(new_style));
    fs::write(folder.path().join("config.json"), config).unwrap();
    let comma_stops = r#"{"eos_token_id": [2, 28]}"#;
    fs::write(folder.path().join("generation_config.json"), comma_stops).unwrap();

    let count = |model: &Model| {
        let stop_tokens = model.generation.stop_tokens.clone();
        let request = Request { stop_tokens, ..greedy(SMOL.reference.cases[0].prompt(), 5) };
        let mut engine = engine(&Cpu::default(), model, Limits::new(1, 32, 32));
        engine.complete(vec![request]).unwrap().remove(0)
    };
    let (original, resaved) = (count(&SMOL.model), count(&Model::open(folder.path()).unwrap()));
    assert_eq!(original.finish, Some(FinishReason::Length));
    assert_eq!(resaved.finish, Some(FinishReason::Stop));
    assert_eq!(resaved.tokens, original.tokens[..3]);
}

#[cfg(feature = "large-models")]
#[test]
fn a_real_mixture_of_experts_agrees_with_transformers() {
    let granite = Fixture::granite();
    for kv_dtype in [KvDType::F32, KvDType::Bf16] {
        println!("{kv_dtype:?}: {:?}", check_reference(&Cpu::new(kv_dtype), &granite));
    }
}
