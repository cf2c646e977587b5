//! OpenAI's `response_format` and vLLM's `structured_outputs`.

use baton_gateway::{Constraint, GenerateRequest};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::Fields;
use crate::json::Values;

const FORMAT: &str = "response_format";
const OUTPUTS: &str = "structured_outputs";

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
#[serde(expecting = "an object")]
pub struct NamedSchema {
    name: Option<String>,
    description: Option<String>,
    schema: Value,
    strict: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object")]
struct StructuredOutputs {
    /// A schema, or its text.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl NamedSchema {
    pub fn into_constraint(self) -> Constraint {
        match self.strict {
            Some(true) => Constraint::StrictJsonSchema(self.schema),
            _ => Constraint::JsonSchema(self.schema),
        }
    }

    pub fn into_description(self) -> baton_text::ResponseFormat {
        let Self { name, description, schema, .. } = self;
        baton_text::ResponseFormat { name, description, schema: Some(schema) }
    }
}

/// What a prompt may say about the answer's format.
pub fn description(fields: &Fields) -> Result<baton_text::ResponseFormat, ApiError> {
    Ok(match fields.optional(FORMAT)? {
        Some(ResponseFormat::JsonSchema { json_schema }) => json_schema.into_description(),
        _ => Default::default(),
    })
}

/// Binds `request` by the `format` that an API has in a field of its own, `param`.
pub fn add_format(
    request: &mut GenerateRequest,
    format: Option<Constraint>,
    param: &str,
) -> Result<(), ApiError> {
    let Some(other) = format.and_then(|it| request.constraint.replace(it)) else { return Ok(()) };
    let message = format!("the request has both {param} and a {}; keep one", other.name());
    Err(ApiError::invalid(param, message))
}

pub fn constraint(fields: &Fields) -> Result<Option<Constraint>, ApiError> {
    let format = fields.optional(FORMAT)?.and_then(|format| match format {
        ResponseFormat::Text => None,
        ResponseFormat::JsonObject => Some(Constraint::JsonObject),
        ResponseFormat::JsonSchema { json_schema } => Some(json_schema.into_constraint()),
    });
    let outputs: StructuredOutputs = fields.or_default(OUTPUTS)?;
    let is_set = |value: &Value| !matches!(value, Value::Null | Value::Bool(false));
    if let Some((name, _)) = outputs.others.iter().find(|(_, value)| is_set(value)) {
        let param = format!("{OUTPUTS}.{name}");
        let message = format!("{param} is not supported; use json, json_object, regex or choice");
        return Err(ApiError::unsupported(&param, message));
    }
    let asked = [
        format,
        outputs.json.map(schema).transpose()?,
        (outputs.json_object == Some(true)).then_some(Constraint::JsonObject),
        outputs.regex.map(Constraint::Regex),
        outputs.choice.map(Constraint::Choice),
    ];
    let mut asked = asked.into_iter().flatten();
    match (asked.next(), asked.next()) {
        (Some(one), Some(other)) => {
            let (one, other) = (one.name(), other.name());
            let message =
                format!("the request has both a {one} and a {other}; keep one constraint");
            Err(ApiError::invalid(OUTPUTS, message))
        }
        (only, _) => Ok(only),
    }
}

fn schema(value: Value) -> Result<Constraint, ApiError> {
    let Value::String(text) = value else { return Ok(Constraint::JsonSchema(value)) };
    Values::default().add(&text)?;
    serde_json::from_str(&text).map(Constraint::JsonSchema).map_err(|error| {
        let param = format!("{OUTPUTS}.json");
        ApiError::invalid(&param, format!("{param} is not valid JSON: {error}"))
    })
}
