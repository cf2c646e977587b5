//! The APIs that load is sent to.

mod grpc;
mod openai;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use baton_net::Dialer;
use tokio::time::Instant;

pub use self::grpc::Grpc;
pub use self::openai::OpenAi;
use crate::Turn;

/// One of the gateways or servers that share the load.
#[derive(Clone)]
pub struct Server {
    pub dialer: Dialer,
    /// `HOST:PORT`.
    pub address: String,
    /// What comes before `/v1` in an OpenAI server's paths.
    pub path: String,
}

/// A model, and what its server says of it.
#[derive(Clone, Debug, Default)]
pub struct Served {
    pub name: String,
    pub is_adapter: bool,
    pub max_model_len: Option<u32>,
    pub vocab_size: Option<u32>,
}

impl Served {
    /// A server may answer to more names than it lists.
    fn choose(mut listed: Vec<Self>, name: Option<&str>) -> Result<Self> {
        if let Some(name) = name {
            let unlisted = || Self { name: name.into(), ..Self::default() };
            return Ok(listed
                .into_iter()
                .find(|model| model.name == name)
                .unwrap_or_else(unlisted));
        }
        listed.retain(|model| !model.is_adapter);
        let names: Vec<_> = listed.iter().map(|model| &model.name).collect();
        match names.len() {
            0 => bail!("it serves no model yet"),
            1 => Ok(listed.remove(0)),
            _ => bail!("it serves {names:?}; choose one with --model"),
        }
    }
}

/// As much of a request's answers as has arrived.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    /// Of each chunk that carried tokens, by the index of its answer. No list is empty.
    pub(crate) arrivals: BTreeMap<u32, Vec<Instant>>,
    pub has_logprobs: bool,
    /// Until the server has given its own count, this may be too low.
    pub output_tokens: u32,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// The embeddings.
    pub vectors: u32,
}

impl Answer {
    /// `index` tells a request's answers apart.
    pub fn arrived(&mut self, index: u32, tokens: u32) {
        self.arrivals.entry(index).or_default().push(Instant::now());
        self.output_tokens = self.output_tokens.saturating_add(tokens);
    }

    pub(crate) fn chunks(&self) -> impl Iterator<Item = &Instant> {
        self.arrivals.values().flatten()
    }
}

/// `route` is any number; consecutive ones go to different servers.
pub trait Target: Send + Sync + 'static {
    /// Made ahead of its time, since a long prompt takes a while to encode.
    type Request: Send;

    fn model(&self) -> &Served;

    fn servers(&self) -> usize;

    fn prepare(&self, turn: Turn<'_>, session: Option<&str>) -> Self::Request;

    /// Fills in `answer` as it arrives. It succeeds only if the server has finished the answer.
    fn send(
        &self,
        route: usize,
        request: Self::Request,
        answer: &mut Answer,
    ) -> impl Future<Output = Result<()>> + Send;

    fn open_session(&self, _route: usize, _id: &str) -> impl Future<Output = Result<()>> + Send {
        async { bail!("this API has no sessions") }
    }

    fn close_session(&self, _route: usize, _id: &str) -> impl Future<Output = ()> + Send {
        async {}
    }
}
