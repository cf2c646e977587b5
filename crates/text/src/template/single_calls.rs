//! Fits a turn with several calls to a template that takes only one, as Llama 3's does.

use std::collections::HashMap;

use crate::{Message, Part, Parts};

pub(super) fn has_several_calls(message: &Message) -> bool {
    message.parts.calls().nth(1).is_some()
}

/// `messages` with a turn for each call, which its result follows.
pub(super) fn split(messages: &[Message]) -> Vec<Message> {
    let mut split = Vec::new();
    for exchange in messages.chunk_by(|_, next| next.role == "tool") {
        let (message, results) = exchange.split_first().expect("no chunk is empty");
        if !has_several_calls(message) {
            split.extend_from_slice(exchange);
            continue;
        }
        let mut turns: Vec<_> = turns(message).map(|turn| vec![turn]).collect();
        let ids = message.parts.calls().map(|call| &call.id).zip(0..);
        let positions: HashMap<_, _> = ids.filter(|(id, _)| !id.is_empty()).collect();
        for (nth, result) in results.iter().enumerate() {
            // Results that name no call are taken to be in order.
            let at = positions.get(&result.tool_call_id).copied().unwrap_or(nth);
            let at = at.min(turns.len() - 1);
            turns[at].push(result.clone());
        }
        split.extend(turns.into_iter().flatten());
    }
    split
}

/// The first has the message's text and reasoning too.
fn turns(message: &Message) -> impl Iterator<Item = Message> {
    let mut said = Some((message.parts.reasoning(), message.parts.text()));
    message.parts.calls().map(move |call| {
        let parts = match said.take() {
            Some((reasoning, text)) => Parts::from_fields(reasoning, text, [call.clone()]),
            None => Part::Call(call.clone()).into(),
        };
        Message { parts, extra: message.extra.clone(), ..Message::new(&message.role, "") }
    })
}
