//! The calls of `baton.v1.Inference` that a pooling model answers.

use baton_gateway::{
    EmbedInput, EmbedRequest, Error, Gateway, Pooled, PoolingOptions, ScoreRequest,
};
use baton_proto::v1;
use baton_text::Side;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};

use crate::access::Caller;
use crate::refusals::with_request_id;
use crate::rpc::{Reply, deadline, given, status, trace};

pub async fn embed(all: &Gateway, call: Request<v1::EmbedRequest>) -> Reply<v1::EmbedResponse> {
    let (gateway, metadata, wire) = open(all, call)?;
    let (options, refusal) = options(wire.model, wire.options, &metadata);
    if !wire.texts.is_empty() && !wire.tokens.is_empty() {
        return Err(refusal(Error::invalid("tokens", "set texts or tokens, not both")));
    }
    let tokens = wire.tokens.into_iter().map(|tokens| EmbedInput::Tokens(tokens.ids));
    let request = EmbedRequest {
        inputs: wire.texts.into_iter().map(EmbedInput::Text).chain(tokens).collect(),
        add_special_tokens: wire.add_special_tokens.unwrap_or(true),
        dimensions: wire.dimensions,
    };
    let pooled = gateway.embed(request, options).await.map_err(refusal)?;
    let info = info(&pooled);
    let embeddings = pooled.values.into_iter().map(|values| v1::Embedding { values }).collect();
    Ok(Response::new(v1::EmbedResponse { embeddings, info }))
}

pub async fn score(all: &Gateway, call: Request<v1::ScoreRequest>) -> Reply<v1::ScoreResponse> {
    let (gateway, metadata, wire) = open(all, call)?;
    let (options, refusal) = options(wire.model, wire.options, &metadata);
    let request = score_request(wire.queries, wire.documents, wire.pairs);
    let pooled = gateway.score(request, options).await.map_err(refusal)?;
    Ok(Response::new(v1::ScoreResponse { info: info(&pooled), scores: pooled.values }))
}

pub async fn rerank(all: &Gateway, call: Request<v1::RerankRequest>) -> Reply<v1::RerankResponse> {
    let (gateway, metadata, wire) = open(all, call)?;
    let (options, refusal) = options(wire.model, wire.options, &metadata);
    let request = score_request(vec![wire.query], wire.documents, wire.pairs);
    let pooled = gateway.score(request, options).await.map_err(refusal)?;
    let ranked = |at: usize| v1::RankedDocument { index: at as u32, score: pooled.values[at] };
    let results = pooled.ranking(wire.top_n as usize).into_iter().map(ranked).collect();
    Ok(Response::new(v1::RerankResponse { results, info: info(&pooled) }))
}

/// With the gateway as the caller's tenant.
fn open<T>(all: &Gateway, call: Request<T>) -> Result<(Gateway, MetadataMap, T), Status> {
    let (metadata, extensions, message) = call.into_parts();
    Ok((all.for_tenant(Caller::of(&extensions)?.tenant()?), metadata, message))
}

/// Also what turns the request's errors into statuses.
fn options(
    model: String,
    wire: Option<v1::PoolingOptions>,
    metadata: &MetadataMap,
) -> (PoolingOptions, impl Fn(Error) -> Status + use<>) {
    let wire = wire.unwrap_or_default();
    let options = PoolingOptions {
        model: given(model),
        request_id: given(wire.request_id.clone()),
        truncate_prompt_tokens: wire.truncate_prompt_tokens.map(i64::from),
        truncation_side: if wire.truncate_left { Side::Left } else { Side::Right },
        use_activation: wire.use_activation,
        priority: wire.priority,
        cache_salt: wire.cache_salt,
        deadline: deadline::of(metadata),
        trace: trace(metadata),
    };
    let id = wire.request_id;
    (options, move |error| with_request_id(status(error), &id))
}

fn score_request(
    queries: Vec<String>,
    documents: Vec<String>,
    pairs: Option<v1::PairOptions>,
) -> ScoreRequest {
    let v1::PairOptions { instruction, max_tokens_per_query, max_tokens_per_doc } =
        pairs.unwrap_or_default();
    ScoreRequest { queries, documents, instruction, max_tokens_per_query, max_tokens_per_doc }
}

fn info<T>(pooled: &Pooled<T>) -> Option<v1::PoolingInfo> {
    Some(v1::PoolingInfo {
        request_id: pooled.request_id.clone(),
        fingerprint: pooled.fingerprint.clone(),
        prompt_tokens: pooled.prompt_tokens,
    })
}
