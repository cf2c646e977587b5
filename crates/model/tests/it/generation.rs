//! Generation defaults and the text files.

use std::{fs, os::unix::fs::symlink};

use baton_core::SamplingParams;
use baton_model::Model;
use serde_json::{Value, json};

use crate::folder::{Folder, describe, files, fixture};

fn with_generation(generation: Value) -> Folder {
    Folder::of("llama").write("generation_config.json", generation.to_string())
}

#[test]
fn stop_tokens_come_from_the_generation_config_first() {
    #[track_caller]
    fn check(folder: Folder, want: &[u32]) {
        assert_eq!(folder.open().generation.stop_tokens, want);
    }
    check(with_generation(json!({"eos_token_id": [2, 28]})), &[2, 28]);
    check(with_generation(json!({"eos_token_id": 28})), &[28]);
    check(with_generation(json!({"eos_token_id": [28, -1, 320, 28, 0]})), &[0, 28]);
    check(with_generation(json!({"eos_token_id": null})), &[2]);
    check(with_generation(json!({})).config(&[], json!({"eos_token_id": [7, 5]})), &[5, 7]);
    check(Folder::of("llama").config(&["eos_token_id"], json!({})), &[2]);
    check(Folder::of("qwen2").config(&["eos_token_id"], json!({})), &[]);
    check(Folder::of("gemma3"), &[2]); // under `text_config`
    check(Folder::of("gemma3").config(&[], json!({"eos_token_id": [1, 106]})), &[1, 106]);
}

#[test]
fn sampling_defaults_are_the_models_own() {
    #[track_caller]
    fn check(generation: Value, want: SamplingParams) {
        assert_eq!(with_generation(generation).open().generation.sampling, want);
    }
    let base = SamplingParams::default;
    check(json!({}), base());
    check(json!({"top_k": -1, "top_p": null}), base());
    check(
        json!({"do_sample": true, "temperature": 0.6, "top_k": 20}),
        SamplingParams { temperature: 0.6, top_k: 20, ..base() },
    );
    check(
        json!({"top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.05}),
        SamplingParams { top_p: 0.8, min_p: 0.1, repetition_penalty: 1.05, ..base() },
    );
    check(
        json!({"do_sample": false, "temperature": 0.6}),
        SamplingParams { temperature: 0.0, ..base() },
    );
    check(
        json!({"suppress_tokens": [9, 7, 320], "bad_words_ids": [[7], [8], [2]], "eos_token_id": 2,
            "begin_suppress_tokens": [5], "num_beams": 1, "forced_bos_token_id": null}),
        SamplingParams { suppress_tokens: vec![7, 8, 9], begin_suppress_tokens: vec![5], ..base() },
    );
}

#[test]
fn a_wrong_default_is_named() {
    let wrong = json!({
        "temperature": -1, "top_p": 1.5, "top_k": 2.5, "min_p": "x", "repetition_penalty": 0,
        "eos_token_id": "</s>", "stop_strings": 1, "num_beams": 4, "bad_words_ids": [[1, 2]],
        "sequence_bias": [[[1], 2.0]],
    });
    for (key, value) in wrong.as_object().unwrap() {
        with_generation(json!({key: value})).refused(&["generation_config.json", key]);
    }
}

#[test]
fn templates_in_files_of_their_own_are_read() {
    let text = Folder::of("llama").open().text;
    assert!(text.tokenizer_config.unwrap().contains("chat_template"));
    assert_eq!(text.chat_template_jinja, None);

    let folder = Folder::of("llama").write("chat_template.jinja", "{{ é }}\r\n");
    let text =
        folder.write("chat_template.json", "[]").write("special_tokens_map.json", "{}").open().text;
    assert_eq!(text.chat_template_jinja.unwrap(), "{{ é }}\r\n");
    assert_eq!(text.chat_template_json.unwrap(), "[]");
    assert_eq!(text.special_tokens_map.unwrap(), "{}");
}

#[test]
fn byte_order_marks_and_links_change_nothing() {
    let want = Model::open(&fixture("llama3")).unwrap().fingerprint();
    let (mut marked, mut linked) = (Folder::of("llama3"), Folder::of("llama3"));
    for name in files(&fixture("llama3")).keys() {
        if name.ends_with(".json") {
            marked = marked.edit(name, |bytes| drop(bytes.splice(..0, "\u{feff}".bytes())));
        }
        linked = linked.remove(name);
        symlink(fixture("llama3").join(name), linked.path(name)).unwrap();
    }
    assert_eq!([marked.open().fingerprint(), linked.open().fingerprint()], [want; 2]);
}

#[test]
fn files_saved_as_utf16_or_with_crlf_give_the_same_model() {
    let want = Model::open(&fixture("llama3")).unwrap();
    let resaved = |encode: fn(&str) -> Vec<u8>| {
        let texts =
            files(&fixture("llama3")).into_iter().filter(|(name, _)| name.ends_with(".json"));
        let save = |folder: Folder, (name, bytes): (String, Vec<u8>)| {
            folder.write(&name, encode(str::from_utf8(&bytes).unwrap()))
        };
        texts.fold(Folder::of("llama3"), save).open()
    };
    let little =
        resaved(|x| format!("\u{feff}{x}").encode_utf16().flat_map(u16::to_le_bytes).collect());
    let big =
        resaved(|x| format!("\u{feff}{x}").encode_utf16().flat_map(u16::to_be_bytes).collect());
    assert_eq!([little.fingerprint(), big.fingerprint()], [want.fingerprint(); 2]);
    let crlf = resaved(|x| format!("{x} \n\n").replace('\n', "\r\n").into());
    assert!(describe(&crlf) == describe(&want) && crlf.generation == want.generation);
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        Folder::of("llama").remove(file).refused(&[file, "missing"]);
    }
    for file in ["generation_config.json", "chat_template.jinja", "model.safetensors"] {
        let folder = Folder::of("llama").write(file, "").remove(file);
        symlink("../blobs/gone", folder.path(file)).unwrap();
        folder.refused(&[file, "link"]);
        let folder = folder.remove(file);
        fs::create_dir(folder.path(file)).unwrap();
        folder.refused(&[file]);
    }
    Folder::of("llama")
        .write("tokenizer.json", [b'{', 0xe9, b'}'])
        .refused(&["tokenizer.json", "UTF-8"]);
}
