//! The ways in which a request can be sent.

use baton_net::Channel;
use baton_tests::http::{CHAT, COMPLETIONS, Http};
use baton_tests::merged;
use serde_json::{Value, json};
use tonic::Status;

use crate::features::{Ask, Feature};
use crate::{kserve, native};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Front {
    Http,
    HttpStream,
    Generate,
    Multiplex,
    Session,
    KServe,
    KServeStream,
    KServeSequence,
}

#[derive(Clone)]
pub struct Client {
    pub http: Http,
    pub channel: Channel,
}

impl Front {
    pub const ALL: [Self; 8] = [
        Self::Http,
        Self::HttpStream,
        Self::Generate,
        Self::Multiplex,
        Self::Session,
        Self::KServe,
        Self::KServeStream,
        Self::KServeSequence,
    ];

    pub fn has(self, feature: Feature) -> bool {
        let is_turn = !matches!(feature, Feature::Echo | Feature::SeveralAnswers | Feature::Crowd);
        match self {
            Self::Http | Self::HttpStream | Self::Generate | Self::Multiplex => true,
            Self::Session => is_turn,
            Self::KServe | Self::KServeStream | Self::KServeSequence => {
                is_turn && !matches!(feature, Feature::Chat | Feature::Tool | Feature::Logprobs)
            }
        }
    }

    /// Returns what must be the same whenever `ask` is sent this way. `id` is new for each call.
    pub async fn send(self, client: &Client, ask: Ask, id: &str) -> Result<String, Status> {
        let channel = client.channel.clone();
        match self {
            Self::Http => whole(&client.http, &ask.http).await,
            Self::HttpStream => streamed(&client.http, ask.http).await,
            Self::Generate => native::generate(channel, ask.grpc).await,
            Self::Multiplex => native::multiplex(channel, ask.grpc).await,
            Self::Session => native::session(channel, ask.grpc, id).await,
            Self::KServe => kserve::batch(channel, ask.http).await,
            Self::KServeStream => kserve::stream(channel, ask.http).await,
            Self::KServeSequence => kserve::sequence(channel, ask.http, id).await,
        }
    }
}

async fn whole(http: &Http, body: &Value) -> Result<String, Status> {
    let reply: Value = serde_json::from_str(&post(http, body).await?).unwrap();
    Ok(reply["choices"].to_string())
}

/// How the text is cut into events may differ, so this returns its length in tokens.
async fn streamed(http: &Http, body: Value) -> Result<String, Status> {
    let body = merged(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let text = post(http, &body).await?;
    let events = text.strip_suffix("\n\ndata: [DONE]\n\n");
    let last =
        events.and_then(|events| events.lines().rev().find_map(|e| e.strip_prefix("data: ")));
    let last: Value = last.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let tokens = last["usage"]["completion_tokens"].as_u64();
    Ok(tokens.ok_or_else(|| Status::unknown(text))?.to_string())
}

async fn post(http: &Http, body: &Value) -> Result<String, Status> {
    let failed = |error: reqwest::Error| Status::from_error(error.into());
    let path = if body.get("messages").is_some() { CHAT } else { COMPLETIONS };
    let response = http.post(path).json(body).send().await.map_err(failed)?;
    match (response.status().as_u16(), response.text().await.map_err(failed)?) {
        (200, text) => Ok(text),
        (400, text) => Err(Status::invalid_argument(text)),
        (status, text) => Err(Status::unknown(format!("{status}: {text}"))),
    }
}
