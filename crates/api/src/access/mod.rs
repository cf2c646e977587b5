//! Who may use a port, and as which tenant.

mod guard;
mod keys;
mod origins;
mod refusal;
mod remaining;
mod root_path;

use std::time::Duration;

use axum::extract::Request;
use baton_net::{Peer, ServerTls};
use tokio::net::TcpListener;

pub(crate) use self::guard::Caller;
pub use self::guard::Guard;
pub use self::keys::{FlagKeys, Keys};
pub use self::origins::AllowedOrigins;
pub(crate) use self::refusal::Refusal;
pub use self::root_path::RootPath;
use crate::Refusals;

/// A listening socket, and the terms on which it is used.
pub struct Port {
    pub listener: TcpListener,
    pub terms: Terms,
}

/// The default lets everyone in, without TLS, for as long as they like.
#[derive(Clone, Default)]
pub struct Terms {
    pub tls: Option<ServerTls>,
    pub guard: Guard,
    pub refusals: Refusals,
    /// Unset, an HTTP port sends no CORS headers, so no other site's page can read its answers.
    pub allowed_origins: Option<AllowedOrigins>,
    /// What an HTTP port's routes may have before them.
    pub root_path: Option<RootPath>,
    /// Whether an HTTP port lacks `/openapi.json`.
    pub hides_openapi: bool,
    /// After this a client is told to connect anew. Its running calls go on.
    pub max_connection_age: Option<Duration>,
    /// How long a gRPC client may be silent before it is pinged, and then has to answer.
    pub keepalive_interval: Option<Duration>,
}

impl Terms {
    /// Whether a caller needs neither a secret nor a certificate.
    pub fn admit_anyone(&self) -> bool {
        !self.guard.has_secret() && !self.tls.as_ref().is_some_and(ServerTls::is_mutual)
    }

    /// Gives the request its [`Caller`], unless its path is open.
    pub(crate) fn admit(&self, peer: &Peer, request: &mut Request) -> Result<(), Refusal> {
        self.guard.admit(peer, request)
    }
}

impl From<TcpListener> for Port {
    fn from(listener: TcpListener) -> Self {
        Self { listener, terms: Terms::default() }
    }
}
