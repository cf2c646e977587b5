//! Reads the settings that a Hugging Face folder spreads over its tokenizer files.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::template::built_in;
use crate::{ReasoningFormat, ToolFormat, Variables};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_VERSION: &str = "1.0";
const MODEL_CONFIG: &str = "config.json";
pub(crate) const CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TEMPLATE_JINJA: &str = "chat_template.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";
const TOOL_TEMPLATE_JINJA: &str = "additional_chat_templates/tool_use.jinja";

/// Not in a model's folder: names the [`ToolFormat`] to use in place of the template's.
pub const TOOL_FORMAT_FILE: &str = "tool_call_parser";
/// The same for the [`ReasoningFormat`].
pub const REASONING_FORMAT_FILE: &str = "reasoning_parser";
/// Likewise. If it is there, a chat's text that spells a control token becomes that token.
pub const TRUST_FILE: &str = "trust_special_tokens";
/// Likewise. If it is there, the chat template is the operator's, and is used even for gpt-oss.
pub const CUSTOM_TEMPLATE_FILE: &str = "custom_chat_template";
/// Likewise. A JSON object of the variables that a template gets unless a chat sets them.
pub const VARIABLES_FILE: &str = "default_chat_template_kwargs";
/// Likewise. If it is there, an answer that is constrained to JSON has no whitespace between tokens.
pub const COMPACT_JSON_FILE: &str = "disable_any_whitespace";

/// The name of a template that was given none.
pub(crate) const DEFAULT_TEMPLATE: &str = "default";
/// Preferred over the default template when the conversation has tools.
pub(crate) const TOOL_TEMPLATE: &str = "tool_use";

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
        "{TOKENIZER} has format version {0}, and only {TOKENIZER_VERSION} is supported; use \
         the file of the original model, or one saved by a tokenizers release before 1.0"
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
    pub config: Map<String, Value>,
    pub model: ModelConfig,
    /// The text of `bos_token`, `eos_token` and their like, by that name.
    pub special_tokens: BTreeMap<String, String>,
    pub unnamed_special_tokens: Vec<String>,
    /// The source of each chat template, by its name.
    pub templates: BTreeMap<String, String>,
    pub has_custom_template: bool,
    pub default_variables: Variables,
    pub tool_format: Option<ToolFormat>,
    /// Whether the operator named it.
    pub is_tool_format_set: bool,
    pub reasoning_format: Option<ReasoningFormat>,
    pub trusts_special_tokens: bool,
    pub wants_compact_json: bool,
}

/// What the model's own config says about its tokenizer.
pub(crate) struct ModelConfig {
    pub model_type: Option<String>,
    pub vocab_size: Option<usize>,
}

impl ModelConfig {
    fn read(config: &Value) -> Self {
        let vocab_size = [&config["text_config"], config].map(|it| it["vocab_size"].as_u64());
        Self {
            model_type: config["model_type"].as_str().map(str::to_owned),
            vocab_size: vocab_size.into_iter().flatten().next().map(|it| it as usize),
        }
    }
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
        let unnamed_special_tokens =
            [stronger, weaker].map(unnamed_tokens_in).into_iter().find(|it| !it.is_empty());

        let mut templates = match text(TEMPLATE_JINJA)? {
            Some(source) => templates_in_file(source)?,
            None => templates_in(CONFIG, &config)?,
        };
        if templates.is_empty() {
            templates = templates_in(TEMPLATE_JSON, &object(TEMPLATE_JSON)?)?;
        }
        if let Some(source) = text(TOOL_TEMPLATE_JINJA)? {
            templates.insert(TOOL_TEMPLATE.to_owned(), source.to_owned());
        }

        let model = ModelConfig::read(&object(MODEL_CONFIG)?.into());
        if templates.is_empty() && model.model_type.as_deref() == Some("deepseek_v32") {
            templates.insert(DEFAULT_TEMPLATE.to_owned(), built_in::DEEPSEEK_V32.to_owned());
        }

        let tokenizer = text(TOKENIZER)?.ok_or(LoadError::NoTokenizer)?;
        let sources = || templates.values().map(String::as_str);
        let tool_format = setting(TOOL_FORMAT_FILE, text(TOOL_FORMAT_FILE)?)?
            .or_else(|| sources().find_map(ToolFormat::detect));
        let reasoning_format = setting(REASONING_FORMAT_FILE, text(REASONING_FORMAT_FILE)?)?
            .or_else(|| sources().find_map(ReasoningFormat::detect));
        Ok(Self {
            tokenizer,
            model,
            special_tokens,
            unnamed_special_tokens: unnamed_special_tokens.unwrap_or_default(),
            config,
            templates,
            has_custom_template: contents(CUSTOM_TEMPLATE_FILE).is_some(),
            default_variables: setting(VARIABLES_FILE, text(VARIABLES_FILE)?)?.unwrap_or_default(),
            tool_format,
            is_tool_format_set: contents(TOOL_FORMAT_FILE).is_some(),
            reasoning_format,
            trusts_special_tokens: contents(TRUST_FILE).is_some(),
            wants_compact_json: contents(COMPACT_JSON_FILE).is_some(),
        })
    }
}

fn setting<T: FromStr<Err: ToString>>(
    file: &'static str,
    text: Option<&str>,
) -> Result<Option<T>, LoadError> {
    text.map(str::parse).transpose().map_err(|error| LoadError::invalid(file, error))
}

fn text_of<'a>(file: &'static str, bytes: &'a [u8]) -> Result<&'a str, LoadError> {
    let text = str::from_utf8(bytes).map_err(|error| LoadError::invalid(file, error))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// A special token is stored as its text, or as an object that holds the text under `content`.
pub(crate) fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

fn special_tokens_in(object: &Map<String, Value>) -> impl Iterator<Item = (String, String)> {
    let extra = object.get("extra_special_tokens").and_then(Value::as_object);
    let tokens = object.iter().filter(|(key, _)| key.ends_with("_token"));
    (tokens.chain(extra.into_iter().flatten()))
        .filter_map(|(key, token)| Some((key.clone(), token_text(token)?.to_owned())))
}

fn unnamed_tokens_in(object: &Map<String, Value>) -> Vec<String> {
    let keys = ["extra_special_tokens", "additional_special_tokens"];
    let list = keys.iter().find_map(|&key| object.get(key)?.as_array());
    list.into_iter().flatten().filter_map(token_text).map(str::to_owned).collect()
}

/// A file that is given as a template may be a JSON config that has one.
fn templates_in_file(source: &str) -> Result<BTreeMap<String, String>, LoadError> {
    match serde_json::from_str(source) {
        Ok(object) => templates_in(TEMPLATE_JINJA, &object),
        Err(_) => Ok(BTreeMap::from([(DEFAULT_TEMPLATE.to_owned(), source.to_owned())])),
    }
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
