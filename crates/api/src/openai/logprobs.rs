//! OpenAI's two shapes for log-probabilities, and vLLM's for those of a prompt and of token ids.
//!
//! Values are widened to doubles, so that a client which parses doubles gets exactly the float32.

use std::borrow::Cow;
use std::iter;

use baton_core::TokenId;
use baton_gateway::{Chunk, Echo, Logprob, TokenLogprobs};
use serde::{Serialize, Serializer};

/// The shape of `/v1/completions`: one list for each field.
#[derive(Default, Serialize)]
pub struct CompletionLogprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    /// Null for the first token of a prompt, like its alternatives.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Alternatives<'a>>>,
    text_offset: Vec<usize>,
    #[serde(skip)]
    spelling: Spelling,
}

impl<'a> CompletionLogprobs<'a> {
    /// Moves `text_offset` past the characters that begin in the chunk's tokens.
    pub fn new(
        chunk: &'a Chunk,
        echo: Option<&'a Echo>,
        spelling: Spelling,
        text_offset: &mut usize,
    ) -> Self {
        let mut lists = Self { spelling, ..Self::default() };
        if let Some(echo) = echo {
            lists.push(echo.tokens[0], &echo.first_token_bytes, None, text_offset);
            lists.extend(&chunk.prompt_logprobs, text_offset);
            // A tokenizer may put a BOS or a space before the text, which the echo lacks.
            let length = echo.text.chars().count();
            let added = text_offset.saturating_sub(length);
            lists.text_offset.iter_mut().for_each(|offset| *offset = offset.saturating_sub(added));
            *text_offset = length;
        }
        lists.extend(&chunk.logprobs, text_offset);
        lists
    }

    fn extend(&mut self, positions: &'a [TokenLogprobs], text_offset: &mut usize) {
        for position in positions {
            self.push(position.chosen.token, &position.chosen.bytes, Some(position), text_offset);
        }
    }

    fn push(
        &mut self,
        token: TokenId,
        bytes: &'a [u8],
        scores: Option<&'a TokenLogprobs>,
        text_offset: &mut usize,
    ) {
        self.tokens.push(self.spelling.of(token, bytes));
        self.token_logprobs.push(scores.map(|scores| scores.chosen.logprob.into()));
        self.top_logprobs.push(scores.map(|scores| Alternatives(scores, self.spelling)));
        self.text_offset.push(*text_offset);
        *text_offset += bytes.iter().filter(|&&byte| !is_continuation(byte)).count();
    }
}

/// An object from token to log-probability: the likeliest tokens, and the chosen one in any case.
struct Alternatives<'a>(&'a TokenLogprobs, Spelling);

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut entries = Vec::new();
        for candidate in self.0.top.iter().chain([&self.0.chosen]) {
            // Two tokens can have the same text; the likelier one keeps the key.
            let key = self.1.of(candidate.token, &candidate.bytes);
            if entries.iter().all(|(taken, _)| *taken != key) {
                entries.push((key, f64::from(candidate.logprob)));
            }
        }
        serializer.collect_map(entries)
    }
}

/// The shape of `/v1/chat/completions`: one record for each token.
#[derive(Serialize)]
pub struct ChatLogprobs<'a> {
    pub content: Vec<ChatPosition<'a>>,
}

#[derive(Serialize)]
pub struct ChatPosition<'a> {
    #[serde(flatten)]
    chosen: ChatToken<'a>,
    top_logprobs: Vec<ChatToken<'a>>,
}

#[derive(Serialize)]
struct ChatToken<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
}

impl<'a> ChatLogprobs<'a> {
    pub fn new(positions: &'a [TokenLogprobs], spelling: Spelling) -> Self {
        let token = |token: &'a Logprob| ChatToken {
            token: spelling.of(token.token, &token.bytes),
            logprob: token.logprob.into(),
            bytes: &token.bytes,
        };
        let position = |position: &'a TokenLogprobs| ChatPosition {
            chosen: token(&position.chosen),
            top_logprobs: position.top.iter().map(token).collect(),
        };
        Self { content: positions.iter().map(position).collect() }
    }
}

/// The shape of `/inference/v1/generate`.
#[derive(Serialize)]
pub struct IdLogprobs {
    content: Vec<IdPosition>,
}

#[derive(Serialize)]
struct IdPosition {
    #[serde(flatten)]
    chosen: IdToken,
    top_logprobs: Vec<IdToken>,
}

#[derive(Serialize)]
struct IdToken {
    token_id: TokenId,
    /// Clients of vLLM 0.26 read the id from here, and those of 0.36 from `token_id`.
    token: Cow<'static, str>,
    logprob: f64,
    rank: Option<usize>,
}

impl IdLogprobs {
    pub fn new(positions: &[TokenLogprobs]) -> Self {
        let token = |(it, rank): (&Logprob, _)| IdToken {
            token_id: it.token,
            token: Spelling::Ids.of(it.token, &[]),
            logprob: it.logprob.into(),
            rank,
        };
        let position = |position: &TokenLogprobs| IdPosition {
            chosen: token((&position.chosen, rank(position, &position.chosen))),
            top_logprobs: ranked(position).map(token).collect(),
        };
        Self { content: positions.iter().map(position).collect() }
    }
}

/// The position's own token and then the other alternatives, each with its rank.
fn ranked(position: &TokenLogprobs) -> impl Iterator<Item = (&Logprob, Option<usize>)> {
    let others = position.top.iter().filter(|it| it.token != position.chosen.token);
    iter::once(&position.chosen).chain(others).map(|it| (it, rank(position, it)))
}

/// From 1. It is known only among the alternatives.
fn rank(position: &TokenLogprobs, of: &Logprob) -> Option<usize> {
    position.top.iter().position(|other| other.token == of.token).map(|at| at + 1)
}

/// A null for the prompt's first token, and then an object for each of the others.
pub struct PromptLogprobs<'a>(pub &'a [TokenLogprobs]);

impl Serialize for PromptLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(iter::once(None).chain(self.0.iter().map(Ranking).map(Some)))
    }
}

/// An object from token id to score. The position's own token is first.
pub struct Ranking<'a>(pub &'a TokenLogprobs);

#[derive(Serialize)]
struct Ranked<'a> {
    logprob: f64,
    rank: Option<usize>,
    decoded_token: Cow<'a, str>,
}

impl Serialize for Ranking<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(ranked(self.0).map(|(it, rank)| {
            let decoded_token = Spelling::Text.of(it.token, &it.bytes);
            (it.token, Ranked { logprob: it.logprob.into(), rank, decoded_token })
        }))
    }
}

/// How a token is named beside its log-probability.
#[derive(Clone, Copy, Default)]
pub enum Spelling {
    /// A part of a character is written as OpenAI writes it, `bytes:\xf0\x9f`, and a token that has
    /// no text by its id, so that different tokens stay different.
    #[default]
    Text,
    /// As vLLM writes them.
    Ids,
}

impl Spelling {
    fn of(self, token: TokenId, bytes: &[u8]) -> Cow<'_, str> {
        match (self, str::from_utf8(bytes)) {
            (Self::Ids, _) | (_, Ok("")) => format!("token_id:{token}").into(),
            (_, Ok(text)) => text.into(),
            (_, Err(_)) => format!("bytes:{}", bytes.escape_ascii()).into(),
        }
    }
}

fn is_continuation(utf8_byte: u8) -> bool {
    utf8_byte & 0b1100_0000 == 0b1000_0000
}
