//! Flags that change what a model's files say. Each of them changes the fingerprint too.

use std::fs;
use std::time::SystemTime;

use anyhow::{Result, bail};
use baton_model::Overrides;
use baton_text::{
    COMPACT_JSON_FILE, CUSTOM_TEMPLATE_FILE, Chat, ChatError, Message, REASONING_FORMAT_FILE,
    ReasoningFormat, TOOL_FORMAT_FILE, TRUST_FILE, Tokenizer, ToolFormat, VARIABLES_FILE,
};
use baton_worker::ModelCard;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

use crate::pooling::PoolingArgs;
use crate::reports::ReportArgs;
use crate::structured::StructuredOutputsConfig;

type Object = Map<String, Value>;

/// The keys of `generation_config.json` that are defaults for sampling.
const SAMPLING_KEYS: [&str; 6] =
    ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"];

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Changing the model")]
pub struct OverrideArgs {
    /// A JSON object whose keys replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Option<Object>,

    /// Where the defaults for sampling come from
    #[arg(long, default_value = "auto", value_name = "SOURCE")]
    generation_config: GenerationConfig,

    /// A JSON object of defaults for sampling, such as {"temperature": 0.6}
    #[arg(long, value_name = "JSON", value_parser = sampling_defaults)]
    override_generation_config: Option<Object>,

    /// A Jinja or JSON file, or a template itself, to use in place of the model's
    #[arg(long, value_name = "FILE", value_parser = template)]
    chat_template: Option<String>,

    /// A JSON object of template variables, such as {"enable_thinking": false}; a request's own go first
    #[arg(long, value_name = "JSON", value_parser = object_text)]
    default_chat_template_kwargs: Option<String>,

    /// How the model writes tool calls, by vLLM's name [default: detected from the template]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<ToolFormat>,

    /// How the model marks its reasoning, by vLLM's name [default: detected from the template]
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<ReasoningFormat>,

    /// A JSON object; {"disable_any_whitespace": true} makes constrained JSON compact
    #[arg(long, value_name = "JSON")]
    structured_outputs_config: Option<StructuredOutputsConfig>,

    /// Let message text that spells a special token become that token, so callers can forge turns
    #[arg(long)]
    trust_special_tokens: bool,

    #[command(flatten)]
    pub reports: ReportArgs,

    #[command(flatten)]
    pooling: PoolingArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum GenerationConfig {
    /// The model's generation_config.json
    Auto,
    /// Neutral defaults, with a temperature of 1
    Vllm,
}

impl OverrideArgs {
    pub fn of_files(&self) -> Overrides {
        let mut generation = Object::new();
        if self.generation_config == GenerationConfig::Vllm {
            generation.extend(SAMPLING_KEYS.map(|key| (key.into(), Value::Null)));
        }
        let asked = self.override_generation_config.clone().unwrap_or_default();
        // A file's `"do_sample": false` would hide the temperature.
        if asked.contains_key("temperature") {
            generation.insert("do_sample".into(), Value::Null);
        }
        generation.extend(asked);
        let config = self.hf_overrides.clone().unwrap_or_default();
        let chat_template = self.chat_template.clone();
        Overrides {
            config,
            generation,
            chat_template,
            context_limit: None,
            pooling: self.pooling.overrides(),
        }
    }

    /// The settings for chats, as text files for the gateway.
    pub fn setting_files(&self) -> impl Iterator<Item = (&'static str, String)> {
        let tools = self.tool_call_parser.map(|it| (TOOL_FORMAT_FILE, it.to_string()));
        let structured = self.structured_outputs_config.clone().unwrap_or_default();
        let compact = structured.disable_any_whitespace.then(|| (COMPACT_JSON_FILE, String::new()));
        let reasoning = self.reasoning_parser.or(structured.reasoning_parser);
        let reasoning = reasoning.map(|it| (REASONING_FORMAT_FILE, it.to_string()));
        let trust = self.trust_special_tokens.then(|| (TRUST_FILE, String::new()));
        let variables = self.default_chat_template_kwargs.clone().map(|it| (VARIABLES_FILE, it));
        // Only a template of Harmony's would otherwise be passed over.
        let format = self.chat_template.as_deref().and_then(ToolFormat::detect);
        let template =
            (format == Some(ToolFormat::Harmony)).then(|| (CUSTOM_TEMPLATE_FILE, String::new()));
        tools
            .into_iter()
            .chain(reasoning)
            .chain(trust)
            .chain(variables)
            .chain(template)
            .chain(compact)
    }

    /// The model's fingerprint with those settings in it, since gateways keep text files by that.
    pub fn fingerprint(&self, of_model: [u8; 32]) -> String {
        let add = |hash: blake3::Hash, (file, name)| {
            blake3::keyed_hash(hash.as_bytes(), format!("{file}={name}").as_bytes())
        };
        self.setting_files().chain(self.reports.changed()).fold(of_model.into(), add).to_string()
    }

    /// A model's own broken template fails only chats, but one that was asked for fails the start.
    pub fn check_template(&self, card: &ModelCard) -> Result<()> {
        if self.chat_template.is_none() {
            return Ok(());
        }
        let tokenizer = Tokenizer::from_files(|name| card.text_files.get(name).map(Vec::as_slice))?;
        let chat = Chat::new(vec![Message::new("user", "Hello")]);
        match tokenizer.render_chat(&chat, SystemTime::now()) {
            Err(ChatError::BrokenTemplate(why)) => bail!("--chat-template does not compile: {why}"),
            _ => Ok(()),
        }
    }
}

fn object(json: &str) -> Result<Object, String> {
    serde_json::from_str(json)
        .map_err(|error| format!("expected a JSON object, quoted for the shell ({error})"))
}

/// Kept as it was written, so that a long integer loses no digit.
fn object_text(json: &str) -> Result<String, String> {
    object(json).map(|_| json.to_owned())
}

fn sampling_defaults(json: &str) -> Result<Object, String> {
    let object = object(json)?;
    match object
        .iter()
        .find(|(key, value)| !SAMPLING_KEYS.contains(&key.as_str()) && !value.is_null())
    {
        Some((key, _)) => Err(format!(
            "{key} has no default here; set {}, or remove a key with null",
            SAMPLING_KEYS.join(", ")
        )),
        None => Ok(object),
    }
}

/// As in vLLM, what names no file and looks like Jinja is the template.
fn template(value: &str) -> Result<String, String> {
    let bytes = match fs::read(value) {
        Ok(bytes) => bytes,
        Err(_) if value.contains(['{', '}', '\n']) => value.into(),
        Err(error) => return Err(format!("cannot read that file: {error}")),
    };
    let (source, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    match serde_json::from_str::<Value>(&source) {
        _ if is_malformed => Err("the file is not UTF-8; save it as that".into()),
        _ if source.trim().is_empty() => Err("the file is empty".into()),
        Ok(json) if json["chat_template"].is_null() => Err("the JSON has no chat_template".into()),
        Err(error) if value.ends_with(".json") => Err(format!("the file is not JSON: {error}")),
        _ => Ok(source.into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use crate::cli::tests::serve;

    #[test]
    fn each_setting_for_chats_and_trainers_gives_another_fingerprint() {
        let fingerprint = |flags| serve(flags).unwrap().model.overrides.fingerprint([0xab; 32]);
        assert_eq!(fingerprint(""), "ab".repeat(32));
        let flags = [
            "",
            "--trust-special-tokens",
            "--logprobs-mode processed_logprobs",
            "--logprobs-mode raw_logits",
            "--enable-return-routed-experts",
            r#"--default-chat-template-kwargs {"a":1}"#,
            r#"--structured-outputs-config {"disable_any_whitespace":true}"#,
            "--tool-call-parser hermes",
            "--tool-call-parser mistral",
            "--reasoning-parser mistral",
            "--tool-call-parser mistral --reasoning-parser mistral",
        ];
        assert_eq!(HashSet::from(flags.map(fingerprint)).len(), flags.len());
    }
}
