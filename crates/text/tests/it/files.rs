use std::time::SystemTime;

use baton_text::Tokenizer;
use serde_json::json;

use crate::reference::{EOS, REFERENCE, load, one_turn, render_one_turn};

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
    check(&[config, (JINJA, "{\r\n  \"chat_template\": \"inside\"\r\n}\r\n")], "inside");
    check(&[(JINJA, r#"{"chat_template": [{"name": "default", "template": "list"}]}"#)], "list");
}

#[test]
fn a_chat_with_tools_gets_the_additional_template_for_them() {
    let extra = ("additional_chat_templates/tool_use.jinja", "<tool_call></tool_call>".to_owned());
    let tokenizer = load("word_level", &[(JINJA, "plain".into()), extra.clone()]).unwrap();
    assert_eq!(render_one_turn(&tokenizer).unwrap(), "plain");
    let mut chat = one_turn();
    chat.variables = r#"{"tools": [{"name": "f"}]}"#.parse().unwrap();
    assert_eq!(tokenizer.render_chat(&chat, SystemTime::UNIX_EPOCH).unwrap(), extra.1);
    assert_eq!(tokenizer.tool_format(), Some(baton_text::ToolFormat::Hermes));
}

#[test]
fn the_config_changes_the_tokenizer_as_in_transformers() {
    for folder in &REFERENCE.folders {
        let files: Vec<_> =
            folder.files.iter().map(|(name, it)| (&**name, it.to_string())).collect();
        let tokenizer = load(&folder.kind, &files).unwrap();
        for want in &folder.texts {
            let case = format!("{:?} with {files:?}", want.text);
            assert_eq!(tokenizer.encode(&want.text, false).unwrap(), want.ids, "{case}");
            assert_eq!(tokenizer.decode(&want.ids, false), want.decoded, "{case}");
            assert_eq!(tokenizer.decode(&want.ids, true), want.plain, "{case}");
        }
    }
}

#[test]
fn a_token_that_the_model_has_no_id_for_stays_text() {
    let plain = load("byte_level", &[]).unwrap();
    let next = plain.vocab_size() as u32;
    let config = json!({"additional_special_tokens": ["<a>", "<b>"]});
    let model = json!({"text_config": {"vocab_size": next + 1}});
    let files = [(CONFIG, config.to_string()), ("config.json", model.to_string())];
    let ids = load("byte_level", &files).unwrap().encode("<a><b>", false).unwrap();
    assert_eq!(ids, [vec![next], plain.encode("<b>", false).unwrap()].concat());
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
