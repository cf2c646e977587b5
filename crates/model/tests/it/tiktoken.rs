//! Kimi's tokenizer files.

use base64::{Engine, prelude::BASE64_STANDARD};
use baton_text::Tokenizer;
use serde_json::json;

use crate::folder::Folder;

/// Their ids start at 256.
const WORDS: [&str; 8] = ["bc", "ab", "abc", "12", "34", "aB", " xyz", "中"];

fn ranks() -> String {
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(WORDS.map(Vec::from));
    tokens.zip(0..).map(|(x, rank)| format!("{} {rank}\n", BASE64_STANDARD.encode(x))).collect()
}

fn kimi(class: &str, ranks: &str) -> Folder {
    let named = json!({
        "264": {"content": "[BOS]", "special": true},
        "267": {"content": "<|tool_call_begin|>", "special": false},
    });
    let config = json!({"tokenizer_class": class, "added_tokens_decoder": named});
    let folder = Folder::of("deepseek-v3").remove("tokenizer.json");
    folder.write("tokenizer_config.json", config.to_string()).write("tiktoken.model", ranks)
}

#[test]
fn ranks_become_a_tokenizer_that_cuts_and_merges_as_tiktoken_does() {
    let model = kimi("TikTokenTokenizer", &ranks()).open();
    let file = |name: &str| model.text_files().find(|x| x.0 == name).map(|x| x.1.as_bytes());
    let tokenizer = Tokenizer::from_files(file).unwrap();
    for (text, want) in [
        ("abcab", &[258, 257][..]),
        ("1234", &[259, 51, 52]),     // three digits are a word
        ("aB", &[97, 66]),            // a capital starts one
        (" xyz", &[262]),             // a whole word needs no merges
        ("a中b", &[97, 263, 98]),     // nor do Han characters join letters
        ("\0\u{ad}", &[0, 194, 173]), // bytes that are not printed
        ("[BOS]a<|tool_call_begin|><|reserved_token_265|>", &[264, 97, 267, 265]),
    ] {
        assert_eq!(tokenizer.encode(text, true).unwrap(), want, "{text:?}");
        assert_eq!(tokenizer.decode(want, false), text);
    }
    assert_eq!([264, 265, 267].map(|id| tokenizer.is_special(id)), [true, true, false]);

    let saved = format!("\u{feff}{}\r\n", ranks().replace('\n', "\r\n"));
    assert_eq!(kimi("TikTokenTokenizer", &saved).open().fingerprint(), model.fingerprint());
}

#[test]
fn damaged_ranks_and_those_of_another_family_are_refused() {
    let check = |ranks: &str, words| {
        kimi("TikTokenTokenizer", ranks).refused(&["tiktoken.model", words]);
    };
    check(&ranks().replace(" 7\n", " 8\n"), "token 7 is damaged");
    check("version https://git-lfs.github.com/spec/v1\n", "token 0 is damaged");
    check("", "some bytes have no token");
    kimi("QWenTokenizer", &ranks()).refused(&["tokenizer.json"]);
}
