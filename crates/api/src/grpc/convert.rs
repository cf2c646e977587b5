//! Between the messages of `baton.v1` and the gateway's types.

use std::{iter, mem, vec};

use baton_gateway::{
    ChoiceChunk, Choices, Chunk, Constraint, Error, Fanout, FinishReason, GenerateRequest, Logprob,
    ModelCard, Opening, Place, Prompt, RoutedExperts, RoutingOptions, Sampling, Stop,
    TokenLogprobs, ToolCallDelta, Usage,
};
use baton_proto::inbound::aside;
use baton_proto::v1;
use baton_proto::v1::generate_response::StopReason;
use futures::{Stream, TryStreamExt, stream};

use super::chat::chat;
use crate::json::Values;
use crate::rpc::given;

/// Prompt positions in one response. With every alternative they stay well below the 4 MiB that
/// clients accept by default.
pub const PROMPT_LOGPROBS_PER_RESPONSE: usize = 1024;
/// Likewise for routed experts.
const ROUTED_BYTES_PER_RESPONSE: usize = 1 << 20;

pub fn generate_request(
    wire: v1::GenerateRequest,
) -> Result<(Place, GenerateRequest, Fanout), Error> {
    use v1::generate_request::Input;
    let mut fanout = Fanout { n: wire.n.unwrap_or(1), ..Fanout::default() };
    let prompt = match wire.input {
        Some(Input::Text(text)) => Prompt::text(text),
        Some(Input::Tokens(tokens)) => Prompt::Tokens(tokens.ids),
        Some(Input::Chat(wire)) => Prompt::Chat(chat(wire)?),
        Some(Input::Prompts(list)) => {
            let mut prompts = list.items.into_iter().map(listed_prompt);
            let first = prompts.next().ok_or_else(|| no_input("prompts.items"))??;
            fanout.more_prompts = prompts.collect::<Result<_, _>>()?;
            first
        }
        None => return Err(no_input("text, tokens, chat or prompts")),
    };
    let place = Place { session_id: given(wire.session_id), turn_id: given(wire.turn_id) };
    let routed_experts = (wire.routed_experts_prompt_start)
        .map(|prompt_start| RoutingOptions { prompt_start, is_required: true });
    if routed_experts.is_some() && place.session_id.is_some() {
        let message = "a session does not keep routed experts; leave out routed_experts_prompt_start or session_id";
        return Err(Error::invalid("routed_experts_prompt_start", message));
    }
    let request = GenerateRequest {
        routed_experts,
        model: given(wire.model),
        request_id: given(wire.request_id),
        max_tokens: wire.max_tokens,
        min_tokens: wire.min_tokens,
        stop: wire.stop,
        stop_token_ids: wire.stop_token_ids,
        ignore_eos: wire.ignore_eos,
        sampling: sampling(wire.sampling.unwrap_or_default()),
        constraint: wire.constraint.map(constraint).transpose()?.flatten(),
        logprobs: wire.logprobs,
        prompt_logprobs: wire.prompt_logprobs,
        echo: wire.echo,
        include_stop_str_in_output: wire.include_stop_str_in_output,
        skip_special_tokens: wire.skip_special_tokens.unwrap_or(true),
        priority: wire.priority,
        cache_salt: wire.cache_salt,
        affinity_key: given(wire.prompt_cache_key),
        fingerprint: given(wire.fingerprint),
        resume_token_ids: wire.resume_token_ids,
        ..GenerateRequest::new(prompt)
    };
    Ok((place, request, fanout))
}

fn listed_prompt(wire: v1::prompts::Prompt) -> Result<Prompt, Error> {
    use v1::prompts::prompt::Input;
    match wire.input.ok_or_else(|| no_input("text or tokens in each of prompts.items"))? {
        Input::Text(text) => Ok(Prompt::text(text)),
        Input::Tokens(tokens) => Ok(Prompt::Tokens(tokens.ids)),
    }
}

pub fn tokenize_prompt(
    input: Option<v1::tokenize_request::Input>,
    add_special_tokens: Option<bool>,
) -> Result<Prompt, Error> {
    use v1::tokenize_request::Input;
    let add_special_tokens = add_special_tokens.unwrap_or(true);
    match input {
        Some(Input::Text(text)) => Ok(Prompt::Text { text, add_special_tokens }),
        Some(Input::Chat(wire)) => chat(wire).map(Prompt::Chat),
        None => Err(no_input("text or chat")),
    }
}

fn no_input(fields: &str) -> Error {
    Error::invalid("input", format!("the request has no prompt; set {fields}"))
}

fn constraint(wire: v1::generate_request::Constraint) -> Result<Option<Constraint>, Error> {
    use v1::generate_request::Constraint as Wire;
    let not_json =
        |error| Error::invalid("json_schema", format!("json_schema is not valid JSON: {error}"));
    Ok(match wire {
        Wire::JsonObject(wanted) => wanted.then_some(Constraint::JsonObject),
        Wire::JsonSchema(text) => Some(Constraint::JsonSchema(aside(text.len(), || {
            Values::default().add(&text)?;
            serde_json::from_str(&text).map_err(not_json)
        })?)),
        Wire::Regex(regex) => Some(Constraint::Regex(regex)),
        Wire::Choice(choice) => Some(Constraint::Choice(choice.texts)),
    })
}

fn sampling(wire: v1::Sampling) -> Sampling {
    Sampling {
        temperature: wire.temperature,
        top_k: wire.top_k,
        top_p: wire.top_p,
        min_p: wire.min_p,
        repetition_penalty: wire.repetition_penalty,
        frequency_penalty: wire.frequency_penalty,
        presence_penalty: wire.presence_penalty,
        seed: wire.seed,
        logit_bias: wire.logit_bias.into_iter().collect(),
    }
}

pub fn model(card: ModelCard) -> v1::Model {
    let ModelCard { name, fingerprint, max_model_len, vocab_size, parent, .. } = card;
    v1::Model { name, fingerprint, max_model_len, vocab_size, parent: parent.unwrap_or_default() }
}

/// The answers as responses. The first of each has what is needed to replay it alone.
pub fn responses(choices: Choices) -> impl Stream<Item = Result<v1::GenerateResponse, Error>> {
    let mut firsts: Vec<_> = choices.openings.iter().cloned().map(first_response).collect();
    let responses = choices.map_ok(move |ChoiceChunk { index, chunk, usage }| {
        let mut first = mem::take(&mut firsts[index]);
        stream::iter(split(chunk).map(move |chunk| {
            let usage = usage.filter(|_| chunk.finish.is_some());
            let base = v1::GenerateResponse { index: index as u32, ..mem::take(&mut first) };
            Ok(response(chunk, usage, base))
        }))
    });
    responses.try_flatten()
}

/// An answer as one response, without its log-probabilities.
pub fn whole_response(opening: Opening, whole: Chunk) -> v1::GenerateResponse {
    let usage = whole.finish.as_ref().map(|finish| finish.usage);
    let whole = Chunk { logprobs: Vec::new(), prompt_logprobs: Vec::new(), ..whole };
    response(whole, usage, first_response(opening))
}

fn first_response(Opening { request_id, seed, fingerprint }: Opening) -> v1::GenerateResponse {
    v1::GenerateResponse { request_id, seed: Some(seed), fingerprint, ..Default::default() }
}

/// Moves the log-probabilities and the routed experts of a long prompt into chunks of their own, ahead of the rest.
fn split(mut chunk: Chunk) -> impl Iterator<Item = Chunk> {
    let mut positions = mem::take(&mut chunk.prompt_logprobs).into_iter();
    let mut experts = split_experts(chunk.routed_experts.take());
    let mut rest = Some(chunk);
    iter::from_fn(move || {
        let prompt_logprobs = positions.by_ref().take(PROMPT_LOGPROBS_PER_RESPONSE).collect();
        let routed_experts = experts.next();
        let is_last = positions.len() == 0 && experts.len() == 0;
        let chunk = if is_last { rest.take()? } else { Chunk::default() };
        Some(Chunk { prompt_logprobs, routed_experts, ..chunk })
    })
}

fn split_experts(whole: Option<RoutedExperts>) -> vec::IntoIter<RoutedExperts> {
    let Some(RoutedExperts { shape, start, ids }) = whole else { return Default::default() };
    let positions = ROUTED_BYTES_PER_RESPONSE.div_ceil(shape.position_bytes());
    let parts = ids.chunks(positions * shape.position_bytes()).zip((start..).step_by(positions));
    Vec::from_iter(parts.map(|(ids, start)| RoutedExperts { shape, start, ids: ids.to_vec() }))
        .into_iter()
}

fn routed_experts(RoutedExperts { shape, start, ids }: RoutedExperts) -> v1::RoutedExperts {
    let [layers, top_k, id_bytes] =
        [shape.layers, shape.top_k, shape.id_bytes()].map(|it| it as u32);
    v1::RoutedExperts { start, layers, top_k, id_bytes, ids }
}

fn response(
    chunk: Chunk,
    total: Option<Usage>,
    base: v1::GenerateResponse,
) -> v1::GenerateResponse {
    let finish_reason = match chunk.finish.as_ref().map(|finish| finish.reason) {
        None => v1::FinishReason::Unspecified,
        Some(FinishReason::Stop) => v1::FinishReason::Stop,
        Some(FinishReason::Length) => v1::FinishReason::Length,
        Some(FinishReason::ToolCalls) => v1::FinishReason::ToolCalls,
    };
    let call =
        |ToolCallDelta { index, id, name, arguments }| v1::ToolCall { index, id, name, arguments };
    let (prompt_text, prompt_token_ids) =
        chunk.echo.map(|it| (it.text, it.tokens)).unwrap_or_default();
    v1::GenerateResponse {
        text: chunk.parts.text(),
        reasoning: chunk.parts.reasoning(),
        tool_calls: chunk.parts.calls().cloned().map(call).collect(),
        prompt_text,
        prompt_token_ids,
        routed_experts: chunk.routed_experts.map(routed_experts),
        token_ids: chunk.tokens,
        logprobs: chunk.logprobs.into_iter().map(token_logprobs).collect(),
        prompt_logprobs: chunk.prompt_logprobs.into_iter().map(token_logprobs).collect(),
        finish_reason: finish_reason.into(),
        stop_reason: chunk.finish.and_then(|finish| finish.stop).map(stop_reason),
        usage: total.map(usage),
        ..base
    }
}

fn stop_reason(stop: Stop) -> StopReason {
    match stop {
        Stop::String(text) => StopReason::StopString(text),
        Stop::Token(id) => StopReason::StopTokenId(id),
    }
}

fn usage(usage: Usage) -> v1::Usage {
    let Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens } = usage;
    v1::Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens }
}

fn token_logprobs(position: TokenLogprobs) -> v1::TokenLogprobs {
    let entry = |Logprob { token, logprob, bytes }| v1::Logprob {
        token_id: token,
        logprob,
        text: String::from_utf8_lossy(&bytes).into_owned(),
    };
    let top = position.top.into_iter().map(entry).collect();
    v1::TokenLogprobs { chosen: Some(entry(position.chosen)), top }
}
