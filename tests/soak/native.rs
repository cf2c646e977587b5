//! Exchanges over Baton's own gRPC API.

use std::collections::BTreeMap;

use baton_net::Channel;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::multiplex_request::{Action, Cancel};
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::sessions_client::SessionsClient;
use baton_proto::v1::{self, GenerateRequest, GenerateResponse, MultiplexRequest};
use baton_tests::grpc::append;
use tonic::Status;

/// The answers to one request, by their index.
#[derive(Default)]
struct Answers {
    by_index: BTreeMap<u32, GenerateResponse>,
    is_whole: bool,
}

impl Answers {
    fn add(&mut self, response: GenerateResponse) {
        self.is_whole = response.usage.is_some();
        append(self.by_index.entry(response.index).or_default(), response);
    }

    fn content(self) -> Result<String, Status> {
        if !self.is_whole {
            return Err(Status::unknown("the stream ended without usage or an error"));
        }
        let content = |answer| format!("{:?}", GenerateResponse { usage: None, ..answer });
        Ok(self.by_index.into_values().map(content).collect())
    }
}

pub async fn generate(channel: Channel, request: GenerateRequest) -> Result<String, Status> {
    let mut stream = InferenceClient::new(channel).generate(request).await?.into_inner();
    let mut answers = Answers::default();
    while let Some(response) = stream.message().await? {
        answers.add(response);
    }
    answers.content()
}

/// Sends the request twice, and cancels one of the two.
pub async fn multiplex(channel: Channel, request: GenerateRequest) -> Result<String, Status> {
    let messages = [
        ("cancelled", Action::Generate(request.clone())),
        ("kept", Action::Generate(request)),
        ("cancelled", Action::Cancel(Cancel {})),
    ];
    let messages = messages
        .map(|(id, action)| MultiplexRequest { request_id: id.into(), action: Some(action) });
    let call = InferenceClient::new(channel).multiplex(futures::stream::iter(messages)).await;
    let (mut stream, mut answers) = (call?.into_inner(), Answers::default());
    while let Some(message) = stream.message().await? {
        match message.event.filter(|_| message.request_id == "kept") {
            Some(Event::Response(response)) => answers.add(response),
            Some(Event::Error(error)) => return Err(Status::new(error.code.into(), error.message)),
            None => {}
        }
    }
    answers.content()
}

/// A turn, and a second one in a fork. Then both sessions are closed.
pub async fn session(
    channel: Channel,
    request: GenerateRequest,
    id: &str,
) -> Result<String, Status> {
    let mut sessions = SessionsClient::new(channel.clone());
    let turn = |session_id: &str, turn_id: &str| {
        let (session_id, turn_id) = (session_id.to_owned(), turn_id.to_owned());
        generate(channel.clone(), GenerateRequest { session_id, turn_id, ..request.clone() })
    };
    sessions.open_session(v1::OpenSessionRequest { session_id: id.into() }).await?;
    let first = turn(id, "first").await?;
    let fork = v1::ForkSessionRequest { session_id: id.into(), ..Default::default() };
    let fork = sessions.fork_session(fork).await?.into_inner().session_id;
    let second = turn(&fork, "second").await?;
    let get = v1::GetSessionRequest { session_id: fork.clone(), first_turn: 0 };
    assert_eq!(sessions.get_session(get).await?.into_inner().turns.len(), 2);
    sessions.reset_session(v1::ResetSessionRequest { session_id: id.into() }).await?;
    for session_id in [id.into(), fork] {
        sessions.close_session(v1::CloseSessionRequest { session_id }).await?;
    }
    Ok(first + &second)
}
