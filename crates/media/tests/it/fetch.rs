use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::Redirect;
use axum::routing::get;
use baton_media::{FETCH_TIMEOUT, FILE_BYTES_MAX, FetchError, Fetcher};
use futures::stream;
use tokio::net::TcpListener;

/// A server on loopback, and the count of the files that it has given out.
async fn server() -> (SocketAddr, Arc<AtomicUsize>) {
    let served = Arc::new(AtomicUsize::new(0));
    let count = served.clone();
    let file = async move || {
        count.fetch_add(1, Ordering::Relaxed);
        "picture"
    };
    let redirect = async |Query(query): Query<HashMap<String, String>>| Redirect::to(&query["to"]);
    let chunks = || stream::repeat(Ok::<_, Infallible>(vec![0; 1 << 20]));
    let routes = Router::new()
        .route("/file", get(file))
        .route("/redirect", get(redirect))
        .route("/loop", get(async || Redirect::to("/loop")))
        .route("/large", get(async || vec![0; FILE_BYTES_MAX + 1]))
        .route("/endless", get(async move || Body::from_stream(chunks())))
        .route(
            "/stuck",
            get(async || Body::from_stream(stream::pending::<Result<String, Infallible>>())),
        );
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, routes).into_future());
    (address, served)
}

fn allowing(domain: impl ToString, timeout: Duration) -> Fetcher {
    Fetcher::new(vec![domain.to_string().parse().unwrap()], timeout).unwrap()
}

#[tokio::test]
async fn only_allowed_hosts_are_asked() {
    let ((allowed, _), (other, served)) = (server().await, server().await);
    let fetcher = allowing(allowed, FETCH_TIMEOUT);
    let refused = |host: &str| Err(FetchError::NotAllowed(host.into()));
    for (url, want) in [
        (format!("http://{allowed}/file"), Ok(b"picture"[..].into())),
        (format!("http://{allowed}/redirect?to=/file"), Ok(b"picture"[..].into())),
        (format!("http://{other}/file"), refused("127.0.0.1")),
        (format!("http://{allowed}@{other}/file"), refused("127.0.0.1")),
        (format!("http://localhost:{}/file", allowed.port()), refused("localhost")),
        (
            format!("http://{allowed}/redirect?to=http://{other}/file"),
            Err(FetchError::RedirectNotAllowed),
        ),
        (
            format!("http://{allowed}/redirect?to=//{other}/file"),
            Err(FetchError::RedirectNotAllowed),
        ),
        (
            format!("http://{allowed}/redirect?to=ftp://{allowed}/file"),
            Err(FetchError::RedirectNotAllowed),
        ),
    ] {
        assert_eq!(fetcher.fetch(&url).await, want, "{url}");
    }
    let url = format!("http://{other}/file");
    assert_eq!(Fetcher::default().fetch(&url).await, refused("127.0.0.1"));
    assert_eq!(served.load(Ordering::Relaxed), 0);

    allowing("127.0.0.1", FETCH_TIMEOUT).fetch(&url).await.unwrap();
    assert_eq!(served.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_download_is_bounded() {
    let (address, _) = server().await;
    let (short, long) = (Duration::from_millis(100), Duration::from_secs(60));
    for (path, timeout, want) in [
        ("missing", long, FetchError::Status(StatusCode::NOT_FOUND)),
        ("loop", long, FetchError::TooManyRedirects),
        ("large", long, FetchError::TooLarge),
        ("endless", long, FetchError::TooLarge),
        ("stuck", short, FetchError::TooSlow(short)),
    ] {
        let outcome = allowing(address, timeout).fetch(&format!("http://{address}/{path}")).await;
        assert_eq!(outcome.map(|file| file.len()), Err(want), "{path}");
    }
}
