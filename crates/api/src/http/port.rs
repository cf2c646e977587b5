//! What every HTTP port has: TLS, a guard, and connections that age out.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Extension, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, Version, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use baton_gateway::Gateway;
use baton_net::Peer;

use super::connections::{self, HEADERS_TIMEOUT};
use super::echo_request_id;
use super::error::ApiError;
use crate::access::{Caller, Port, Refusal, Terms};

/// Answers until `shutdown` resolves and the open requests have ended.
pub async fn serve(
    port: Port,
    router: Router,
    shutdown: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    let router = router
        .layer(middleware::from_fn_with_state(Arc::new(port.terms.clone()), apply_terms))
        .layer(middleware::from_fn(echo_request_id));
    connections::serve(port, router, HEADERS_TIMEOUT, shutdown).await;
    Ok(())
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
    let mut response = next.run(request).await;
    // Closing an idle connection instead would race with the client's next request.
    let is_old = peer.connection_age() >= terms.max_connection_age.unwrap_or(Duration::MAX);
    if is_old && version < Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// The gateway as the caller's tenant.
pub(super) struct Own(pub Gateway);

impl FromRequestParts<Gateway> for Own {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, ApiError> {
        Ok(Self(gateway.for_tenant(Caller::of(&parts.extensions)?.tenant()?)))
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal {
            Refusal::NoKey | Refusal::WrongKey => {
                (StatusCode::UNAUTHORIZED, Some("invalid_api_key"))
            }
            Refusal::NoCertificate | Refusal::WrongToken => (StatusCode::UNAUTHORIZED, None),
            Refusal::NotAdmin | Refusal::OtherCluster => (StatusCode::FORBIDDEN, None),
        };
        Self { code, ..Self::new(status, refusal) }
    }
}
