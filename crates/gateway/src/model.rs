//! A served model as the gateway knows it, and the text work that needs its tokenizer.

use std::sync::Arc;
use std::time::SystemTime;

use baton_core::{RequestLimits, TokenId};
use baton_grammar::{Constraint, json_expression};
use baton_proto::v1;
use baton_text::{Chat, Message, Tokenizer, Tools};
use tokio::sync::Semaphore;

use crate::text::Text;
use crate::{Error, ModelCard, Prompt};

/// Text of up to this many bytes or tokens takes well under a millisecond, and is handled on the
/// async thread. More would hold up the streams that share that thread.
const INLINE_LEN_MAX: usize = 1024;

pub struct Model {
    pub card: ModelCard,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_tokens: Vec<TokenId>,
    pub defaults: v1::LinkSamplingDefaults,
    text_jobs: Arc<Semaphore>,
}

impl Model {
    pub fn new(hello: v1::LinkHello, text: Text) -> Self {
        let Text { tokenizer, tokenizer_fingerprint, jobs } = text;
        // Fine-tunes often name their end-of-turn token in the tokenizer's settings alone.
        let mut eos_tokens = hello.stop_token_ids;
        eos_tokens.extend(tokenizer.eos_token().filter(|&id| id < hello.vocab_size));
        Self {
            card: ModelCard {
                name: hello.model,
                aliases: hello.aliases,
                fingerprint: hello.fingerprint,
                tokenizer_fingerprint,
                max_model_len: hello.max_model_len,
                vocab_size: hello.vocab_size,
            },
            tokenizer,
            eos_tokens,
            defaults: hello.sampling_defaults.unwrap_or_default(),
            text_jobs: jobs,
        }
    }

    pub fn limits(&self) -> RequestLimits {
        RequestLimits { max_model_len: self.card.max_model_len, vocab_size: self.card.vocab_size }
    }

    pub async fn encode(&self, prompt: Prompt) -> Result<Vec<TokenId>, Error> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens),
            Prompt::Text { text, add_special_tokens } => self
                .run(text.len(), move |tokenizer| tokenizer.encode(&text, add_special_tokens))
                .await?
                .map_err(|error| Error::invalid("prompt", error)),
            Prompt::Chat(chat) => self
                .run(chat_len(&chat), move |tokenizer| {
                    tokenizer.encode_chat(&chat, SystemTime::now())
                })
                .await?
                .map_err(|error| Error::invalid("messages", error)),
        }
    }

    pub async fn decode(&self, tokens: Vec<TokenId>) -> Result<String, Error> {
        let vocab_size = self.card.vocab_size;
        if let Some(id) = tokens.iter().find(|&&id| id >= vocab_size) {
            let message = format!("token id {id} is outside the vocabulary of {vocab_size} ids");
            return Err(Error::invalid("tokens", message));
        }
        self.run(tokens.len(), move |tokenizer| tokenizer.decode(&tokens, false)).await
    }

    /// The grammar for a worker. Even a short constraint may take long to check.
    pub async fn grammar(&self, constraint: Option<Constraint>) -> Result<Option<Arc<str>>, Error> {
        let Some(constraint) = constraint else { return Ok(None) };
        let name = constraint.name();
        let checked = self.run(usize::MAX, move |_| constraint.checked_grammar()).await?;
        let refusal = |error| Error::invalid(name, format!("the {name} cannot be used: {error}"));
        checked.map(Some).map_err(refusal)
    }

    /// The grammar of an answer that has to call one of `tools`.
    pub async fn call_grammar(&self, tools: Tools) -> Result<Arc<str>, Error> {
        let job = move |_: &_| Constraint::Lark(tools.grammar(json_expression)?).checked_grammar();
        self.run(usize::MAX, job).await?.map_err(|error| {
            Error::invalid("tools", format!("the tools' parameters cannot be enforced: {error}"))
        })
    }

    /// Runs a job on an input of length `len`, off the async threads unless it is short.
    async fn run<T: Send + 'static>(
        &self,
        len: usize,
        job: impl FnOnce(&Tokenizer) -> T + Send + 'static,
    ) -> Result<T, Error> {
        if len <= INLINE_LEN_MAX {
            return Ok(job(&self.tokenizer));
        }
        let permit = self.text_jobs.clone().acquire_owned().await.expect("never closed");
        let tokenizer = self.tokenizer.clone();
        // The permit goes with the job, which runs on if its client leaves.
        let job = move || (job(&tokenizer), permit).0;
        tokio::task::spawn_blocking(job).await.map_err(|error| Error::Internal(error.to_string()))
    }
}

/// Roughly the bytes that a chat renders to. Structured values are taken to be long.
fn chat_len(chat: &Chat) -> usize {
    /// What a template typically puts around one message.
    const MARKUP_BYTES: usize = 32;
    let messages = chat.messages.iter();
    let is_plain = |it: &Message| it.extra.is_empty() && it.tool_calls.is_empty();
    let has_variables = !chat.variables.is_empty() || !chat.tools.definitions().is_empty();
    if has_variables || !messages.clone().all(is_plain) {
        return usize::MAX;
    }
    let texts = messages.flat_map(|it| [&it.role, &it.content, &it.reasoning, &it.tool_call_id]);
    MARKUP_BYTES * chat.messages.len() + texts.map(String::len).sum::<usize>()
}
