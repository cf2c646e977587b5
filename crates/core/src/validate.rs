//! The one check of a request, which the gateway and the worker both run.

use std::collections::HashSet;
use std::fmt::Display;

use crate::{
    AdapterLimits, ImageSupport, LOGIT_BIASES_MAX, Request, STOP_TOKENS_MAX, SamplingParams,
    SchedulerConfig, TOP_LOGPROBS_MAX, TokenId,
};

/// The bounds that keep penalised and biased logits finite. Those of OpenAI's API where it has one.
const PENALTY_MAX: f32 = 2.0;
const LOGIT_BIAS_MAX: f32 = 100.0;
const REPETITION_PENALTY_MIN: f32 = 1e-3;
const REPETITION_PENALTY_MAX: f32 = 1e3;

/// What a worker can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestLimits {
    /// Prompt and output together.
    pub max_model_len: u32,
    pub vocab_size: u32,
    /// Whether it answers with vectors, and so generates nothing.
    pub pools: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} {problem}")]
pub struct InvalidRequest {
    pub field: &'static str,
    /// Completes a sentence that starts with the field's name.
    pub problem: String,
}

type Checked = Result<(), InvalidRequest>;

fn refuse(field: &'static str, problem: impl Into<String>) -> Checked {
    Err(InvalidRequest { field, problem: problem.into() })
}

impl Request {
    /// A request that passes cannot harm a worker with these limits.
    pub fn validate(&self, limits: RequestLimits) -> Checked {
        self.check_kind(limits.pools)?;
        self.check_lengths(limits.max_model_len)?;
        let (prompt, output) = self.tokens.split_at(self.prompt_len as usize);
        check_ids("prompt", prompt.iter().copied(), limits.vocab_size)?;
        check_ids("resume_token_ids", output.iter().copied(), limits.vocab_size)?;
        self.check_stop_tokens(limits.vocab_size)?;
        let (start, len) = (self.routed_experts_from.unwrap_or(0), self.tokens.len() as u32);
        check_range("routed_experts_prompt_start", start, 0, len)?;
        self.sampling.validate(limits.vocab_size)
    }

    /// A worker's further check.
    pub fn validate_images(
        &self,
        support: Option<ImageSupport>,
        config: &SchedulerConfig,
    ) -> Checked {
        let mut free_from = 0;
        for image in &self.images {
            let Some(support) = support else {
                return refuse("model", "takes no images on this worker; send text only");
            };
            let span = &image.span;
            if span.is_empty() || span.start < free_from || span.end > self.prompt_len {
                return refuse("image", "has no place of its own in the prompt");
            }
            free_from = span.end;
            if image.tiles.as_ref().is_none_or(|tiles| tiles.is_empty()) {
                return refuse("image", "was not decoded");
            }
            let Some(most) = support.bidirectional_tokens else { continue };
            if self.prompt_logprobs {
                return refuse(
                    "prompt_logprobs",
                    "cannot go with images on this model; leave it out",
                );
            }
            let tokens = span.end - span.start;
            if tokens > most {
                return refuse("image", format!("has {tokens} tokens, but may have only {most}"));
            }
            // Every other sequence may be decoding.
            let needed = tokens + config.max_num_seqs - 1;
            if needed > config.max_num_batched_tokens {
                let problem = format!(
                    "has {tokens} tokens, which this model must compute in one step; start the \
                     server with a --max-num-batched-tokens of at least {needed}"
                );
                return refuse("image", problem);
            }
        }
        Ok(())
    }

    /// Another check of a worker's.
    pub fn validate_adapter(&self, limits: Option<AdapterLimits>) -> Checked {
        let Some(adapter) = &self.adapter else { return Ok(()) };
        match (limits, &adapter.weights) {
            (None, _) => refuse("model", "is an adapter, and this worker has no --enable-lora"),
            (_, None) => refuse("model", "is an adapter that this worker has not loaded"),
            (Some(limits), Some(weights)) if weights.max_rank() > limits.max_rank => {
                refuse("model", "is an adapter whose rank is above --max-lora-rank")
            }
            _ => Ok(()),
        }
    }

    fn check_kind(&self, pools: bool) -> Checked {
        let generates =
            self.max_tokens != Some(0) || self.prompt_logprobs || self.grammar.is_some();
        match self.pooling {
            Some(_) if !pools => {
                refuse("model", "generates text, and gives no embeddings or scores")
            }
            _ if pools && (generates || self.pooling.is_none()) => {
                refuse("model", "gives embeddings or scores, and generates no text")
            }
            _ => Ok(()),
        }
    }

    fn check_lengths(&self, context: u32) -> Checked {
        let prompt = self.prompt_len;
        if prompt == 0 {
            return refuse("prompt", "is empty; send at least one token");
        }
        let Some(generated) = self.tokens.len().checked_sub(prompt as usize) else {
            let sent = self.tokens.len();
            return refuse("prompt", format!("is said to have {prompt} tokens but has {sent}"));
        };
        let room = context.saturating_sub(prompt);
        if prompt > context || (room == 0 && self.max_tokens != Some(0)) {
            let problem = format!(
                "has {prompt} tokens, which leaves no room for output in the context of {context}; \
                 shorten it"
            );
            return refuse("prompt", problem);
        }
        let max_tokens = self.max_tokens.unwrap_or(room);
        if max_tokens == 0 && !self.prompt_logprobs && self.pooling.is_none() {
            return refuse("max_tokens", "must be at least 1, not 0");
        }
        if max_tokens > room {
            let problem = format!(
                "is {max_tokens}, but a prompt of {prompt} tokens leaves {room} in the context of \
                 {context}; lower it or shorten the prompt"
            );
            return refuse("max_tokens", problem);
        }
        check_range("min_tokens", self.min_tokens, 0, max_tokens)?;
        if generated > max_tokens as usize {
            let problem = format!("has {generated} tokens, but max_tokens allows {max_tokens}");
            return refuse("resume_token_ids", problem);
        }
        Ok(())
    }

    fn check_stop_tokens(&self, vocab_size: u32) -> Checked {
        check_count("stop_token_ids", self.stop_tokens.len(), STOP_TOKENS_MAX)?;
        check_ids("stop_token_ids", self.stop_tokens.iter().copied(), vocab_size)?;
        if self.min_tokens > 0 && (0..vocab_size).all(|id| self.stop_tokens.contains(&id)) {
            return refuse("min_tokens", "cannot be met, since every token is a stop token");
        }
        Ok(())
    }
}

impl SamplingParams {
    fn validate(&self, vocab_size: u32) -> Checked {
        if !(self.temperature.is_finite() && self.temperature >= 0.0) {
            let problem = format!("must be finite and at least 0, not {}", self.temperature);
            return refuse("temperature", problem);
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return refuse("top_p", format!("must be above 0 and at most 1, not {}", self.top_p));
        }
        check_range("min_p", self.min_p, 0.0, 1.0)?;
        check_range(
            "repetition_penalty",
            self.repetition_penalty,
            REPETITION_PENALTY_MIN,
            REPETITION_PENALTY_MAX,
        )?;
        check_range("frequency_penalty", self.frequency_penalty, -PENALTY_MAX, PENALTY_MAX)?;
        check_range("presence_penalty", self.presence_penalty, -PENALTY_MAX, PENALTY_MAX)?;
        let alternatives_max = vocab_size.min(TOP_LOGPROBS_MAX as u32);
        check_range("logprobs", self.logprobs.unwrap_or(0), 0, alternatives_max)?;
        let suppressed = self.suppress_tokens.iter().chain(&self.begin_suppress_tokens);
        check_ids("suppress_tokens", suppressed.copied(), vocab_size)?;
        if !self.suppress_tokens.is_sorted_by(|a, b| a < b) {
            return refuse("suppress_tokens", "must be ascending and distinct");
        }
        self.check_logit_bias(vocab_size)
    }

    fn check_logit_bias(&self, vocab_size: u32) -> Checked {
        check_count("logit_bias", self.logit_bias.len(), LOGIT_BIASES_MAX)?;
        check_ids("logit_bias", self.logit_bias.iter().map(|&(id, _)| id), vocab_size)?;
        let mut seen = HashSet::new();
        for &(id, bias) in &self.logit_bias {
            check_range("logit_bias", bias, -LOGIT_BIAS_MAX, LOGIT_BIAS_MAX)?;
            if !seen.insert(id) {
                return refuse("logit_bias", format!("names token {id} twice; name it once"));
            }
        }
        Ok(())
    }
}

/// NaN is in no range.
fn check_range<T: PartialOrd + Display>(field: &'static str, value: T, min: T, max: T) -> Checked {
    if value >= min && value <= max {
        return Ok(());
    }
    refuse(field, format!("must be from {min} to {max}, not {value}"))
}

fn check_count(field: &'static str, count: usize, max: usize) -> Checked {
    if count <= max {
        return Ok(());
    }
    refuse(field, format!("has {count} entries; at most {max} are allowed"))
}

fn check_ids(
    field: &'static str,
    mut ids: impl Iterator<Item = TokenId>,
    vocab_size: u32,
) -> Checked {
    let Some(id) = ids.find(|&id| id >= vocab_size) else { return Ok(()) };
    refuse(field, format!("has token id {id}, outside the vocabulary; ids are below {vocab_size}"))
}
