//! Requests sent straight to one worker, which a gateway would not let a test choose.

use baton_core::{FinishReason, Request, SampledToken, SamplingParams};
use baton_proto::link::{End, Terms};
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{GatewayFrame, WorkerFrame, worker_frame};
use futures::channel::mpsc;
use tonic::Streaming;

use crate::Server;

const ID: u64 = 1;
/// Within the vocabulary of every tiny model.
const TOKEN_IDS: u32 = 256;

/// Asks for exactly `max_tokens` sampled tokens and their log-probabilities. Prompts of different
/// seeds share no page.
pub fn request(seed: u32, prompt_tokens: u32, max_tokens: u32) -> Request {
    let token = |at: u32| (seed / (1 + at % 2 * TOKEN_IDS) + 7 * at * at) % TOKEN_IDS;
    let sampling = SamplingParams {
        temperature: 1.0,
        seed: seed.into(),
        logprobs: Some(0),
        ..Default::default()
    };
    let prompt = Request::new((0..prompt_tokens).map(token).collect());
    Request { max_tokens: Some(max_tokens), sampling, ..prompt }
}

/// One request on a link of its own.
pub struct Direct {
    outgoing: mpsc::UnboundedSender<GatewayFrame>,
    incoming: Streaming<WorkerFrame>,
    tokens: Vec<SampledToken>,
    finish: Option<FinishReason>,
}

impl Direct {
    /// Returns once the request has its first token.
    pub async fn begin(worker: &Server, request: &Request) -> Self {
        Self::begin_on(worker, request, Terms::default()).await
    }

    pub async fn begin_on(worker: &Server, request: &Request, terms: Terms) -> Self {
        let (outgoing, frames) = mpsc::unbounded();
        outgoing.unbounded_send(GatewayFrame::open()).unwrap();
        outgoing.unbounded_send(GatewayFrame::submit_on(ID, request.clone(), terms)).unwrap();
        let link = WorkerClient::new(worker.grpc.channel.clone()).link(frames).await;
        let incoming = link.unwrap().into_inner();
        let mut direct = Self { outgoing, incoming, tokens: Vec::new(), finish: None };
        while direct.tokens.is_empty() {
            direct.read().await;
        }
        direct
    }

    pub async fn run(worker: &Server, request: &Request) -> Vec<SampledToken> {
        Self::begin(worker, request).await.finish().await.0
    }

    pub fn cancel(&self) {
        self.outgoing.unbounded_send(GatewayFrame::cancel(ID)).unwrap();
    }

    pub async fn finish(mut self) -> (Vec<SampledToken>, FinishReason) {
        loop {
            match self.finish {
                Some(finish) => return (self.tokens, finish),
                None => self.read().await,
            }
        }
    }

    async fn read(&mut self) {
        let frame = self.incoming.message().await.unwrap().expect("the link is open");
        let Some(worker_frame::Kind::Update(update)) = frame.kind else { return };
        for output in update.outputs {
            self.tokens.extend(output.tokens.into_iter().map(SampledToken::from));
            self.finish = output.end.map(|end| End::from(end).unwrap());
        }
    }
}
