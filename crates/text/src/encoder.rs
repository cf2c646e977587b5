//! Builds the encoder as transformers does: from `tokenizer.json`, changed by the settings beside it.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::thread;

use baton_core::TokenId;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, ModelWrapper, NormalizerWrapper, Tokenizer};

use crate::LoadError;
use crate::files::{CONFIG, Files, TOKENIZER, TOKENIZER_VERSION, token_text};

/// The tokenizer remembers how it has cut words, on each thread apart. The cores share this many,
/// so that its memory does not grow with the machine.
const WORDS_CACHED: usize = 16_384;
/// For each thread, since a word may take 6 KB. Eight times as many would save a sixth of the time.
const THREAD_WORDS_CACHED_MAX: usize = 1024;

const SECTIONS: [&str; 9] = [
    "version",
    "truncation",
    "padding",
    "added_tokens",
    "normalizer",
    "pre_tokenizer",
    "model",
    "decoder",
    "post_processor",
];

pub(crate) fn build(files: &Files<'_>) -> Result<Tokenizer, LoadError> {
    let invalid = |error| LoadError::invalid(TOKENIZER, error);
    let mut encoder = parse(files.tokenizer)?;
    // Settings left over from training would silently cut or pad prompts.
    encoder.with_padding(None).with_truncation(None).map_err(invalid)?;
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut model = encoder.get_model().clone();
    model.resize_cache(THREAD_WORDS_CACHED_MAX.min(WORDS_CACHED / cores));
    encoder.with_model(model);
    if is_llama_sentencepiece(files, &encoder) {
        mark_spaces_as_llama(&mut encoder, &files.config).map_err(invalid)?;
    }
    add_tokens(&mut encoder, files).map_err(|error| LoadError::invalid(CONFIG, error))?;
    Ok(encoder)
}

/// The library stumbles over a key that it does not know, so a second try leaves those out.
fn parse(json: &str) -> Result<Tokenizer, LoadError> {
    let invalid = |error| LoadError::invalid(TOKENIZER, error);
    Tokenizer::from_bytes(json).or_else(|_| {
        let mut sections: Map<String, Value> =
            serde_json::from_str(json).map_err(|error| invalid(error.into()))?;
        if let Some(version) = sections.get("version").filter(|&it| it != TOKENIZER_VERSION) {
            return Err(LoadError::UnsupportedVersion(version.to_string()));
        }
        sections.retain(|key, _| SECTIONS.contains(&key.as_str()));
        Tokenizer::from_bytes(Value::Object(sections).to_string()).map_err(invalid)
    })
}

/// Mistral's and Phi's folders name the same class, but transformers reads their files as they are.
fn is_llama_sentencepiece(files: &Files<'_>, encoder: &Tokenizer) -> bool {
    let class = files.config.get("tokenizer_class").and_then(Value::as_str);
    matches!(class, Some("LlamaTokenizer" | "LlamaTokenizerFast"))
        && files.model.model_type.as_deref().is_none_or(|it| it == "llama")
        && matches!(encoder.get_model(), ModelWrapper::BPE(model) if model.byte_fallback)
}

/// Older files put a space after every special token, which only `"legacy": true` asks for.
fn mark_spaces_as_llama(
    encoder: &mut Tokenizer,
    config: &Map<String, Value>,
) -> tokenizers::Result<()> {
    let flag = |key: &str| config.get(key).and_then(Value::as_bool);
    let scheme = match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(scheme != PrependScheme::Never), "stop": 0},
    ]});
    encoder.with_normalizer(None::<NormalizerWrapper>)?;
    encoder.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    encoder.with_decoder(Some(serde_json::from_value::<DecoderWrapper>(decoder)?));
    Ok(())
}

/// Adds the tokens that the config lists, or gives them its flags, and then those that it only names.
fn add_tokens(encoder: &mut Tokenizer, files: &Files<'_>) -> tokenizers::Result<()> {
    let listed = files.config.get("added_tokens_decoder").unwrap_or(&Value::Null);
    let listed: Option<BTreeMap<TokenId, Value>> = Option::deserialize(listed)?;
    let named = || files.special_tokens.values().chain(&files.unnamed_special_tokens);
    let mut tokens: Vec<_> =
        listed.iter().flatten().filter_map(|(_, it)| added_token(it)).collect();
    let known = encoder.get_added_vocabulary().get_vocab();
    for token in &mut tokens {
        token.special |= files.special_tokens.values().any(|name| *name == token.content);
    }
    for name in named().filter(|&name| !known.contains_key(name)) {
        if tokens.iter().all(|token| token.content != *name) {
            tokens.push(AddedToken::from(name, true));
        }
    }
    // A new token takes the next id. If the model has no such id, its text is better left as text.
    let mut size = encoder.get_vocab_size(true);
    tokens.retain(|token| {
        let is_new = encoder.token_to_id(&token.content).is_none();
        size += usize::from(is_new);
        !is_new || files.model.vocab_size.is_none_or(|limit| size <= limit)
    });
    encoder.add_tokens(tokens).map(drop)
}

fn added_token(entry: &Value) -> Option<AddedToken> {
    let flag = |key: &str| entry[key].as_bool();
    let special = flag("special").unwrap_or(false);
    Some(AddedToken {
        content: token_text(entry)?.to_owned(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}
