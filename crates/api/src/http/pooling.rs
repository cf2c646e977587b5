//! OpenAI's `POST /v1/embeddings`, and vLLM's `POST /v1/score` and `POST /v1/rerank`.

use axum::http::HeaderMap;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_gateway::{EmbedInput, EmbedRequest, Pooled, PoolingOptions, ScoreRequest, TraceContext};
use baton_proto::inbound::aside;
use serde::{Deserialize, Serialize};

use super::completions::{self, Input};
use super::port::Own;
use super::send::{held_json, with_request_id};
use super::unix_seconds;
use crate::openai::error::ApiError;
use crate::openai::fields::{Body, Fields};
use crate::openai::options;

/// Options of vLLM that Baton lacks, each with the values that change nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("messages", &[]),
    ("embed_dtype", &[r#""float32""#]),
    ("endianness", &[r#""little""#, r#""native""#]),
    ("chat_template", &[]),
    ("chat_template_kwargs", &["{}"]),
    ("mm_processor_kwargs", &["{}"]),
];
/// vLLM's names for the queries and the documents of a score.
const SCORE_FIELDS: [[&str; 2]; 4] =
    [["queries", "documents"], ["queries", "items"], ["text_1", "text_2"], ["data_1", "data_2"]];

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    #[default]
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize)]
#[serde(tag = "object", rename_all = "lowercase")]
enum Item<'a> {
    Embedding { index: usize, embedding: Vector<'a> },
    Score { index: usize, score: f32 },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Content<'a> {
    List { object: &'static str, created: u64, data: Vec<Item<'a>> },
    Ranking { results: Vec<Ranked<'a>> },
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document<&'a str>>,
    relevance_score: f32,
}

#[derive(Deserialize, Serialize)]
struct Document<T> {
    text: T,
}

pub(super) async fn embeddings(
    Own(gateway): Own,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (options, request, format) = body.read(|fields| {
        let options = pooling_options(fields, &headers)?;
        let inputs = completions::inputs(fields, "input")?.into_iter().map(|input| match input {
            Input::Text(text) => EmbedInput::Text(text),
            Input::Tokens(tokens) => EmbedInput::Tokens(tokens),
        });
        let request = EmbedRequest {
            inputs: inputs.collect(),
            add_special_tokens: fields.optional("add_special_tokens")?.unwrap_or(true),
            dimensions: fields.optional("dimensions")?,
        };
        Ok((options, request, fields.or_default("encoding_format")?))
    })?;
    let pooled = gateway.embed(request, options).await?;
    let json = aside(pooled.held.bytes(), || {
        let items = pooled.values.iter().enumerate();
        let items =
            items.map(|(index, it)| Item::Embedding { index, embedding: vector(it, format) });
        json("embd", &pooled, list(items))
    });
    Ok(respond(json, pooled))
}

pub(super) async fn score(
    Own(gateway): Own,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (options, request, names) = body.read(|fields| {
        let is_given = |name: &str| !["", "null"].contains(&fields.json(name));
        let by_side = |side: usize| SCORE_FIELDS.into_iter().find(|names| is_given(names[side]));
        let names = by_side(1).or(by_side(0)).unwrap_or(SCORE_FIELDS[0]);
        let request = score_request(fields, texts(fields, names[0])?, names[1])?;
        Ok((pooling_options(fields, &headers)?, request, names))
    })?;
    let pooled = gateway.score(request, options).await.map_err(|error| renamed(error, names))?;
    let items =
        pooled.values.iter().enumerate().map(|(index, &score)| Item::Score { index, score });
    Ok(respond(json("score", &pooled, list(items)), pooled))
}

pub(super) async fn rerank(
    Own(gateway): Own,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    let (options, request, top_n, returns_documents) = body.read(|fields| {
        let request = score_request(fields, vec![fields.required("query")?], "documents")?;
        let returns_documents = fields.optional("return_documents")?.unwrap_or(true);
        Ok((
            pooling_options(fields, &headers)?,
            request,
            fields.or_default("top_n")?,
            returns_documents,
        ))
    })?;
    let documents = returns_documents.then(|| request.documents.clone());
    let pooled = gateway.score(request, options).await;
    let mut pooled = pooled.map_err(|error| renamed(error, ["query", "documents"]))?;
    let bytes = documents.iter().flatten().map(String::len).sum();
    pooled.held.add_bytes(bytes)?;
    let results = pooled.ranking(top_n).into_iter().map(|index| Ranked {
        index,
        document: documents.as_ref().map(|all| Document { text: all[index].as_str() }),
        relevance_score: pooled.values[index],
    });
    let results = results.collect();
    Ok(respond(aside(bytes, || json("rerank", &pooled, Content::Ranking { results })), pooled))
}

fn pooling_options(fields: &Fields, headers: &HeaderMap) -> Result<PoolingOptions, ApiError> {
    fields.refuse(UNSUPPORTED)?;
    // Earlier releases of vLLM had the other two names.
    let activations = ["use_activation", "normalize", "activation"].map(|it| fields.optional(it));
    Ok(PoolingOptions {
        model: options::model(fields)?,
        request_id: options::request_id(fields, headers)?,
        truncate_prompt_tokens: fields.optional("truncate_prompt_tokens")?,
        truncation_side: fields.or_default("truncation_side")?,
        use_activation: activations.into_iter().find_map(Result::transpose).transpose()?,
        priority: fields.or_default("priority")?,
        cache_salt: fields.or_default("cache_salt")?,
        deadline: None,
        trace: TraceContext::from_headers(|name| headers.get(name)?.to_str().ok()),
    })
}

fn score_request(
    fields: &Fields,
    queries: Vec<String>,
    documents: &str,
) -> Result<ScoreRequest, ApiError> {
    Ok(ScoreRequest {
        queries,
        documents: texts(fields, documents)?,
        instruction: fields.optional("instruction")?,
        max_tokens_per_query: fields.or_default("max_tokens_per_query")?,
        max_tokens_per_doc: fields.or_default("max_tokens_per_doc")?,
    })
}

/// A text, or a list of them. Cohere's and Jina's clients may put each in an object.
fn texts(fields: &Fields, name: &str) -> Result<Vec<String>, ApiError> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or an object with a `text`")]
    enum Text {
        Plain(String),
        Object(Document<String>),
    }

    let texts: Vec<Text> = match fields.json(name).starts_with('[') {
        true => fields.required(name)?,
        false => vec![fields.required(name)?],
    };
    Ok(texts
        .into_iter()
        .map(|(Text::Plain(text) | Text::Object(Document { text }))| text)
        .collect())
}

/// The gateway's refusal, with a route's own names for the queries and the documents.
fn renamed(error: baton_gateway::Error, [queries, documents]: [&'static str; 2]) -> ApiError {
    ApiError::of_route(error, |field| match field {
        "queries" => queries,
        "documents" => documents,
        other => other,
    })
}

fn vector(values: &[f32], format: EncodingFormat) -> Vector<'_> {
    match format {
        EncodingFormat::Float => Vector::Floats(values),
        EncodingFormat::Base64 => {
            let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
            Vector::Base64(BASE64_STANDARD.encode(bytes))
        }
    }
}

fn list<'a>(items: impl Iterator<Item = Item<'a>>) -> Content<'a> {
    Content::List { object: "list", created: unix_seconds(), data: items.collect() }
}

fn json<T>(id_prefix: &str, pooled: &Pooled<T>, content: Content<'_>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Answer<'a> {
        id: String,
        model: &'a str,
        system_fingerprint: &'a str,
        #[serde(flatten)]
        content: Content<'a>,
        usage: Usage,
    }

    #[derive(Serialize)]
    struct Usage {
        prompt_tokens: u32,
        total_tokens: u32,
    }

    let Pooled { request_id, model, fingerprint, prompt_tokens, .. } = pooled;
    let usage = Usage { prompt_tokens: *prompt_tokens, total_tokens: *prompt_tokens };
    let id = format!("{id_prefix}-{request_id}");
    let answer = Answer { id, model, system_fingerprint: fingerprint, content, usage };
    serde_json::to_vec(&answer).expect("it has no map")
}

fn respond<T>(json: Vec<u8>, pooled: Pooled<T>) -> Response {
    with_request_id(held_json(json, pooled.held), &pooled.request_id)
}
