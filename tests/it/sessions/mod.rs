//! Sessions, through real gateways.

mod faults;
mod file;
mod history;
mod serve;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{self, GenerateRequest, GenerateResponse, GetSessionResponse, Sampling};
use baton_tests::grpc::append;
use baton_tests::{Server, eventually};
use tonic::{Status, Streaming};

const SESSION: &str = "a/session ✓";

/// A sampled turn of exactly `max_tokens` tokens.
fn turn(input: Input, max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        session_id: SESSION.into(),
        input: Some(input),
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        sampling: Some(Sampling { temperature: Some(0.7), seed: Some(7), ..Sampling::default() }),
        ..GenerateRequest::default()
    }
}

fn named(turn_id: &str, max_tokens: u32) -> GenerateRequest {
    GenerateRequest { turn_id: turn_id.into(), ..turn(Input::Text("1, 2,".into()), max_tokens) }
}

async fn open(gateway: &Server, id: &str) {
    let request = v1::OpenSessionRequest { session_id: id.into() };
    gateway.grpc.sessions().open_session(request).await.unwrap();
}

async fn reset(gateway: &Server) {
    let request = v1::ResetSessionRequest { session_id: SESSION.into() };
    gateway.grpc.sessions().reset_session(request).await.unwrap();
}

async fn get(gateway: &Server, id: &str) -> Result<GetSessionResponse, Status> {
    let request = v1::GetSessionRequest { session_id: id.into(), first_turn: 0 };
    Ok(gateway.grpc.sessions().get_session(request).await?.into_inner())
}

/// The ids of the session's turns, as soon as it is running none.
async fn settled_turns(gateway: &Server) -> Vec<String> {
    let free = async || get(gateway, SESSION).await.ok().filter(|session| !session.busy);
    let session = eventually("the session is free", free).await;
    session.turns.into_iter().map(|turn| turn.turn_id).collect()
}

/// A turn whose first response has arrived.
struct Running {
    answer: GenerateResponse,
    rest: Streaming<GenerateResponse>,
}

impl Running {
    async fn start(gateway: &Server, request: GenerateRequest) -> Result<Self, Status> {
        let mut rest = gateway.grpc.inference().generate(request).await?.into_inner();
        Ok(Self { answer: rest.message().await?.unwrap(), rest })
    }

    async fn finish(mut self) -> Result<GenerateResponse, Status> {
        while let Some(next) = self.rest.message().await? {
            append(&mut self.answer, next);
        }
        Ok(self.answer)
    }
}
