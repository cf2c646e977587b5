//! Fits a chat's wish to reason to what its template understands.

use crate::ReasoningEffort::{High, Low, Max, Medium, Minimal, Xhigh};
use crate::{Message, Part, ReasoningEffort};

/// Switches reasoning off, in a template that looks for it in the messages and removes it.
const NO_THINK: &str = "/no_think";

/// The effort nearest to `wanted` that the template `takes`, and the higher of two that are as near.
pub(super) fn nearest_effort(
    wanted: ReasoningEffort,
    takes: impl Fn(ReasoningEffort) -> bool,
) -> ReasoningEffort {
    let mut efforts = [Max, Xhigh, High, Medium, Low, Minimal];
    efforts.sort_by_key(|&effort| (effort as u8).abs_diff(wanted as u8));
    efforts.into_iter().find(|&effort| takes(effort)).unwrap_or(wanted)
}

/// Whether [`NO_THINK`] changes the prompt and is no part of it. `render` gives the template's prompt
/// for a trial conversation.
pub(super) fn needs_switch(render: impl Fn(&[Message]) -> Option<String>) -> bool {
    let plain = [Message::new("user", "a")];
    let switched = render(&switched_off(&plain));
    switched.as_ref().is_some_and(|prompt| !prompt.contains(NO_THINK)) && switched != render(&plain)
}

/// The last switch counts, so it goes into the user's last message.
pub(super) fn switched_off(messages: &[Message]) -> Vec<Message> {
    let mut messages = messages.to_vec();
    if let Some(last) = messages.iter_mut().rfind(|message| message.role == "user") {
        last.parts.push(Part::Text(NO_THINK.into()));
    }
    messages
}
