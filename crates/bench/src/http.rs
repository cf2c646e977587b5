//! HTTP calls, with errors that quote the server.

use anyhow::{Error, Result, anyhow, bail, ensure};
use reqwest::{Client, RequestBuilder, Response, redirect};
use serde_json::Value;

use crate::Server;

/// Of a whole reply, and of one line of a stream.
pub const BODY_BYTES_MAX: usize = 4 << 20;

/// A client for the server, and its URL with no slash at the end.
pub fn client(Server { dialer, address, path }: &Server) -> Result<(Client, String)> {
    // An error only means that the process has a provider already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // A proxy or a redirect would put the load on another host than the one that was named.
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none());
    let builder = builder.default_headers(dialer.headers().clone()).http1_only();
    let (builder, scheme) = match dialer.tls_config() {
        Some(mut config) => {
            config.alpn_protocols = vec![b"http/1.1".into()];
            (builder.use_preconfigured_tls(config), "https")
        }
        None => (builder, "http"),
    };
    Ok((builder.build()?, format!("{scheme}://{address}{}", path.trim_end_matches('/'))))
}

pub async fn call(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(failure)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = body(response).await.unwrap_or_default();
    let said = match serde_json::from_slice::<Value>(&body) {
        Ok(json) => complaint(json.get("error").unwrap_or(&json)),
        Err(_) => String::from_utf8_lossy(&body).into_owned(),
    };
    bail!("HTTP {}: {said}", status.as_u16())
}

pub async fn body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(failure)? {
        body.extend(bytes);
        ensure!(body.len() <= BODY_BYTES_MAX, "its reply is over {BODY_BYTES_MAX} bytes");
    }
    Ok(body)
}

pub fn complaint(error: &Value) -> String {
    error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned)
}

pub fn failure(error: reqwest::Error) -> Error {
    anyhow!("{}", Error::from(error).root_cause())
}
