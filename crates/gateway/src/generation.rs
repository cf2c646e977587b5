//! A running request, as a front reads it.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use baton_core::TokenId;
use futures::{Stream, TryStreamExt};
use prometheus_client::metrics::histogram::Histogram;

use crate::answer::Answer;
use crate::link::Attempt;
use crate::model::Model;
use crate::{Chunk, Error, ModelCard};

/// The chunks of one answer. The stream ends after one chunk with a `finish`, or after one error.
/// Tokens that arrived since the last poll come as one chunk. Dropping it cancels the request.
///
/// Text is made by whoever polls, so streams share neither a task nor a lock.
pub struct Generation {
    request_id: String,
    model: Arc<Model>,
    answer: Answer,
    state: State,
    /// When the request arrived, and where to record the wait for its first token.
    first_token: Option<(Instant, Histogram)>,
}

enum State {
    Running(Attempt),
    /// The error follows the chunk that was under way.
    Failed(Error),
    Ended,
}

impl Generation {
    pub(crate) fn new(
        request_id: String,
        model: Arc<Model>,
        answer: Answer,
        attempt: Attempt,
        first_token: (Instant, Histogram),
    ) -> Self {
        let (state, first_token) = (State::Running(attempt), Some(first_token));
        Self { request_id, model, answer, state, first_token }
    }

    pub fn request_id(&self) -> &str {
        &self.request_id
    }

    pub fn model(&self) -> &ModelCard {
        &self.model.card
    }

    /// The client's seed, or the one that was drawn for it.
    pub fn seed(&self) -> u64 {
        self.answer.request().sampling.seed
    }

    pub fn prompt_tokens(&self) -> &[TokenId] {
        let request = self.answer.request();
        &request.tokens[..request.prompt_len as usize]
    }

    /// The rest of the answer as one chunk, which has a `finish`.
    pub async fn collect_all(mut self) -> Result<Chunk, Error> {
        let mut whole = Chunk::default();
        while let Some(chunk) = self.try_next().await? {
            whole.append(chunk);
        }
        Ok(whole)
    }

    /// Takes in all that the worker has sent. Leaving `Running` drops the attempt, which cancels
    /// it on the worker if it has not ended there.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Chunk {
        let mut chunk = Chunk::default();
        while let State::Running(attempt) = &mut self.state {
            let Poll::Ready(output) = attempt.poll_output(context) else { break };
            let request_id = self.request_id.as_str();
            if let Err(error) = output.and_then(|output| self.answer.extend(output, &mut chunk)) {
                tracing::warn!(request_id, %error, "request failed");
                self.state = State::Failed(error);
            } else if let Some(finish) = &chunk.finish {
                tracing::debug!(request_id, ?finish, "request finished");
                self.state = State::Ended;
            }
        }
        chunk
    }
}

impl Stream for Generation {
    type Item = Result<Chunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let chunk = self.poll_chunk(context);
        if !chunk.tokens.is_empty() || chunk.finish.is_some() {
            if let Some((arrived, histogram)) = self.first_token.take() {
                histogram.observe(arrived.elapsed().as_secs_f64());
            }
            return Poll::Ready(Some(Ok(chunk)));
        }
        match &self.state {
            State::Running(_) => Poll::Pending,
            State::Failed(error) => {
                let error = error.clone();
                self.state = State::Ended;
                Poll::Ready(Some(Err(error)))
            }
            State::Ended => Poll::Ready(None),
        }
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Generation");
        fields.field("request_id", &self.request_id).finish_non_exhaustive()
    }
}
