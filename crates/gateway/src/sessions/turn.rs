//! Running a turn to its commit, and sending a committed one again.

use std::time::Duration;

use baton_sessions::OpenTurn;
use baton_sessions::stored::Turn;
use baton_sessions::stored::turn::Input;
use baton_text::{Part, Parts};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::{Opening, Reply, history, record};
use crate::fleet::ModelQuery;
use crate::prepare::prepare;
use crate::{Chunk, Error, Gateway, GenerateRequest, Generation, Prompt, ToolCallDelta};

/// How long a client that has stopped reading may keep its session busy.
const UNREAD_LIMIT: Duration = Duration::from_secs(60);
/// With every alternative, this many stay well below the 4 MiB that gRPC clients accept.
const REPLAYED_TOKENS_PER_CHUNK: usize = 1024;

/// `id` is empty for a turn that cannot be replayed.
pub async fn run(
    gateway: &Gateway,
    mut open: OpenTurn,
    id: String,
    request: GenerateRequest,
) -> Result<Reply, Error> {
    let (generation, turn) = match start(gateway, &mut open, id, request).await {
        Ok(started) => started,
        Err(refusal) => {
            // The client may send a corrected request as soon as it hears of this one.
            open.abandon().await;
            return Err(refusal);
        }
    };
    let opening = Opening::from(&generation);
    let whole = generation.start_of_answer().clone();
    // Tokens that wait for the client are merged in the generation, so one place is enough.
    let (client, chunks) = mpsc::channel(1);
    // A task, so that a reset ends the turn whether or not its client is reading.
    let last = tokio::spawn(Running { generation, turn, whole, client }.finish(open));
    let last = async { last.await.map_err(|error| Error::Internal(error.to_string()))? };
    let chunks = ReceiverStream::new(chunks).map(Ok).chain(stream::once(last));
    Ok(Reply { opening, chunks: chunks.boxed() })
}

/// The generation, and the turn's record but for its answer.
async fn start(
    gateway: &Gateway,
    open: &mut OpenTurn,
    id: String,
    mut request: GenerateRequest,
) -> Result<(Generation, Turn), Error> {
    request.model = request.model.or_else(|| Some(open.history().last()?.model.clone()));
    tokio::select! {
        biased;
        waited = async {
            gateway.fetch_early(&mut request).await?;
            gateway.await_tokenizer(&mut request).await
        } => waited?,
        cause = open.interrupted() => return Err(cause.into()),
    }
    let (request, input) = history::extend(gateway, open.history(), request).await?;
    let turn = Turn { id, input: Some(input), ..Turn::default() };
    open.check_room(&turn).await?;
    let generation = tokio::select! {
        generation = gateway.generate(request) => generation?,
        cause = open.interrupted() => return Err(cause.into()),
    };
    let model = generation.model().name.clone();
    Ok((generation, Turn { model, ..turn }))
}

struct Running {
    generation: Generation,
    turn: Turn,
    /// The answer so far.
    whole: Chunk,
    client: mpsc::Sender<Chunk>,
}

impl Running {
    /// Gives the last chunk once the turn is committed. The session is free by then in any case.
    async fn finish(mut self, mut open: OpenTurn) -> Result<Chunk, Error> {
        let client = self.client.clone();
        let outcome = tokio::select! {
            biased;
            () = client.closed() => Err(Error::Cancelled),
            cause = open.interrupted() => Err(cause.into()),
            last = self.relay() => last,
        };
        let opening = Opening::from(&self.generation);
        // The worker is told first, since the store may be slow.
        drop(self.generation);
        match &outcome {
            Ok(Chunk { finish: Some(finish), .. }) => {
                let answer = Some(record::answer(opening, self.whole, finish));
                open.commit(Turn { answer, ..self.turn }).await?;
            }
            _ => open.abandon().await,
        }
        outcome
    }

    /// Passes on every chunk but the last, which it returns.
    async fn relay(&mut self) -> Result<Chunk, Error> {
        loop {
            let chunk = self.generation.try_next().await?.expect("a finish or an error is last");
            self.keep(&chunk);
            if chunk.finish.is_some() {
                return Ok(chunk);
            }
            let sent = timeout(UNREAD_LIMIT, self.client.send(chunk)).await;
            sent.map_err(|_| Error::SlowConsumer)?.map_err(|_| Error::Cancelled)?;
        }
    }

    /// Only a replay has a use for log-probabilities, which dwarf the rest.
    fn keep(&mut self, chunk: &Chunk) {
        self.whole.append(chunk.clone());
        if self.turn.id.is_empty() {
            self.whole.logprobs.clear();
            self.whole.prompt_logprobs.clear();
        }
    }
}

/// The answer of `turn`, less what `request` says that its client has already.
pub async fn replay(
    gateway: &Gateway,
    earlier: &[Turn],
    turn: Turn,
    mut request: GenerateRequest,
) -> Result<Reply, Error> {
    if !history::is_input_of(&request.prompt, &turn) {
        let message = "turn_id names a turn that had another input; give each turn its own id";
        return Err(Error::invalid("turn_id", message));
    }
    // The stored messages have the files that were fetched.
    if let (Prompt::Chat(chat), Some(Input::Chat(sent))) = (&mut request.prompt, &turn.input) {
        chat.messages =
            sent.messages.iter().map(record::restore_message).collect::<Result<_, _>>()?;
    }
    let (opening, mut rest) = record::restore_answer(turn.answer.unwrap_or_default());
    if !request.resume_token_ids.is_empty() {
        let mut request = GenerateRequest { model: Some(turn.model), ..request };
        gateway.await_tokenizer(&mut request).await?;
        let (request, _) = history::extend(gateway, earlier, request).await?;
        let model = gateway.fleet.state().model(ModelQuery {
            name: request.model.as_deref(),
            tokenizer_fingerprint: request.tokenizer_fingerprint.as_deref(),
            images: request.prompt.images().count(),
            ..ModelQuery::default()
        })?;
        rest = without_start(rest, prepare(&model, request, gateway.tenant()).await?.start())?;
    }
    Ok(Reply { opening, chunks: stream::iter(pieces(rest)).map(Ok).boxed() })
}

fn without_start(mut whole: Chunk, start: &Chunk) -> Result<Chunk, Error> {
    let rest = parts_after(whole.parts, &start.parts);
    whole.parts = rest.filter(|_| whole.tokens.starts_with(&start.tokens)).ok_or_else(|| {
        let message = "resume_token_ids is not the start of the turn's committed answer; leave it \
                       out to get the whole answer";
        Error::invalid("resume_token_ids", message)
    })?;
    whole.tokens.drain(..start.tokens.len());
    whole.logprobs.drain(..whole.logprobs.len().saturating_sub(whole.tokens.len()));
    Ok(whole)
}

/// What `whole` has beyond `start`, if it begins so. Each kind is compared apart, since a turn may
/// have been stored without their order.
fn parts_after(
    whole: Parts<ToolCallDelta>,
    start: &Parts<ToolCallDelta>,
) -> Option<Parts<ToolCallDelta>> {
    // Takes off the front of both what they have in common, unless they differ there.
    let skip = |new: &mut String, had: &mut &str| {
        let common = new.len().min(had.len());
        let (skipped, rest) = had.split_at_checked(common)?;
        *had = rest;
        new.starts_with(skipped).then(|| new.replace_range(..common, ""))
    };
    let (text, reasoning) = (start.text(), start.reasoning());
    let (mut text, mut reasoning, mut calls) = (&*text, &*reasoning, start.calls());
    let mut rest = Parts::default();
    for mut part in whole {
        match &mut part {
            Part::Text(new) => skip(new, &mut text)?,
            Part::Reasoning(new) => skip(new, &mut reasoning)?,
            Part::Call(call) => {
                if let Some(begun) = calls.next() {
                    let arguments = call.arguments.strip_prefix(&begun.arguments)?.to_owned();
                    if arguments.is_empty() {
                        continue;
                    }
                    *call = ToolCallDelta { index: call.index, arguments, ..Default::default() };
                }
            }
        }
        rest.push(part);
    }
    (text.is_empty() && reasoning.is_empty()).then_some(rest)
}

/// The text and the finish come with the last piece.
fn pieces(mut whole: Chunk) -> Vec<Chunk> {
    // A turn that was resumed has none for its first tokens, and they would not line up.
    if whole.logprobs.len() < whole.tokens.len() {
        whole.logprobs.clear();
    }
    let mut pieces = Vec::new();
    while whole.tokens.len() > REPLAYED_TOKENS_PER_CHUNK {
        pieces.push(Chunk {
            tokens: whole.tokens.drain(..REPLAYED_TOKENS_PER_CHUNK).collect(),
            logprobs: whole
                .logprobs
                .drain(..REPLAYED_TOKENS_PER_CHUNK.min(whole.logprobs.len()))
                .collect(),
            prompt_logprobs: std::mem::take(&mut whole.prompt_logprobs),
            ..Chunk::default()
        });
    }
    pieces.push(whole);
    pieces
}
