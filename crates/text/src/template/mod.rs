//! Chat templates, in the Jinja environment that transformers gives them.

mod clock;
mod context;
mod instructions;
mod json;
mod python;
mod tojson;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Template, Value, escape_formatter};

use self::clock::Clock;
use self::context::{BrokenArguments, Context};
use crate::control::Masker;
use crate::files::{DEFAULT_TEMPLATE, TOOL_TEMPLATE};
use crate::{Chat, ChatError};

/// Work allowed for one rendering. A unit buys one instruction or 64 bytes of text, so this bounds
/// both time and memory, and leaves room for tens of thousands of messages.
pub(crate) const FUEL_MAX: u64 = 5_000_000;

/// A model's compiled chat templates.
pub(crate) struct Templates {
    environment: Environment<'static>,
}

/// A chat's prompt, and what it was made from.
pub(crate) struct Rendering<'a> {
    pub prompt: String,
    template: Template<'a, 'a>,
    context: Context,
}

impl Rendering<'_> {
    /// The prompt for the same chat with its text masked, unless that changes nothing.
    pub fn masked(&self, masker: &mut Masker<'_>) -> Result<Option<String>, ChatError> {
        let context = self.context.masked(masker);
        masker.has_masked().then(|| run(&self.template, &context)).transpose()
    }

    /// If the template read the clock, a time at which it gives this prompt.
    pub fn time(&self) -> Option<SystemTime> {
        self.context.clock.printed()
    }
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

    pub fn render(&self, chat: &Chat, now: SystemTime) -> Result<Rendering<'_>, ChatError> {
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

        let empty = Context::new(chat, Clock::new(now));
        let render = |messages: &[_], broken| {
            let context = empty.with_messages(messages, broken);
            run(&template, &context).map(|prompt| (prompt, context))
        };
        let trial = |messages: &[_]| Some(render(messages, BrokenArguments::AsWritten).ok()?.0);
        let messages = instructions::fit(&chat.messages, trial);
        let has_calls = || messages.iter().any(|message| message.parts.calls().next().is_some());
        let (prompt, context) = match render(&messages, BrokenArguments::AsWritten) {
            // Some templates print arguments whatever they are, and others take only an object.
            Err(ChatError::Failed(_) | ChatError::Refused(_)) if has_calls() => {
                render(&messages, BrokenArguments::Completed)?
            }
            outcome => outcome?,
        };
        Ok(Rendering { prompt, template, context })
    }
}

fn run(template: &Template<'_, '_>, context: &Context) -> Result<String, ChatError> {
    template.render(context.to_value()).map_err(explain)
}

fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL_MAX));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson::tojson);
    environment.add_filter("string", python::string);
    environment
        .set_formatter(|out, state, it| escape_formatter(out, state, &python::printable(it)));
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
