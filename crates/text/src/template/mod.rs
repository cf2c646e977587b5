//! Chat templates, in the Jinja environment that transformers gives them.

pub(crate) mod built_in;
mod call_ids;
mod context;
mod described;
mod instructions;
mod json;
mod python;
mod single_calls;
mod thinking;
mod tojson;
mod variables;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Template, Value, escape_formatter};

use self::context::{ArgumentsForm, Context};
pub use self::variables::{NotAnObject, Variables};
use crate::clock::Clock;
use crate::control::Masker;
use crate::files::{DEFAULT_TEMPLATE, TOOL_TEMPLATE};
use crate::{Chat, ChatError, Function, Message, ReasoningEffort, Thinking, ToolChoice, Tools};

/// Work allowed for one rendering. A unit buys one instruction or 64 bytes of text, so this bounds
/// both time and memory, and leaves room for tens of thousands of messages.
pub(crate) const FUEL_MAX: u64 = 5_000_000;

/// A model's compiled chat templates.
pub(crate) struct Templates {
    environment: Environment<'static>,
    /// Whether a chat's tools reach them as the text of its messages.
    pub describes_tools: bool,
    /// Whether earlier calls get ids as Kimi's.
    pub renumbers_calls: bool,
    /// Whether they read content only as a list of parts.
    lists_content: bool,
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
        prelude: &str,
        sources: &BTreeMap<String, String>,
        special_tokens: &BTreeMap<String, String>,
        defaults: &Variables,
    ) -> Result<Self, ChatError> {
        let broken = |error: Error| ChatError::BrokenTemplate(error.to_string());
        let mut environment = environment().map_err(broken)?;
        for (name, token) in special_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        defaults.entries().for_each(|(name, value)| environment.add_global(name, value));
        for (name, source) in sources {
            if [DEFAULT_TEMPLATE, TOOL_TEMPLATE].contains(&name.as_str()) {
                // Jinja drops one line end after a block's tag, and it must not be the template's.
                let gap = if prelude.is_empty() { "" } else { "\n" };
                let source = prepare(&format!("{prelude}{gap}{source}"));
                environment.add_template_owned(name.clone(), source).map_err(broken)?;
            }
        }
        let mut templates = Self {
            environment,
            describes_tools: false,
            renumbers_calls: false,
            lists_content: false,
        };
        let knows_images = sources.values().any(|source| source.contains("image"));
        templates.lists_content =
            knows_images && !templates.keeps_text(false) && templates.keeps_text(true);
        Ok(templates)
    }

    /// Whether a trial message gets into the prompt. Some templates of models that take images drop
    /// content that is a string.
    fn keeps_text(&self, lists_content: bool) -> bool {
        const TRIAL_TEXT: &str = "trial-text-7f3a";
        let clock = Clock::new(SystemTime::UNIX_EPOCH);
        let mut empty = Context::new(&Chat::default(), Thinking::default(), clock);
        empty.lists_content = lists_content;
        let trial = empty.with_messages(&[Message::new("user", TRIAL_TEXT)], ArgumentsForm::Text);
        let template = self.environment.get_template(DEFAULT_TEMPLATE);
        template.is_ok_and(|it| run(&it, &trial).is_ok_and(|prompt| prompt.contains(TRIAL_TEXT)))
    }

    /// Whether a trial conversation gives the same prompt with a tool as without.
    pub fn ignores_tools(&self) -> bool {
        let function = Function { name: "f", description: Some("d"), ..Function::default() };
        let tools = Tools::from_functions([function], ToolChoice::Auto, true).expect("it is valid");
        let prompt = |messages: &[Message], tools: &Tools| {
            let chat = Chat { tools: tools.clone(), ..Chat::new(messages.into()) };
            self.render(&chat, SystemTime::UNIX_EPOCH).ok().map(|it| it.prompt)
        };
        // Some templates print tools only into a system message, and others refuse such a message.
        let messages = [Message::new("system", "s"), Message::new("user", "u")];
        let prompts = |tools| [&messages[..], &messages[1..]].map(|it| prompt(it, tools));
        let no_tools = Tools::default();
        let without = prompts(&no_tools);
        without.iter().any(Option::is_some) && without == prompts(&tools)
    }

    pub fn render(&self, chat: &Chat, now: SystemTime) -> Result<Rendering<'_>, ChatError> {
        let has_tools = !chat.tools.definitions().is_empty()
            || chat.variables.get("tools").is_some_and(|tools| !tools.is_none());
        let template = match self.environment.get_template(TOOL_TEMPLATE) {
            Ok(template) if has_tools => template,
            _ => self.environment.get_template(DEFAULT_TEMPLATE).or(Err(ChatError::NoTemplate))?,
        };
        if chat.messages.is_empty() {
            return Err(ChatError::NoMessages);
        }

        let mut empty = Context::new(chat, fitting_thinking(&template, chat), Clock::new(now));
        empty.lists_content = self.lists_content;
        let render = |messages: &[_], form| {
            let context = empty.with_messages(messages, form);
            run(&template, &context).map(|prompt| (prompt, context))
        };
        let trial = |messages: &[_]| Some(render(messages, ArgumentsForm::AsWritten).ok()?.0);
        let mut messages = Cow::from(&chat.messages);
        if self.describes_tools && described::is_needed(chat, trial) {
            let takes_system = || instructions::has_place(trial);
            messages =
                described::rewrite(&messages, &chat.tools, takes_system).map_err(explain)?.into();
        }
        if self.renumbers_calls {
            messages = call_ids::renumbered(&messages).into();
        }
        if self.is_thinking_off(&empty) && thinking::needs_switch(trial) {
            messages = thinking::switched_off(&messages).into();
        }
        let messages = instructions::fit(&messages, trial);

        let has_calls = || messages.iter().any(Message::has_calls);
        let with_any_arguments = |messages: &[_]| match render(messages, ArgumentsForm::AsWritten) {
            // Some templates print arguments whatever they are. Others take only an object, or only text.
            Err(ChatError::Failed(_) | ChatError::Refused(_)) if has_calls() => {
                render(messages, ArgumentsForm::Completed).or_else(|error| match error {
                    ChatError::Failed(_) => render(messages, ArgumentsForm::Text).or(Err(error)),
                    _ => Err(error),
                })
            }
            outcome => outcome,
        };
        let (prompt, context) = match with_any_arguments(&messages) {
            Err(ChatError::Refused(_)) if messages.iter().any(single_calls::has_several_calls) => {
                with_any_arguments(&single_calls::split(&messages))?
            }
            outcome => outcome?,
        };
        Ok(Rendering { prompt, template, context })
    }

    fn is_thinking_off(&self, context: &Context) -> bool {
        const NAME: &str = "enable_thinking";
        let default = || Some(self.environment.globals().find(|(name, _)| *name == NAME)?.1);
        context.variable(NAME).cloned().or_else(default) == Some(false.into())
    }
}

/// The chat's wish to reason, with an effort that the template does not refuse.
fn fitting_thinking(template: &Template<'_, '_>, chat: &Chat) -> Thinking {
    let with = |effort| Thinking { effort: Some(effort), ..chat.thinking };
    let takes = |effort| {
        let context = Context::new(chat, with(effort), Clock::new(SystemTime::UNIX_EPOCH));
        let trial = context.with_messages(&[Message::new("user", "a")], ArgumentsForm::AsWritten);
        !matches!(run(template, &trial), Err(ChatError::Refused(_)))
    };
    match chat.thinking.effort {
        None | Some(ReasoningEffort::None) => chat.thinking,
        Some(wanted) => with(thinking::nearest_effort(wanted, takes)),
    }
}

fn run(template: &Template<'_, '_>, context: &Context) -> Result<String, ChatError> {
    context.cut(template.render(context.to_value()).map_err(explain)?)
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
