//! HTTP/2 settings, and gRPC within one process.

use std::future::ready;
use std::io;
use std::time::Duration;

use baton_net::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES, widened};
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint, Server};

/// Calls on one connection. A client may also cancel them all at once, which the HTTP/2 library
/// would otherwise take for an attack.
const STREAMS_MAX: u32 = 4096;
/// Bytes under way in each direction of an in-process connection.
const PIPE_BYTES: usize = 256 << 10;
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
