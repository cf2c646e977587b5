//! Baton's own API.

use anyhow::{Context, Error, Result, anyhow, ensure};
use baton_net::Channel;
use baton_proto::v1::generate_request::{self, Constraint};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, EmbedRequest, GenerateRequest};
use tonic::Status;

use super::{Answer, Served, Server, Target};
use crate::{Batch, Input, Turn};

/// To each server. One connection is read by one task, and carries at most 4,096 calls.
const CONNECTIONS: usize = 8;

pub struct Grpc {
    /// Neighbours lead to different servers.
    channels: Vec<Channel>,
    model: Served,
}

pub enum Request {
    Generate(Box<GenerateRequest>),
    Embed(EmbedRequest),
}

impl Grpc {
    /// `servers` is not empty.
    pub async fn connect(servers: &[Server], model: Option<&str>) -> Result<Self> {
        let mut channels = Vec::new();
        for Server { dialer, address, .. } in
            servers.iter().cycle().take(CONNECTIONS * servers.len())
        {
            let channel = dialer.connect(address).await;
            channels.push(channel.with_context(|| format!("cannot connect to {address}"))?);
        }
        let listed =
            InferenceClient::new(channels[0].clone()).list_models(v1::ListModelsRequest {}).await;
        let served = |model: v1::Model| Served {
            name: model.name,
            is_adapter: !model.parent.is_empty(),
            // A model that is scaled to zero is listed by its name alone.
            max_model_len: Some(model.max_model_len).filter(|&tokens| tokens > 0),
            vocab_size: Some(model.vocab_size).filter(|&tokens| tokens > 0),
        };
        let listed = listed
            .map_err(failure)
            .context("it has to be the gRPC port of a gateway; for an HTTP port, add --api openai");
        let model = listed.and_then(|listed| {
            Served::choose(listed.into_inner().models.into_iter().map(served).collect(), model)
        });
        let model = model.with_context(|| format!("cannot use {}", servers[0].address))?;
        Ok(Self { channels, model })
    }

    fn channel(&self, route: usize) -> Channel {
        self.channels[route % self.channels.len()].clone()
    }

    fn generate_request(&self, turn: Turn<'_>, session: Option<&str>) -> GenerateRequest {
        let message = |(role, content): (&str, _)| v1::ChatMessage {
            role: role.into(),
            content,
            ..Default::default()
        };
        let input = match turn.input() {
            Input::Tokens(ids) => generate_request::Input::Tokens(v1::Tokens { ids }),
            Input::Text(text) => generate_request::Input::Text(text),
            Input::Chat(chat) => {
                let mut messages: Vec<_> = chat.into_iter().map(message).collect();
                messages[0].images.extend(turn.image.map(|file| v1::Image {
                    source: Some(v1::image::Source::File(file.to_vec())),
                    content_offset: 0,
                }));
                generate_request::Input::Chat(v1::Chat { messages, ..Default::default() })
            }
        };
        let workload = turn.workload;
        let (temperature, top_p) = (Some(workload.temperature), workload.top_p);
        let schema = workload.json_schema.as_ref();
        GenerateRequest {
            model: turn.model.unwrap_or(&self.model.name).into(),
            input: Some(input),
            max_tokens: Some(turn.max_tokens),
            ignore_eos: workload.ignore_eos,
            n: workload.n,
            logprobs: workload.logprobs,
            constraint: schema.map(|schema| Constraint::JsonSchema(schema.to_string())),
            sampling: Some(v1::Sampling { temperature, top_p, ..Default::default() }),
            session_id: session.unwrap_or_default().into(),
            ..Default::default()
        }
    }

    fn embed_request(&self, batch: Batch, model: Option<&str>) -> EmbedRequest {
        let (texts, tokens) = match batch {
            Batch::Texts(texts) => (texts, Vec::new()),
            Batch::Tokens(lists) => {
                (Vec::new(), lists.into_iter().map(|ids| v1::Tokens { ids }).collect())
            }
        };
        EmbedRequest {
            model: model.unwrap_or(&self.model.name).into(),
            texts,
            tokens,
            ..Default::default()
        }
    }
}

impl Target for Grpc {
    type Request = Request;

    fn model(&self) -> &Served {
        &self.model
    }

    fn servers(&self) -> usize {
        self.channels.len() / CONNECTIONS
    }

    fn prepare(&self, turn: Turn<'_>, session: Option<&str>) -> Request {
        match turn.batch() {
            Some(batch) => Request::Embed(self.embed_request(batch, turn.model)),
            None => Request::Generate(Box::new(self.generate_request(turn, session))),
        }
    }

    async fn send(&self, route: usize, request: Request, answer: &mut Answer) -> Result<()> {
        let client = InferenceClient::new(self.channel(route));
        match request {
            Request::Generate(request) => generate(client, *request, answer).await,
            Request::Embed(request) => embed(client, request, answer).await,
        }
    }

    async fn open_session(&self, route: usize, id: &str) -> Result<()> {
        let request = v1::OpenSessionRequest { session_id: id.into() };
        SessionsClient::new(self.channel(route)).open_session(request).await.map_err(failure)?;
        Ok(())
    }

    async fn close_session(&self, route: usize, id: &str) {
        let request = v1::CloseSessionRequest { session_id: id.into() };
        // One that stays open expires.
        SessionsClient::new(self.channel(route)).close_session(request).await.ok();
    }
}

async fn generate(
    mut client: InferenceClient<Channel>,
    request: GenerateRequest,
    answer: &mut Answer,
) -> Result<()> {
    let mut stream = client.generate(request).await.map_err(failure)?.into_inner();
    let mut finished = false;
    while let Some(response) = stream.message().await.map_err(failure)? {
        if !response.token_ids.is_empty() {
            answer.arrived(response.index, response.token_ids.len() as u32);
        }
        answer.has_logprobs |= !response.logprobs.is_empty();
        if let Some(usage) = response.usage {
            (answer.prompt_tokens, answer.cached_tokens) =
                (usage.prompt_tokens, usage.cached_tokens);
            finished = true;
        }
    }
    ensure!(finished, "the stream ended before its answer");
    Ok(())
}

async fn embed(
    mut client: InferenceClient<Channel>,
    request: EmbedRequest,
    answer: &mut Answer,
) -> Result<()> {
    let response = client.embed(request).await.map_err(failure)?.into_inner();
    answer.vectors = response.embeddings.len() as u32;
    answer.prompt_tokens = response.info.unwrap_or_default().prompt_tokens;
    Ok(())
}

fn failure(status: Status) -> Error {
    anyhow!("{:?}: {}", status.code(), status.message())
}
