//! The one way to call a gRPC port.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io, iter, mem};

use futures::FutureExt;
use futures::future::BoxFuture;
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use tonic::transport::{self, Endpoint};
use tower::{Service, service_fn};

use crate::accept::{HANDSHAKE_TIMEOUT, Io};
use crate::{ClientTls, Secret, Unsendable, resend};

/// Large enough that neither a long prompt nor a step's output waits for a window update.
pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Several streams' worth, so that one unread stream does not hold up its connection.
pub const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const BULK_FRAME_BYTES: u32 = 1 << 20;
const BULK_WINDOW_BYTES: u32 = CONNECTION_WINDOW_BYTES / 2;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Names the cluster in which the caller takes a worker to be.
pub const CLUSTER_HEADER: HeaderName = HeaderName::from_static("baton-cluster");

/// The value of [`CLUSTER_HEADER`] for a cluster.
pub fn cluster_header(name: &str) -> HeaderValue {
    const ESCAPED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    let escaped = utf8_percent_encode(name, ESCAPED).to_string();
    HeaderValue::try_from(escaped).expect("it has been escaped")
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DialError(String);

impl From<transport::Error> for DialError {
    /// Its own message is only "transport error".
    fn from(error: transport::Error) -> Self {
        let causes = iter::successors(Some(&error as &dyn Error), |&error| error.source());
        Self(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

/// What a caller shows to be let in. The default shows nothing, and has no TLS.
#[derive(Clone, Default)]
pub struct Dialer {
    headers: Arc<HeaderMap>,
    tls: Option<ClientTls>,
    bulk: bool,
    resends: bool,
}

impl Dialer {
    pub fn with_tls(self, tls: ClientTls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// An API key or a cluster token.
    pub fn with_secret(mut self, secret: &Secret) -> Result<Self, Unsendable> {
        Arc::make_mut(&mut self.headers).insert(AUTHORIZATION, secret.bearer()?);
        Ok(self)
    }

    /// A worker of any other cluster refuses the calls.
    pub fn with_cluster(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.headers).insert(CLUSTER_HEADER, cluster_header(name));
        self
    }

    /// For answers of megabytes, which then come in large frames and seldom wait for a window.
    pub fn for_bulk(self) -> Self {
        Self { bulk: true, ..self }
    }

    /// For a gateway, whose connections age out: a call that it has not taken is sent again.
    pub fn resending(self) -> Self {
        Self { resends: true, ..self }
    }

    /// What goes with each call, for an HTTP client.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The same for TLS, if there is any. It does not include the server's name.
    pub fn tls_config(&self) -> Option<ClientConfig> {
        self.tls.as_ref().map(|tls| ClientConfig::clone(&tls.config.get()))
    }

    /// A new connection to `host:port`.
    pub async fn connect(&self, address: &str) -> Result<Channel, DialError> {
        let tls = self.tls.clone();
        let connector = service_fn(move |uri| open(uri, tls.clone()));
        let inner = self.endpoint(address)?.connect_with_connector(connector).await?;
        Ok(Channel { inner, headers: self.headers.clone(), resends: self.resends })
    }

    /// Like [`Dialer::connect`], but the first call connects.
    pub fn connect_lazy(&self, address: &str) -> Result<Channel, DialError> {
        let tls = self.tls.clone();
        let connector = service_fn(move |uri| open(uri, tls.clone()));
        let inner = self.endpoint(address)?.connect_with_connector_lazy(connector);
        Ok(Channel { inner, headers: self.headers.clone(), resends: self.resends })
    }

    /// Given an `https` address, the gRPC library would add TLS of its own.
    fn endpoint(&self, address: &str) -> Result<Endpoint, DialError> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let origin = format!("{scheme}://{address}").parse();
        let origin = origin.map_err(|_| DialError("the address is not HOST:PORT".into()))?;
        let endpoint = widened(Endpoint::from_shared(format!("http://{address}"))?.origin(origin));
        if !self.bulk {
            return Ok(endpoint);
        }
        Ok(endpoint.max_frame_size(BULK_FRAME_BYTES).initial_stream_window_size(BULK_WINDOW_BYTES))
    }
}

/// Gives an endpoint windows as large as a server's.
pub fn widened(endpoint: Endpoint) -> Endpoint {
    endpoint
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
}

async fn open(uri: Uri, tls: Option<ClientTls>) -> io::Result<TokioIo<Box<dyn Io>>> {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = uri.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await??;
    stream.set_nodelay(true)?;
    let Some(tls) = tls else { return Ok(TokioIo::new(Box::new(stream))) };

    let name = tls.server_name.as_deref().unwrap_or(host);
    let name = ServerName::try_from(name.to_owned())
        .map_err(|_| io::Error::other(format!("{name:?} cannot be a name in a certificate")))?;
    let mut config = ClientConfig::clone(&tls.config.get());
    config.alpn_protocols = vec![b"h2".into()];
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, stream);
    Ok(TokioIo::new(Box::new(timeout(HANDSHAKE_TIMEOUT, handshake).await??)))
}

/// A gRPC channel that adds its [`Dialer`]'s headers to each call. Clones share one connection.
#[derive(Clone)]
pub struct Channel {
    inner: transport::Channel,
    resends: bool,
    headers: Arc<HeaderMap>,
}

impl From<transport::Channel> for Channel {
    fn from(inner: transport::Channel) -> Self {
        Self { inner, headers: Arc::default(), resends: false }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(formatter)
    }
}

impl Service<Request<Body>> for Channel {
    type Response = <transport::Channel as Service<Request<Body>>>::Response;
    type Error = transport::Error;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        for (name, value) in &*self.headers {
            request.headers_mut().insert(name, value.clone());
        }
        if !self.resends {
            return self.inner.call(request).boxed();
        }
        // The one that was polled has a place in the queue, and its clone has not.
        let clone = self.inner.clone();
        resend::call(mem::replace(&mut self.inner, clone), request).boxed()
    }
}
