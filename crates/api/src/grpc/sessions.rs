//! The calls of `baton.v1.Sessions`.

use baton_gateway::{Error, Sessions, restore_message};
use baton_proto::v1;
use baton_proto::v1::session_turn::Input;
use baton_sessions::stored;
use prost::Message;
use tonic::{Request, Response};

use super::chat::wire_message;
use super::convert::whole_response;
use crate::access::{Caller, Refusal};
use crate::rpc::{Reply, given, status};

/// Half of what clients accept by default.
const TURNS_BYTES_MAX: usize = 2 << 20;

pub struct SessionsService(pub Sessions);

impl SessionsService {
    fn own<T>(&self, call: &Request<T>) -> Result<Sessions, Refusal> {
        Caller::of(call.extensions())?.sessions(&self.0)
    }
}

#[tonic::async_trait]
impl v1::sessions_server::Sessions for SessionsService {
    async fn open_session(
        &self,
        call: Request<v1::OpenSessionRequest>,
    ) -> Reply<v1::OpenSessionResponse> {
        let sessions = self.own(&call)?;
        let opened = sessions.open(given(call.into_inner().session_id)).await;
        let (session_id, turn_count) = opened.map_err(status)?;
        Ok(Response::new(v1::OpenSessionResponse { session_id, turn_count }))
    }

    async fn get_session(
        &self,
        call: Request<v1::GetSessionRequest>,
    ) -> Reply<v1::GetSessionResponse> {
        let sessions = self.own(&call)?;
        let v1::GetSessionRequest { session_id, first_turn } = call.into_inner();
        let session = sessions.get(&session_id).await.map_err(status)?;
        let turn_count = session.turns.len() as u32;
        let turns = session.turns.into_iter().skip(first_turn as usize).map(turn);
        let turns = turns.collect::<Result<Vec<_>, _>>().map_err(status)?;
        Ok(Response::new(v1::GetSessionResponse {
            session_id,
            turn_count,
            turns: page(turns.into_iter()),
            busy: session.busy,
            stored_bytes: session.bytes,
        }))
    }

    async fn fork_session(
        &self,
        call: Request<v1::ForkSessionRequest>,
    ) -> Reply<v1::ForkSessionResponse> {
        let sessions = self.own(&call)?;
        let v1::ForkSessionRequest { session_id, turn_count, new_session_id } = call.into_inner();
        let forked = sessions.fork(&session_id, turn_count, given(new_session_id)).await;
        let (session_id, turn_count) = forked.map_err(status)?;
        Ok(Response::new(v1::ForkSessionResponse { session_id, turn_count }))
    }

    async fn reset_session(
        &self,
        call: Request<v1::ResetSessionRequest>,
    ) -> Reply<v1::ResetSessionResponse> {
        let sessions = self.own(&call)?;
        let session_id = call.into_inner().session_id;
        sessions.reset(&session_id).await.map_err(status)?;
        Ok(Response::new(v1::ResetSessionResponse { session_id }))
    }

    async fn close_session(
        &self,
        call: Request<v1::CloseSessionRequest>,
    ) -> Reply<v1::CloseSessionResponse> {
        let sessions = self.own(&call)?;
        let session_id = call.into_inner().session_id;
        sessions.close(&session_id).await.map_err(status)?;
        Ok(Response::new(v1::CloseSessionResponse { session_id }))
    }
}

/// As many turns as fit in one response, and at least one.
fn page(turns: impl Iterator<Item = v1::SessionTurn>) -> Vec<v1::SessionTurn> {
    let mut bytes = 0;
    let fitting = turns.enumerate().take_while(|(index, turn)| {
        bytes += turn.encoded_len();
        *index == 0 || bytes <= TURNS_BYTES_MAX
    });
    fitting.map(|(_, turn)| turn).collect()
}

fn turn(turn: stored::Turn) -> Result<v1::SessionTurn, Error> {
    let (input, answer) = (turn.input.map(input).transpose()?, turn.answer.map(answer));
    Ok(v1::SessionTurn { turn_id: turn.id, model: turn.model, input, answer })
}

fn input(input: stored::turn::Input) -> Result<Input, Error> {
    Ok(match input {
        stored::turn::Input::Tokens(stored::TokenInput { ids, text, .. }) => {
            text.map_or(Input::Tokens(v1::Tokens { ids }), Input::Text)
        }
        stored::turn::Input::Chat(chat) => {
            let messages = chat.messages.iter().map(|it| restore_message(it).map(wire_message));
            let messages = messages.collect::<Result<_, _>>()?;
            Input::Chat(v1::Chat { messages, ..Default::default() })
        }
    })
}

fn answer(answer: stored::Answer) -> v1::GenerateResponse {
    let (opening, whole) = baton_gateway::restore_answer(answer);
    whole_response(opening, whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_fits_in_a_response_but_is_never_empty() {
        for (kib, want) in [(&[1, 1000, 1000, 1000][..], 3), (&[3000, 1], 1), (&[], 0)] {
            let input = |kib: &usize| Some(Input::Text("a".repeat(kib << 10)));
            let turns =
                kib.iter().map(|kib| v1::SessionTurn { input: input(kib), ..Default::default() });
            assert_eq!(page(turns).len(), want);
        }
    }
}
