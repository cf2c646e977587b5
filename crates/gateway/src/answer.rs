//! The state of one request: its tokens so far, and the text that they have become.

use std::sync::Arc;

use baton_core::{FinishReason as TokenFinish, Request, TokenId};
use baton_proto::link::End;
use baton_proto::v1;
use baton_text::{Detokenizer, StopStrings, Tokenizer};

use crate::parser::Parser;
use crate::reasoning::ReasoningMeter;
use crate::{
    Chunk, Echo, Error, Finish, FinishReason, Logprob, RoutedExperts, Stop, TokenLogprobs, Usage,
};

/// How tokens are shown to the client.
pub struct Presentation {
    /// As in [`fingerprint`](crate::fingerprint).
    pub fingerprint: String,
    pub tokenizer: Arc<Tokenizer>,
    pub detokenizer: Detokenizer,
    pub stop_strings: StopStrings,
    /// The stop tokens that are the model's own.
    pub eos_tokens: Vec<TokenId>,
    pub parser: Parser,
    /// Until the first chunk leaves.
    pub echo: Option<Echo>,
    /// Whether the token that ends the answer adds its text.
    pub show_stop_token: bool,
    /// The alternatives to show for each generated token; `None` shows no log-probabilities.
    pub logprobs: Option<u32>,
    /// The same for the prompt.
    pub prompt_logprobs: Option<u32>,
}

/// Knows nothing of workers or links, so it outlives any attempt to compute it:
/// [`Answer::request`] is always all that a worker needs to continue.
pub struct Answer {
    request: Request,
    max_model_len: u32,
    presentation: Presentation,
    reasoning: ReasoningMeter,
    /// As the first worker that ran it said.
    cached_tokens: Option<u32>,
    /// What the resumed tokens released, and how the answer ended if it did with them.
    resumed: (Chunk, Option<FinishReason>),
    /// Gathered until the first chunk leaves.
    prompt_logprobs: Vec<TokenLogprobs>,
    /// Those that a worker has sent ahead of the tokens that follow them.
    routed: Option<RoutedExperts>,
    /// Text between the detokenizer and the stop strings; a field to keep its allocation.
    piece: String,
    /// The same between the stop strings and the parser.
    released: String,
    stop: Option<Stop>,
}

/// Whether a worker's next output would continue the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Agreement {
    InStep,
    /// The answer has other tokens than the worker chose, so the request has to be sent again.
    Diverged,
}

impl Answer {
    pub fn new(
        mut request: Request,
        max_model_len: u32,
        presentation: Presentation,
        reasoning: ReasoningMeter,
        routed: Option<RoutedExperts>,
    ) -> Self {
        request.routed_experts_from = routed.as_ref().map(|it| it.start);
        Self {
            request,
            max_model_len,
            presentation,
            reasoning,
            cached_tokens: None,
            resumed: (Chunk::default(), None),
            prompt_logprobs: Vec::new(),
            routed,
            piece: String::new(),
            released: String::new(),
            stop: None,
        }
    }

    /// Goes through the tokens that the client has from a broken stream, so that a character, a
    /// stop string or a tool call which they leave incomplete is taken up where it was.
    pub fn resumed(mut self, tokens: &[TokenId]) -> Result<Self, Error> {
        let (mut start, mut end) = (Chunk::default(), None);
        for (taken, &token) in tokens.iter().enumerate() {
            if end.is_some() {
                let message = format!(
                    "resume_token_ids has {} tokens, but the answer ends after {taken}; send the \
                     request as it was at first",
                    tokens.len()
                );
                return Err(Error::invalid("resume_token_ids", message));
            }
            end = self.append(token, &mut start);
        }
        Ok(Self { resumed: (start, end), ..self })
    }

    pub fn fingerprint(&self) -> &str {
        &self.presentation.fingerprint
    }

    /// What the client has from before it resumed.
    pub fn start(&self) -> &Chunk {
        &self.resumed.0
    }

    /// The only chunk of an answer that its resumed tokens complete.
    pub fn finished_on_arrival(&self) -> Option<Chunk> {
        self.resumed
            .1
            .map(|reason| Chunk { finish: Some(self.summary(reason)), ..Chunk::default() })
    }

    /// A new worker scores the prompt from its start, and reports all experts that no chunk has had.
    pub fn begin_attempt(&mut self) {
        self.routed.iter_mut().for_each(|routed| routed.ids.clear());
        self.prompt_logprobs.clear();
    }

    /// The request, with every token that has been generated so far.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Adds a worker's output to `chunk`. Tokens after the one that ends the answer are dropped.
    pub fn extend(
        &mut self,
        output: v1::LinkOutput,
        chunk: &mut Chunk,
    ) -> Result<Agreement, Error> {
        if let Some(start) = output.start {
            self.cached_tokens.get_or_insert(start.cached_tokens.min(self.request.prompt_len));
        }
        self.score_prompt(output.prompt_logprobs)?;
        if let Some(routed) = &mut self.routed {
            routed.ids.extend(output.routed_experts);
        }
        for token in output.tokens {
            let due = self.due();
            if due.is_some_and(|due| due != token.id) {
                self.close_reasoning(chunk)?;
                self.begin_attempt();
                return Ok(Agreement::Diverged);
            }
            self.push(due.map_or(token, certain), chunk)?;
            if chunk.finish.is_some() {
                return Ok(Agreement::InStep);
            }
        }
        match output.end.map(End::from).transpose()? {
            None => {}
            Some(TokenFinish::Stop) => self.finish(FinishReason::Stop, chunk)?,
            Some(TokenFinish::Length) => self.finish(FinishReason::Length, chunk)?,
            Some(TokenFinish::Cancelled) => {
                return Err(Error::WorkerLost("it cancelled the request".into()));
            }
        }
        Ok(Agreement::InStep)
    }

    /// The token that the budget of reasoning demands next.
    fn due(&self) -> Option<TokenId> {
        let Presentation { parser, detokenizer, .. } = &self.presentation;
        // A grammar takes only whole characters.
        let must_wait = self.request.grammar.is_some() && detokenizer.is_inside_character();
        self.reasoning.due(parser.is_reasoning() && !must_wait)
    }

    fn close_reasoning(&mut self, chunk: &mut Chunk) -> Result<(), Error> {
        while let Some(token) = self.due().filter(|_| chunk.finish.is_none()) {
            self.push(certain(token), chunk)?;
            if self.routed.is_some() {
                // A worker has to route this token before another may follow it.
                break;
            }
        }
        Ok(())
    }

    fn score_prompt(&mut self, scores: Vec<v1::LinkLogprobs>) -> Result<(), Error> {
        let Some(alternatives) = self.presentation.prompt_logprobs else { return Ok(()) };
        for score in scores {
            let Some(&token) = self.request.tokens.get(self.prompt_logprobs.len() + 1) else {
                return Err(Error::Internal("the worker scored more than the prompt".into()));
            };
            self.prompt_logprobs.push(self.presentation.describe(token, score, alternatives));
        }
        Ok(())
    }

    /// Adds one token, and the finish if the answer ends with it.
    fn push(&mut self, token: v1::LinkToken, chunk: &mut Chunk) -> Result<(), Error> {
        if let Some(alternatives) = self.presentation.logprobs {
            let missing = || Error::Internal("the worker left out a log-probability".into());
            let score = token.logprobs.ok_or_else(missing)?;
            chunk.logprobs.push(self.presentation.describe(token.id, score, alternatives));
        }
        self.release_routed(self.request.tokens.len(), chunk)?;
        self.release_prompt(chunk);
        // The prompt's scores are complete, so a later attempt need not repeat them.
        self.request.prompt_logprobs = false;
        if let Some(reason) = self.append(token.id, chunk) {
            self.finish(reason, chunk)?;
        }
        Ok(())
    }

    fn release_routed(&mut self, end: usize, chunk: &mut Chunk) -> Result<(), Error> {
        let Some(routed) = &mut self.routed else { return Ok(()) };
        routed.release(end, &mut chunk.routed_experts)?;
        self.request.routed_experts_from = Some(routed.start);
        Ok(())
    }

    fn release_prompt(&mut self, chunk: &mut Chunk) {
        chunk.prompt_logprobs.append(&mut self.prompt_logprobs);
        if let Some(echo) = self.presentation.echo.take() {
            chunk.echo = Some(echo);
        }
    }

    fn append(&mut self, token: TokenId, chunk: &mut Chunk) -> Option<FinishReason> {
        chunk.tokens.push(token);
        let is_due = self.due() == Some(token);
        if is_due {
            self.presentation.detokenizer.drop_unfinished();
        }
        let was_reasoning = self.presentation.parser.is_reasoning();
        let end = self.spell(token, chunk);
        let parser = &mut self.presentation.parser;
        parser.push(self.released.drain(..).as_str(), chunk);
        self.reasoning.record(is_due, was_reasoning, parser.is_reasoning());
        end.map(|reason| match (parser.finish(reason == FinishReason::Length, chunk), reason) {
            (true, FinishReason::Stop) => FinishReason::ToolCalls,
            _ => reason,
        })
    }

    /// Takes one token as far as `released`.
    fn spell(&mut self, token: TokenId, chunk: &mut Chunk) -> Option<FinishReason> {
        self.request.tokens.push(token);
        let finish = self.request.finish_reason(self.max_model_len);
        let is_stop_token = finish == Some(TokenFinish::Stop);
        if !is_stop_token || self.presentation.show_stop_token {
            self.presentation.detokenizer.push(token, &mut self.piece);
        }
        let ends_message =
            self.presentation.parser.remove_header(token, finish, &mut self.piece, chunk);
        if self.release_piece() {
            return Some(FinishReason::Stop);
        }
        if is_stop_token && !self.presentation.eos_tokens.contains(&token) {
            self.stop = Some(Stop::Token(token));
        }
        if finish.is_some() || ends_message {
            self.presentation.stop_strings.finish(&mut self.released);
        }
        finish.map(|_| if is_stop_token { FinishReason::Stop } else { FinishReason::Length })
    }

    /// Moves new text to `released`, less what may begin a stop string. True if it completed one.
    fn release_piece(&mut self) -> bool {
        if self.request.output().len() > self.request.min_tokens as usize {
            let matched = self.presentation.stop_strings.push(&self.piece, &mut self.released);
            self.stop = matched.map(|it| Stop::String(it.to_owned()));
        } else {
            self.released.push_str(&self.piece);
        }
        self.piece.clear();
        self.stop.is_some()
    }

    fn finish(&mut self, reason: FinishReason, chunk: &mut Chunk) -> Result<(), Error> {
        self.release_routed(self.request.tokens.len() - 1, chunk)?;
        self.release_prompt(chunk);
        chunk.finish = Some(self.summary(reason));
        Ok(())
    }

    fn summary(&self, reason: FinishReason) -> Finish {
        let usage = Usage {
            prompt_tokens: self.request.prompt_len,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            completion_tokens: self.request.output().len() as u32,
            reasoning_tokens: self.reasoning.tokens(),
        };
        Finish { reason, stop: self.stop.clone(), usage }
    }
}

/// A token that the model had no choice about.
fn certain(id: TokenId) -> v1::LinkToken {
    v1::LinkToken { id, logprobs: Some(v1::LinkLogprobs::default()) }
}

impl Presentation {
    fn describe(
        &self,
        token: TokenId,
        score: v1::LinkLogprobs,
        alternatives: u32,
    ) -> TokenLogprobs {
        let entry = |token, logprob| {
            let bytes = self.tokenizer.token_bytes(token).to_vec();
            Logprob { token, logprob, bytes }
        };
        let top = score.top.iter().take(alternatives as usize);
        TokenLogprobs {
            chosen: entry(token, score.chosen),
            top: top.map(|other| entry(other.token_id, other.value)).collect(),
        }
    }
}
