//! An answer as Anthropic's server-sent events.

use baton_gateway::{Chunk, Error, ToolCallDelta};
use baton_text::Part;
use futures::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::reply::{Block, Head, SIGNATURE, usage};
use crate::openai::error::ApiError;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Text,
    Thinking,
    ToolUse,
}

/// Sorts an answer's parts into numbered blocks.
#[derive(Default)]
struct Blocks {
    /// Of the open block, or else of the next.
    index: usize,
    open: Option<Kind>,
}

pub(super) fn of_answer(
    head: Head,
    chunks: impl Stream<Item = Result<Chunk, Error>>,
) -> impl Stream<Item = Value> {
    let start = json!({"type": "message_start", "message": head.message(&Chunk::default())});
    let mut blocks = Blocks::default();
    let rest = chunks.flat_map(move |chunk| {
        stream::iter(match chunk {
            Ok(chunk) => blocks.events(&head, &chunk),
            Err(error) => vec![ApiError::from(error).anthropic_body()],
        })
    });
    stream::iter([start]).chain(rest)
}

impl Blocks {
    fn events(&mut self, head: &Head, chunk: &Chunk) -> Vec<Value> {
        let mut events = Vec::new();
        chunk.parts.iter().for_each(|part| self.add(part, &mut events));
        if let Some(finish) = &chunk.finish {
            self.close(&mut events);
            let (ending, usage) = (head.ending(finish), usage(finish.usage));
            events.push(json!({"type": "message_delta", "delta": ending, "usage": usage}));
            events.push(json!({"type": "message_stop"}));
        }
        events
    }

    fn add(&mut self, part: &Part<ToolCallDelta>, events: &mut Vec<Value>) {
        let (kind, delta) = match part {
            Part::Text(text) => (Kind::Text, json!({"type": "text_delta", "text": text})),
            Part::Reasoning(text) => {
                (Kind::Thinking, json!({"type": "thinking_delta", "thinking": text}))
            }
            Part::Call(call) => {
                (Kind::ToolUse, json!({"type": "input_json_delta", "partial_json": call.arguments}))
            }
        };
        let is_new_call = matches!(part, Part::Call(call) if !call.id.is_empty());
        if is_new_call || self.open != Some(kind) {
            self.close(events);
            self.open = Some(kind);
            let (index, block) = (self.index, Block::empty(part));
            events.push(
                json!({"type": "content_block_start", "index": index, "content_block": block}),
            );
        }
        events.push(self.delta(delta));
    }

    fn close(&mut self, events: &mut Vec<Value>) {
        let Some(kind) = self.open.take() else { return };
        if kind == Kind::Thinking {
            events.push(self.delta(json!({"type": "signature_delta", "signature": SIGNATURE})));
        }
        events.push(json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.index, "delta": delta})
    }
}
