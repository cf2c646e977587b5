//! A connection that a port has accepted.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Timeout, timeout};
use tokio_rustls::{Accept, TlsAcceptor};
use tonic::transport::server::Connected;

use crate::census::{CENSUS, Key, Registration};
use crate::{InUse, ServerTls};

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The other end of a [`Connection`].
#[derive(Clone, Debug)]
pub struct Peer {
    lacks_certificate: Arc<AtomicBool>,
    connected: Instant,
    key: Key,
}

impl Peer {
    /// Whether the port asks for a client certificate, and has not been shown one.
    pub fn lacks_certificate(&self) -> bool {
        self.lacks_certificate.load(Ordering::Acquire)
    }

    pub fn connection_age(&self) -> Duration {
        self.connected.elapsed()
    }

    /// For a request that has been received, and whose caller is known.
    pub fn keep_open(&self) -> InUse {
        self.key.in_use()
    }
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// The handshake is part of the first read or write. So it runs on the connection's own task, and a
/// client that is slow at it holds up no other.
pub struct Connection {
    state: State,
    peer: Peer,
    registration: Registration,
}

enum State {
    Greeting(Pin<Box<Timeout<Accept<TcpStream>>>>),
    Open(Box<dyn Io>),
    Failed,
}

impl Connection {
    /// `protocol` is the ALPN name of what the port speaks.
    pub fn accept(stream: TcpStream, tls: Option<&ServerTls>, protocol: &str) -> Self {
        // A token is a small write, which Nagle's algorithm would hold until the last one is
        // acknowledged.
        if let Err(error) = stream.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
        let state = match tls {
            Some(tls) => {
                let mut config = ServerConfig::clone(&tls.config.get());
                config.alpn_protocols = vec![protocol.into()];
                let handshake = TlsAcceptor::from(Arc::new(config)).accept(stream);
                State::Greeting(Box::pin(timeout(HANDSHAKE_TIMEOUT, handshake)))
            }
            None => State::Open(Box::new(stream)),
        };
        let lacks_certificate = Arc::new(tls.is_some_and(ServerTls::is_mutual).into());
        let registration = CENSUS.register();
        let peer = Peer { lacks_certificate, connected: Instant::now(), key: registration.key };
        Self { state, peer, registration }
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    fn poll_open(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Pin<&mut dyn Io>>> {
        self.registration.check(context)?;
        if let State::Greeting(handshake) = &mut self.state {
            let outcome = ready!(handshake.as_mut().poll(context));
            self.state = State::Failed;
            let stream = outcome?.inspect_err(|error| tracing::debug!(%error, "no handshake"))?;
            if stream.get_ref().1.peer_certificates().is_some() {
                self.peer.lacks_certificate.store(false, Ordering::Release);
            }
            self.state = State::Open(Box::new(stream));
        }
        Poll::Ready(match &mut self.state {
            State::Open(stream) => Ok(Pin::new(&mut **stream)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        })
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_open(context))?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_open(context))?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_open(context))?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_open(context))?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.state {
            State::Open(stream) => Pin::new(stream).poll_shutdown(context),
            State::Greeting(_) | State::Failed => Poll::Ready(Ok(())),
        }
    }
}
