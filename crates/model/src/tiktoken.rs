//! Makes a `tokenizer.json` of Kimi's `tiktoken.model`, whose other settings are in a Python file.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};

use crate::{ModelError, Result, config::Fields, files};

/// The class in Kimi's folders. Other models' `tiktoken` files go with other patterns.
const CLASS: &str = "TikTokenTokenizer";
/// This many ids after the ranks are special tokens, whether or not the config names them.
const RESERVED_TOKENS: usize = 256;
/// Far above any real token. Finding a token's merges takes the square of its length.
const TOKEN_BYTES_MAX: usize = 1024;

/// Cuts text into the words that are merged on their own.
const WORD_PATTERN: [&str; 8] = [
    r"[\p{Han}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
];

/// `None` if the folder has no such tokenizer. `config` is the text of its `tokenizer_config.json`.
pub(crate) fn convert(folder: &Path, config: Option<&str>) -> Result<Option<String>> {
    let path = folder.join(files::TIKTOKEN);
    let (Some(config), Some(ranks)) = (config, files::read_optional(&path)?) else {
        return Ok(None);
    };
    let config = Fields::parse(&folder.join(files::TOKENIZER_CONFIG), config)?;
    if config.get::<String>("tokenizer_class")?.as_deref() != Some(CLASS) {
        return Ok(None);
    }
    let tokens = read_tokens(&ranks).map_err(|problem| {
        ModelError::invalid(&path, format!("{problem}; download the file again"))
    })?;

    let named: BTreeMap<usize, Value> = config.get("added_tokens_decoder")?.unwrap_or_default();
    let added = (tokens.len()..tokens.len() + RESERVED_TOKENS).map(|id| {
        let own = named.get(&id).unwrap_or(&Value::Null);
        let unnamed = format!("<|reserved_token_{id}|>");
        json!({
            "id": id, "content": own["content"].as_str().unwrap_or(&unnamed),
            "special": own["special"].as_bool().unwrap_or(true),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let letters = byte_letters();
    let spell = |bytes: &[u8]| -> String { bytes.iter().map(|&x| letters[x as usize]).collect() };
    let vocab: Map<_, _> = tokens.iter().zip(0..).map(|(x, id)| (spell(x), id.into())).collect();
    let merges: Vec<_> = merges(&tokens).into_iter().map(|pair| pair.map(spell)).collect();
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let words = json!({
        "type": "Split", "pattern": {"Regex": WORD_PATTERN.join("|")}, "behavior": "Isolated",
        "invert": false,
    });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocab, "merges": merges},
        "decoder": byte_level,
    });
    Ok(Some(tokenizer.to_string()))
}

/// Each line has a token in base64, and its rank, which is its id.
fn read_tokens(ranks: &str) -> std::result::Result<Vec<Vec<u8>>, String> {
    let read = |(rank, line): (usize, &str)| {
        let (token, stated) = line.trim().split_once(' ')?;
        let token = BASE64_STANDARD.decode(token).ok()?;
        (stated.parse() == Ok(rank) && token.len() <= TOKEN_BYTES_MAX).then_some(token)
    };
    let lines = ranks.lines().filter(|line| !line.trim().is_empty()).enumerate();
    let tokens = lines.map(|x| read(x).ok_or_else(|| format!("the token {} is damaged", x.0)));
    let tokens = tokens.collect::<std::result::Result<Vec<_>, _>>()?;
    if tokens.iter().filter(|token| token.len() == 1).count() != 256 {
        return Err("some bytes have no token".into());
    }
    Ok(tokens)
}

/// `tiktoken` joins any two neighbours that together are a token, the lowest such token first.
fn merges(tokens: &[Vec<u8>]) -> Vec<[&[u8]; 2]> {
    let ranks: HashMap<_, _> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    let mut merges = Vec::new();
    for token in tokens {
        let first = merges.len();
        let splits = (1..token.len()).map(|at| [&token[..at], &token[at..]]);
        merges.extend(splits.filter(|pair| pair.iter().all(|part| ranks.contains_key(part))));
        merges[first..].sort_by_key(|pair| pair.map(|part| ranks[part]));
    }
    merges
}

/// The character that stands for each byte in a byte-level vocabulary.
fn byte_letters() -> Vec<char> {
    let mut spare = '\u{100}'..;
    let letter = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => spare.next().expect("there are more characters"),
    };
    (0..=u8::MAX).map(letter).collect()
}
