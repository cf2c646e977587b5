//! Fits system and developer messages to a template that has a place for only one.

use std::borrow::Cow;
use std::cell::LazyCell;

use crate::{Message, Part};

/// What a trial conversation says, which no template has itself.
const TRIAL_TEXTS: [&str; 2] = ["first-instruction-7f3a", "second-instruction-7f3a"];

/// Whether the template keeps a system message and the one after it. `render` is as in [`fit`].
pub(super) fn has_place(render: impl Fn(&[Message]) -> Option<String>) -> bool {
    let prompt =
        render(&[Message::new("system", TRIAL_TEXTS[0]), Message::new("user", TRIAL_TEXTS[1])]);
    prompt.is_some_and(|prompt| TRIAL_TEXTS.iter().all(|text| prompt.contains(text)))
}

/// `messages`, with the instructions that the template would refuse or drop joined to the first.
/// `render` gives the template's prompt for a trial conversation.
///
/// A system message in the middle of a conversation is left to the template, as in transformers,
/// unless the template refuses it.
pub(super) fn fit(
    messages: &[Message],
    render: impl Fn(&[Message]) -> Option<String>,
) -> Cow<'_, [Message]> {
    let trial = |between: &[Message]| {
        let [first, second] = TRIAL_TEXTS.map(|text| [Message::new("system", text)]);
        render(&[&first, between, &second, &[Message::new("user", "c")]].concat())
    };
    let keeps_both = |prompt: Option<&str>| {
        prompt.is_some_and(|prompt| TRIAL_TEXTS.iter().all(|text| prompt.contains(text)))
    };
    let (opening, rest) =
        messages.split_at(messages.iter().take_while(|it| it.is_instruction()).count());
    let late =
        LazyCell::new(|| trial(&[Message::new("user", "a"), Message::new("assistant", "b")]));
    let moves = |message: &Message| match message.role.as_str() {
        "developer" => !keeps_both(late.as_deref()),
        "system" => late.is_none(),
        _ => false,
    };
    if !rest.iter().any(moves) && (opening.len() < 2 || keeps_both(trial(&[]).as_deref())) {
        return messages.into();
    }
    let (later, rest): (Vec<_>, Vec<_>) = rest.iter().partition(|it| moves(it));
    let joined: Vec<_> = opening.iter().chain(later).collect();
    let texts: Vec<_> = joined.iter().map(|it| it.parts.text()).collect();
    let first = Message { parts: Part::Text(texts.join("\n\n")).into(), ..joined[0].clone() };
    [first].into_iter().chain(rest.into_iter().cloned()).collect()
}
