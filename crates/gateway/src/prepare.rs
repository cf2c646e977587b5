//! From what a client asked to a checked request with nothing left open.

use std::sync::Arc;
use std::time::SystemTime;

use baton_core::{
    Adapter, CacheKey, InvalidRequest, Request, STOP_TOKENS_MAX, SamplingParams, TenantId, TokenId,
};
use baton_proto::v1;
use baton_text::{Chat, Detokenizer, Splitter, StopStrings, Tokenizer, Tools};

use crate::answer::{Answer, Presentation};
use crate::constraints;
use crate::fingerprint;
use crate::jobs::Load;
use crate::model::Model;
use crate::parser::{Parser, chat_splitter};
use crate::reasoning::ReasoningMeter;
use crate::{Constraint, Echo, Error, GenerateRequest, Prompt, RoutedExperts, Sampling, Tenant};

/// Ids go into logs and are repeated in responses.
const REQUEST_ID_BYTES_MAX: usize = 256;
/// A salt or a key, which is hashed for each of a request's answers.
const KEY_BYTES_MAX: usize = 4096;
/// Drawn seeds have this many bits, so that they survive a JSON parser that reads doubles.
pub const DRAWN_SEED_BITS: u32 = 53;

/// Refuses an id that is too long to repeat.
pub fn check_request_id(id: &str) -> Result<(), Error> {
    if id.len() <= REQUEST_ID_BYTES_MAX {
        return Ok(());
    }
    let message =
        format!("request_id has {} bytes; at most {REQUEST_ID_BYTES_MAX} are allowed", id.len());
    Err(Error::invalid("request_id", message))
}

/// Refuses what would take long to hash or sort, before that is done.
pub fn check_sizes(request: &GenerateRequest) -> Result<(), Error> {
    check_key("cache_salt", &request.cache_salt)?;
    check_key("prompt_cache_key", request.affinity_key.as_deref().unwrap_or_default())?;
    check_size("stop_token_ids", request.stop_token_ids.len(), "entries", STOP_TOKENS_MAX)
}

pub fn check_key(field: &'static str, key: &str) -> Result<(), Error> {
    check_size(field, key.len(), "bytes", KEY_BYTES_MAX)
}

fn check_size(field: &'static str, size: usize, unit: &str, limit: usize) -> Result<(), Error> {
    if size <= limit {
        return Ok(());
    }
    Err(Error::invalid(field, format!("{field} has {size} {unit}; at most {limit} are allowed")))
}

pub fn new_request_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}

/// The client's id for a request, or a new one.
pub fn request_id(asked: Option<String>) -> Result<String, Error> {
    let id = asked.unwrap_or_else(new_request_id);
    check_request_id(&id)?;
    Ok(id)
}

/// An answer that has only its resumed tokens, to a request that every worker of `model` will find valid.
pub async fn prepare(
    model: &Model,
    asked: GenerateRequest,
    tenant: &Tenant,
) -> Result<Answer, Error> {
    model.check_generates()?;
    let (chat, sent_text) = match &asked.prompt {
        Prompt::Chat(chat) => (Some(ChatTerms::of(chat)), None),
        Prompt::Text { text, .. } if asked.echo => (None, Some(text.clone())),
        _ => (None, None),
    };
    let resumes = !asked.resume_token_ids.is_empty();
    let has_seed = asked.sampling.seed.is_some();
    let (prompt, prompt_time, images) = match asked.prompt {
        Prompt::Chat(mut chat) => {
            if model.tokenizer.harmony().is_some() {
                chat.response_format.schema =
                    asked.constraint.as_ref().and_then(Constraint::schema).cloned();
            }
            // A request that does not repeat an earlier one only asks for that version of the model.
            let earlier = asked.fingerprint.as_deref().filter(|_| resumes || has_seed);
            let now = earlier.and_then(fingerprint::prompt_time).unwrap_or_else(SystemTime::now);
            let (chat, images) = model.encode_chat(chat, now, model.card.max_model_len).await?;
            (chat.tokens, chat.time, images)
        }
        plain => (model.encode(plain).await?, None, Vec::new()),
    };

    // The form of such an answer decides where it ends.
    let has_form =
        asked.constraint.is_some() || chat.as_ref().is_some_and(|it| it.tools.are_forced());
    if has_form && asked.min_tokens > 0 {
        let message = "min_tokens cannot be used with a constraint or a required call, which \
                       decides where the answer ends; remove it";
        return Err(Error::invalid("min_tokens", message));
    }
    let (grammar, splitter) = form(model, &prompt, asked.constraint, chat.as_ref()).await?;
    let ignore_eos = asked.ignore_eos && !has_form;
    let may_run_on = ignore_eos || asked.min_tokens > 0;
    let grammar = grammar.map(|it| if may_run_on { constraints::open_ended(&it) } else { it });
    let eos_tokens = if ignore_eos { &[][..] } else { &model.eos_tokens };
    let stop_tokens = union(asked.stop_token_ids, eos_tokens);
    if grammar.is_some() && !ignore_eos && stop_tokens.is_empty() {
        let message =
            "stop_token_ids is needed with a constraint, as the model has no end-of-sequence token";
        return Err(Error::invalid("stop_token_ids", message));
    }
    let mut stops = asked.stop;
    let room = model.card.max_model_len.saturating_sub(prompt.len() as u32);
    let max_tokens = asked.max_tokens.filter(|&tokens| tokens <= room || !asked.clamp_max_tokens);
    let mut min_tokens = asked.min_tokens;
    if !ignore_eos && !has_form {
        stops.extend_from_slice(&model.defaults.stop_strings);
    }
    if !ignore_eos && grammar.is_none() && min_tokens == 0 {
        min_tokens = model.defaults.min_tokens.min(max_tokens.unwrap_or(room));
    }
    let stop_strings = StopStrings::new(&stops, asked.include_stop_str_in_output)
        .map_err(|error| Error::invalid("stop", error))?;
    // A worker reports one number of alternatives; the answer cuts each list to what was asked.
    let alternatives = asked.logprobs.max(asked.prompt_logprobs);
    let mut request = Request {
        max_tokens,
        min_tokens,
        stop_tokens,
        sampling: fill_sampling(asked.sampling, &model.defaults, alternatives),
        tenant: TenantId::new(&tenant.name),
        priority: asked.priority.max(tenant.priority_ceiling),
        cache_key: CacheKey::new(&tenant.name, &asked.cache_salt),
        // A worker takes a request for no tokens only if it has a prompt to score.
        prompt_logprobs: asked.prompt_logprobs.is_some()
            || (asked.echo && asked.max_tokens == Some(0)),
        grammar,
        images,
        adapter: model.adapter.as_ref().map(|&(digest, _)| Adapter::named(digest)),
        ..Request::new(prompt)
    };
    if resumes && !has_seed && request.sampling.temperature > 0.0 {
        let message = "resume_token_ids needs the seed from the broken stream's first response";
        return Err(Error::invalid("seed", message));
    }
    request.tokens.extend(asked.resume_token_ids);
    request.validate(model.limits()).map_err(|mut invalid| {
        if invalid.field == "logprobs" && asked.logprobs != alternatives {
            invalid.field = "prompt_logprobs";
        }
        refusal(invalid, &request, model.card.max_model_len)
    })?;

    let routed = RoutedExperts::asked(asked.routed_experts, model, &request)?;
    let resumed = request.tokens.split_off(request.prompt_len as usize);

    // A completion continues its prompt's text, while a chat answer starts a text of its own.
    let context = if chat.is_some() { &[][..] } else { &request.tokens };
    let detokenizer = Detokenizer::new(model.tokenizer.clone(), context, asked.skip_special_tokens);
    let echo = if asked.echo { Some(echo(model, &request.tokens, sent_text).await?) } else { None };
    let vision = model.vision.as_ref().filter(|_| !request.images.is_empty());
    let tower = vision.map(|it| it.version.as_str());
    let presentation = Presentation {
        fingerprint: fingerprint::of_answer(&model.card.fingerprint, tower, prompt_time),
        tokenizer: model.tokenizer.clone(),
        detokenizer: detokenizer.showing(splitter.markers()),
        parser: Parser::new(splitter, &request),
        echo: echo.filter(|_| !resumes),
        stop_strings,
        eos_tokens: eos_tokens.to_vec(),
        show_stop_token: asked.include_stop_str_in_output,
        logprobs: asked.logprobs,
        prompt_logprobs: asked.prompt_logprobs,
    };
    let meter = reasoning_meter(&model.tokenizer, chat.and_then(|it| it.thinking_token_budget))?;
    let answer = Answer::new(request, model.card.max_model_len, presentation, meter, routed);
    model.run(Load::Text(resumed.len()), move |_| answer.resumed(&resumed)).await?
}

/// What a chat asks of its answer.
struct ChatTerms {
    tools: Tools,
    continued_text: String,
    thinking_token_budget: Option<u32>,
}

impl ChatTerms {
    fn of(chat: &Chat) -> Self {
        Self {
            tools: chat.tools.clone(),
            continued_text: chat.continued_text(),
            thinking_token_budget: chat.thinking.token_budget,
        }
    }
}

/// The grammar that binds the answer, if any does, and the splitter that reads it.
async fn form(
    model: &Model,
    prompt: &[TokenId],
    constraint: Option<Constraint>,
    chat: Option<&ChatTerms>,
) -> Result<(Option<Arc<str>>, Splitter), Error> {
    let constraint = match constraint {
        Some(constraint) => Some(constraints::of_constraint(model, constraint).await?),
        None => None,
    };
    let Some(chat) = chat else { return Ok((constraint, Splitter::default())) };
    let mut splitter = chat_splitter(&model.tokenizer, prompt, &chat.tools, &chat.continued_text)?;
    if model.tokenizer.harmony().is_some() {
        let has_budget = chat.thinking_token_budget.is_some();
        let grammar =
            constraints::of_harmony(model, &chat.tools, constraint, has_budget, &splitter);
        return Ok((grammar.await?, splitter));
    }
    if constraint.is_some() || chat.tools.are_forced() {
        splitter = splitter.with_calls_or_text();
    }
    let grammar = constraints::of_chat(model, &chat.tools, constraint).await?;
    Ok((
        grammar
            .map(|it| constraints::after_reasoning(it, &model.tokenizer, &splitter, &chat.tools)),
        splitter,
    ))
}

fn reasoning_meter(tokenizer: &Tokenizer, budget: Option<u32>) -> Result<ReasoningMeter, Error> {
    let Some((budget, format)) = budget.zip(tokenizer.reasoning_format()) else {
        return Ok(ReasoningMeter::default());
    };
    let closing_marker = tokenizer.encode(format.markers()[1], false);
    let closing_marker =
        closing_marker.map_err(|it| Error::invalid("thinking_token_budget", it))?;
    Ok(ReasoningMeter::with_budget(budget, closing_marker))
}

/// Sets apart the one refusal that clients act on by themselves.
fn refusal(invalid: InvalidRequest, request: &Request, limit: u32) -> Error {
    let (prompt, answer) = (request.prompt_len, request.max_tokens.unwrap_or(1));
    if u64::from(prompt) + u64::from(answer) <= u64::from(limit) {
        return invalid.into();
    }
    let problem = match request.max_tokens.filter(|_| prompt < limit) {
        Some(answer) => format!(
            "you requested {} tokens ({prompt} in the messages, {answer} in the completion); lower \
             max_tokens or shorten the prompt",
            u64::from(prompt) + u64::from(answer)
        ),
        None => {
            format!("the prompt has {prompt} tokens, which leaves no room for output; shorten it")
        }
    };
    Error::ContextLength { field: invalid.field, limit, problem }
}

/// `prompt` is not empty.
async fn echo(model: &Model, prompt: &[TokenId], sent_text: Option<String>) -> Result<Echo, Error> {
    let text = match sent_text {
        Some(text) => text,
        None => model.decode(prompt.to_vec()).await?,
    };
    let first_token_bytes = model.tokenizer.token_bytes(prompt[0]).to_vec();
    Ok(Echo { text, tokens: prompt.to_vec(), first_token_bytes })
}

fn union(mut tokens: Vec<TokenId>, more: &[TokenId]) -> Vec<TokenId> {
    tokens.extend(more);
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

/// The client's value goes before the model's, and that before the neutral one.
fn fill_sampling(
    asked: Sampling,
    model: &v1::LinkSamplingDefaults,
    logprobs: Option<u32>,
) -> SamplingParams {
    let neutral = SamplingParams::default();
    SamplingParams {
        temperature: asked.temperature.or(model.temperature).unwrap_or(neutral.temperature),
        top_k: asked.top_k.or(model.top_k).unwrap_or(neutral.top_k),
        top_p: asked.top_p.or(model.top_p).unwrap_or(neutral.top_p),
        min_p: asked.min_p.or(model.min_p).unwrap_or(neutral.min_p),
        repetition_penalty: (asked.repetition_penalty.or(model.repetition_penalty))
            .unwrap_or(neutral.repetition_penalty),
        frequency_penalty: asked.frequency_penalty.unwrap_or(neutral.frequency_penalty),
        presence_penalty: asked.presence_penalty.unwrap_or(neutral.presence_penalty),
        seed: asked.seed.unwrap_or_else(|| rand::random::<u64>() >> (u64::BITS - DRAWN_SEED_BITS)),
        logit_bias: asked.logit_bias,
        suppress_tokens: model.suppress_tokens.clone(),
        begin_suppress_tokens: model.begin_suppress_tokens.clone(),
        logprobs,
        logprobs_mode: model.logprobs_mode().into(),
    }
}
