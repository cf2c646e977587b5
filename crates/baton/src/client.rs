//! What the commands that call a gateway have in common.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use baton_net::{Channel, ClientTls, Dialer, Secret};
use clap::Args;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::security::identity;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Args)]
pub struct UrlArgs {
    /// A gateway's gRPC address, as HOST:PORT or with http:// or https://
    #[arg(long, default_value = "127.0.0.1:8001")]
    url: String,

    #[command(flatten)]
    access: AccessArgs,
}

#[derive(Debug, Args)]
pub struct AccessArgs {
    /// The key to send. Prefer the variable: anyone on the host can read a command line
    #[arg(long, value_name = "KEY", hide_env_values = true, allow_hyphen_values = true)]
    #[arg(help_heading = "Security")]
    api_key: Option<Secret>,

    /// The authority that signed the server's certificate, as PEM [default: the system's]
    #[arg(long, value_name = "FILE", help_heading = "Security")]
    tls_ca: Option<PathBuf>,

    /// A client certificate, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Security")]
    tls_cert: Option<PathBuf>,

    /// The key of --tls-cert, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = "Security")]
    tls_key: Option<PathBuf>,

    /// The name in the gRPC server's certificate [default: the host of --url]
    #[arg(long, value_name = "NAME", help_heading = "Security")]
    tls_server_name: Option<String>,
}

impl UrlArgs {
    /// Connects and makes a first call, whose failure is most likely that of the address.
    pub async fn ask<T>(&self, call: impl AsyncFnOnce(Channel) -> Result<T, Status>) -> Result<T> {
        let url = &self.url;
        let advice = || {
            format!(
                "cannot ask {url:?}; --url has to be the gRPC port of a running gateway, with \
                 https:// if it has TLS"
            )
        };
        let (dialer, address) = self.access.dialer(url)?;
        let answer = async { anyhow::Ok(call(dialer.connect(&address).await?).await) };
        let silent = |_| anyhow!("no answer in {ANSWER_TIMEOUT:?}");
        let answer = timeout(ANSWER_TIMEOUT, answer).await.map_err(silent).flatten();
        answer.with_context(advice)?.map_err(|status| match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => {
                refusal(status).context(format!("{url:?} refuses this --api-key or --tls-cert"))
            }
            _ => refusal(status).context(advice()),
        })
    }
}

impl AccessArgs {
    /// Also gives the `HOST:PORT` of `url`. Without a scheme, any TLS flag turns TLS on.
    pub fn dialer(&self, url: &str) -> Result<(Dialer, String)> {
        let has_tls_flag =
            self.tls_ca.is_some() || self.tls_cert.is_some() || self.tls_server_name.is_some();
        let (has_tls, rest) = match url.split_once("://") {
            None => (has_tls_flag, url),
            Some(("https", rest)) => (true, rest),
            Some(("http", rest)) if !has_tls_flag => (false, rest),
            Some(("http", _)) => bail!("--url {url:?} is plain http beside TLS flags; use https"),
            Some(_) => {
                bail!("--url {url:?} is none of HOST:PORT, http://HOST:PORT and https://HOST:PORT")
            }
        };
        let mut dialer = Dialer::default().resending();
        if let Some(key) = &self.api_key {
            dialer = dialer.with_secret(key).context("invalid --api-key")?;
        }
        if has_tls {
            let (identity, ca) = (identity(&self.tls_cert, &self.tls_key), self.tls_ca.clone());
            dialer = dialer.with_tls(ClientTls::watch(identity, ca, self.tls_server_name.clone())?);
        }
        Ok((dialer, rest.split('/').next().unwrap_or_default().to_owned()))
    }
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
