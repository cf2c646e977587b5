//! Chat templates, in the Jinja environment that transformers gives them.

mod tojson;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::SystemTime;

use jiff::Timestamp;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use crate::files::DEFAULT_TEMPLATE;
use crate::{Chat, ChatError, Message};

/// Work allowed for one rendering. A unit buys one instruction or 64 bytes of text, so this bounds
/// both time and memory, and leaves room for tens of thousands of messages.
pub(crate) const FUEL_MAX: u64 = 5_000_000;

/// Preferred over the default template when the conversation has tools.
const TOOL_TEMPLATE: &str = "tool_use";

/// A model's compiled chat templates.
pub(crate) struct Templates {
    environment: Environment<'static>,
}

impl Templates {
    pub fn compile(
        sources: BTreeMap<String, String>,
        special_tokens: BTreeMap<String, String>,
    ) -> Result<Self, ChatError> {
        let broken = |error: Error| ChatError::BrokenTemplate(error.to_string());
        let mut environment = environment().map_err(broken)?;
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        for (name, source) in sources {
            if [DEFAULT_TEMPLATE, TOOL_TEMPLATE].contains(&name.as_str()) {
                environment.add_template_owned(name, prepare(&source)).map_err(broken)?;
            }
        }
        Ok(Self { environment })
    }

    pub fn render(&self, chat: &Chat, now: SystemTime) -> Result<String, ChatError> {
        let tools = chat.tools.definitions();
        let has_tools =
            !tools.is_empty() || chat.variables.get("tools").is_some_and(|tools| !tools.is_null());
        let template = match self.environment.get_template(TOOL_TEMPLATE) {
            Ok(template) if has_tools => template,
            _ => self.environment.get_template(DEFAULT_TEMPLATE).or(Err(ChatError::NoTemplate))?,
        };
        if chat.messages.is_empty() {
            return Err(ChatError::NoMessages);
        }

        let variables = chat.variables.iter();
        let mut context: BTreeMap<_, _> =
            variables.map(|(name, value)| (name.clone(), Value::from(Serde(value)))).collect();
        let clock = Value::from_function(move |format: &str| strftime(format, now));
        context.insert("strftime_now".into(), clock);
        let messages: Vec<_> = chat.messages.iter().map(Message::for_template).collect();
        context.insert("messages".into(), Serde(&messages).into());
        if !tools.is_empty() {
            context.insert("tools".into(), Serde(tools).into());
        }
        context.insert("add_generation_prompt".into(), chat.add_generation_prompt.into());
        template.render(context).map_err(explain)
    }
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL_MAX));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_filter("string", python_str);
    environment.add_function("raise_exception", raise_exception);
    environment.add_global("tools", ());
    environment.add_global("documents", ());
    // Python cannot iterate over `None`, and counts strings and dictionaries as sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Seq | Map | String | Undefined)
    });
    Ok(environment)
}

/// Rewrites what Python's Jinja reads differently: its line ends are always `\n`, and transformers
/// adds a `generation` block, which marks text for training and changes none.
fn prepare(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let pieces = source.split_inclusive("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some(word @ "generation") => piece.replacen(word, "if true", 1),
            Some(word @ "endgeneration") => piece.replacen(word, "endif", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}

/// Templates print the numbers in schemas and arguments with this.
fn python_str(value: &Value) -> String {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    let float = f64::try_from(value.clone()).ok().filter(|_| is_float);
    float.map_or_else(|| value.to_string(), tojson::python_float)
}

fn strftime(format: &str, now: SystemTime) -> Result<String, Error> {
    Timestamp::try_from(now)
        .and_then(|now| jiff::fmt::strtime::format(format, now))
        .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn raise_exception(message: String) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation).with_source(ChatError::Refused(message)))
}

fn explain(error: Error) -> ChatError {
    match error.source().and_then(|source| source.downcast_ref::<ChatError>()) {
        Some(refusal) => refusal.clone(),
        None if error.kind() == ErrorKind::OutOfFuel => ChatError::TooMuchWork,
        None => ChatError::Failed(error.to_string()),
    }
}
