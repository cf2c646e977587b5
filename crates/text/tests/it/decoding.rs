use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use baton_text::{Detokenizer, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::reference::{BOS, EOS, REFERENCE, load};

/// Above the size of every recorded vocabulary, so that some ids are unknown.
const IDS: std::ops::Range<u32> = 0..320;
const KINDS: &[&str] = &["byte_level", "sentencepiece", "metaspace", "word_level"];
/// These can spell any text.
const LOSSLESS_KINDS: &[&str] = &["byte_level", "sentencepiece"];

/// Our tokenizer of each kind, and the library's, whose whole-sequence decoding is the oracle.
static TOKENIZERS: LazyLock<BTreeMap<&str, (Arc<Tokenizer>, tokenizers::Tokenizer)>> =
    LazyLock::new(|| {
        let pair = |kind| {
            let oracle = REFERENCE.tokenizers[kind].file.to_string().parse().unwrap();
            (Arc::new(load(kind, &[]).unwrap()), oracle)
        };
        KINDS.iter().map(|&kind| (kind, pair(kind))).collect()
    });

fn tokenizer(kind: &str) -> &'static Arc<Tokenizer> {
    &TOKENIZERS[kind].0
}

fn ids(kind: &str, text: &str) -> Vec<u32> {
    tokenizer(kind).encode(text, false).unwrap()
}

/// The text that each of `answer` gives after `prompt`.
fn stream(kind: &str, prompt: &[u32], answer: &[u32]) -> Vec<String> {
    let mut detokenizer = Detokenizer::new(tokenizer(kind).clone(), prompt, true);
    let chunk = |&id| {
        let mut chunk = String::new();
        detokenizer.push(id, &mut chunk);
        chunk
    };
    answer.iter().map(chunk).collect()
}

#[test]
fn texts_encode_and_decode_as_in_transformers() {
    for &kind in KINDS {
        let tokenizer = tokenizer(kind);
        for case in &REFERENCE.tokenizers[kind].texts {
            assert_eq!(tokenizer.encode(&case.text, true).unwrap(), case.ids, "{kind}");
            assert_eq!(tokenizer.decode(&case.ids, false), case.decoded, "{kind}");
            assert_eq!(tokenizer.decode(&case.ids, true), case.plain, "{kind}");
            assert_eq!(stream(kind, &[], &case.ids).concat(), case.plain, "{kind}");
        }
    }
}

#[test]
fn a_long_text_is_refused_only_if_it_has_too_many_tokens() {
    // Pieces end inside words, and the words are long enough for the text to be counted first.
    let (tokenizer, text) = (tokenizer("word_level"), "incomprehensibilité ".repeat(7000));
    let ids = tokenizer.encode(&text, true).unwrap();
    assert_eq!(tokenizer.encode_within(&text, true, ids.len()).unwrap(), ids);
    let refusal = tokenizer.encode_within(&text, true, 5000).unwrap_err().to_string();
    assert!(refusal.contains("limit of 5000"), "{refusal}");
}

#[test]
fn a_character_comes_out_with_its_last_byte_or_never() {
    let crab = &ids("sentencepiece", "🦀")[1..];
    assert_eq!(stream("sentencepiece", &[], crab), ["", "", "", "🦀"]);
    assert_eq!(stream("sentencepiece", &[], &crab[..3]), ["", "", ""]);
    assert_eq!(tokenizer("sentencepiece").decode(&crab[..3], true), "\u{fffd}");
}

#[test]
fn every_word_of_an_answer_gives_text_at_once() {
    let answer = ids("word_level", "quick brown");
    assert_eq!(stream("word_level", &[], &answer), ["quick", " brown"]);
    assert_eq!(stream("word_level", &ids("word_level", "the"), &answer), [" quick", " brown"]);
}

#[test]
fn skipped_and_unknown_tokens_do_not_hide_the_prompt() {
    for &kind in KINDS {
        let both = ids(kind, "the the");
        let (word, answer) = both.split_at(ids(kind, "the").len());
        let prompt = [word, &[EOS, BOS, u32::MAX, EOS, 9999]].concat();
        assert_eq!(stream(kind, &prompt, answer).concat(), " the", "{kind}");
        assert_eq!(tokenizer(kind).token_bytes(9999), b"");
    }
}

proptest! {
    #[test]
    fn an_answer_continues_its_prompt_from_any_token(
        kind in select(LOSSLESS_KINDS),
        text in "(the| |\n|é|🦀|日|[^<▁\u{fffd}]){0,24}",
        cut in any::<Index>(),
    ) {
        let ids = ids(kind, &text);
        let (prompt, answer) = ids.split_at(cut.index(ids.len() + 1));
        let chunks = [stream(kind, &[], prompt), stream(kind, prompt, answer)].concat();
        prop_assert_eq!(chunks.concat(), text);
    }

    #[test]
    fn any_ids_decode_as_the_library_decodes_them(
        kind in select(KINDS),
        ids in vec(IDS, 0..12),
        skip_special_tokens: bool,
    ) {
        let (ours, oracle) = &TOKENIZERS[kind];
        let want = oracle.decode(&ids, skip_special_tokens).unwrap();
        let got = ours.decode(&ids, skip_special_tokens);
        if kind == "sentencepiece" && want.contains('\u{fffd}') {
            // The library gives up on a whole run of bytes for one bad byte; we keep the rest.
            prop_assert!(got.contains(char::REPLACEMENT_CHARACTER));
        } else {
            prop_assert_eq!(got, want);
        }
    }

    #[test]
    fn streaming_any_ids_loses_only_an_unfinished_last_character(
        kind in select(KINDS),
        ids in vec(IDS, 0..24),
    ) {
        let whole = tokenizer(kind).decode(&ids, true);
        let streamed = stream(kind, &[], &ids).concat();
        let lost = whole.strip_prefix(&streamed);
        prop_assert!(matches!(lost, Some("" | "\u{fffd}")), "{:?}", lost);
    }
}
