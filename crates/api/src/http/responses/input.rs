//! Reads a request's `input`, in all the forms that clients write it.

use serde::Deserialize;

use super::items::{Call, Content, ContentType, Kind, Role};
use crate::http::error::ApiError;
use crate::http::fields::Fields;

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
    let items = fields.or_default::<Vec<WireItem>>("input")?.into_iter().enumerate();
    items.map(|(index, item)| item.convert(Place(index))).collect()
}

/// Has the fields of every type of item, so that an error can name the one at fault.
#[derive(Deserialize)]
#[serde(expecting = "an item, such as a message with a role and content")]
struct WireItem {
    r#type: Option<String>,
    id: Option<String>,
    role: Option<Role>,
    content: Option<Texts>,
    summary: Option<Texts>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<String>,
    input: Option<String>,
    output: Option<Texts>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a type")]
enum Texts {
    One(String),
    Parts(Vec<WirePart>),
}

#[derive(Deserialize)]
struct WirePart {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

/// An index in `input`.
#[derive(Clone, Copy)]
struct Place(usize);

impl WireItem {
    fn convert(self, at: Place) -> Result<Input, ApiError> {
        let call = |call_id, name, namespace| -> Result<Call, ApiError> {
            let (call_id, name) = (at.required("call_id", call_id)?, at.required("name", name)?);
            Ok(Call { call_id, name, namespace })
        };
        let output = |output| -> Result<String, ApiError> {
            Ok(at.texts("output", Some(at.required("output", output)?))?.join("\n"))
        };
        let content = |field, texts, r#type| -> Result<Vec<Content>, ApiError> {
            Ok(at.texts(field, texts)?.into_iter().map(|text| Content::new(r#type, text)).collect())
        };
        let is_bare_id = self.id.is_some() && self.role.is_none() && self.content.is_none();
        let implied = if is_bare_id { "item_reference" } else { "message" };
        let kind = match self.r#type.as_deref().unwrap_or(implied) {
            "item_reference" => return at.required("id", self.id).map(Input::Reference),
            "message" => {
                let role = at.required("role", self.role)?;
                let texts = Some(at.required("content", self.content)?);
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
                arguments: at.required("arguments", self.arguments)?,
            },
            "custom_tool_call" => Kind::CustomToolCall {
                call: call(self.call_id, self.name, self.namespace)?,
                input: at.required("input", self.input)?,
            },
            "function_call_output" => Kind::FunctionCallOutput {
                call_id: at.required("call_id", self.call_id)?,
                output: output(self.output)?,
            },
            "custom_tool_call_output" => Kind::CustomToolCallOutput {
                call_id: at.required("call_id", self.call_id)?,
                output: output(self.output)?,
            },
            other => {
                let param = at.param("type");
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

impl Place {
    fn param(self, field: &str) -> String {
        format!("input[{}].{field}", self.0)
    }

    fn required<T>(self, field: &str, value: Option<T>) -> Result<T, ApiError> {
        value.ok_or_else(|| {
            let param = self.param(field);
            ApiError::invalid(&param, format!("{param} is required"))
        })
    }

    fn texts(self, field: &str, texts: Option<Texts>) -> Result<Vec<String>, ApiError> {
        let parts = match texts {
            None => Vec::new(),
            Some(Texts::One(text)) => return Ok(vec![text]),
            Some(Texts::Parts(parts)) => parts,
        };
        let text = |(index, part): (usize, WirePart)| match part.r#type.as_str() {
            "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
                self.required(&format!("{field}[{index}].text"), part.text)
            }
            "refusal" => self.required(&format!("{field}[{index}].refusal"), part.refusal),
            kind => {
                let param = self.param(&format!("{field}[{index}]"));
                let message = format!("{param} has the type {kind:?}, but only text is supported");
                Err(ApiError::unsupported(param, message))
            }
        };
        parts.into_iter().enumerate().map(text).collect()
    }
}
