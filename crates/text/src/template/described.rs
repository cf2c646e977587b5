//! Tools, calls and results as the text of ordinary messages, for a template that knows no tools.
//!
//! The format is Hermes's, which many models have met in training. The calls are one list, since a
//! small model closes a list but goes on repeating an element. All of it is message text, so nothing
//! in it becomes a token that ends a turn.

use minijinja::{Error, Value};

use super::context::{self, ArgumentsForm};
use super::tojson::dumps;
use crate::{Chat, Message, Part, Parts, ToolCall, Tools};

const INTRODUCTION: &str = "You can call these tools:";
const INSTRUCTION: &str = r#"To call tools, list their names and arguments as JSON, like this:
<tool_call>[{"name": "tool_name", "arguments": {"parameter": "value"}}]</tool_call>
If you need no tool, just answer."#;

/// Whether `chat` has tools, or earlier calls that the template would drop. `render` gives the
/// template's prompt for a trial conversation.
pub(super) fn is_needed(chat: &Chat, render: impl Fn(&[Message]) -> Option<String>) -> bool {
    const TRIAL_TEXT: &str = "trial-call-7f3a";
    let drops_calls = || {
        let arguments = format!(r#"{{"a": "{TRIAL_TEXT}"}}"#);
        let parts = Part::Call(ToolCall { arguments, ..ToolCall::default() }).into();
        let (ask, call) =
            (Message::new("user", "a"), Message { parts, ..Message::new("assistant", "") });
        !render(&[ask.clone(), call, ask]).is_some_and(|prompt| prompt.contains(TRIAL_TEXT))
    };
    !chat.tools.definitions().is_empty()
        || (chat.messages.iter().any(Message::has_calls) && drops_calls())
}

/// `messages` with neither calls nor the role `tool`. If the model may call `tools`, the first one
/// describes them. `takes_system` says whether the template has a place for a system message.
pub(super) fn rewrite(
    messages: &[Message],
    tools: &Tools,
    takes_system: impl FnOnce() -> bool,
) -> Result<Vec<Message>, Error> {
    let mut rewritten = Vec::<Message>::new();
    let mut follows_result = false;
    for message in messages {
        let is_result = message.role == "tool";
        let message = if is_result { result(message) } else { with_calls_as_text(message)? };
        // Many templates insist that the user and the assistant take turns.
        match rewritten.last_mut().filter(|_| follows_result && message.role == "user") {
            Some(last) => last.push_block(message.parts.text(), message.images),
            None => rewritten.push(message),
        }
        follows_result = is_result;
    }
    if tools.may_be_called() {
        let (description, first) = (description(tools)?, &mut rewritten[0]);
        if first.is_instruction() {
            first.parts.push(Part::Text(format!("\n\n{description}")));
        } else if takes_system() {
            rewritten.insert(0, Message::new("system", description));
        } else {
            *first = std::mem::take(first).with_prefix(&format!("{description}\n\n"));
        }
    }
    Ok(rewritten)
}

fn description(tools: &Tools) -> Result<String, Error> {
    let mut lines = String::new();
    for tool in context::tools(tools).try_iter()? {
        let function = tool.get_attr("function")?;
        let entry = |key| Some((key, function.get_attr(key).ok().filter(|it| !it.is_undefined())?));
        let entries = ["name", "description", "parameters"].into_iter().filter_map(entry);
        lines += &(dumps(&Value::from_pairs(entries))? + "\n");
    }
    Ok(format!("{INTRODUCTION}\n<tools>\n{lines}</tools>\n\n{INSTRUCTION}"))
}

fn with_calls_as_text(message: &Message) -> Result<Message, Error> {
    let call = |call: &ToolCall| {
        let arguments = context::arguments(call, ArgumentsForm::Completed);
        Value::from_pairs([("name", call.name.as_str().into()), ("arguments", arguments)])
    };
    let mut parts = Parts::from_fields(message.parts.reasoning(), message.parts.text(), []);
    if message.has_calls() {
        let list = dumps(&message.parts.calls().map(call).collect())?;
        parts.push_block(Part::Text(format!("<tool_call>{list}</tool_call>")));
    }
    Ok(Message { parts, ..message.clone() })
}

fn result(message: &Message) -> Message {
    let closed = Message::new("user", message.parts.text() + "\n</tool_response>");
    Message { images: message.images.clone(), ..closed }.with_prefix("<tool_response>\n")
}
