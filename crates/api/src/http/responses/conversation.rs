//! From a request's input, and the stored responses that it names, to the messages of a chat.

use std::collections::{HashMap, HashSet};

use axum::http::StatusCode;
use baton_gateway::Error;
use baton_proto::inbound::aside;
use baton_sessions::{Chain, Loaded, ResponseId, Responses, SESSION_BYTES_MAX};
use baton_text::{Message, Part, ToolCall};
use futures::{StreamExt, TryStreamExt, stream};

use super::input::{self, Input};
use super::items::{self, Call, CallOutput, Content, Item, Kind, Role, Status};
use super::stored::{not_found, parse_id};
use super::tools::{custom_arguments, qualified_name};
use crate::http::content::{self, Block};
use crate::json::Values;
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;

/// The stored responses that are read at a time, for the references of one request.
const READS_AT_ONCE: usize = 8;

/// What a request says of its conversation.
pub struct Sources {
    instructions: Option<String>,
    previous: Option<String>,
    input: Vec<Input>,
    /// Those of `input` as it was sent.
    input_bytes: usize,
}

/// A request's part of its conversation, as the store takes it.
pub struct Added {
    pub follows: Option<Chain>,
    pub input: Vec<u8>,
    /// Whether the conversation has any.
    pub has_images: bool,
    /// Counts the items that `input` has copied from other responses.
    _referenced: Vec<Loaded>,
}

impl Sources {
    pub fn read(fields: &Fields) -> Result<Self, ApiError> {
        let text =
            |name| Ok::<_, ApiError>(fields.optional::<String>(name)?.filter(|it| !it.is_empty()));
        Ok(Self {
            instructions: text("instructions")?,
            previous: text("previous_response_id")?,
            input: input::read(fields)?,
            input_bytes: fields.json("input").len(),
        })
    }

    /// `id` is that of the response to come.
    pub async fn assemble(
        self,
        stored: Responses<'_>,
        id: ResponseId,
    ) -> Result<(Vec<Message>, Added), ApiError> {
        let follows = match &self.previous {
            Some(previous) => Some(chain(stored, previous).await?),
            None => None,
        };
        let (referenced, outputs) = referenced(stored, &self.input).await?;
        let referenced_bytes: usize = outputs.iter().map(|output| output.len()).sum();
        let history = follows.as_ref().map_or(&[][..], |chain| &chain.items);
        let (messages, input) = aside(history.len() + self.input_bytes + referenced_bytes, || {
            let mut all = items::decode(history)?;
            let first_new = all.len();
            append(&mut all, self.input, referenced, id)?;
            let input = items::encode(&all[first_new..]);
            Ok::<_, ApiError>((messages(self.instructions, all)?, input))
        })?;
        let has_images = messages.iter().any(|message| !message.images.is_empty());
        Ok((messages, Added { follows, input, has_images, _referenced: outputs }))
    }
}

async fn chain(stored: Responses<'_>, previous: &str) -> Result<Chain, ApiError> {
    let missing = || ApiError {
        status: StatusCode::BAD_REQUEST,
        param: Some("previous_response_id".into()),
        code: Some("previous_response_not_found"),
        ..not_found(previous)
    };
    let id = parse_id(previous).ok_or_else(missing)?;
    stored.chain(id).await.map_err(Error::from)?.ok_or_else(missing)
}

/// The items that `input` refers to, by their ids, as far as they are stored; and their sources.
async fn referenced(
    stored: Responses<'_>,
    input: &[Input],
) -> Result<(HashMap<String, Item>, Vec<Loaded>), ApiError> {
    let wanted: HashSet<&str> = input.iter().filter_map(Input::reference).collect();
    let ids: HashSet<ResponseId> = wanted.iter().copied().filter_map(items::response_of).collect();
    let mut outputs = stream::iter(ids).map(|id| stored.output(id)).buffer_unordered(READS_AT_ONCE);
    let (mut found, mut read, mut bytes) = (HashMap::new(), Vec::new(), 0);
    while let Some(output) = outputs.try_next().await.map_err(Error::from)? {
        let output = output.unwrap_or_default();
        bytes += output.len();
        if bytes as u64 > SESSION_BYTES_MAX {
            let limit = SESSION_BYTES_MAX >> 20;
            let message = format!("input refers to more than {limit} MiB of output; shorten it");
            return Err(ApiError::invalid("input", message));
        }
        let items = items::decode(&output)?.into_iter().filter(|item| wanted.contains(&*item.id));
        found.extend(items.map(|item| (item.id.clone(), item)));
        read.push(output);
    }
    Ok((found, read))
}

/// An item keeps the id that its client gave it, unless another has it: lists are paged by id.
fn append(
    all: &mut Vec<Item>,
    input: Vec<Input>,
    mut referenced: HashMap<String, Item>,
    response: ResponseId,
) -> Result<(), ApiError> {
    let mut ids: HashSet<String> = all.iter().map(|item| item.id.clone()).collect();
    for (index, input) in input.into_iter().enumerate() {
        let (id, kind) = match input {
            Input::Item { id, kind } => (id, kind),
            Input::Reference(id) => match referenced.remove(&id) {
                Some(item) => (Some(id), item.kind),
                None => return Err(bad_reference(index, &id, ids.contains(&id))),
            },
        };
        let id = id.filter(|id| !id.is_empty() && ids.insert(id.clone()));
        let id = id.unwrap_or_else(|| kind.input_id(response, index));
        all.push(Item { id, status: Status::Completed, kind });
    }
    Ok(())
}

fn bad_reference(index: usize, id: &str, is_repeated: bool) -> ApiError {
    let param = format!("input[{index}].id");
    if is_repeated {
        return ApiError::invalid(param, format!("the conversation has the item {id:?} already"));
    }
    let message = format!(
        "no stored response has the item {id:?} in its output; send the item itself in place of \
         the reference"
    );
    ApiError { status: StatusCode::NOT_FOUND, ..ApiError::invalid(param, message) }
}

/// The assistant's items that follow each other are one message, as they were one answer.
fn messages(instructions: Option<String>, items: Vec<Item>) -> Result<Vec<Message>, ApiError> {
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    let mut calls = HashSet::new();
    let call = |Call { call_id, name, namespace }, arguments| {
        let name = qualified_name(namespace.as_deref(), &name);
        Part::Call(ToolCall { id: call_id, name, arguments })
    };
    for item in items {
        let part = match item.kind {
            Kind::Message { role: Role::Assistant, content } => Part::Text(joined(content)),
            // It had only encrypted content, which only its maker can read.
            Kind::Reasoning { summary, content } if summary.is_empty() && content.is_empty() => {
                continue;
            }
            Kind::Reasoning { summary, content } => {
                Part::Reasoning(joined(if content.is_empty() { summary } else { content }))
            }
            Kind::FunctionCall { call: made, arguments } => call(made, arguments),
            Kind::CustomToolCall { call: made, input } => call(made, custom_arguments(&input)),
            Kind::Message { role, content } => {
                messages.push(message(role.name(), content)?);
                continue;
            }
            Kind::FunctionCallOutput { call_id, output }
            | Kind::CustomToolCallOutput { call_id, output } => {
                if !calls.contains(&call_id) {
                    let message = format!(
                        "input has the output of the call {call_id:?}, but not that call; send the \
                         call before it, or set previous_response_id"
                    );
                    return Err(ApiError::invalid("input", message));
                }
                let result = match output {
                    CallOutput::Text(text) => Message::new("tool", text),
                    CallOutput::Parts(content) => message("tool", content)?,
                };
                messages.push(Message { tool_call_id: call_id, ..result });
                continue;
            }
        };
        if let Part::Call(call) = &part {
            calls.insert(call.id.clone());
        }
        let role = Role::Assistant.name();
        match messages.last_mut().filter(|last| last.role == role) {
            Some(answer) => answer.parts.push_block(part),
            None => messages.push(Message { parts: part.into(), ..Message::new(role, "") }),
        }
    }
    Values::default().add_arguments(&messages)?;
    Ok(messages)
}

fn message(role: &str, content: Vec<Content>) -> Result<Message, ApiError> {
    let block = |part: Content| match part.image_url {
        Some(url) => Block::image(url, "input"),
        None => Ok(Block::Text(part.text.unwrap_or_default())),
    };
    let (text, images) = content::join(content.into_iter().map(block).collect::<Result<_, _>>()?);
    Ok(Message { images, ..Message::new(role, text) })
}

fn joined(content: Vec<Content>) -> String {
    content.into_iter().filter_map(|part| part.text).collect::<Vec<_>>().join("\n")
}
