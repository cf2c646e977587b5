//! A request's tools. Models know only functions, so a custom tool becomes a function of one
//! string, and a namespace becomes the start of its tools' names.

use std::collections::{HashMap, HashSet};

use baton_text::{Function, TOOL_NAME_BYTES_MAX, ToolChoice, Tools};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::openai::error::{ApiError, required};
use crate::openai::fields::Fields;

/// How the client knows each tool, by the name that the model knows.
pub type ToolNames = HashMap<String, ToolName>;

pub struct ToolName {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a tool with a type")]
struct WireTool {
    r#type: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Box<RawValue>>,
    strict: Option<bool>,
    format: Option<Format>,
    /// Those of a namespace.
    tools: Option<Vec<WireTool>>,
    external_web_access: Option<bool>,
}

/// What the input of a custom tool looks like.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a type")]
enum Format {
    Text,
    Grammar { syntax: Syntax, definition: String },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Syntax {
    Lark,
    Regex,
}

/// A tool as the model is offered it.
struct Offer {
    known_as: ToolName,
    name: String,
    description: Option<String>,
    parameters: Option<String>,
    strict: bool,
}

pub fn read(fields: &Fields) -> Result<(Tools, ToolNames), ApiError> {
    let mut offers = Vec::new();
    for (index, mut tool) in fields.or_default::<Vec<WireTool>>("tools")?.into_iter().enumerate() {
        let param = format!("tools[{index}]");
        match tool.r#type.as_str() {
            "namespace" => {
                let namespace = required(tool.name, &param, "name")?;
                for (index, mut member) in tool.tools.into_iter().flatten().enumerate() {
                    // The model reads the namespace's description once, with its first tool.
                    member.description = paragraphs(tool.description.take(), member.description);
                    offers
                        .push(member.offer(Some(&namespace), &format!("{param}.tools[{index}]"))?);
                }
            }
            // Codex always sends this. It may search only pages that the server has: there are none.
            "web_search" if tool.external_web_access == Some(false) => {}
            _ => offers.push(tool.offer(None, &param)?),
        }
    }
    let choice = choose(&fields.or_default("tool_choice")?, &mut offers)?;
    let is_parallel = fields.optional("parallel_tool_calls")?.unwrap_or(true);
    let functions = offers.iter().map(|offer| Function {
        name: &offer.name,
        description: offer.description.as_deref(),
        parameters: offer.parameters.as_deref(),
        strict: offer.strict,
    });
    let tools = Tools::from_functions(functions, choice, is_parallel)
        .map_err(|error| ApiError::invalid(error.field(), error))?;
    Ok((tools, offers.into_iter().map(|offer| (offer.name, offer.known_as)).collect()))
}

/// Drops the tools that a choice of `allowed_tools` leaves out.
fn choose(choice: &Value, offers: &mut Vec<Offer>) -> Result<ToolChoice, ApiError> {
    let is_list = choice["type"] == "allowed_tools";
    if is_list {
        let allowed = choice["tools"].as_array().into_iter().flatten().map(chosen_name);
        let allowed = allowed.collect::<Result<HashSet<_>, _>>()?;
        offers.retain(|offer| allowed.contains(&offer.name));
        if offers.len() < allowed.len() {
            return Err(ApiError::invalid(
                "tool_choice",
                "tool_choice allows a tool that is not among the tools",
            ));
        }
    }
    let mode = if is_list { &choice["mode"] } else { choice };
    match mode.as_str() {
        _ if mode.is_null() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ => chosen_name(mode).map(ToolChoice::Named),
    }
}

fn chosen_name(choice: &Value) -> Result<String, ApiError> {
    match (choice["type"].as_str(), choice["name"].as_str()) {
        (Some("function" | "custom"), Some(name)) => {
            Ok(qualified_name(choice["namespace"].as_str(), name))
        }
        _ => {
            let message = format!(
                r#"tool_choice must be "none", "auto", "required" or name function or custom tools, as in {{"type": "function", "name": ...}}, not {choice}"#
            );
            Err(ApiError::unsupported("tool_choice", message))
        }
    }
}

impl WireTool {
    fn offer(self, namespace: Option<&str>, param: &str) -> Result<Offer, ApiError> {
        let is_custom = match self.r#type.as_str() {
            "function" => false,
            "custom" => true,
            other => {
                let message = format!(
                    "{param} is the built-in tool {other:?}, which this server cannot run; remove it, \
                     or offer a function that the client runs"
                );
                return Err(ApiError::unsupported(format!("{param}.type"), message));
            }
        };
        let name = required(self.name, param, "name")?;
        let mut offer = Offer {
            name: qualified_name(namespace, &name),
            known_as: ToolName { name, namespace: namespace.map(str::to_owned), is_custom },
            description: self.description,
            parameters: self.parameters.map(|json| json.get().to_owned()),
            strict: self.strict == Some(true),
        };
        // Checked at once, since each name repeats that of its namespace.
        if offer.name.len() > TOOL_NAME_BYTES_MAX {
            let message = format!("the name of {param} has more than {TOOL_NAME_BYTES_MAX} bytes");
            return Err(ApiError::invalid(format!("{param}.name"), message));
        }
        if is_custom {
            let mut input = json!({"type": "string"});
            match self.format {
                Some(Format::Grammar { syntax: Syntax::Regex, definition }) => {
                    (input["pattern"], offer.strict) = (format!("^({definition})$").into(), true);
                }
                Some(Format::Grammar { syntax: Syntax::Lark, definition }) => {
                    let rule = format!("The input must follow this Lark grammar:\n{definition}");
                    offer.description = paragraphs(offer.description, Some(rule));
                }
                Some(Format::Text) | None => {}
            }
            let schema = json!({"type": "object", "properties": {"input": input},
                "required": ["input"], "additionalProperties": false});
            offer.parameters = Some(schema.to_string());
        }
        Ok(offer)
    }
}

fn paragraphs(first: Option<String>, second: Option<String>) -> Option<String> {
    first.into_iter().chain(second).reduce(|first, second| format!("{first}\n\n{second}"))
}

pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

/// A custom tool's input as the arguments of its function.
pub fn custom_arguments(input: &str) -> String {
    json!({"input": input}).to_string()
}

/// The reverse. Arguments that are cut off or have another shape are passed on as they are.
pub fn custom_input(arguments: String) -> String {
    #[derive(Deserialize)]
    struct Arguments {
        input: String,
    }

    serde_json::from_str::<Arguments>(&arguments).map_or(arguments, |parsed| parsed.input)
}
