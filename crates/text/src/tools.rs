//! The functions that a client offers the model, and the calls that it makes.

use std::collections::HashSet;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde_json::Value;

/// Tools in one request.
pub const TOOLS_MAX: usize = 512;
/// Length of a tool's name.
pub const TOOL_NAME_BYTES_MAX: usize = 256;

/// One call of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    /// What the message with its result refers to.
    pub id: String,
    pub name: String,
    /// A JSON object as the model wrote it, which may be cut off or malformed.
    pub arguments: String,
}

/// A tool, for fronts that do not have it in the form of OpenAI's chats.
#[derive(Clone, Copy, Debug, Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub description: Option<&'a str>,
    /// A JSON schema, as text.
    pub parameters: Option<&'a str>,
    /// Whether the arguments of every call must fit the schema.
    pub strict: bool,
}

impl Function<'_> {
    /// As JSON in OpenAI's form, which templates are written for.
    fn definition(self, index: usize) -> Result<String, ToolError> {
        let mut function = format!(r#""name":{}"#, Value::from(self.name));
        if let Some(description) = self.description {
            function += &format!(r#","description":{}"#, Value::from(description));
        }
        if let Some(parameters) = self.parameters {
            serde_json::from_str::<IgnoredAny>(parameters)
                .or(Err(ToolError::BadParameters(index)))?;
            function += &format!(r#","parameters":{parameters}"#);
        }
        if self.strict {
            function += r#","strict":true"#;
        }
        Ok(format!(r#"{{"type":"function","function":{{{function}}}}}"#))
    }
}

/// Whether the model may, must or must not call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model sees the tools, but all that it writes is text.
    None,
    #[default]
    Auto,
    Required,
    /// Exactly one call, of this tool.
    Named(String),
}

/// Why a request's tools are refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ToolError {
    #[error("there are {0} tools but the limit is {TOOLS_MAX}")]
    TooMany(usize),
    #[error("tools[{0}] must have the type \"function\"; no other kind of tool is supported")]
    NotAFunction(usize),
    #[error(
        "tools[{0}] needs a function name of at most {TOOL_NAME_BYTES_MAX} bytes, made of letters, \
         digits and _-.:/"
    )]
    BadName(usize),
    #[error("the parameters of tools[{0}] must be the JSON schema of an object")]
    BadParameters(usize),
    #[error("two tools are called {0:?}; rename one")]
    Duplicate(String),
    #[error("tool_choice names {0:?}, which is not among the tools")]
    UnknownChoice(String),
    #[error("tool_choice requires a call, but there are no tools")]
    NothingToCall,
}

impl ToolError {
    /// The field of the request that is at fault.
    pub fn field(&self) -> &'static str {
        match self {
            Self::UnknownChoice(_) | Self::NothingToCall => "tool_choice",
            _ => "tools",
        }
    }
}

/// The checked tools of one request. The default is none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tools {
    /// As the client wrote them, since templates print them key by key. The answers to a request
    /// share them.
    definitions: Arc<[Value]>,
    /// The JSON list that they were read from.
    source: Option<Arc<str>>,
    choice: ToolChoice,
    is_parallel: bool,
}

impl Tools {
    /// Each definition is `{"type": "function", "function": {"name", "description", "parameters"}}`.
    /// Unless `is_parallel`, an answer has at most one call.
    pub fn new(
        definitions: Vec<Value>,
        choice: ToolChoice,
        is_parallel: bool,
    ) -> Result<Self, ToolError> {
        if definitions.len() > TOOLS_MAX {
            return Err(ToolError::TooMany(definitions.len()));
        }
        let mut names = HashSet::new();
        for (index, definition) in definitions.iter().enumerate() {
            let name = check(index, definition)?;
            if !names.insert(name) {
                return Err(ToolError::Duplicate(name.to_owned()));
            }
        }
        match choice {
            ToolChoice::Named(name) if !names.contains(&*name) => {
                Err(ToolError::UnknownChoice(name))
            }
            ToolChoice::Required if names.is_empty() => Err(ToolError::NothingToCall),
            _ => Ok(Self { definitions: definitions.into(), source: None, choice, is_parallel }),
        }
    }

    /// Like [`Self::new`], and gives the same prompt as those definitions would.
    pub fn from_functions<'a>(
        functions: impl IntoIterator<Item = Function<'a>>,
        choice: ToolChoice,
        is_parallel: bool,
    ) -> Result<Self, ToolError> {
        let (mut texts, mut definitions) = (Vec::new(), Vec::new());
        for (index, function) in functions.into_iter().enumerate() {
            let text = function.definition(index)?;
            definitions.push(serde_json::from_str(&text).or(Err(ToolError::BadParameters(index)))?);
            texts.push(text);
        }
        let source = format!("[{}]", texts.join(","));
        Ok(Self::new(definitions, choice, is_parallel)?.with_source(&source))
    }

    /// Keeps the JSON list that the definitions were read from, so that a template prints an
    /// integer beyond 64 bits with all its digits.
    pub fn with_source(self, json: &str) -> Self {
        Self { source: Some(json.into()), ..self }
    }

    pub(crate) fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    pub fn definitions(&self) -> &[Value] {
        &self.definitions
    }

    /// Whether the model decides for itself if it calls any.
    pub fn are_optional(&self) -> bool {
        self.choice == ToolChoice::Auto && !self.definitions.is_empty()
    }

    /// Whether the answer has to be calls.
    pub fn are_forced(&self) -> bool {
        matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub fn may_be_called(&self) -> bool {
        self.are_optional() || self.are_forced()
    }

    /// Whether an answer may have more than one call.
    pub fn is_parallel(&self) -> bool {
        self.is_parallel && !matches!(self.choice, ToolChoice::Named(_))
    }

    /// All the tools, or the one that is named.
    pub fn callable(&self) -> impl Iterator<Item = CallableTool<'_>> {
        let tools = self.definitions.iter().filter_map(|definition| {
            let function = &definition["function"];
            let (parameters, is_strict) = (&function["parameters"], function["strict"] == true);
            Some(CallableTool { name: function["name"].as_str()?, parameters, is_strict })
        });
        tools.filter(|tool| !matches!(&self.choice, ToolChoice::Named(only) if only != tool.name))
    }

    /// The parameters' schema of the tool, if it may be called.
    pub(crate) fn parameters(&self, name: &str) -> Option<&Value> {
        self.callable().find(|tool| tool.name == name).map(|tool| tool.parameters)
    }
}

/// What a call of one tool has to fit.
#[derive(Clone, Copy, Debug)]
pub struct CallableTool<'a> {
    pub name: &'a str,
    /// A JSON schema, or null if the tool takes no arguments.
    pub parameters: &'a Value,
    pub is_strict: bool,
}

/// Gives the tool's name.
fn check(index: usize, definition: &Value) -> Result<&str, ToolError> {
    if definition["type"] != "function" {
        return Err(ToolError::NotAFunction(index));
    }
    let function = &definition["function"];
    let name = function["name"].as_str().unwrap_or_default();
    if !(1..=TOOL_NAME_BYTES_MAX).contains(&name.len()) || !name.chars().all(is_name_character) {
        return Err(ToolError::BadName(index));
    }
    let parameters = &function["parameters"];
    let is_of_object =
        parameters.is_object() && (parameters["type"].is_null() || parameters["type"] == "object");
    if parameters.is_null() || is_of_object {
        Ok(name)
    } else {
        Err(ToolError::BadParameters(index))
    }
}

/// None of these has to be escaped in any family's format.
pub(crate) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}
