//! Triton's sequences, each of which is a session.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use baton_core::TokenId;
use baton_gateway::{Error, GenerateRequest, Place, Reply, Sessions};
use baton_sessions::{Error as SessionError, ID_BYTES_MAX, SessionKey};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{sleep, timeout_at};
use tonic::Status;

use super::invalid;
use super::model::{Kind, Model};
use super::options::Options;
use crate::rpc::status;

/// Between tries at a session whose turn runs on another gateway, or is still being cancelled.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// A request's part in a sequence.
pub struct Step {
    session_id: String,
    starts: bool,
    ends: bool,
}

impl Step {
    pub fn read(model: &Model, parameters: &Options, rows: usize) -> Result<Option<Self>, Status> {
        let starts = parameters.is_on("sequence_start")?;
        let ends = parameters.is_on("sequence_end")?;
        let id = parameters.get::<Value>("sequence_id")?.filter(|id| *id != 0 && *id != "");
        let id = match id {
            None if starts || ends || model.kind == Kind::Sequence => {
                return Err(invalid(
                    "a request of a sequence must specify a non-zero or non-empty correlation ID; \
                     set sequence_id",
                ));
            }
            None => return Ok(None),
            Some(id) if id.is_u64() || id.is_string() => id,
            Some(id) => {
                return Err(invalid(format!("sequence_id is {id}; send a uint64 or a string")));
            }
        };
        if !model.kind.keeps_sequences() {
            return Err(invalid(format!("this model keeps no sequences; use {:?}", model.served)));
        }
        if rows > 1 {
            return Err(invalid("a request of a sequence must specify batch-size 1"));
        }
        // As JSON, so that 7 and "7" are two sequences.
        let session_id = format!("kserve/{}/{id}", model.served);
        if session_id.len() > ID_BYTES_MAX {
            let excess = session_id.len() - ID_BYTES_MAX;
            return Err(invalid(format!("sequence_id is too long; shorten it by {excess} bytes")));
        }
        Ok(Some(Self { session_id, starts, ends }))
    }
}

/// The tickets of each sequence's unfinished requests, in the order of their arrival.
type Lines = HashMap<SessionKey, watch::Sender<VecDeque<u64>>>;

#[derive(Clone)]
pub struct Sequences {
    pub idle_limit: Duration,
    lines: Arc<Mutex<Lines>>,
}

impl Sequences {
    pub fn new(idle_limit: Duration) -> Self {
        Self { idle_limit, lines: Arc::default() }
    }

    /// Puts `step` behind the requests of its sequence that this gateway has already.
    pub fn enter(&self, sessions: Sessions, step: Step) -> Turn {
        let key = SessionKey::new(&sessions.gateway().tenant().name, &step.session_id);
        let mut lines = self.lines();
        let line = lines.entry(key.clone()).or_default();
        let mut ticket = 0;
        line.send_modify(|tickets| {
            ticket = tickets.back().map_or(0, |last| last + 1);
            tickets.push_back(ticket);
        });
        Turn { sequences: self.clone(), sessions, key, step, line: line.subscribe(), ticket }
    }

    /// A destructor takes the lock too, so poison is ignored.
    fn lines(&self) -> MutexGuard<'_, Lines> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in a sequence's line, which the next request waits for until this is dropped.
pub struct Turn {
    sequences: Sequences,
    /// Those of the sequence's tenant.
    sessions: Sessions,
    key: SessionKey,
    step: Step,
    line: watch::Receiver<VecDeque<u64>>,
    ticket: u64,
}

impl Turn {
    /// Waits for the requests ahead, but not beyond the request's deadline.
    pub async fn generate(&mut self, request: GenerateRequest) -> Result<Reply, Status> {
        let Some(deadline) = request.deadline else { return self.begin(request).await };
        let begun = timeout_at(deadline.into(), self.begin(request)).await;
        begun.map_err(|_| status(Error::DeadlineExceeded))?
    }

    async fn begin(&mut self, request: GenerateRequest) -> Result<Reply, Status> {
        let ticket = self.ticket;
        let first = self.line.wait_for(|tickets| tickets.front() == Some(&ticket)).await.map(drop);
        first.expect("a line outlives its tickets");

        let (sessions, idle_limit) = (&self.sessions, self.sequences.idle_limit);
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

impl Drop for Turn {
    fn drop(&mut self) {
        let (mut lines, id) = (self.sequences.lines(), &self.key);
        lines[id].send_modify(|tickets| tickets.retain(|&ticket| ticket != self.ticket));
        if lines[id].borrow().is_empty() {
            lines.remove(id);
        }
    }
}
