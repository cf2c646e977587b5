//! Triton's sequences. One of a language model is a session.

use std::time::Duration;

use baton_core::TokenId;
use baton_gateway::{Error, Gateway, GenerateRequest, Place, Reply, Sessions};
use baton_sessions::{Error as SessionError, ID_BYTES_MAX, SessionKey};
use serde_json::Value;
use tokio::time::{sleep, timeout_at};
use tonic::Status;

use super::invalid;
use super::line::{Lines, Ticket};
use super::model::{Kind, Model};
use super::options::Options;
use crate::rpc::status;

/// Between tries at a session whose turn runs on another gateway, or is still being cancelled.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

const NO_ID: &str =
    "a request of a sequence must specify a non-zero or non-empty correlation ID; set sequence_id";

/// A request's part in a sequence.
pub struct Step {
    /// A `u64` or a string.
    pub id: Value,
    session_id: String,
    pub starts: bool,
    pub ends: bool,
}

impl Step {
    pub fn read(model: &str, parameters: &Options) -> Result<Option<Self>, Status> {
        let starts = parameters.is_on("sequence_start")?;
        let ends = parameters.is_on("sequence_end")?;
        let id = match parameters.get::<Value>("sequence_id")?.filter(|id| *id != 0 && *id != "") {
            None if starts || ends => return Err(invalid(NO_ID)),
            None => return Ok(None),
            Some(id) if id.is_u64() || id.is_string() => id,
            Some(id) => {
                return Err(invalid(format!("sequence_id is {id}; send a uint64 or a string")));
            }
        };
        // As JSON, so that 7 and "7" are two sequences.
        let session_id = format!("kserve/{model}/{id}");
        if session_id.len() > ID_BYTES_MAX {
            let excess = session_id.len() - ID_BYTES_MAX;
            return Err(invalid(format!("sequence_id is too long; shorten it by {excess} bytes")));
        }
        Ok(Some(Self { id, session_id, starts, ends }))
    }

    /// Like [`Step::read`], for a language model's request with so many `rows`.
    pub fn of_text(
        model: &Model,
        parameters: &Options,
        rows: usize,
    ) -> Result<Option<Self>, Status> {
        match Self::read(&model.served, parameters)? {
            None if model.kind == Kind::Sequence => Err(invalid(NO_ID)),
            Some(_) if !model.kind.keeps_sequences() => {
                Err(invalid(format!("this model keeps no sequences; use {:?}", model.served)))
            }
            Some(_) if rows > 1 => {
                Err(invalid("a request of a sequence must specify batch-size 1"))
            }
            step => Ok(step),
        }
    }
}

#[derive(Clone)]
pub struct Sequences {
    pub idle_limit: Duration,
    lines: Lines,
}

impl Sequences {
    pub fn new(idle_limit: Duration) -> Self {
        Self { idle_limit, lines: Lines::default() }
    }

    /// Puts `step` behind the requests of its sequence that this gateway has already.
    pub fn ticket(&self, gateway: &Gateway, step: &Step) -> Ticket {
        self.lines.enter(SessionKey::new(&gateway.tenant().name, &step.session_id))
    }

    pub fn enter(&self, sessions: Sessions, step: Step) -> Turn {
        let ticket = self.ticket(sessions.gateway(), &step);
        Turn { idle_limit: self.idle_limit, sessions, step, ticket }
    }
}

/// A language model's request in a sequence.
pub struct Turn {
    idle_limit: Duration,
    /// Those of the sequence's tenant.
    sessions: Sessions,
    step: Step,
    ticket: Ticket,
}

impl Turn {
    /// Waits for the requests ahead, but not beyond the request's deadline.
    pub async fn generate(&mut self, request: GenerateRequest) -> Result<Reply, Status> {
        let Some(deadline) = request.deadline else { return self.begin(request).await };
        let begun = timeout_at(deadline.into(), self.begin(request)).await;
        begun.map_err(|_| status(Error::DeadlineExceeded))?
    }

    async fn begin(&mut self, request: GenerateRequest) -> Result<Reply, Status> {
        self.ticket.first().await;
        let (sessions, idle_limit) = (&self.sessions, self.idle_limit);
        let id = &self.step.session_id;
        if self.step.starts {
            sessions.restart(id, idle_limit).await.map_err(status)?;
        }
        let place = Place { session_id: Some(id.clone()), turn_id: None };
        loop {
            match sessions.generate(place.clone(), request.clone()).await {
                Err(Error::Session(SessionError::Busy)) => sleep(BUSY_PAUSE).await,
                Err(Error::Session(SessionError::NotFound(_))) => {
                    return Err(invalid(format!(
                        "the first request of a sequence must specify the START flag; this one has \
                         not started, has ended or was idle for {idle_limit:?}"
                    )));
                }
                outcome => return outcome.map_err(status),
            }
        }
    }

    /// Follows a committed turn. Gives the sequence's history if that is wanted.
    pub async fn finish(&self, wants_history: bool) -> Result<Vec<TokenId>, Error> {
        let (sessions, id) = (&self.sessions, &self.step.session_id);
        let history = if wants_history { sessions.tokens(id).await? } else { Vec::new() };
        if self.step.ends {
            sessions.close(id).await?;
        }
        Ok(history)
    }
}
