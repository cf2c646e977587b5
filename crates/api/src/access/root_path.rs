//! The path under which a proxy offers the server.

use std::str::FromStr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::Uri;
use axum::http::uri::PathAndQuery;
use tower::ServiceExt;

/// Such as `/llm`; empty for the root itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RootPath(Arc<str>);

impl FromStr for RootPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = format!("/{}", text.trim_matches('/'));
        let is_path = path.parse::<PathAndQuery>().is_ok_and(|parsed| parsed.path() == path);
        if !is_path || path.contains("//") {
            return Err("expected the path of a URL, such as /llm");
        }
        Ok(Self(path.trim_end_matches('/').into()))
    }
}

impl RootPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Answers with and without the prefix, since some proxies remove it and probes never have it.
    /// `router` and its guard see the same path either way, and the request has `self` as an extension.
    pub(crate) fn before(self, router: Router) -> Router {
        let router = router.with_state(()).map_request(move |mut request: Request| {
            if let Some(uri) = self.strip(request.uri()) {
                *request.uri_mut() = uri;
            }
            request.extensions_mut().insert(self.clone());
            request
        });
        Router::new().fallback_service(router)
    }

    fn strip(&self, uri: &Uri) -> Option<Uri> {
        let rest = uri.path_and_query()?.as_str().strip_prefix(&*self.0)?;
        let mut parts = uri.clone().into_parts();
        parts.path_and_query = Some(Some(rest).filter(|it| it.starts_with('/'))?.parse().ok()?);
        Uri::from_parts(parts).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_segments_are_removed_and_only_once() {
        for (root, uri, want) in [
            ("/llm", "/llm/v1/models?a=b", Some("/v1/models?a=b")),
            ("team/llm/", "http://host/team/llm/health", Some("http://host/health")),
            ("/llm", "/llm/llm/health", Some("/llm/health")),
            ("/", "/health", Some("/health")),
            ("/he", "/health", None),
            ("/llm", "/v1/llm/models", None),
        ] {
            let stripped = root.parse::<RootPath>().unwrap().strip(&uri.parse().unwrap());
            assert_eq!(stripped.map(|uri| uri.to_string()).as_deref(), want);
        }
    }

    #[test]
    fn what_is_not_a_path_is_refused() {
        for root in ["/a b", "/a?b", "/a#b", "https://host/llm"] {
            assert!(root.parse::<RootPath>().is_err(), "{root}");
        }
    }
}
