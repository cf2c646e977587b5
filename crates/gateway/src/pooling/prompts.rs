//! From a request's texts to checked requests for workers, one for each prompt.

use std::sync::Arc;

use baton_core::{CacheKey, PoolingParams, Request, TenantId, TokenId};
use baton_proto::v1::{self, PairFormat};
use baton_text::{ChatError, EncodeError, Length, Side, Tokenizer};

use super::{EmbedInput, EmbedRequest, INPUTS_MAX, PoolingOptions, ScoreRequest};
use crate::dispatcher::within;
use crate::jobs::Load;
use crate::model::Model;
use crate::{Error, Tenant};

/// All the prompts of one request. A query or an instruction counts once for each document.
const PROMPT_BYTES_MAX: usize = 32 << 20;
/// Prompts that one job encodes. Between jobs, other requests get their turn.
const JOB_PROMPTS: usize = 16;

type Encoded = Result<(Vec<TokenId>, PoolingParams), ChatError>;

pub(super) enum Prompts {
    Embed(EmbedRequest),
    Score(ScoreRequest),
}

/// What one prompt is made from.
enum Source<'a> {
    Tokens(&'a [TokenId]),
    /// With its own limit on tokens, or 0.
    Text(&'a str, u32),
    Pair(&'a ScoreRequest, &'a str, &'a str),
}

impl Prompts {
    /// Returns about how many bytes they have.
    pub fn check_size(&self) -> Result<usize, Error> {
        let (field, count) = match self {
            Self::Embed(request) => ("input", request.inputs.len()),
            Self::Score(request) => ("documents", request.documents.len()),
        };
        if !(1..=INPUTS_MAX).contains(&count) {
            let message =
                format!("a request must have 1 to {INPUTS_MAX} texts in {field}, not {count}");
            return Err(Error::invalid(field, message));
        }
        if let Self::Score(ScoreRequest { queries, .. }) = self
            && ![1, count].contains(&queries.len())
        {
            let message = format!(
                "there are {} queries for {count} documents; send one query, or one for each",
                queries.len()
            );
            return Err(Error::invalid("queries", message));
        }
        let bytes: usize = (0..count).map(|index| self.get(index, true).2.bytes()).sum();
        if bytes > PROMPT_BYTES_MAX {
            let message = format!(
                "the texts have more than {} MiB, with a query counted once for each document; \
                 send several requests",
                PROMPT_BYTES_MAX >> 20
            );
            return Err(Error::invalid(field, message));
        }
        Ok(bytes)
    }

    /// A model for embeddings reads the queries and then the documents, each by itself.
    pub fn len(&self, pooler: &v1::LinkPooler) -> usize {
        match self {
            Self::Embed(request) => request.inputs.len(),
            Self::Score(request) if pooler.scores_pairs => request.documents.len(),
            Self::Score(request) => request.queries.len() + request.documents.len(),
        }
    }

    /// With the field that has it, and its index there.
    fn get(&self, index: usize, in_pairs: bool) -> (&'static str, usize, Source<'_>) {
        match self {
            Self::Embed(request) => match &request.inputs[index] {
                EmbedInput::Text(text) => ("input", index, Source::Text(text, 0)),
                EmbedInput::Tokens(tokens) => ("input", index, Source::Tokens(tokens)),
            },
            Self::Score(it) if in_pairs => {
                let query = &it.queries[index % it.queries.len()];
                ("documents", index, Source::Pair(it, query, &it.documents[index]))
            }
            Self::Score(it) => match index.checked_sub(it.queries.len()) {
                None => {
                    ("queries", index, Source::Text(&it.queries[index], it.max_tokens_per_query))
                }
                Some(at) => {
                    ("documents", at, Source::Text(&it.documents[at], it.max_tokens_per_doc))
                }
            },
        }
    }

    /// If one is refused, all are, and before any work is done on a worker.
    pub async fn encode(
        self,
        model: &Model,
        pooler: &v1::LinkPooler,
        options: &PoolingOptions,
        tenant: &Tenant,
    ) -> Result<Vec<Request>, Error> {
        if let Self::Score(ScoreRequest { instruction: Some(_), .. }) = self
            && !(pooler.scores_pairs && pooler.pair_format() == PairFormat::Template)
        {
            let message = "the model has no template that could take an instruction; remove it";
            return Err(Error::invalid("instruction", message));
        }
        let (count, in_pairs) = (self.len(pooler), pooler.scores_pairs);
        let add_special_tokens = !matches!(&self, Self::Embed(it) if !it.add_special_tokens);
        let (length, side) = (length(options, model.card.max_model_len)?, options.truncation_side);
        let encoder = Encoder { pooler: pooler.clone(), add_special_tokens, length, side };
        let (shared, mut requests) = (Arc::new((self, encoder)), Vec::with_capacity(count));
        let cache_key = CacheKey::new(&tenant.name, &options.cache_salt);
        for first in (0..count).step_by(JOB_PROMPTS) {
            let (indices, own) = (first..count.min(first + JOB_PROMPTS), shared.clone());
            let bytes = indices.clone().map(|at| shared.0.get(at, in_pairs).2.bytes()).sum();
            let job = move |tokenizer: &Tokenizer| {
                Vec::from_iter(indices.map(|at| own.1.encode(tokenizer, own.0.get(at, in_pairs).2)))
            };
            for encoded in within(options.deadline, model.run(Load::Text(bytes), job)).await? {
                let (field, index, _) = shared.0.get(requests.len(), in_pairs);
                requests.push(Request {
                    tenant: TenantId::new(&tenant.name),
                    priority: options.priority.max(tenant.priority_ceiling),
                    cache_key,
                    ..checked(encoded, model, field, index)?
                });
            }
        }
        Ok(requests)
    }
}

impl Source<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.len(),
            Self::Text(text, _) => text.len(),
            Self::Pair(request, query, document) => {
                query.len() + document.len() + request.instruction.as_ref().map_or(0, String::len)
            }
        }
    }
}

fn length(options: &PoolingOptions, context: u32) -> Result<Length, Error> {
    let (context, side) = (i64::from(context), Some(options.truncation_side));
    let (tokens, truncation) = match options.truncate_prompt_tokens {
        None => (context, None),
        Some(-1) => (context, side),
        Some(tokens) if (1..=context).contains(&tokens) => (tokens, side),
        Some(other) => {
            let message = format!(
                "truncate_prompt_tokens must be from 1 to the model's context of {context}, or -1 \
                 for that, not {other}"
            );
            return Err(Error::invalid("truncate_prompt_tokens", message));
        }
    };
    Ok(Length { tokens: tokens as usize, truncation })
}

/// The request for the prompt at `index` of `field`, if every worker of `model` will find it valid.
fn checked(
    encoded: Encoded,
    model: &Model,
    field: &'static str,
    index: usize,
) -> Result<Request, Error> {
    let limit = model.card.max_model_len;
    let too_long = |size: String| {
        let problem = format!(
            "the prompt for {field}[{index}] has {size}; shorten it, or set truncate_prompt_tokens"
        );
        Error::ContextLength { field, limit, problem }
    };
    let (tokens, params) = encoded.map_err(|error| match error {
        ChatError::Encode(EncodeError::TooLong(size)) => too_long(size),
        ChatError::Encode(error @ EncodeError::NoRoom { .. }) => {
            Error::invalid("truncate_prompt_tokens", error)
        }
        error => Error::invalid(field, format!("{field}[{index}]: {error}")),
    })?;
    if tokens.len() > limit as usize {
        return Err(too_long(format!("{} tokens", tokens.len())));
    }
    let request = Request::pooled(tokens, params);
    let checked = request.validate(model.limits());
    checked.map_err(|it| Error::invalid(field, format!("{field}[{index}] {}", it.problem)))?;
    Ok(request)
}

/// What the prompts of one request have in common.
struct Encoder {
    pooler: v1::LinkPooler,
    add_special_tokens: bool,
    length: Length,
    side: Side,
}

impl Encoder {
    fn encode(&self, tokenizer: &Tokenizer, source: Source<'_>) -> Encoded {
        let Self { pooler, add_special_tokens, length, side } = self;
        let text = |prefix: &str, text: &str, limit: u32| -> Result<String, EncodeError> {
            let kept =
                if limit == 0 { text } else { tokenizer.truncate(text, limit as usize, *side)? };
            let whole = [prefix, kept].concat();
            Ok(if pooler.lower_case { whole.to_lowercase() } else { whole })
        };
        let plain = |first: &str, second: Option<&str>| {
            Ok(tokenizer.encode_pooled((first, second), *add_special_tokens, *length)?)
        };
        let (request, query, document) = match source {
            Source::Text(whole, limit) => return plain(&text(&pooler.prompt, whole, limit)?, None),
            Source::Tokens(tokens) => {
                let excess = tokens.len().saturating_sub(length.tokens);
                let kept = match length.truncation {
                    None => tokens,
                    Some(Side::Left) => &tokens[excess..],
                    Some(Side::Right) => &tokens[..tokens.len() - excess],
                };
                return Ok((kept.to_vec(), PoolingParams::default()));
            }
            Source::Pair(request, query, document) => (request, query, document),
        };
        let query = |prefix| text(prefix, query, request.max_tokens_per_query);
        let document = text("", document, request.max_tokens_per_doc)?;
        match pooler.pair_format() {
            PairFormat::Separated => plain(&query(&pooler.prompt)?, Some(&document)),
            PairFormat::Concatenated => plain(&(query(&pooler.prompt)? + &document), None),
            PairFormat::Template => {
                let usual = Some(pooler.prompt.as_str()).filter(|prompt| !prompt.is_empty());
                let instruction = request.instruction.as_deref().or(usual);
                let tokens = tokenizer.encode_templated_pair(
                    [&query("")?, &document],
                    instruction,
                    *length,
                )?;
                Ok((tokens, PoolingParams::default()))
            }
        }
    }
}
