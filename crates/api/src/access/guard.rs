//! The check in front of every route of a port.
//! Invariant: a path is closed unless it is listed here.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::Extensions;
use baton_gateway::{Sessions, Tenant};
use baton_net::{CLUSTER_HEADER, Digest, Peer, Watched, cluster_header};

use super::keys::Role;
use super::{Keys, Refusal};

/// What probes and scrapers ask, which have no key and no certificate.
const OPEN_PATHS: &[&str] = &[
    "/health",
    "/ready",
    "/metrics",
    "/v2/health/live",
    "/v2/health/ready",
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    // Without these, `grpcurl` could not ask for health.
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];
const ADMIN_PREFIX: &str = "/baton.v1.Debug/";
/// The exceptions below that prefix. They change nothing, and show no request and no tenant.
const OBSERVER_PATHS: &[&str] =
    &["/baton.v1.Debug/DescribeCluster", "/baton.v1.Debug/DescribeWorker"];
/// A worker's calls that change it or read its files. Neither loopback nor a certificate tells a
/// gateway from its clients, so they need the token.
const WORKER_ADMIN_PREFIX: &str = "/baton.v1.Admin/";

/// What a caller has to show, beyond a certificate.
#[derive(Clone, Default)]
pub enum Guard {
    /// Every caller may make the calls of `Debug`, so this is only for a port on loopback.
    #[default]
    Open,
    /// For clients.
    Keys(Watched<Keys>),
    /// For a worker's callers: one of `tokens`, if there are any.
    Cluster { name: String, tokens: Vec<Digest> },
}

impl Guard {
    pub(super) fn has_secret(&self) -> bool {
        match self {
            Self::Open => false,
            Self::Keys(keys) => keys.get().are_required(),
            Self::Cluster { tokens, .. } => !tokens.is_empty(),
        }
    }

    pub(super) fn admit(&self, peer: &Peer, request: &mut Request) -> Result<(), Refusal> {
        if !OPEN_PATHS.contains(&request.uri().path()) {
            let caller = self.check(peer, request)?;
            request.extensions_mut().insert(caller);
        }
        Ok(())
    }

    fn check(&self, peer: &Peer, request: &Request) -> Result<Caller, Refusal> {
        if peer.lacks_certificate() {
            return Err(Refusal::NoCertificate);
        }
        let bearer = Digest::of_bearer(request.headers());
        match self {
            Self::Open => Ok(Caller(None)),
            Self::Keys(keys) => {
                // Anthropic's clients may send both headers, with a stray key in one of them.
                let (valid, api_key) = (keys.get(), Digest::of_api_key(request.headers()));
                let shown = bearer.filter(|key| valid.contains(key)).or(api_key).or(bearer);
                if valid.find(shown)?.role < role_for(request.uri().path()) {
                    return Err(Refusal::NotAdmin);
                }
                Ok(Caller(Some((keys.clone(), shown))))
            }
            Self::Cluster { name, tokens } => {
                if !tokens.is_empty() && !bearer.is_some_and(|shown| tokens.contains(&shown)) {
                    return Err(Refusal::WrongToken);
                }
                if tokens.is_empty() && request.uri().path().starts_with(WORKER_ADMIN_PREFIX) {
                    return Err(Refusal::NoToken);
                }
                // An operator's client names no cluster.
                match request.headers().get(CLUSTER_HEADER) {
                    Some(theirs) if theirs != cluster_header(name) => Err(Refusal::OtherCluster),
                    _ => Ok(Caller(None)),
                }
            }
        }
    }
}

/// The least role that may call `path`.
fn role_for(path: &str) -> Role {
    match path {
        _ if OBSERVER_PATHS.contains(&path) => Role::Observer,
        _ if path.starts_with(ADMIN_PREFIX) => Role::Admin,
        _ => Role::Client,
    }
}

/// Who made a call. It is looked up again for each request, so that a long call which carries many
/// does not outlast its key.
#[derive(Clone)]
pub(crate) struct Caller(Option<(Watched<Keys>, Option<Digest>)>);

impl Caller {
    pub fn of(extensions: &Extensions) -> Result<&Self, Refusal> {
        extensions.get().ok_or(Refusal::NoKey)
    }

    pub fn tenant(&self) -> Result<Arc<Tenant>, Refusal> {
        let Some((keys, shown)) = &self.0 else { return Ok(Arc::default()) };
        Ok(keys.get().find(*shown)?.tenant.clone())
    }

    /// A port that has no keys has no such caller.
    pub fn check_admin_key(&self) -> Result<(), Refusal> {
        match &self.0 {
            Some((keys, shown)) if keys.get().find(*shown)?.role == Role::Admin => Ok(()),
            _ => Err(Refusal::NotAdmin),
        }
    }

    /// This caller's part of `all`.
    pub fn sessions(&self, all: &Sessions) -> Result<Sessions, Refusal> {
        Ok(all.for_tenant(self.tenant()?))
    }
}
