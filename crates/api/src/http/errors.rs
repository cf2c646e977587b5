//! The errors of routing, and the body that an error gets on each API's routes.

use axum::extract::Request;
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::{Value, json};

use crate::openai::error::ApiError;
use crate::refusals::Reason;

pub(super) fn is_kserve(path: &str) -> bool {
    // Cohere's clients call a route that only shares the prefix.
    path == "/v2" || (path.starts_with("/v2/") && path != "/v2/rerank")
}

/// Gives every error on Anthropic's and KServe's routes that API's body, whichever layer has refused
/// the request.
pub(super) async fn translate(request: Request, next: Next) -> Response {
    let body: fn(&ApiError) -> Value = match request.uri().path() {
        path if path.starts_with("/v1/messages") => ApiError::anthropic_body,
        path if is_kserve(path) => |error| json!({"error": error.message}),
        _ => return next.run(request).await,
    };
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = body(&error).to_string().into();
    }
    response
}

pub(super) async fn unknown_route(uri: Uri) -> ApiError {
    let message = format!(
        "there is no route {:?}; /openapi.json lists the routes, such as /v1/chat/completions \
         and /v1/completions",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, message).because(Reason::UNSUPPORTED)
}

pub(super) async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}; see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
}
