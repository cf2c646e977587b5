//! What a front asks of the gateway.

use std::time::Instant;

use baton_core::TokenId;
use baton_grammar::Constraint;
use baton_telemetry::TraceContext;
use baton_text::Chat;

use crate::RoutingOptions;

/// A request as its client wrote it: nothing is checked, and no default is filled in.
#[derive(Clone, Debug)]
pub struct GenerateRequest {
    /// Optional where one model is served.
    pub model: Option<String>,
    /// Names the request in responses and logs; made up when unset.
    pub request_id: Option<String>,
    pub prompt: Prompt,
    /// Unset, the answer may fill the context.
    pub max_tokens: Option<u32>,
    /// Whether a `max_tokens` beyond what the context leaves counts as unset, and is not refused.
    pub clamp_max_tokens: bool,
    /// Neither a stop token nor a stop string ends the answer before this many tokens.
    pub min_tokens: u32,
    pub stop: Vec<String>,
    /// Whether the text includes the stop string that ended it.
    pub include_stop_str_in_output: bool,
    /// These end the answer even with `ignore_eos`.
    pub stop_token_ids: Vec<TokenId>,
    pub ignore_eos: bool,
    /// Whether special tokens are left out of the text.
    pub skip_special_tokens: bool,
    pub sampling: Sampling,
    /// The form that the whole answer must have. It overrides `ignore_eos`.
    pub constraint: Option<Constraint>,
    /// `Some(n)` reports each generated token's log-probability and `n` alternatives.
    pub logprobs: Option<u32>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<u32>,
    /// Asks for the experts that each token was routed to.
    pub routed_experts: Option<RoutingOptions>,
    /// Whether the first chunk repeats the prompt. With it, `max_tokens` may be 0.
    pub echo: bool,
    /// Lower values are served first.
    pub priority: i32,
    /// Only requests with the same salt share cached prefixes.
    pub cache_salt: String,
    /// Requests with the same key go to the same worker while it has room.
    pub affinity_key: Option<String>,
    /// Only a version of the model with this fingerprint will do.
    pub fingerprint: Option<String>,
    /// Only a version of the model with this tokenizer will do.
    pub tokenizer_fingerprint: Option<String>,
    /// The start of the answer, which the client has from a stream that broke.
    pub resume_token_ids: Vec<TokenId>,
    pub deadline: Option<Instant>,
    pub trace: TraceContext,
}

impl GenerateRequest {
    /// A request that leaves everything but the prompt to the defaults.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            model: None,
            request_id: None,
            prompt,
            max_tokens: None,
            clamp_max_tokens: false,
            min_tokens: 0,
            stop: Vec::new(),
            include_stop_str_in_output: false,
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            skip_special_tokens: true,
            sampling: Sampling::default(),
            constraint: None,
            logprobs: None,
            prompt_logprobs: None,
            routed_experts: None,
            echo: false,
            priority: 0,
            cache_salt: String::new(),
            affinity_key: None,
            fingerprint: None,
            tokenizer_fingerprint: None,
            resume_token_ids: Vec::new(),
            deadline: None,
            trace: TraceContext::default(),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Text { text: String, add_special_tokens: bool },
    Tokens(Vec<TokenId>),
    Chat(Chat),
}

impl Prompt {
    /// Text that gets the special tokens which the tokenizer adds, such as BOS.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into(), add_special_tokens: true }
    }
}

/// Unset fields take the model's defaults; see [`baton_core::SamplingParams`] for their meaning.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    pub temperature: Option<f32>,
    /// Zero keeps every token.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    /// Drawn at random when unset.
    pub seed: Option<u64>,
    pub logit_bias: Vec<(TokenId, f32)>,
}
