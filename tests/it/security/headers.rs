//! CORS, and the two headers that a key may come in.

use baton_tests::models::tiny;
use baton_tests::{Server, assert_contains};
use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};

const OURS: &str = "https://app.example";

async fn from(origin: &str, request: RequestBuilder) -> (u16, HeaderMap) {
    let reply = request.header("origin", origin).send().await.unwrap();
    (reply.status().as_u16(), reply.headers().clone())
}

/// What a browser asks before it sends a page's request with a key.
fn preflight(server: &Server) -> RequestBuilder {
    (server.http.request(Method::OPTIONS, "/v1/chat/completions"))
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization,content-type")
}

#[tokio::test]
async fn only_pages_of_the_named_origins_may_read_answers_and_refusals() {
    let flags = format!(r#"--api-key k --allowed-origins ["{OURS}/"]"#);
    let (closed, named, open) = tokio::join!(
        Server::serve(tiny(), ""),
        Server::serve(tiny(), &flags),
        Server::serve(tiny(), "--allowed-origins *")
    );
    for (server, origin, want) in [
        (&closed, OURS, None),
        (&named, OURS, Some(OURS)),
        (&named, "https://app.example.other.example", None),
        (&named, "null", None),
        (&open, OURS, Some("*")),
    ] {
        let models = || server.http.get("/v1/models");
        for request in [preflight(server), models(), models().bearer_auth("k")] {
            let (_, headers) = from(origin, request).await;
            let allowed = headers.get("access-control-allow-origin");
            assert_eq!(allowed.map(|it| it.to_str().unwrap()), want, "{origin}");
        }
    }

    let (status, headers) = from(OURS, preflight(&named)).await;
    assert_eq!(status, 200);
    assert_eq!(headers["access-control-allow-headers"], "authorization,content-type");
    let (status, headers) = from(OURS, named.http.get("/v1/models")).await;
    assert_eq!(status, 401);
    assert_eq!(headers["access-control-expose-headers"], "*");
    assert_contains(headers["vary"].to_str().unwrap(), "origin");
}

#[tokio::test]
async fn a_valid_key_in_either_header_admits() {
    let server = Server::serve(tiny(), "--api-key right").await;
    for (bearer, api_key, want) in [
        (None, Some("right"), 200),
        (Some("stray"), Some("right"), 200),
        (Some("right"), Some("stray"), 200),
        (Some("stray"), Some("stray"), 401),
        (None, Some(""), 401),
    ] {
        let mut request = server.http.get("/version");
        if let Some(key) = bearer {
            request = request.bearer_auth(key);
        }
        if let Some(key) = api_key {
            request = request.header("x-api-key", key);
        }
        assert_eq!(request.send().await.unwrap().status(), want, "{bearer:?} {api_key:?}");
    }
}
