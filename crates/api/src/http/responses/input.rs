//! Reads a request's `input`, in all the forms that clients write it.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::items::{Call, CallOutput, Content, ContentType, Kind, Role};
use crate::http::content::{self, Block, WireContent};
use crate::openai::error::{ApiError, required};
use crate::openai::fields::Fields;

pub enum Input {
    Item {
        id: Option<String>,
        kind: Kind,
    },
    /// The id of an item in the output of a stored response.
    Reference(String),
}

impl Input {
    pub fn reference(&self) -> Option<&str> {
        if let Self::Reference(id) = self { Some(id) } else { None }
    }
}

pub fn read(fields: &Fields) -> Result<Vec<Input>, ApiError> {
    if fields.json("input").starts_with('"') {
        let content = vec![Content::new(ContentType::Input, fields.required("input")?)];
        return Ok(vec![Input::Item {
            id: None,
            kind: Kind::Message { role: Role::User, content },
        }]);
    }
    if fields.optional::<Vec<IgnoredAny>>("input").is_err() {
        return Err(ApiError::invalid("input", "input must be a string or a list of items"));
    }
    let items = fields.or_default::<Vec<WireItem>>("input")?.into_iter().enumerate();
    items.map(|(index, item)| item.convert(&format!("input[{index}]"))).collect()
}

/// Has the fields of every type of item, so that an error can name the one at fault.
#[derive(Deserialize)]
#[serde(expecting = "an item, such as a message with a role and content")]
struct WireItem {
    r#type: Option<String>,
    id: Option<String>,
    role: Option<Role>,
    content: Option<WireContent>,
    summary: Option<WireContent>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: Option<WireContent>,
}

impl WireItem {
    fn convert(self, param: &str) -> Result<Input, ApiError> {
        let call = |call_id, name, namespace| -> Result<Call, ApiError> {
            let (call_id, name) =
                (required(call_id, param, "call_id")?, required(name, param, "name")?);
            Ok(Call { call_id, name, namespace })
        };
        let output = |output: Option<WireContent>| -> Result<CallOutput, ApiError> {
            let blocks =
                required(output, param, "output")?.read(&format!("{param}.output"), true)?;
            Ok(match blocks.iter().all(|block| matches!(block, Block::Text(_))) {
                true => CallOutput::Text(content::join(blocks).0),
                false => CallOutput::Parts(parts(blocks, ContentType::Input)),
            })
        };
        let takes_images = self.role == Some(Role::User);
        let content = |field: &str, wire: Option<WireContent>, r#type| -> Result<_, ApiError> {
            let takes_images = takes_images && r#type == ContentType::Input;
            let blocks = wire.map(|it| it.read(&format!("{param}.{field}"), takes_images));
            Ok(parts(blocks.transpose()?.unwrap_or_default(), r#type))
        };
        let is_bare_id = self.id.is_some() && self.role.is_none() && self.content.is_none();
        let implied = if is_bare_id { "item_reference" } else { "message" };
        let kind = match self.r#type.as_deref().unwrap_or(implied) {
            "item_reference" => return required(self.id, param, "id").map(Input::Reference),
            "message" => {
                let role = required(self.role, param, "role")?;
                let texts = Some(required(self.content, param, "content")?);
                let r#type =
                    if role == Role::Assistant { ContentType::Output } else { ContentType::Input };
                Kind::Message { role, content: content("content", texts, r#type)? }
            }
            "reasoning" => Kind::Reasoning {
                summary: content("summary", self.summary, ContentType::Summary)?,
                content: content("content", self.content, ContentType::Reasoning)?,
            },
            "function_call" => Kind::FunctionCall {
                call: call(self.call_id, self.name, self.namespace)?,
                arguments: required(self.arguments, param, "arguments")?,
            },
            "custom_tool_call" => Kind::CustomToolCall {
                call: call(self.call_id, self.name, self.namespace)?,
                input: required(self.input, param, "input")?,
            },
            "function_call_output" => Kind::FunctionCallOutput {
                call_id: required(self.call_id, param, "call_id")?,
                output: output(self.output)?,
            },
            "custom_tool_call_output" => Kind::CustomToolCallOutput {
                call_id: required(self.call_id, param, "call_id")?,
                output: output(self.output)?,
            },
            other => {
                let param = format!("{param}.type");
                let message = format!(
                    "{param} is {other:?}, but only messages, reasoning, references, and the calls \
                     and outputs of function and custom tools are supported"
                );
                return Err(ApiError::unsupported(param, message));
            }
        };
        Ok(Input::Item { id: self.id, kind })
    }
}

/// `r#type` is that of the texts.
fn parts(blocks: Vec<Block>, r#type: ContentType) -> Vec<Content> {
    let part = |block| match block {
        Block::Text(text) => Content::new(r#type, text),
        Block::Image { url, .. } => Content::image(url),
    };
    blocks.into_iter().map(part).collect()
}
