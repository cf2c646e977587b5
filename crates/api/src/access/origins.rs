//! The web pages whose scripts may call a port, by CORS.

use std::str::FromStr;
use std::time::Duration;

use axum::http::{HeaderValue, Uri};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

/// How long a browser may rely on the answer to a preflight request.
const PREFLIGHT_MAX_AGE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowedOrigins {
    Any,
    /// Each as a browser spells it in the `origin` header.
    Only(Vec<HeaderValue>),
}

impl AllowedOrigins {
    pub(crate) fn layer(&self) -> CorsLayer {
        let origins = match self {
            Self::Any => AllowOrigin::any(),
            Self::Only(origins) => AllowOrigin::list(origins.clone()),
        };
        CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(Any)
            // A wildcard would not cover `authorization`.
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true)
            .expose_headers(Any)
            .max_age(PREFLIGHT_MAX_AGE)
    }
}

/// Reads a JSON list, as vLLM does, or origins with commas between them.
impl FromStr for AllowedOrigins {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names: Vec<String> = if text.trim_start().starts_with('[') {
            serde_json::from_str(text).map_err(|error| {
                format!(r#"expected a JSON list such as '["https://example.com"]': {error}"#)
            })?
        } else {
            text.split(',').map(str::to_owned).collect()
        };
        let names = names.iter().map(|name| name.trim());
        if names.clone().any(|name| name == "*") {
            return Ok(Self::Any);
        }
        let origins = names.map(|name| {
            origin(name).ok_or(format!(
                "{name:?} is neither * nor an origin such as https://example.com:3000"
            ))
        });
        origins.collect::<Result<_, _>>().map(Self::Only)
    }
}

/// Browsers send an origin in lower case, with neither a final slash nor its scheme's usual port.
fn origin(name: &str) -> Option<HeaderValue> {
    let uri: Uri = name.to_ascii_lowercase().parse().ok()?;
    let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str());
    if uri.path_and_query()? != "/" || authority.contains(['*', '@']) {
        return None;
    }
    let authority = match (scheme, uri.port_u16()) {
        ("http", Some(80)) | ("https", Some(443)) => uri.host()?,
        _ => authority,
    };
    format!("{scheme}://{authority}").try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origins_are_read_as_browsers_send_them() {
        for (text, want) in [
            (
                r#"["https://a.example", "http://[::1]:81"]"#,
                &["https://a.example", "http://[::1]:81"][..],
            ),
            ("HTTPS://A.example:443/, http://b:443\r\n", &["https://a.example", "http://b:443"]),
            ("chrome-extension://abc", &["chrome-extension://abc"]),
            ("[]", &[]),
        ] {
            let want = want.iter().map(|it| HeaderValue::from_static(it)).collect();
            assert_eq!(text.parse(), Ok(AllowedOrigins::Only(want)));
        }
        assert_eq!(["*", r#"["*"]"#].map(str::parse), [const { Ok(AllowedOrigins::Any) }; 2]);
    }

    #[test]
    fn what_no_browser_would_match_is_refused() {
        for text in ["a.example", "a:3000", "null", "https://*.a", "http://a/app", "http://u@a", ""]
        {
            let error = text.parse::<AllowedOrigins>().unwrap_err();
            assert!(error.starts_with(&format!("{text:?} is neither")), "{error}");
        }
        assert!("[*]".parse::<AllowedOrigins>().unwrap_err().contains("JSON list"));
    }
}
