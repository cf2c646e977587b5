//! The connections of an HTTP port, from their start to their end.
//!
//! Not `axum::serve`, which would wait for a request's headers for ever.

use std::error::Error;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use baton_net::Connection;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::sync::watch;
use tokio::time::sleep;
use tower::ServiceExt;

use crate::access::Port;
use crate::refusals::{HTTP, Reason, Refusals, Refused};

/// For a request's headers, from the start of its connection or the end of the last response. It is
/// longer than most clients and proxies keep an idle connection, so they are the first to close it.
pub const HEADERS_TIMEOUT: Duration = Duration::from_secs(120);
/// What an HTTP/1 connection buffers, and so the size of a request's headers.
const BUFFER_BYTES_MAX: usize = 32 << 10;

/// Answers until `shutdown` resolves and the open requests have ended. Each request has its
/// [`baton_net::Peer`] as an extension.
pub async fn serve(
    Port { mut listener, terms }: Port,
    router: Router,
    headers_timeout: Duration,
    shutdown: impl Future<Output = ()>,
) {
    // So the routes are prepared once, and not for each request.
    let router = router.with_state(());
    let closing = watch::Sender::new(());
    let mut shutdown = pin!(shutdown);
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut shutdown => break,
        };
        let connection = Connection::accept(stream, terms.tls.as_ref(), "http/1.1");
        let (router, refusals) = (router.clone(), terms.refusals.clone());
        tokio::spawn(answer(connection, router, refusals, headers_timeout, closing.subscribe()));
    }
    drop(listener);
    closing.send_replace(());
    closing.closed().await;
}

async fn answer(
    connection: Connection,
    router: Router,
    refusals: Refusals,
    headers_timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    let (peer, has_asked) = (connection.peer().clone(), AtomicBool::new(false));
    let service = service_fn(|mut request: Request<Incoming>| {
        has_asked.store(true, Ordering::Relaxed);
        request.extensions_mut().insert(peer.clone());
        router.clone().oneshot(request)
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(headers_timeout)
        .max_buf_size(BUFFER_BYTES_MAX);
    let mut serving = pin!(builder.serve_connection(TokioIo::new(connection), service));
    // The library's timer starts only once the first bytes have shown which version is spoken.
    let has_asked_in_time = async {
        sleep(headers_timeout).await;
        has_asked.load(Ordering::Relaxed)
    };
    tokio::select! {
        ended = &mut serving => return ended.unwrap_or_else(|error| record_unparsed(&refusals, &*error)),
        false = has_asked_in_time => return,
        _ = closing.changed() => serving.as_mut().graceful_shutdown(),
    }
    let _ = serving.await;
}

/// The library itself answers a request whose head it cannot parse, and then ends the connection.
fn record_unparsed(refusals: &Refusals, error: &(dyn Error + 'static)) {
    let reason = match error.downcast_ref::<hyper::Error>() {
        Some(error) if error.is_parse_too_large() => Reason::TOO_LARGE,
        Some(error) if error.is_parse() => Reason::MALFORMED,
        _ => return,
    };
    refusals.record(Refused { front: HTTP, reason, request_id: None, field: None, message: "" });
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use axum::routing::get;
    use baton_gateway::testing::soon;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn a_client_has_a_limited_time_for_its_headers_and_none_for_its_answer() {
        let timeout = Duration::from_millis(300);
        let slow = move || async move {
            sleep(3 * timeout).await;
            "late"
        };
        for (sent, want) in [
            ("", ""),
            ("PRI * ", ""),
            ("GET / HTTP/1.1\r\n", ""),
            ("GET / HTTP/1.1\r\n\r\n", "late"),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            client.write_all(sent.as_bytes()).await.unwrap();
            let router = Router::new().route("/", get(slow));
            tokio::spawn(serve(listener.into(), router, timeout, pending()));

            let mut reply = String::new();
            soon(client.read_to_string(&mut reply)).await.unwrap();
            assert_eq!(reply.rsplit("\r\n").next(), Some(want), "{sent:?}");
        }
    }
}
