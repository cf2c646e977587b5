//! Work on text, grammars and images, kept off the threads that carry streams.

use std::num::NonZero;
use std::sync::Arc;
use std::thread::available_parallelism;

use baton_grammar::Constraint;
use baton_text::{Chat, Message, Part, Tools};
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::checked_grammars::CheckedGrammars;
use crate::{Error, Prompt};

/// Text of up to this many bytes or tokens takes well under a millisecond, and is handled on the
/// async thread. More would hold up the streams that share that thread.
const INLINE_LEN_MAX: usize = 1024;
/// Longer text waits in a line of its own, so that ordinary prompts are never behind it.
const SHORT_LEN_MAX: usize = 256 << 10;
/// The input of all the jobs that wait or run in one line.
const LINE_BYTES_MAX: usize = 256 << 20;

/// Each check of a grammar is a process, with a limit on memory of its own.
const GRAMMAR_CHECKS_MAX: usize = 8;

/// What a job works on, and about how many bytes that is.
#[derive(Clone, Copy)]
pub enum Load {
    Text(usize),
    /// Even a short one may take long to check.
    Grammar(usize),
    /// Files whose headers are to be read, and which are to be hashed.
    Images(usize),
}

/// For all models. More jobs at once than there are cores would only take memory and finish later.
pub struct Jobs {
    short: Line,
    long: Line,
    grammars: Line,
    images: Line,
    pub checked_grammars: CheckedGrammars,
}

struct Line {
    threads: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

impl Jobs {
    pub fn new() -> Self {
        let cores = available_parallelism().map_or(1, NonZero::get);
        let line = |threads| Line {
            threads: Arc::new(Semaphore::new(threads)),
            bytes: Arc::new(Semaphore::new(LINE_BYTES_MAX)),
        };
        Self {
            short: line(cores),
            long: line(cores.div_ceil(4)),
            grammars: line(cores.min(GRAMMAR_CHECKS_MAX)),
            images: line(cores),
            checked_grammars: CheckedGrammars::default(),
        }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        load: Load,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        if matches!(load, Load::Text(..=INLINE_LEN_MAX)) {
            return Ok(job());
        }
        // The permits go with the job, which runs on if its client leaves.
        let permits = self.wait_for_turn(load).await?;
        let job = move || (job(), permits).0;
        tokio::task::spawn_blocking(job).await.map_err(|error| Error::Internal(error.to_string()))
    }

    /// The turn lasts until the permits are dropped.
    pub async fn wait_for_turn(&self, load: Load) -> Result<[OwnedSemaphorePermit; 2], Error> {
        let (line, bytes) = match load {
            Load::Text(bytes @ ..=SHORT_LEN_MAX) => (&self.short, bytes),
            Load::Text(bytes) => (&self.long, bytes),
            Load::Grammar(bytes) => (&self.grammars, bytes),
            Load::Images(bytes) => (&self.images, bytes),
        };
        let room = line.bytes.clone().try_acquire_many_owned(bytes.min(LINE_BYTES_MAX) as u32);
        let room = room.map_err(|_| {
            Error::Overloaded(format!(
                "the prompts and schemas that wait to be read are at their limit of {} MiB; try \
                 again shortly",
                LINE_BYTES_MAX >> 20
            ))
        })?;
        Ok([room, line.threads.clone().acquire_owned().await.expect("never closed")])
    }
}

impl Load {
    pub fn bytes(self) -> usize {
        let (Self::Text(bytes) | Self::Grammar(bytes) | Self::Images(bytes)) = self;
        bytes
    }

    pub fn of_prompt(prompt: &Prompt) -> Self {
        match prompt {
            Prompt::Text { text, .. } => Self::Text(text.len()),
            Prompt::Tokens(tokens) => Self::Text(size_of_val(&tokens[..])),
            Prompt::Chat(chat) => Self::Text(Self::of_chat(chat).bytes() + prompt.image_bytes()),
        }
    }

    /// Without its images.
    pub fn of_chat(chat: &Chat) -> Self {
        /// What a template typically puts around one message or call.
        const MARKUP_BYTES: usize = 32;
        let part_len = |part: &Part| match part {
            Part::Text(text) | Part::Reasoning(text) => text.len(),
            Part::Call(call) => {
                MARKUP_BYTES + call.id.len() + call.name.len() + call.arguments.len()
            }
        };
        let message_len = |it: &Message| {
            let parts_len: usize = it.parts.iter().map(part_len).sum();
            MARKUP_BYTES + it.role.len() + parts_len + it.tool_call_id.len() + map_len(&it.extra)
        };
        let len = chat.messages.iter().map(message_len).sum::<usize>();
        let format = &chat.response_format;
        let labels = format.name.iter().chain(&format.description).map(String::len);
        let len = len + labels.chain(format.schema.iter().map(value_len)).sum::<usize>();
        // A template may make anything of these.
        match chat.variables.json_len() + tools_len(&chat.tools) {
            0 => Self::Text(len),
            more => Self::Text(len + more + INLINE_LEN_MAX),
        }
    }

    pub fn of_constraint(constraint: &Constraint) -> Self {
        Self::Text(match constraint {
            Constraint::JsonObject => 0,
            Constraint::JsonSchema(schema) | Constraint::StrictJsonSchema(schema) => {
                value_len(schema)
            }
            Constraint::Regex(text) => text.len(),
            Constraint::Choice(texts) => texts.iter().map(String::len).sum(),
        })
    }

    pub fn of_calls(tools: &Tools) -> Self {
        Self::Text(tools_len(tools))
    }
}

fn tools_len(tools: &Tools) -> usize {
    tools.definitions().iter().map(value_len).sum()
}

fn map_len(map: &Map<String, Value>) -> usize {
    map.iter().map(|(key, value)| key.len() + value_len(value)).sum()
}

fn value_len(value: &Value) -> usize {
    /// Quotes and separators, or a short number.
    const PUNCTUATION_BYTES: usize = 6;
    PUNCTUATION_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(value_len).sum(),
            Value::Object(map) => map_len(map),
            _ => 0,
        }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn a_full_line_refuses_and_holds_up_no_other() {
        let jobs = Jobs::new();
        let (release, released) = mpsc::channel::<()>();
        let mut huge = Box::pin(jobs.run(Load::Text(LINE_BYTES_MAX), move || released.recv()));
        assert!(poll!(&mut huge).is_pending());

        let long = Load::Text(SHORT_LEN_MAX + 1);
        let refusal = jobs.run(long, || ()).await.unwrap_err();
        assert!(matches!(&refusal, Error::Overloaded(why) if why.contains("256 MiB")), "{refusal}");
        for load in [Load::Text(SHORT_LEN_MAX), Load::Grammar(1)] {
            assert_eq!(jobs.run(load, || 7).await, Ok(7));
        }
        drop(release);
        huge.await.unwrap().unwrap_err();
        assert_eq!(jobs.run(long, || 7).await, Ok(7));
    }
}
