//! What every HTTP port has: TLS, CORS, a guard, limits on bodies, and connections that age out.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Extension, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use baton_gateway::Gateway;
use baton_net::Peer;

use super::connections::{self, HEADERS_TIMEOUT};
use super::errors::{is_kserve, translate};
use super::{REQUEST_ID, echo_request_id};
use crate::access::{Caller, Port, Refusal, Terms};
use crate::openai::error::ApiError;
use crate::refusals::{HTTP, KSERVE, Reason, Refusals, Refused};
use crate::uploads::{UPLOADS, UploadError, holding};

/// Room for a prompt of several million tokens, as text or as ids.
const BODY_BYTES_MAX: usize = 32 << 20;

/// Answers until `shutdown` resolves and the open requests have ended.
pub async fn serve(
    port: Port,
    router: Router,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let mut router = router
        .layer(middleware::from_fn_with_state(Arc::new(port.terms.clone()), apply_terms))
        .layer(middleware::from_fn_with_state(port.terms.refusals.clone(), record_refusal))
        .layer(middleware::from_fn(translate))
        .layer(middleware::from_fn(echo_request_id));
    // Outside the guard, since a preflight request has no key, and a page has to read refusals too.
    if let Some(origins) = &port.terms.allowed_origins {
        router = router.layer(origins.layer());
    }
    if let Some(root_path) = port.terms.root_path.clone() {
        router = root_path.before(router);
    }
    connections::serve(port, router, HEADERS_TIMEOUT, shutdown).await;
    Ok(())
}

async fn record_refusal(
    State(refusals): State<Refusals>,
    request: Request,
    next: Next,
) -> Response {
    // An error is a probe's way to answer.
    let path = request.uri().path();
    let is_probe = path == "/health" || path.ends_with("/ready");
    let id = request.headers().get(REQUEST_ID).cloned();
    let front = if is_kserve(path) { KSERVE } else { HTTP };
    let response = next.run(request).await;
    let status = response.status();
    let is_refusal = !is_probe || status == StatusCode::UNAUTHORIZED;
    if is_refusal && (status.is_client_error() || status.is_server_error()) {
        let error = response.extensions().get::<ApiError>();
        let reason = error.and_then(|error| error.reason).unwrap_or(status.into());
        // Any key may be blamed for bad JSON, and a path's later parts may be the client's words.
        let param =
            error.and_then(|it| it.param.as_deref()).filter(|_| reason != Reason::MALFORMED);
        refusals.record(Refused {
            front,
            reason,
            request_id: id.as_ref().and_then(|id| id.to_str().ok()),
            field: param.and_then(|param| param.split(['.', '[']).next()),
            message: error.map_or("", |error| &error.message),
        });
    }
    response
}

async fn apply_terms(
    State(terms): State<Arc<Terms>>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    if let Err(refusal) = terms.admit(&peer, &mut request) {
        return ApiError::from(refusal).into_response();
    }
    let version = request.version();
    // The routes that anyone may call read no body.
    let is_known = Caller::of(request.extensions()).is_ok();
    if is_known {
        request = match receive(request).await {
            Ok(request) => request,
            Err(error) => return error.into_response(),
        };
    }
    let in_use = is_known.then(|| peer.keep_open());
    let mut response = holding(next.run(request).await, in_use);
    // Closing an idle connection instead would race with the client's next request.
    let is_old = peer.connection_age() >= terms.max_connection_age.unwrap_or(Duration::MAX);
    if is_old && version < Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// The request with all of its body.
async fn receive(request: Request) -> Result<Request, ApiError> {
    let (head, body) = request.into_parts();
    let is_too_long = |data: &[u8]| data.len() > BODY_BYTES_MAX;
    let data = UPLOADS.receive(Bytes::new(), &mut body.into_data_stream(), is_too_long).await?;
    if is_too_long(&data) {
        let message =
            format!("the body is over the limit of {} MiB; shorten it", BODY_BYTES_MAX >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(Request::from_parts(head, data.into()))
}

/// The gateway as the caller's tenant.
pub(super) struct Own(pub Gateway);

impl FromRequestParts<Gateway> for Own {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, ApiError> {
        Ok(Self(gateway.for_tenant(Caller::of(&parts.extensions)?.tenant()?)))
    }
}

impl From<UploadError> for ApiError {
    fn from(error: UploadError) -> Self {
        match error {
            UploadError::Evicted => Self::new(StatusCode::TOO_MANY_REQUESTS, error),
            UploadError::TooSlow => Self::new(StatusCode::REQUEST_TIMEOUT, error),
            UploadError::Broken(_) => {
                Self::new(StatusCode::BAD_REQUEST, error).because(Reason::MALFORMED)
            }
        }
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal {
            Refusal::NoKey | Refusal::WrongKey => {
                (StatusCode::UNAUTHORIZED, Some("invalid_api_key"))
            }
            Refusal::NoCertificate | Refusal::WrongToken => (StatusCode::UNAUTHORIZED, None),
            Refusal::NotAdmin | Refusal::NoToken | Refusal::OtherCluster => {
                (StatusCode::FORBIDDEN, None)
            }
        };
        Self { code, ..Self::new(status, refusal).because(refusal.reason()) }
    }
}
