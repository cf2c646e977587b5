//! A served model as the gateway knows it, and the text work that needs its tokenizer.

use std::sync::Arc;
use std::time::SystemTime;

use baton_core::{AdapterDigest, Image, RequestLimits, RoutingShape, TokenId};
use baton_proto::v1;
use baton_text::{
    Chat, ChatError, EncodeError, EncodedChat, Placeholders, TEXT_BYTES_MAX, Tokenizer,
};

use crate::jobs::{Jobs, Load};
use crate::text::Text;
use crate::vision::Vision;
use crate::{Error, ModelCard, Prompt};

#[derive(Clone)]
pub struct Model {
    pub card: ModelCard,
    /// For a LoRA adapter, its digest and its base.
    pub adapter: Option<(AdapterDigest, Arc<Model>)>,
    pub tokenizer: Arc<Tokenizer>,
    pub eos_tokens: Vec<TokenId>,
    pub defaults: v1::LinkSamplingDefaults,
    /// Set if it gives embeddings or scores.
    pub pooler: Option<v1::LinkPooler>,
    /// Set if it reports routed experts.
    pub routing: Option<RoutingShape>,
    /// Set if it takes images.
    pub vision: Option<Arc<Vision>>,
    pub jobs: Arc<Jobs>,
}

impl Model {
    pub fn new(hello: v1::LinkHello, text: Text, vision: Option<Vision>) -> Self {
        let Text { tokenizer, tokenizer_fingerprint, jobs } = text;
        // Fine-tunes often name their end-of-turn token in the tokenizer's settings alone.
        let mut eos_tokens = hello.stop_token_ids;
        eos_tokens.extend(tokenizer.eos_token().filter(|&id| id < hello.vocab_size));
        tokenizer.harmony().inspect(|harmony| harmony.correct_eos_tokens(&mut eos_tokens));
        Self {
            card: ModelCard {
                name: hello.model,
                aliases: hello.aliases,
                parent: None,
                fingerprint: hello.fingerprint,
                tokenizer_fingerprint,
                max_model_len: hello.max_model_len,
                vocab_size: hello.vocab_size,
                tool_format: tokenizer.tool_format(),
                reasoning_format: tokenizer.reasoning_format(),
            },
            adapter: None,
            tokenizer,
            eos_tokens,
            defaults: hello.sampling_defaults.unwrap_or_default(),
            pooler: hello.pooler,
            routing: hello.routing.map(RoutingShape::from).filter(|it| it.position_bytes() > 0),
            vision: vision.map(Arc::new),
            jobs,
        }
    }

    /// The card that workers, routing and metrics know it by.
    pub fn base(&self) -> &ModelCard {
        self.adapter.as_ref().map_or(&self.card, |(_, base)| &base.card)
    }

    pub fn limits(&self) -> RequestLimits {
        RequestLimits {
            max_model_len: self.card.max_model_len,
            vocab_size: self.card.vocab_size,
            pools: self.pooler.is_some(),
        }
    }

    pub fn check_generates(&self) -> Result<(), Error> {
        let Some(pooler) = &self.pooler else { return Ok(()) };
        let (name, routes) = (&self.card.name, "/v1/rerank or /v1/score");
        let message = match pooler.scores_pairs {
            true => {
                format!("the model {name:?} is a reranker, and generates no text; use {routes}")
            }
            false => format!(
                "the model {name:?} gives embeddings, and generates no text; use /v1/embeddings, {routes}"
            ),
        };
        Err(Error::invalid("model", message))
    }

    /// Refuses a text that is far too long for the context, without reading all of it.
    pub async fn encode(&self, prompt: Prompt) -> Result<Vec<TokenId>, Error> {
        self.encode_within(prompt, self.card.max_model_len).await
    }

    pub async fn encode_within(&self, prompt: Prompt, limit: u32) -> Result<Vec<TokenId>, Error> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens),
            Prompt::Text { text, add_special_tokens } => {
                // One that is refused for its size need not wait to hear it.
                let load = Load::Text(if text.len() > TEXT_BYTES_MAX { 0 } else { text.len() });
                let job = move |it: &Tokenizer| {
                    it.encode_within(&text, add_special_tokens, limit as usize)
                };
                self.run(load, job).await?.map_err(|error| self.refusal("prompt", &error, limit))
            }
            Prompt::Chat(chat) => {
                Ok(self.encode_chat(chat, SystemTime::now(), limit).await?.0.tokens)
            }
        }
    }

    /// With `now` as the time that the template may print. Its images must have been fetched.
    pub async fn encode_chat(
        &self,
        chat: Chat,
        now: SystemTime,
        limit: u32,
    ) -> Result<(EncodedChat, Vec<Image>), Error> {
        self.check_generates()?;
        let (mut images, placeholders) = self.read_images(&chat, limit).await?;
        let placeholder_bytes: usize = placeholders.expansions.iter().map(String::len).sum();
        let load = Load::Text(Load::of_chat(&chat).bytes() + placeholder_bytes);
        let job =
            move |it: &Tokenizer| it.encode_chat_with(&chat, &placeholders, now, limit as usize);
        let encoded = self.run(load, job).await?.map_err(|error| match error {
            ChatError::Encode(error) => self.refusal("messages", &error, limit),
            error => Error::invalid("messages", error),
        })?;
        if let Some(vision) = &self.vision {
            vision.processor.place(&encoded.tokens, &mut images)?;
        }
        Ok((encoded, images))
    }

    async fn read_images(
        &self,
        chat: &Chat,
        limit: u32,
    ) -> Result<(Vec<Image>, Placeholders), Error> {
        let files: Vec<_> = chat.images().map(|it| it.file.clone().unwrap_or_default()).collect();
        if files.is_empty() {
            return Ok(Default::default());
        }
        let vision = self.vision_for(files.len())?;
        let load = Load::Images(files.iter().map(|file| file.len()).sum());
        let too_long = move |tokens| Error::ContextLength {
            field: "messages",
            limit,
            problem: format!("the images alone take {tokens} tokens or more; send fewer"),
        };
        self.jobs.run(load, move || vision.read(files, limit, too_long)).await?
    }

    fn vision_for(&self, images: usize) -> Result<Arc<Vision>, Error> {
        let message = match &self.vision {
            Some(vision) if images <= vision.profile.max_images => return Ok(vision.clone()),
            Some(vision) => format!(
                "the conversation has {images} images, but the limit is {} \
                 (--limit-mm-per-prompt); send fewer",
                vision.profile.max_images
            ),
            None => format!(
                "the model {:?} takes no images here; send text only. Images need a model that has \
                 a supported vision tower, on a worker without --language-model-only",
                self.card.name
            ),
        };
        Err(Error::invalid("messages", message))
    }

    fn refusal(&self, field: &'static str, error: &EncodeError, limit: u32) -> Error {
        match error {
            EncodeError::TooLong(_) if limit == self.card.max_model_len => {
                Error::ContextLength { field, limit, problem: error.to_string() }
            }
            _ => Error::invalid(field, error),
        }
    }

    pub async fn decode(&self, tokens: Vec<TokenId>) -> Result<String, Error> {
        let (load, vocab_size) = (Load::Text(tokens.len()), self.card.vocab_size);
        let job = move |tokenizer: &Tokenizer| {
            let mut bytes = 0;
            for &id in &tokens {
                bytes += tokenizer.token_bytes(id).len();
                if id >= vocab_size {
                    return Err(format!(
                        "token id {id} is outside the vocabulary of {vocab_size} ids"
                    ));
                }
                if bytes > TEXT_BYTES_MAX {
                    return Err(format!(
                        "the tokens spell more than {TEXT_BYTES_MAX} bytes; send fewer"
                    ));
                }
            }
            Ok(tokenizer.decode(&tokens, false))
        };
        self.run(load, job).await?.map_err(|message| Error::invalid("tokens", message))
    }

    /// Runs a job, off the async threads unless it is short.
    pub async fn run<T: Send + 'static>(
        &self,
        load: Load,
        job: impl FnOnce(&Tokenizer) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let tokenizer = self.tokenizer.clone();
        self.jobs.run(load, move || job(&tokenizer)).await
    }
}
