//! Reads the settings that a Hugging Face folder spreads over its tokenizer files.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{ReasoningFormat, ToolFormat, UnknownFormat};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE_JINJA: &str = "chat_template.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";

/// The files of a model folder that [`Tokenizer`](crate::Tokenizer) reads. Only the first is needed.
pub const FILE_NAMES: [&str; 5] =
    [TOKENIZER, CONFIG, SPECIAL_TOKENS, TEMPLATE_JINJA, TEMPLATE_JSON];

/// Not in a model's folder: names the [`ToolFormat`] to use in place of the template's.
pub const TOOL_FORMAT_FILE: &str = "tool_call_parser";
/// The same for the [`ReasoningFormat`].
pub const REASONING_FORMAT_FILE: &str = "reasoning_parser";

const TOKENIZER_VERSION: &str = "1.0";
const TOKENIZER_SECTIONS: [&str; 9] = [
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

/// The name of a template that was given none.
pub(crate) const DEFAULT_TEMPLATE: &str = "default";

/// Why a model's tokenizer files cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(
        "the model has no {TOKENIZER}; load its tokenizer with transformers and call \
         save_pretrained to write one"
    )]
    NoTokenizer,
    #[error("{file} cannot be read: {reason}; repair the file or download it again")]
    Invalid { file: &'static str, reason: String },
    #[error("{TOKENIZER} uses the decoder {0}, which is not supported")]
    UnsupportedDecoder(&'static str),
    #[error(
        "{TOKENIZER} has format version {0}, and only {TOKENIZER_VERSION} is supported; use the file \
         of the original model, or one saved by a tokenizers release before 1.0"
    )]
    UnsupportedVersion(String),
}

impl LoadError {
    pub(crate) fn invalid(file: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { file, reason: reason.to_string() }
    }
}

/// The tokenizer files of one model, with each setting taken from the file that decides it.
pub(crate) struct Files<'a> {
    pub tokenizer: &'a str,
    /// The text of `bos_token`, `eos_token` and their like, by that name.
    pub special_tokens: BTreeMap<String, String>,
    /// The source of each chat template, by its name.
    pub templates: BTreeMap<String, String>,
    pub tool_format: Option<ToolFormat>,
    pub reasoning_format: Option<ReasoningFormat>,
}

impl<'a> Files<'a> {
    pub fn read(contents: impl Fn(&str) -> Option<&'a [u8]>) -> Result<Self, LoadError> {
        let text = |file| contents(file).map(|bytes| text_of(file, bytes)).transpose();
        let object = |file| match text(file)? {
            Some(json) => serde_json::from_str::<Map<String, Value>>(json)
                .map_err(|error| LoadError::invalid(file, error)),
            None => Ok(Map::new()),
        };
        let config = object(CONFIG)?;

        // As in transformers, the separate map is a legacy that yields to a config which lists its
        // added tokens, and overrides one that does not.
        let legacy = object(SPECIAL_TOKENS)?;
        let [weaker, stronger] = if config.contains_key("added_tokens_decoder") {
            [&legacy, &config]
        } else {
            [&config, &legacy]
        };
        let special_tokens = special_tokens_in(weaker).chain(special_tokens_in(stronger)).collect();

        let mut templates = match text(TEMPLATE_JINJA)? {
            Some(source) => BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), source.to_owned())]),
            None => templates_in(CONFIG, &config)?,
        };
        if templates.is_empty() {
            templates = templates_in(TEMPLATE_JSON, &object(TEMPLATE_JSON)?)?;
        }

        let tokenizer = text(TOKENIZER)?.ok_or(LoadError::NoTokenizer)?;
        let sources = || templates.values().map(String::as_str);
        let tool_format = named_format(TOOL_FORMAT_FILE, text(TOOL_FORMAT_FILE)?)?
            .or_else(|| sources().find_map(ToolFormat::detect));
        let reasoning_format = named_format(REASONING_FORMAT_FILE, text(REASONING_FORMAT_FILE)?)?
            .or_else(|| sources().find_map(ReasoningFormat::detect));
        Ok(Self { tokenizer, special_tokens, templates, tool_format, reasoning_format })
    }

    /// The library stumbles over a key that it does not know, so a second try leaves those out.
    pub fn encoder(&self) -> Result<tokenizers::Tokenizer, LoadError> {
        let invalid = |error| LoadError::invalid(TOKENIZER, error);
        tokenizers::Tokenizer::from_bytes(self.tokenizer).or_else(|_| {
            let mut sections: Map<String, Value> =
                serde_json::from_str(self.tokenizer).map_err(|error| invalid(error.into()))?;
            if let Some(version) = sections.get("version").filter(|&x| x != TOKENIZER_VERSION) {
                return Err(LoadError::UnsupportedVersion(version.to_string()));
            }
            sections.retain(|key, _| TOKENIZER_SECTIONS.contains(&key.as_str()));
            tokenizers::Tokenizer::from_bytes(Value::Object(sections).to_string()).map_err(invalid)
        })
    }
}

fn named_format<F: FromStr<Err = UnknownFormat>>(
    file: &'static str,
    name: Option<&str>,
) -> Result<Option<F>, LoadError> {
    name.map(str::parse).transpose().map_err(|error| LoadError::invalid(file, error))
}

fn text_of<'a>(file: &'static str, bytes: &'a [u8]) -> Result<&'a str, LoadError> {
    let text = str::from_utf8(bytes).map_err(|error| LoadError::invalid(file, error))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// A special token is stored as its text, or as an object that holds the text under `content`.
fn special_tokens_in(object: &Map<String, Value>) -> impl Iterator<Item = (String, String)> {
    object.iter().filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, token)| {
        let text = token.get("content").unwrap_or(token).as_str()?;
        Some((key.clone(), text.to_owned()))
    })
}

fn templates_in(
    file: &'static str,
    object: &Map<String, Value>,
) -> Result<BTreeMap<String, String>, LoadError> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }

    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "chat_template is neither a string nor a list of named templates"
    )]
    enum Stored {
        One(String),
        List(Vec<Named>),
        Map(BTreeMap<String, String>),
    }

    let stored = object.get("chat_template").unwrap_or(&Value::Null);
    Ok(match Option::deserialize(stored).map_err(|error| LoadError::invalid(file, error))? {
        None => BTreeMap::new(),
        Some(Stored::One(source)) => BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), source)]),
        Some(Stored::List(list)) => list.into_iter().map(|it| (it.name, it.template)).collect(),
        Some(Stored::Map(map)) => map,
    })
}
