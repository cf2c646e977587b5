//! The items that a response's input and output consist of. The store holds them as they are sent,
//! so a change to these types has to leave the earlier JSON readable.

use baton_gateway::Error;
use baton_proto::inbound::aside;
use baton_sessions::ResponseId;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub id: String,
    pub status: Status,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    /// Only for a whole response.
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Kind {
    Message {
        role: Role,
        content: Vec<Content>,
    },
    Reasoning {
        summary: Vec<Content>,
        content: Vec<Content>,
    },
    FunctionCall {
        #[serde(flatten)]
        call: Call,
        arguments: String,
    },
    CustomToolCall {
        #[serde(flatten)]
        call: Call,
        input: String,
    },
    FunctionCallOutput {
        call_id: String,
        output: CallOutput,
    },
    CustomToolCallOutput {
        call_id: String,
        output: CallOutput,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub call_id: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum CallOutput {
    Text(String),
    /// Only if there is an image among them.
    Parts(Vec<Content>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Content {
    r#type: ContentType,
    /// An image has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_url: Option<String>,
    /// Clients require it in an `input_image`. The model's processor decides, so it is always "auto".
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// Clients require the list in an `output_text`.
    #[serde(skip_serializing_if = "Option::is_none")]
    annotations: Option<[(); 0]>,
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub logprobs: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContentType {
    #[serde(rename = "input_text")]
    Input,
    #[serde(rename = "output_text")]
    Output,
    #[serde(rename = "reasoning_text")]
    Reasoning,
    #[serde(rename = "summary_text")]
    Summary,
    #[serde(rename = "input_image")]
    Image,
}

impl Content {
    pub fn new(r#type: ContentType, text: String) -> Self {
        let annotations = (r#type == ContentType::Output).then_some([]);
        Self {
            r#type,
            text: Some(text),
            image_url: None,
            detail: None,
            annotations,
            logprobs: None,
        }
    }

    pub fn image(url: String) -> Self {
        let (image_url, detail) = (Some(url), Some("auto".into()));
        Self { text: None, image_url, detail, ..Self::new(ContentType::Image, String::new()) }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
        }
    }
}

impl Kind {
    /// The id of this as the item at `index` of a response's output. It leads back to the response.
    pub fn output_id(&self, response: ResponseId, index: usize) -> String {
        format!("{}_{response}_{index}", self.id_prefix())
    }

    pub fn input_id(&self, response: ResponseId, index: usize) -> String {
        format!("{}_{response}_in{index}", self.id_prefix())
    }

    fn id_prefix(&self) -> &'static str {
        match self {
            Self::Message { .. } => "msg",
            Self::Reasoning { .. } => "rs",
            Self::FunctionCall { .. } => "fc",
            Self::CustomToolCall { .. } => "ctc",
            Self::FunctionCallOutput { .. } => "fco",
            Self::CustomToolCallOutput { .. } => "ctco",
        }
    }
}

/// The response that gave an item this id.
pub fn response_of(item_id: &str) -> Option<ResponseId> {
    ResponseId::parse(item_id.split('_').nth(1)?)
}

/// One item on each line, so that the lists of several responses can be joined. Log-probabilities
/// are left out: they would dwarf the history that later requests read.
pub fn encode(items: &[Item]) -> Vec<u8> {
    let mut lines = Vec::new();
    for item in items {
        let mut item = item.clone();
        if let Kind::Message { content, .. } = &mut item.kind {
            content.iter_mut().for_each(|part| part.logprobs = None);
        }
        serde_json::to_writer(&mut lines, &item).expect("an item's keys are strings");
        lines.push(b'\n');
    }
    lines
}

pub fn decode(lines: &[u8]) -> Result<Vec<Item>, Error> {
    let items = serde_json::Deserializer::from_slice(lines).into_iter();
    aside(lines.len(), || items.collect::<Result<_, _>>())
        .map_err(|error| Error::Internal(format!("a stored response is damaged: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the store's format 3 has them. These lines never change.
    const STORED: &str = r#"{"id":"1","status":"completed","type":"message","role":"developer","content":[{"type":"input_text","text":"a\nb"}]}
{"id":"2","status":"completed","type":"reasoning","summary":[{"type":"summary_text","text":"c"}],"content":[{"type":"reasoning_text","text":"d"}]}
{"id":"3","status":"completed","type":"function_call","call_id":"e","name":"f","arguments":"{}"}
{"id":"4","status":"completed","type":"custom_tool_call","call_id":"g","name":"h","namespace":"i","input":"j"}
{"id":"5","status":"completed","type":"function_call_output","call_id":"e","output":"k"}
{"id":"6","status":"completed","type":"custom_tool_call_output","call_id":"g","output":"l"}
{"id":"7","status":"incomplete","type":"message","role":"assistant","content":[{"type":"output_text","text":"m","annotations":[]}]}
"#;

    /// Likewise for format 4.
    const WITH_IMAGES: &str = r#"{"id":"1","status":"completed","type":"message","role":"user","content":[{"type":"input_image","image_url":"data:,a","detail":"auto"},{"type":"input_text","text":"b"}]}
{"id":"2","status":"completed","type":"function_call_output","call_id":"c","output":[{"type":"input_image","image_url":"data:,d","detail":"auto"}]}
"#;

    #[test]
    fn stored_items_are_read_whole() {
        for stored in [STORED, WITH_IMAGES] {
            assert_eq!(str::from_utf8(&encode(&decode(stored.as_bytes()).unwrap())), Ok(stored));
        }
    }
}
