//! What the gateway gives a front.

use baton_core::TokenId;

/// What clients may know about a served model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelCard {
    pub name: String,
    /// Identifies the weights, the configuration and the tokenizer.
    pub fingerprint: String,
    /// The BLAKE3 hash of `tokenizer.json`, in hexadecimal. Stored sessions contain it.
    pub tokenizer_fingerprint: String,
    /// The most tokens that a prompt and its answer may have together.
    pub max_model_len: u32,
    pub vocab_size: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokenized {
    pub tokens: Vec<TokenId>,
    pub max_model_len: u32,
}

/// The part of an answer that came since the previous chunk.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chunk {
    /// Lags `tokens` while a character or a possible stop string is incomplete.
    pub text: String,
    pub tokens: Vec<TokenId>,
    /// One for each of `tokens` if the request asked for them, and otherwise empty.
    pub logprobs: Vec<TokenLogprobs>,
    /// If asked for, the first chunk has one for each prompt token but the first.
    pub prompt_logprobs: Vec<TokenLogprobs>,
    /// Present in the last chunk only.
    pub finish: Option<Finish>,
}

impl Chunk {
    /// Extends this chunk by the one that follows it.
    pub fn append(&mut self, next: Self) {
        self.text.push_str(&next.text);
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.prompt_logprobs.extend(next.prompt_logprobs);
        self.finish = next.finish;
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finish {
    pub reason: FinishReason,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-sequence token, a stop token or a stop string.
    Stop,
    /// `max_tokens` or the end of the context.
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: u32,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: u32,
    /// Up to and including the token that ended the answer.
    pub completion_tokens: u32,
}

/// The log-probabilities at one position.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    /// Likeliest first.
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub token: TokenId,
    /// Always finite.
    pub logprob: f32,
    /// The token's text, which may be a part of a character.
    pub bytes: Vec<u8>,
}
