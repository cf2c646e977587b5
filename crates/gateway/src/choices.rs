//! Several answers to one request: `n` for each of its prompts.
//!
//! Each is a request of its own to the rest of the pipeline, so each is moved alone. The answers to
//! one prompt prefer one worker, which computes that prompt once.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::{self, BoxStream, SelectAll};
use futures::{Stream, StreamExt, TryStreamExt};

use crate::prepare::DRAWN_SEED_BITS;
use crate::{Chunk, Error, Gateway, GenerateRequest, HeldAnswers, Opening, Prompt, Reply, Usage};

/// Answers to one prompt, as at OpenAI.
pub const N_MAX: u32 = 128;
/// Answers to all the prompts of one request.
pub const CHOICES_MAX: usize = 1024;
/// Answers that are being prepared at once, each with its own copy of the request.
const STARTING_MAX: usize = 8;

/// How many answers a request has. Choice `p * n + i` is the `i`th answer to prompt `p`.
#[derive(Clone, Debug)]
pub struct Fanout {
    pub n: u32,
    /// Those after the request's own.
    pub more_prompts: Vec<Prompt>,
}

impl Default for Fanout {
    fn default() -> Self {
        Self { n: 1, more_prompts: Vec::new() }
    }
}

impl Fanout {
    pub fn is_single(&self) -> bool {
        self.n == 1 && self.more_prompts.is_empty()
    }

    fn check(&self, request: &GenerateRequest) -> Result<(), Error> {
        let (n, prompts) = (self.n, 1 + self.more_prompts.len());
        if !(1..=N_MAX).contains(&n) {
            return Err(Error::invalid("n", format!("n must be 1 to {N_MAX}, not {n}")));
        }
        if prompts * n as usize > CHOICES_MAX {
            let message = format!(
                "{prompts} prompts with n = {n} are more than {CHOICES_MAX} answers; send several \
                 requests"
            );
            return Err(Error::invalid("prompt", message));
        }
        if !self.is_single() && !request.resume_token_ids.is_empty() {
            let message = "resume_token_ids continues one answer; send its prompt and seed alone";
            return Err(Error::invalid("resume_token_ids", message));
        }
        Ok(())
    }
}

/// The next chunk of one choice.
#[derive(Debug)]
pub struct ChoiceChunk {
    pub index: usize,
    pub chunk: Chunk,
    /// With the last chunk of all: the sum over the choices, in which each prompt counts once.
    pub usage: Option<Usage>,
}

/// The chunks of all choices as they come. The first error ends them all, and so does a drop.
pub struct Choices {
    /// One for each choice.
    pub openings: Vec<Opening>,
    chunks: SelectAll<BoxStream<'static, Result<(usize, Chunk), Error>>>,
    n: usize,
    unfinished: usize,
    usage: Usage,
}

impl Gateway {
    /// Like [`Gateway::generate`], and also gives the model's name. If one choice is refused, all are.
    pub async fn generate_choices(
        &self,
        mut request: GenerateRequest,
        fanout: Fanout,
    ) -> Result<(String, Choices), Error> {
        fanout.check(&request)?;
        if fanout.is_single() {
            let only = self.generate(request).await?;
            return Ok((only.model().name.clone(), Reply::from(only).into()));
        }
        self.fetch_early(&mut request).await?;
        let n = fanout.n as usize;
        let batch = self.for_batch((1 + fanout.more_prompts.len()) * n)?;
        let siblings = Vec::from_iter((0..=fanout.more_prompts.len()).map(|_| Arc::default()));
        // The first goes alone: it shows most faults before any work is done, and settles the id
        // and the version of the model for the others.
        let first = batch.generate_among(Arc::clone(&siblings[0]), request.clone()).await?;
        request.request_id = Some(first.request_id().to_owned());
        request.fingerprint = Some(first.fingerprint().to_owned());

        let mut prompts = fanout.more_prompts;
        prompts.insert(0, mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())));
        let start = |index: usize| {
            let mut request =
                GenerateRequest { prompt: prompts[index / n].clone(), ..request.clone() };
            request.sampling.seed = request.sampling.seed.map(|seed| nth_seed(seed, index % n));
            batch.generate_among(Arc::clone(&siblings[index / n]), request)
        };
        let others = stream::iter(1..prompts.len() * n).map(start).buffered(STARTING_MAX);
        let model = first.model().name.clone();
        let mut replies = vec![Reply::from(first)];
        replies.extend(others.map_ok(Reply::from).try_collect::<Vec<_>>().await?);
        Ok((model, Choices::new(replies, n)))
    }
}

/// The first answer is the one that `n = 1` gives. The others are hashed, since counting up would
/// make the answers of neighbouring seeds overlap.
fn nth_seed(seed: u64, index: usize) -> u64 {
    if index == 0 {
        return seed;
    }
    let mut bytes = [0; 8];
    let input = [seed, index as u64].map(u64::to_le_bytes);
    blake3::Hasher::new().update(input.as_flattened()).finalize_xof().fill(&mut bytes);
    u64::from_le_bytes(bytes) >> (u64::BITS - DRAWN_SEED_BITS)
}

impl From<Reply> for Choices {
    fn from(reply: Reply) -> Self {
        Self::new(vec![reply], 1)
    }
}

impl Choices {
    fn new(replies: Vec<Reply>, n: usize) -> Self {
        let (mut openings, mut chunks) = (Vec::new(), SelectAll::new());
        for (index, reply) in replies.into_iter().enumerate() {
            openings.push(reply.opening);
            chunks.push(reply.chunks.map_ok(move |chunk| (index, chunk)).boxed());
        }
        Self { unfinished: openings.len(), openings, chunks, n, usage: Usage::default() }
    }

    /// Each choice as one chunk, and their usage.
    pub async fn collect_all(
        mut self,
        held: &mut HeldAnswers,
    ) -> Result<(Vec<Chunk>, Usage), Error> {
        let mut answers = vec![Chunk::default(); self.openings.len()];
        while let Some(next) = self.try_next().await? {
            held.add(&next.chunk)?;
            answers[next.index].append(next.chunk);
        }
        Ok((answers, self.usage))
    }

    fn account(&mut self, index: usize, chunk: Chunk) -> ChoiceChunk {
        if let Some(finish) = &chunk.finish {
            self.unfinished -= 1;
            self.usage.completion_tokens += finish.usage.completion_tokens;
            self.usage.reasoning_tokens += finish.usage.reasoning_tokens;
            if index.is_multiple_of(self.n) {
                self.usage.prompt_tokens += finish.usage.prompt_tokens;
                self.usage.cached_tokens += finish.usage.cached_tokens;
            }
        }
        ChoiceChunk { index, chunk, usage: (self.unfinished == 0).then_some(self.usage) }
    }
}

impl Stream for Choices {
    type Item = Result<ChoiceChunk, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.chunks.poll_next_unpin(context));
        if matches!(next, Some(Err(_))) {
            self.chunks.clear();
        }
        Poll::Ready(next.map(|next| next.map(|(index, chunk)| self.account(index, chunk))))
    }
}
