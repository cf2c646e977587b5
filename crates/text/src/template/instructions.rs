//! Fits system and developer messages to a template that has a place for only one.

use std::borrow::Cow;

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
/// A system message in the middle of a conversation is left to the template, as in transformers.
pub(super) fn fit(
    messages: &[Message],
    render: impl Fn(&[Message]) -> Option<String>,
) -> Cow<'_, [Message]> {
    let keeps_both = |between: &[Message]| {
        let [first, second] = TRIAL_TEXTS.map(|text| [Message::new("system", text)]);
        let prompt = render(&[&first, between, &second, &[Message::new("user", "c")]].concat());
        prompt.is_some_and(|prompt| TRIAL_TEXTS.iter().all(|text| prompt.contains(text)))
    };
    let is_developer = |message: &Message| message.role == "developer";
    let (opening, rest) =
        messages.split_at(messages.iter().take_while(|it| it.is_instruction()).count());
    let exchange = || [Message::new("user", "a"), Message::new("assistant", "b")];
    let moves_later = rest.iter().any(is_developer) && !keeps_both(&exchange());
    if !moves_later && (opening.len() < 2 || keeps_both(&[])) {
        return messages.into();
    }
    let (later, rest): (Vec<_>, Vec<_>) =
        rest.iter().partition(|it| moves_later && is_developer(it));
    let joined: Vec<_> = opening.iter().chain(later).collect();
    let texts: Vec<_> = joined.iter().map(|it| it.parts.text()).collect();
    let first = Message { parts: Part::Text(texts.join("\n\n")).into(), ..joined[0].clone() };
    [first].into_iter().chain(rest.into_iter().cloned()).collect()
}
