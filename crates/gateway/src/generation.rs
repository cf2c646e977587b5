//! A running request, as a front reads it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use baton_core::TokenId;
use baton_proto::v1;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, TryStreamExt};

use crate::active::{Entry, RequestGuard};
use crate::answer::{Agreement, Answer};
use crate::dispatcher::{ActiveAttempt, Dispatcher};
use crate::link::Event;
use crate::model::Model;
use crate::observation::Observation;
use crate::{Chunk, Error, ModelCard};

/// The chunks of one answer. The stream ends after one chunk with a `finish`, or after one error.
/// Tokens that arrived since the last poll come as one chunk. Dropping it cancels the request.
///
/// Text is made by whoever polls, so streams share neither a task nor a lock. The same poll moves
/// the request when its worker is lost or drains, which its reader sees only as a pause.
pub struct Generation {
    model: Arc<Model>,
    answer: Answer,
    state: State,
    entry: Arc<Entry>,
    /// Until the stream ends.
    guard: Option<RequestGuard>,
    /// Likewise.
    observation: Option<Observation>,
}

enum State {
    Running(Box<Run>),
    Moving(BoxFuture<'static, Result<Moved, Error>>),
    /// The last item, which follows the chunk that was under way.
    Closing(Box<Result<Chunk, Error>>),
    Ended,
}

struct Run {
    dispatcher: Dispatcher,
    attempt: ActiveAttempt,
}

struct Moved {
    run: Box<Run>,
    /// False if it was only resubmitted, or stays on its draining worker for want of a successor.
    is_failover: bool,
}

impl Generation {
    /// Resolves once a worker has accepted the request.
    pub(crate) async fn start(
        mut dispatcher: Dispatcher,
        answer: Answer,
        entry: Arc<Entry>,
        guard: RequestGuard,
    ) -> Result<Self, Error> {
        let model = dispatcher.model.clone();
        let state = match answer.finished_on_arrival() {
            Some(chunk) => State::Closing(Box::new(Ok(chunk))),
            None => {
                let attempt = dispatcher.start(answer.request()).await?;
                entry.placed_on(attempt.worker());
                State::Running(Box::new(Run { dispatcher, attempt }))
            }
        };
        let guard = Some(guard);
        Ok(Self { model, answer, state, entry, guard, observation: None })
    }

    pub(crate) fn observed_by(mut self, mut observation: Observation) -> Self {
        let worker = if let State::Running(run) = &self.state { run.attempt.worker() } else { "" };
        observation.started(self.answer.request(), worker);
        if let State::Closing(last) = &self.state
            && let Ok(only) = &**last
        {
            observation.delivered(only);
        }
        self.observation = Some(observation);
        self
    }

    pub fn request_id(&self) -> &str {
        &self.entry.request_id
    }

    pub fn model(&self) -> &ModelCard {
        &self.model.card
    }

    /// The model's, with the prompt's date if it has one.
    pub fn fingerprint(&self) -> &str {
        self.answer.fingerprint()
    }

    /// The client's seed, or the one that was drawn for it.
    pub fn seed(&self) -> u64 {
        self.answer.request().sampling.seed
    }

    pub fn prompt_tokens(&self) -> &[TokenId] {
        let request = self.answer.request();
        &request.tokens[..request.prompt_len as usize]
    }

    /// What the client already has of `resume_token_ids`, and no chunk repeats.
    pub fn start_of_answer(&self) -> &Chunk {
        self.answer.start()
    }

    /// The rest of the answer as one chunk, which has a `finish`.
    pub async fn collect_all(mut self) -> Result<Chunk, Error> {
        let mut whole = Chunk::default();
        while let Some(chunk) = self.try_next().await? {
            whole.append(chunk);
        }
        Ok(whole)
    }

    /// Takes in all that has happened; ready once no more will. Leaving `Running` for good drops the
    /// attempt, which cancels it on the worker and closes the only way for its outputs to get here.
    fn advance(&mut self, context: &mut Context<'_>, chunk: &mut Chunk) -> Poll<()> {
        loop {
            match &mut self.state {
                State::Closing(_) | State::Ended => return Poll::Ready(()),
                _ if self.entry.poll_cancelled(context).is_ready() => self.fail(Error::Cancelled),
                State::Running(run) => match ready!(run.attempt.poll_event(context)) {
                    Event::Output(output) => self.take_in(output, chunk),
                    Event::Draining => self.hand_over(),
                    Event::Failed(error) => self.recover(error),
                },
                State::Moving(moving) => match ready!(moving.poll_unpin(context)) {
                    Ok(moved) => self.settle(moved),
                    Err(error) => self.fail(error),
                },
            }
        }
    }

    fn take_in(&mut self, output: v1::LinkOutput, chunk: &mut Chunk) {
        if let Some(start) = &output.start {
            self.observe(|observation| observation.scheduled(start));
        }
        match self.answer.extend(output, chunk) {
            Ok(_) if chunk.finish.is_some() => self.state = State::Ended,
            Ok(Agreement::InStep) => {}
            Ok(Agreement::Diverged) => self.resubmit(),
            Err(error) => self.recover(error),
        }
    }

    fn take_run(&mut self) -> Box<Run> {
        let State::Running(mut run) = mem::replace(&mut self.state, State::Ended) else {
            unreachable!("only a running request has events")
        };
        run.attempt.record_progress(&mut run.dispatcher.retries);
        run
    }

    fn recover(&mut self, error: Error) {
        if !matches!(error, Error::WorkerLost(_)) {
            return self.fail(error);
        }
        let (Run { mut dispatcher, attempt }, request) =
            (*self.take_run(), self.answer.request().clone());
        let loss = (attempt.lose(), error);
        self.state = State::Moving(Box::pin(async move {
            let attempt = dispatcher.resume(&request, loss).await?;
            Ok(Moved { run: Box::new(Run { dispatcher, attempt }), is_failover: true })
        }));
    }

    /// Cancels the attempt and starts another, most likely on the worker that has its prefix.
    fn resubmit(&mut self) {
        let Run { mut dispatcher, .. } = *self.take_run();
        let request = self.answer.request().clone();
        self.state = State::Moving(Box::pin(async move {
            let attempt = dispatcher.submit(&request).await?;
            Ok(Moved { run: Box::new(Run { dispatcher, attempt }), is_failover: false })
        }));
    }

    /// The old attempt runs on, unread, until another worker has accepted the request.
    fn hand_over(&mut self) {
        let (mut run, request) = (self.take_run(), self.answer.request().clone());
        self.state = State::Moving(Box::pin(async move {
            let successor = run.dispatcher.hand_over(&request).await;
            let is_failover = successor.map(|attempt| run.attempt = attempt).is_some();
            Ok(Moved { run, is_failover })
        }));
    }

    fn settle(&mut self, Moved { run, is_failover }: Moved) {
        let worker = run.attempt.worker();
        self.entry.placed_on(worker);
        if is_failover {
            self.observe(|observation| observation.moved(worker));
            self.answer.begin_attempt();
            self.entry.failed_over();
        }
        self.state = State::Running(run);
    }

    fn fail(&mut self, error: Error) {
        self.observe(|observation| observation.failed(&error));
        self.state = State::Closing(Box::new(Err(error)));
    }

    fn record(&mut self, chunk: &Chunk) {
        self.entry.set_completion_tokens(self.answer.request().output().len());
        self.observe(|observation| observation.delivered(chunk));
    }

    fn observe(&mut self, tell: impl FnOnce(&mut Observation)) {
        if let Some(observation) = &mut self.observation {
            tell(observation);
        }
    }
}

impl Stream for Generation {
    type Item = Result<Chunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut chunk = Chunk::default();
        let over = self.advance(context, &mut chunk);
        let has_news = !chunk.tokens.is_empty() || chunk.finish.is_some();
        if has_news {
            self.record(&chunk);
        }
        if over.is_ready() {
            (self.guard, self.observation) = (None, None);
        }
        if has_news {
            return Poll::Ready(Some(Ok(chunk)));
        }
        over.map(|()| match mem::replace(&mut self.state, State::Ended) {
            State::Closing(last) => Some(*last),
            _ => None,
        })
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let State::Running(run) = &mut self.state {
            run.attempt.abandon();
        }
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Generation");
        fields.field("request_id", &self.request_id()).finish_non_exhaustive()
    }
}
