//! Fetching and deleting stored responses.

use axum::Json;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use baton_gateway::Error;
use baton_proto::inbound::aside;
use baton_sessions::ResponseId;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::OwnSessions;
use super::items;
use crate::http::send::held_json;
use crate::openai::error::ApiError;

const ID_PREFIX: &str = "resp_";
/// The items on one page of a list, as at OpenAI.
const PAGE_ITEMS_DEFAULT: usize = 20;
const PAGE_ITEMS_MAX: usize = 100;

pub fn public_id(id: ResponseId) -> String {
    format!("{ID_PREFIX}{id}")
}

pub fn parse_id(public: &str) -> Option<ResponseId> {
    ResponseId::parse(public.strip_prefix(ID_PREFIX)?)
}

pub fn not_found(public: &str) -> ApiError {
    let message = format!(
        "there is no stored response {public:?}; it was deleted, has expired or was never stored"
    );
    ApiError::new(StatusCode::NOT_FOUND, message)
}

/// The response that the path names.
pub(super) struct Named(ResponseId);

impl<S: Send + Sync> FromRequestParts<S> for Named {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = Path::<String>::from_request_parts(parts, state).await;
        let Path(public) =
            path.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
        parse_id(&public).map(Self).ok_or_else(|| not_found(&public))
    }
}

impl Named {
    fn found<T>(&self, read: Result<Option<T>, baton_sessions::Error>) -> Result<T, ApiError> {
        read.map_err(Error::from)?.ok_or_else(|| not_found(&public_id(self.0)))
    }
}

fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, ApiError> {
    let query = Query::try_from_uri(uri);
    Ok(query.map_err(|error| ApiError::new(error.status(), error.body_text()))?.0)
}

pub(super) async fn retrieve(
    OwnSessions(sessions): OwnSessions,
    named: Named,
    uri: Uri,
) -> Result<Response, ApiError> {
    #[derive(Deserialize)]
    struct Options {
        stream: Option<bool>,
    }

    if query::<Options>(&uri)?.stream == Some(true) {
        let message = "a stored response cannot be streamed again; remove stream";
        return Err(ApiError::unsupported("stream", message));
    }
    let body = named.found(sessions.responses().body(named.0).await)?;
    Ok(held_json(body.to_vec(), body))
}

pub(super) async fn delete(
    OwnSessions(sessions): OwnSessions,
    named: Named,
) -> Result<Response, ApiError> {
    let existed = sessions.responses().delete(named.0).await;
    named.found(existed.map(|existed| existed.then_some(())))?;
    let body = json!({"id": public_id(named.0), "object": "response.deleted", "deleted": true});
    Ok(Json(body).into_response())
}

pub(super) async fn input_items(
    OwnSessions(sessions): OwnSessions,
    named: Named,
    uri: Uri,
) -> Result<Response, ApiError> {
    #[derive(Deserialize)]
    struct Page {
        after: Option<String>,
        limit: Option<usize>,
        order: Option<Order>,
    }

    #[derive(Deserialize, PartialEq)]
    #[serde(rename_all = "lowercase")]
    enum Order {
        Asc,
        Desc,
    }

    let Page { after, limit, order } = query(&uri)?;
    let limit = limit.unwrap_or(PAGE_ITEMS_DEFAULT);
    if !(1..=PAGE_ITEMS_MAX).contains(&limit) {
        return Err(ApiError::invalid("limit", format!("limit must be 1 to {PAGE_ITEMS_MAX}")));
    }
    let input = named.found(sessions.responses().input(named.0).await)?;
    let mut all = items::decode(&input)?;
    if order != Some(Order::Asc) {
        all.reverse();
    }
    let mut rest = &all[..];
    if let Some(after) = after {
        let unknown = || ApiError::invalid("after", format!("the input has no item {after:?}"));
        rest = &all[1 + all.iter().position(|item| item.id == after).ok_or_else(unknown)?..];
    }
    let page = &rest[..limit.min(rest.len())];
    let [first_id, last_id] = [page.first(), page.last()].map(|item| item.map(|item| &item.id));
    let body = aside(input.len(), || {
        let list = json!({"object": "list", "data": page, "first_id": first_id, "last_id": last_id,
            "has_more": page.len() < rest.len()});
        list.to_string().into_bytes()
    });
    Ok(held_json(body, input))
}
