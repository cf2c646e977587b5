//! An HTTP client.

use std::net::SocketAddr;

use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::Value;

use crate::PATIENCE;

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";
pub const MESSAGES: &str = "/v1/messages";

#[derive(Clone)]
pub struct Http {
    pub address: SocketAddr,
    client: Client,
}

impl Http {
    pub fn new(address: SocketAddr) -> Self {
        install_crypto();
        Self { address, client: Client::builder().no_proxy().timeout(PATIENCE).build().unwrap() }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path)
    }

    pub async fn status(&self, path: &str) -> u16 {
        self.get(path).send().await.unwrap().status().as_u16()
    }

    /// The reply to a request that has to succeed.
    pub async fn call(&self, path: &str, body: &Value) -> Value {
        self.accepted(path, body).await.json().await.unwrap()
    }

    /// The text of a completion.
    pub async fn complete(&self, body: &Value) -> String {
        self.call(COMPLETIONS, body).await["choices"][0]["text"].as_str().unwrap().to_owned()
    }

    /// Every event of a streamed request, which has to end with `[DONE]`.
    pub async fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        let response = self.accepted(path, &body).await;
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let text = response.text().await.unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").expect("the stream ends with [DONE]");
        let events = events.split_terminator("\n\n").filter(|event| !event.starts_with(':'));
        let data = events.map(|event| event.strip_prefix("data: ").unwrap());
        data.map(|json| serde_json::from_str(json).unwrap()).collect()
    }

    pub async fn metrics(&self) -> String {
        self.get("/metrics").send().await.unwrap().text().await.unwrap()
    }

    /// The sum of the series that [`sum_of`] selects, of which there has to be one.
    pub async fn metric(&self, selector: &str) -> f64 {
        let page = self.metrics().await;
        sum_of(&page, selector).unwrap_or_else(|| panic!("{selector} is not in:\n{page}"))
    }

    pub(crate) async fn accepted(&self, path: &str, body: &Value) -> Response {
        let response = self.post(path).json(body).send().await.unwrap();
        assert_eq!(response.status(), 200, "{body}: {}", response.text().await.unwrap());
        response
    }
}

/// The sum of a `/metrics` page's series that have the name and the labels of `selector`, such as
/// `baton_steps_total{mode="mixed"}`. They may have more labels.
pub fn sum_of(page: &str, selector: &str) -> Option<f64> {
    fn split(series: &str) -> (&str, Vec<&str>) {
        let mut parts = series.split(['{', ',', '}']).filter(|part| !part.is_empty());
        (parts.next().unwrap_or_default(), parts.collect())
    }
    let (name, wanted) = split(selector);
    let samples = page.lines().filter(|line| line.starts_with(name));
    let values = samples.filter_map(|line| {
        let (series, value) = line.rsplit_once(' ')?;
        let (its_name, labels) = split(series);
        let is_selected = its_name == name && wanted.iter().all(|label| labels.contains(label));
        is_selected.then(|| value.parse::<f64>().unwrap())
    });
    values.reduce(|sum, value| sum + value)
}

/// reqwest needs a provider even without TLS.
pub fn install_crypto() {
    // It fails if a test has done it before.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider().install_default().ok();
}

/// The status of a request that has to fail, and the `error` object of its body.
pub async fn refusal(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    let mut body: Value = response.json().await.unwrap();
    assert!(body["error"]["message"].is_string(), "{status}: {body}");
    (status, body["error"].take())
}

/// The text of each event of a completion's stream that has a choice.
pub fn texts(events: &[Value]) -> Vec<&str> {
    events.iter().filter_map(|event| event["choices"][0]["text"].as_str()).collect()
}
