//! The recorded behaviour of transformers, and tokenizers built from its files.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use baton_text::{Chat, ChatError, LoadError, Message, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// Every recorded tokenizer has these, and adds BOS to a plain prompt.
pub const BOS: u32 = 1;
pub const EOS: u32 = 2;

pub static REFERENCE: LazyLock<Reference> =
    LazyLock::new(|| serde_json::from_str(include_str!("../reference.json")).unwrap());

#[derive(Deserialize)]
pub struct Reference {
    pub tokenizers: BTreeMap<String, RecordedTokenizer>,
    pub folders: Vec<RecordedFolder>,
    pub messages: Vec<RecordedMessage>,
    pub variables: Map<String, Value>,
    pub templates: BTreeMap<String, RecordedTemplate>,
}

#[derive(Deserialize)]
pub struct RecordedTokenizer {
    pub file: Value,
    pub texts: Vec<RecordedText>,
}

/// A recorded tokenizer with more files.
#[derive(Deserialize)]
pub struct RecordedFolder {
    pub kind: String,
    pub files: Map<String, Value>,
    pub texts: Vec<RecordedText>,
}

#[derive(Deserialize)]
pub struct RecordedText {
    pub text: String,
    pub ids: Vec<u32>,
    pub decoded: String,
    /// Decoded without special tokens.
    pub plain: String,
}

#[derive(Deserialize)]
pub struct RecordedMessage {
    pub role: String,
    pub content: String,
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct RecordedTemplate {
    pub source: String,
    pub prompt: String,
}

/// The recorded tokenizer of this `kind` with more `files`, which may replace its own.
pub fn load(kind: &str, files: &[(&str, String)]) -> Result<Tokenizer, LoadError> {
    let own = [("tokenizer.json", REFERENCE.tokenizers[kind].file.to_string())];
    Tokenizer::from_files(|name| {
        files.iter().chain(&own).find(|file| file.0 == name).map(|file| file.1.as_bytes())
    })
}

pub fn with_template(kind: &str, template: impl Into<Value>) -> Tokenizer {
    let config = json!({
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": template.into(),
    });
    load(kind, &[("tokenizer_config.json", config.to_string())]).unwrap()
}

pub fn one_turn() -> Chat {
    Chat::new(vec![Message::new("user", "the")])
}

pub fn render_one_turn(tokenizer: &Tokenizer) -> Result<String, ChatError> {
    tokenizer.render_chat(&one_turn(), SystemTime::UNIX_EPOCH)
}
