//! Running a request's rows, and gathering what they give into responses.

use std::mem;
use std::time::Instant;

use baton_gateway::{Chunk, Error, HeldAnswers, Reply, Sessions, TraceContext};
use baton_proto::inbound::aside;
use baton_proto::inference::{ModelInferRequest, ModelInferResponse};
use futures::future::{ready, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use prost::Message;
use tonic::Status;

use super::Service;
use super::request::{self, Call, Job, Row};
use super::response::{Layout, Progress};
use super::sequence::Turn;
use super::tensor::Datatype;
use crate::access::Caller;
use crate::rpc::status;

/// They end with a final response or one error. Dropping them cancels every row.
type Responses = BoxStream<'static, Result<ModelInferResponse, Status>>;

impl Service {
    /// For a request that is not on a stream.
    pub(crate) async fn infer_once(
        &self,
        caller: &Caller,
        wire: ModelInferRequest,
        deadline: Option<Instant>,
        trace: &TraceContext,
    ) -> Result<ModelInferResponse, Status> {
        let call = Call { is_stream: false, deadline };
        let response = self.infer(caller, wire, call, trace).try_next().await?;
        Ok(response.expect("a request has a response or an error"))
    }

    /// A request of a sequence takes its place in line here, before anything is awaited.
    pub(super) fn infer(
        &self,
        caller: &Caller,
        wire: ModelInferRequest,
        call: Call,
        trace: &TraceContext,
    ) -> Responses {
        // A name that no worker has shown yet is taken for the kind of model that the inputs suit.
        let has_text = wire.inputs.iter().any(|input| input.datatype == Datatype::Bytes.name());
        if self.gateway().takes_tensors(&wire.model_name).unwrap_or(!has_text) {
            let response = self.infer_tensors(caller, wire, call, trace);
            return stream::once(async { response?.await }).boxed();
        }
        let parse = || {
            let sessions = caller.sessions(&self.sessions)?;
            let model = self.language_model(&wire.model_name, &wire.model_version)?;
            Ok((sessions, aside(wire.encoded_len(), || request::parse(model, wire, call))?))
        };
        match parse() {
            Ok((sessions, mut job)) => {
                job.rows.iter_mut().for_each(|row| row.request.trace = trace.clone());
                let turn = job.step.take().map(|step| self.sequences.enter(sessions.clone(), step));
                Self::start(sessions, job, turn).try_flatten_stream().boxed()
            }
            Err(refusal) => stream::once(ready(Err(refusal))).boxed(),
        }
    }

    async fn start(
        sessions: Sessions,
        job: Job,
        mut turn: Option<Turn>,
    ) -> Result<Responses, Status> {
        let Job { rows, streams, ends_empty, layout, .. } = job;
        let split = |Row { request, echo }| (request, Progress::starting_with(echo));
        let (mut requests, mut rows): (Vec<_>, Vec<_>) = rows.into_iter().map(split).unzip();
        let replies = match &mut turn {
            Some(turn) => vec![turn.generate(requests.remove(0)).await?],
            None => {
                let batch = sessions.gateway().for_batch(requests.len()).map_err(status)?;
                let generate = |request| batch.generate(request);
                let started =
                    try_join_all(requests.into_iter().map(generate)).await.map_err(status)?;
                for (row, generation) in rows.iter_mut().zip(&started) {
                    row.prompt_tokens = generation.prompt_tokens().len() as u32;
                }
                started.into_iter().map(Reply::from).collect()
            }
        };
        let replies = replies.into_iter().enumerate();
        let chunks = replies.map(|(row, reply)| reply.chunks.map_ok(move |chunk| (row, chunk)));
        let chunks = stream::select_all(chunks).boxed();
        let running = rows.len();
        let held = (!streams).then(HeldAnswers::default);
        let batch = Batch { chunks, rows, held, running, streams, ends_empty, layout, turn };
        let next = async |mut batch: Batch| Ok(batch.next().await?.map(|next| (next, batch)));
        Ok(stream::try_unfold(batch, next).map_err(status).boxed())
    }
}

struct Batch {
    /// Each with its row.
    chunks: BoxStream<'static, Result<(usize, Chunk), Error>>,
    rows: Vec<Progress>,
    /// Counts what the rows hold, unless that is streamed.
    held: Option<HeldAnswers>,
    running: usize,
    streams: bool,
    ends_empty: bool,
    layout: Layout,
    turn: Option<Turn>,
}

impl Batch {
    async fn next(&mut self) -> Result<Option<ModelInferResponse>, Error> {
        while let Some((row, chunk)) = self.chunks.try_next().await? {
            self.running -= usize::from(chunk.finish.is_some());
            let has_text = !chunk.parts.is_empty();
            self.held.iter_mut().try_for_each(|held| held.add(&chunk))?;
            self.rows[row].add(chunk);
            if self.running == 0 {
                return self.last().await.map(Some);
            }
            if self.streams && has_text {
                let response = self.layout.response(&self.rows, &[], false);
                self.rows.iter_mut().for_each(Progress::mark_sent);
                return Ok(Some(response));
            }
        }
        Ok(mem::take(&mut self.ends_empty).then(|| self.layout.empty(true)))
    }

    async fn last(&mut self) -> Result<ModelInferResponse, Error> {
        let history = match &self.turn {
            Some(turn) => turn.finish(self.layout.wants_history()).await?,
            None => Vec::new(),
        };
        Ok(self.layout.response(&self.rows, &history, !self.ends_empty))
    }
}
