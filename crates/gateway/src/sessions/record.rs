//! Between the gateway's types and the stored ones.

use baton_sessions::stored;
use baton_text::{Image, Message, Parts, ToolCall};

use super::Opening;
use crate::{
    Chunk, Error, Finish, FinishReason, Logprob, Stop, TokenLogprobs, ToolCallDelta, Usage,
};

pub fn message(message: &Message) -> stored::Message {
    let Message { role, parts, images, tool_call_id, extra } = message.clone();
    let image = |Image { text_offset, url, file }| stored::Image {
        content_offset: text_offset as u32,
        file: file.unwrap_or_default().to_vec(),
        url,
    };
    let extra = (!extra.is_empty()).then(|| serde_json::Value::Object(extra).to_string());
    stored::Message {
        role,
        content: parts.text(),
        extra_json: extra.unwrap_or_default(),
        reasoning: parts.reasoning(),
        tool_calls: calls(&parts),
        tool_call_id,
        images: images.into_iter().map(image).collect(),
    }
}

/// A stored message as its client sent it.
pub fn restore_message(stored: &stored::Message) -> Result<Message, Error> {
    let image = |image: &stored::Image| Image {
        text_offset: image.content_offset as usize,
        url: image.url.clone(),
        file: Some(image.file[..].into()),
    };
    let mut message = Message {
        images: stored.images.iter().map(image).collect(),
        role: stored.role.clone(),
        parts: restore_parts(&stored.reasoning, &stored.content, &stored.tool_calls),
        tool_call_id: stored.tool_call_id.clone(),
        ..Message::default()
    };
    if !stored.extra_json.is_empty() {
        let damaged = |error| Error::Internal(format!("a stored message is damaged: {error}"));
        message.extra = serde_json::from_str(&stored.extra_json).map_err(damaged)?;
    }
    Ok(message)
}

/// What an answer is in the history of later turns.
pub fn assistant_message(answer: &stored::Answer) -> Message {
    let parts = restore_parts(&answer.reasoning, &answer.text, &answer.tool_calls);
    Message { role: "assistant".into(), parts, ..Message::default() }
}

fn calls(parts: &Parts) -> Vec<stored::ToolCall> {
    let call = |ToolCall { id, name, arguments }| stored::ToolCall { id, name, arguments };
    parts.calls().cloned().map(call).collect()
}

fn restore_parts(reasoning: &str, text: &str, calls: &[stored::ToolCall]) -> Parts {
    let call = |stored::ToolCall { id, name, arguments }| ToolCall { id, name, arguments };
    Parts::from_fields(reasoning.into(), text.into(), calls.iter().cloned().map(call))
}

/// `whole` is all of an answer's chunks in one.
pub fn answer(opening: Opening, whole: Chunk, finish: &Finish) -> stored::Answer {
    let reason = match finish.reason {
        FinishReason::Stop => stored::Finish::Stop,
        FinishReason::Length => stored::Finish::Length,
        FinishReason::ToolCalls => stored::Finish::ToolCalls,
    };
    let parts = whole.parts.map_calls(ToolCall::from);
    stored::Answer {
        text: parts.text(),
        reasoning: parts.reasoning(),
        tool_calls: calls(&parts),
        tokens: whole.tokens,
        finish: reason.into(),
        prompt_tokens: finish.usage.prompt_tokens,
        cached_tokens: finish.usage.cached_tokens,
        request_id: opening.request_id,
        reasoning_tokens: finish.usage.reasoning_tokens,
        stop: finish.stop.clone().map(|stop| match stop {
            Stop::String(text) => stored::answer::Stop::StopString(text),
            Stop::Token(token) => stored::answer::Stop::StopToken(token),
        }),
        seed: opening.seed,
        fingerprint: opening.fingerprint,
        logprobs: whole.logprobs.into_iter().map(position).collect(),
        prompt_logprobs: whole.prompt_logprobs.into_iter().map(position).collect(),
    }
}

/// A stored answer as one chunk.
pub fn restore_answer(answer: stored::Answer) -> (Opening, Chunk) {
    let reason = match answer.finish() {
        stored::Finish::Length => FinishReason::Length,
        stored::Finish::ToolCalls => FinishReason::ToolCalls,
        stored::Finish::Stop | stored::Finish::Unspecified => FinishReason::Stop,
    };
    let stored::Answer { request_id, seed, fingerprint, prompt_tokens, cached_tokens, .. } = answer;
    let (completion_tokens, reasoning_tokens) =
        (answer.tokens.len() as u32, answer.reasoning_tokens);
    let usage = Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens };
    let stop = answer.stop.map(|stop| match stop {
        stored::answer::Stop::StopString(text) => Stop::String(text),
        stored::answer::Stop::StopToken(token) => Stop::Token(token),
    });
    let call = |(stored::ToolCall { id, name, arguments }, index)| ToolCallDelta {
        index,
        id,
        name,
        arguments,
    };
    let calls = answer.tool_calls.into_iter().zip(0..).map(call);
    let whole = Chunk {
        parts: Parts::from_fields(answer.reasoning, answer.text, calls),
        echo: None,
        routed_experts: None,
        tokens: answer.tokens,
        logprobs: answer.logprobs.into_iter().map(restore_position).collect(),
        prompt_logprobs: answer.prompt_logprobs.into_iter().map(restore_position).collect(),
        finish: Some(Finish { reason, stop, usage }),
    };
    (Opening { request_id, seed, fingerprint }, whole)
}

fn position(position: TokenLogprobs) -> stored::Position {
    let entry = |Logprob { token, logprob, bytes }| stored::Logprob { token, logprob, bytes };
    let top = position.top.into_iter().map(entry).collect();
    stored::Position { chosen: Some(entry(position.chosen)), top }
}

fn restore_position(position: stored::Position) -> TokenLogprobs {
    let entry = |stored::Logprob { token, logprob, bytes }| Logprob { token, logprob, bytes };
    let top = position.top.into_iter().map(entry).collect();
    TokenLogprobs { chosen: entry(position.chosen.unwrap_or_default()), top }
}
