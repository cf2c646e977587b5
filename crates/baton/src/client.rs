//! What the commands that call a gateway have in common.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
pub struct UrlArgs {
    /// A gateway's gRPC address
    #[arg(long, default_value = "http://127.0.0.1:8001")]
    url: String,
}

impl UrlArgs {
    /// Connects and makes a first call, whose failure is most likely that of the address.
    pub async fn ask<T>(&self, call: impl AsyncFnOnce(Channel) -> Result<T, Status>) -> Result<T> {
        let url = &self.url;
        let answer = async { call(connect(url).await?).await.map_err(refusal) };
        let silent = |_| anyhow!("no answer in {ANSWER_TIMEOUT:?}");
        timeout(ANSWER_TIMEOUT, answer).await.map_err(silent).flatten().with_context(|| {
            format!("cannot ask {url:?}; --url has to be the gRPC port of a running gateway")
        })
    }
}

async fn connect(url: &str) -> Result<Channel> {
    let address = url.strip_prefix("http://").unwrap_or(url);
    ensure!(!address.contains("://"), "it is neither http://HOST:PORT nor HOST:PORT");
    let channel = Endpoint::from_shared(format!("http://{address}"))?.connect().await;
    channel.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))
}

pub fn refusal(status: Status) -> anyhow::Error {
    anyhow!("{}", printable(status.message()))
}

/// Others chose this text, and none of it is to break a row or command the terminal.
pub fn printable(text: &str) -> String {
    printable_with(text, &[])
}

/// Like [`printable`], but the control characters in `allowed` stay.
pub fn printable_with(text: &str, allowed: &[char]) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let show = |c: char| match (c.is_control() || reorders(c)) && !allowed.contains(&c) {
        true => c.escape_default().collect(),
        false => c.to_string(),
    };
    text.chars().map(show).collect()
}
