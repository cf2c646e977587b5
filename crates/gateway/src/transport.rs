//! HTTP/2 settings, and gRPC within one process.

use std::error::Error;
use std::future::ready;
use std::io;
use std::time::Duration;

use futures::StreamExt;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint, Server};

use crate::LinkError;

/// Large enough that neither a long prompt nor a step's output waits for a window update.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Several streams' worth, so that one unread stream does not hold up its connection.
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
/// Calls on one connection. A client may also cancel them all at once, which the HTTP/2 library
/// would otherwise take for an attack.
const STREAMS_MAX: u32 = 4096;
/// Bytes under way in each direction of an in-process connection.
const PIPE_BYTES: usize = 256 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a worker pings a silent gateway, and how long it then waits for the answer.
const PING_INTERVAL: Duration = Duration::from_secs(10);

/// A gRPC server tuned for many streams of small messages. It sets no limit on pings.
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(STREAMS_MAX)
        .http2_max_pending_accept_reset_streams(Some(STREAMS_MAX as usize))
}

/// A [`server`] for a worker's port. It ends the link of a gateway that is frozen or cut off, and so
/// frees what that gateway's requests hold.
pub fn worker_server() -> Server {
    server()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_INTERVAL))
}

/// A new connection to the worker at `host:port`.
pub(crate) async fn dial(address: &str) -> Result<Channel, LinkError> {
    let unreachable = |error: tonic::transport::Error| {
        // Its own message is only "transport error".
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        LinkError::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
    };
    let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(unreachable)?;
    widened(endpoint).connect_timeout(CONNECT_TIMEOUT).connect().await.map_err(unreachable)
}

fn widened(endpoint: Endpoint) -> Endpoint {
    endpoint
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
}

/// Serves `routes` on the current runtime without a socket, so that nothing but the returned
/// channel can reach them.
pub fn in_process(routes: Routes) -> Channel {
    let (dial, accept) = mpsc::channel(1);
    let connections = ReceiverStream::new(accept).map(io::Result::Ok);
    tokio::spawn(server().add_routes(routes).serve_with_incoming(connections));

    let connector = tower::service_fn(move |_| {
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        ready(dial.try_send(far).map(|()| TokioIo::new(near)))
    });
    widened(Endpoint::from_static("http://in-process")).connect_with_connector_lazy(connector)
}
