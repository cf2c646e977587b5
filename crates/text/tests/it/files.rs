use baton_text::Tokenizer;
use serde_json::json;

use crate::reference::{EOS, REFERENCE, load, render_one_turn};

const CONFIG: &str = "tokenizer_config.json";
const MAP: &str = "special_tokens_map.json";
const JINJA: &str = "chat_template.jinja";
const JSON: &str = "chat_template.json";

/// The files give this prompt, with and without byte-order marks.
#[track_caller]
fn check(files: &[(&str, &str)], want: &str) {
    let tokenizer = REFERENCE.tokenizers["word_level"].file.to_string();
    for mark in ["", "\u{feff}"] {
        let files = files.iter().copied().chain([("tokenizer.json", tokenizer.as_str())]);
        let files: Vec<_> = files.map(|(name, text)| (name, format!("{mark}{text}"))).collect();
        assert_eq!(render_one_turn(&load("word_level", &files).unwrap()).unwrap(), want);
    }
}

#[test]
fn the_template_is_found_wherever_it_is_stored() {
    let config = (CONFIG, r#"{"chat_template": "config"}"#);
    let json = (JSON, r#"{"chat_template": "json"}"#);
    check(&[config], "config");
    check(&[(JINJA, "jinja\n")], "jinja");
    check(&[json, (CONFIG, r#"{"chat_template": null}"#)], "json");
    check(&[(CONFIG, r#"{"chat_template": {"default": "named"}}"#)], "named");
    check(&[config, json], "config");
    check(&[config, json, (JINJA, "jinja")], "jinja");
}

#[test]
fn special_tokens_are_found_however_they_are_stored() {
    let template = (JINJA, "{{ bos_token }}");
    let map = (MAP, r#"{"bos_token": {"content": "map", "lstrip": false}}"#);
    check(&[template, (CONFIG, r#"{"bos_token": "<s>", "add_bos_token": true}"#)], "<s>");
    check(&[template, (CONFIG, r#"{"bos_token": {"content": "<s>"}}"#)], "<s>");
    check(&[template, (CONFIG, r#"{"bos_token": null}"#)], "");
    check(&[template, map, (CONFIG, r#"{"bos_token": "old"}"#)], "map");
    check(&[template, map, (CONFIG, r#"{"bos_token": "new", "added_tokens_decoder": {}}"#)], "new");

    let tokenizer = load("word_level", &[(MAP, r#"{"eos_token": "</s>"}"#.into())]).unwrap();
    assert_eq!(tokenizer.eos_token(), Some(EOS));
}

#[test]
fn stored_truncation_and_padding_do_not_touch_prompts() {
    let recorded = &REFERENCE.tokenizers["word_level"];
    let mut file = recorded.file.clone();
    file["truncation"] = json!({"max_length": 3, "strategy": "LongestFirst", "stride": 0});
    file["padding"] = json!({
        "strategy": {"Fixed": 64}, "direction": "Left",
        "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>",
    });
    let tokenizer = load("word_level", &[("tokenizer.json", file.to_string())]).unwrap();
    assert_eq!(tokenizer.encode(&recorded.texts[0].text, true).unwrap(), recorded.texts[0].ids);
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let missing = Tokenizer::from_files(|_| None).err().unwrap().to_string();
    assert!(missing.contains("no tokenizer.json"), "{missing}");
    for (name, text) in [
        ("tokenizer.json", r#"{"model": "#),
        (CONFIG, "[1]"),
        (CONFIG, r#"{"chat_template": 7}"#),
        (MAP, ""),
        (JSON, "{"),
    ] {
        let error = load("word_level", &[(name, text.into())]).err().unwrap().to_string();
        assert!(error.starts_with(name), "{error}");
    }
}

#[test]
fn a_newer_format_is_not_called_damaged() {
    let file = json!({"version": "2.0", "model": {}}).to_string();
    let error = load("word_level", &[("tokenizer.json", file)]).err().unwrap().to_string();
    assert!(
        error.starts_with(r#"tokenizer.json has format version "2.0", and only 1.0"#),
        "{error}"
    );
}
