//! Sorts an answer's chunks into output items, with an event for each step.

use baton_gateway::{Chunk, Finish, FinishReason, TokenLogprobs, ToolCallDelta};
use baton_sessions::ResponseId;
use baton_text::Part;
use serde_json::value::{RawValue, to_raw_value};

use super::events::{Events, News, Payload, Place};
use super::items::{Call, Content, ContentType, Item, Kind, Role, Status};
use super::tools::{ToolNames, custom_input};
use crate::openai::logprobs::{ChatLogprobs, Spelling};

pub struct Output {
    response: ResponseId,
    tool_names: ToolNames,
    /// Those that are done.
    pub items: Vec<Item>,
    open: Option<Open>,
    /// Those of all the answer's tokens, and how many of them have been sent in deltas.
    logprobs: Vec<TokenLogprobs>,
    logprobs_sent: usize,
}

/// The item that is being written.
struct Open {
    /// As it was announced, without its text.
    item: Item,
    text: String,
}

impl Output {
    pub fn new(response: ResponseId, tool_names: ToolNames) -> Self {
        let (items, open, logprobs, logprobs_sent) = Default::default();
        Self { response, tool_names, items, open, logprobs, logprobs_sent }
    }

    pub fn push(&mut self, chunk: Chunk, events: &mut Events) {
        self.logprobs.extend(chunk.logprobs);
        for part in chunk.parts {
            let (begins, text) = match (self.open.as_ref().map(|open| &open.item.kind), part) {
                (Some(Kind::Message { .. }), Part::Text(text))
                | (Some(Kind::Reasoning { .. }), Part::Reasoning(text)) => (None, text),
                (_, Part::Text(text)) => (Some(empty_message()), text),
                (_, Part::Reasoning(text)) => {
                    (Some(Kind::Reasoning { summary: Vec::new(), content: Vec::new() }), text)
                }
                (_, Part::Call(ToolCallDelta { id, name, arguments, .. })) => {
                    ((!id.is_empty()).then(|| self.empty_call(id, name)), arguments)
                }
            };
            if let Some(kind) = begins {
                self.close(Status::Completed, None, events);
                self.begin(kind, events);
            }
            self.write(&text, events);
        }
    }

    pub fn finish(&mut self, finish: &Finish, events: &mut Events) {
        // Without an item, the assistant's turn would be missing from the conversation.
        let open = match &self.open {
            Some(open) => open,
            None => self.begin(empty_message(), events),
        };
        let is_call = part_type(&open.item.kind).is_none();
        let status = match finish.reason {
            FinishReason::Length => Status::Incomplete,
            FinishReason::Stop if is_call => Status::Incomplete,
            FinishReason::Stop | FinishReason::ToolCalls => Status::Completed,
        };
        let logprobs = (!self.logprobs.is_empty()).then(|| logprobs_json(&self.logprobs));
        self.close(status, logprobs, events);
    }

    /// Keeps what has been written. No event calls the item done, so that no client acts on it.
    pub fn break_off(&mut self) {
        self.close(Status::Incomplete, None, &mut Events::new(false));
    }

    fn empty_call(&self, call_id: String, name: String) -> Kind {
        let known = self.tool_names.get(&name);
        let namespace = known.and_then(|known| known.namespace.clone());
        let call = Call { call_id, name: known.map_or(name, |it| it.name.clone()), namespace };
        if known.is_some_and(|known| known.is_custom) {
            Kind::CustomToolCall { call, input: String::new() }
        } else {
            Kind::FunctionCall { call, arguments: String::new() }
        }
    }

    fn begin(&mut self, kind: Kind, events: &mut Events) -> &Open {
        let output_index = self.items.len();
        let id = kind.output_id(self.response, output_index);
        let item = Item { id, status: Status::InProgress, kind };
        events.add("response.output_item.added", Payload::Item { output_index, item: &item });
        if let Some(r#type) = part_type(&item.kind) {
            let part = News::Part(&Content::new(r#type, String::new()));
            events.add_in(place(&item, output_index), "response.content_part.added", part);
        }
        self.open.insert(Open { item, text: String::new() })
    }

    fn write(&mut self, text: &str, events: &mut Events) {
        let Some(open) = self.open.as_mut().filter(|_| !text.is_empty()) else { return };
        open.text.push_str(text);
        let (place, news) = (place(&open.item, self.items.len()), News::Delta(text));
        match open.item.kind {
            Kind::Message { .. } => {
                let logprobs = Some(&*logprobs_json(&self.logprobs[self.logprobs_sent..]));
                self.logprobs_sent = self.logprobs.len();
                events.add("response.output_text.delta", Payload::InItem { place, news, logprobs });
            }
            Kind::Reasoning { .. } => events.add_in(place, "response.reasoning_text.delta", news),
            Kind::FunctionCall { .. } => {
                events.add_in(place, "response.function_call_arguments.delta", news);
            }
            // A custom tool's input is known only once its arguments can be parsed.
            _ => {}
        }
    }

    fn close(&mut self, status: Status, logprobs: Option<Box<RawValue>>, events: &mut Events) {
        let Some(Open { item, text }) = self.open.take() else { return };
        let output_index = self.items.len();
        let (place, mut kind) = (place(&item, output_index), item.kind.clone());
        match &mut kind {
            Kind::Message { content, .. } => {
                let (news, none) = (News::Text(&text), logprobs_json(&[]));
                let listed = Some(&**logprobs.as_ref().unwrap_or(&none));
                let done = Payload::InItem { place, news, logprobs: listed };
                events.add("response.output_text.done", done);
                content.push(Content::new(ContentType::Output, text));
                content[0].logprobs = logprobs;
                events.add_in(place, "response.content_part.done", News::Part(&content[0]));
            }
            Kind::Reasoning { content, .. } => {
                events.add_in(place, "response.reasoning_text.done", News::Text(&text));
                content.push(Content::new(ContentType::Reasoning, text));
                events.add_in(place, "response.content_part.done", News::Part(&content[0]));
            }
            Kind::FunctionCall { arguments, .. } => {
                *arguments = text;
                let done = News::Arguments(arguments);
                events.add_in(place, "response.function_call_arguments.done", done);
            }
            Kind::CustomToolCall { input, .. } => {
                *input = custom_input(text);
                events.add_in(place, "response.custom_tool_call_input.delta", News::Delta(input));
                events.add_in(place, "response.custom_tool_call_input.done", News::Input(input));
            }
            Kind::FunctionCallOutput { .. } | Kind::CustomToolCallOutput { .. } => {
                unreachable!("only a client writes the output of a call")
            }
        }
        let item = Item { status, kind, ..item };
        events.add("response.output_item.done", Payload::Item { output_index, item: &item });
        self.items.push(item);
    }
}

fn empty_message() -> Kind {
    Kind::Message { role: Role::Assistant, content: Vec::new() }
}

/// The type of an output item's only part. A call has none.
fn part_type(kind: &Kind) -> Option<ContentType> {
    match kind {
        Kind::Message { .. } => Some(ContentType::Output),
        Kind::Reasoning { .. } => Some(ContentType::Reasoning),
        _ => None,
    }
}

fn place(item: &Item, output_index: usize) -> Place<'_> {
    Place { item_id: &item.id, output_index, content_index: part_type(&item.kind).map(|_| 0) }
}

fn logprobs_json(positions: &[TokenLogprobs]) -> Box<RawValue> {
    to_raw_value(&ChatLogprobs::new(positions, Spelling::Text).content)
        .expect("their keys are strings")
}

#[cfg(test)]
mod tests {
    use baton_gateway::Usage;
    use serde_json::{Value, json};

    use super::*;

    fn text(text: &str) -> Part<ToolCallDelta> {
        Part::Text(text.into())
    }

    /// With an `id`, it begins a call.
    fn call(id: &str, arguments: &str) -> Part<ToolCallDelta> {
        Part::Call(ToolCallDelta {
            id: id.into(),
            arguments: arguments.into(),
            ..Default::default()
        })
    }

    /// Each part comes in a chunk of its own. `want` has each item's text and status.
    #[track_caller]
    fn check(parts: &[Part<ToolCallDelta>], reason: FinishReason, want: Value) {
        let mut output = Output::new(ResponseId::random(), ToolNames::new());
        let events = &mut Events::new(false);
        for part in parts {
            output.push(Chunk { parts: part.clone().into(), ..Chunk::default() }, events);
        }
        output.finish(&Finish { reason, stop: None, usage: Usage::default() }, events);
        let summary = |item: &Item| match &item.kind {
            Kind::Message { content, .. } => json!([content[0].text, item.status]),
            Kind::FunctionCall { arguments, .. } => json!([arguments, item.status]),
            other => panic!("{other:?}"),
        };
        assert_eq!(output.items.iter().map(summary).collect::<Value>(), want);
    }

    #[test]
    fn parts_become_items_in_their_order() {
        let (whole, cut) = ("completed", "incomplete");
        let parts =
            [text("a"), text("b"), call("1", "{"), call("", "}"), call("2", "{}"), text("c")];
        let want = json!([["ab", whole], ["{}", whole], ["{}", whole], ["c", whole]]);
        check(&parts, FinishReason::ToolCalls, want);
        check(&parts[..3], FinishReason::Length, json!([["ab", whole], ["{", cut]]));
        check(&parts[..3], FinishReason::Stop, json!([["ab", whole], ["{", cut]]));
        check(&[], FinishReason::Stop, json!([["", whole]]));
    }
}
