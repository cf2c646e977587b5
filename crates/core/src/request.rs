//! One generation, in the form that any worker can take up at any point.

use std::sync::Arc;

use crate::{
    Adapter, CacheKey, Image, Logprobs, PoolingParams, RequestId, SampledToken, SamplingParams,
    TenantId, TokenId,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// The prompt, then whatever has been generated so far.
    pub tokens: Vec<TokenId>,
    /// How many of `tokens` are prompt.
    pub prompt_len: u32,
    /// Counts earlier output too. Unset, the request may run to the end of the context.
    /// Zero is allowed with `prompt_logprobs`, and required with `pooling`.
    pub max_tokens: Option<u32>,
    /// No stop token is chosen until this many tokens have been generated, earlier output included.
    pub min_tokens: u32,
    /// Every token that ends the request, the model's own included.
    pub stop_tokens: Vec<TokenId>,
    pub sampling: SamplingParams,
    pub tenant: TenantId,
    /// Lower runs first, among the requests of its tenant.
    pub priority: i32,
    pub cache_key: CacheKey,
    /// Reports the log-probability of each prompt token but the first, with as many alternatives as
    /// `sampling.logprobs` asks for.
    pub prompt_logprobs: bool,
    /// Reports the experts of each position from this one on. The last token is never fed, and has none.
    pub routed_experts_from: Option<u32>,
    /// A Lark grammar for the whole output. A stop token is chosen only where that is complete.
    pub grammar: Option<Arc<str>>,
    /// Uses the prefix cache even where that is off, since a hand-off goes through it. The key must
    /// then be the request's alone.
    pub always_cached: bool,
    /// Asks for the prompt's vector in place of tokens.
    pub pooling: Option<PoolingParams>,
    /// In the order of the prompt.
    pub images: Vec<Image>,
    pub adapter: Option<Adapter>,
}

impl Request {
    /// A fresh request with default settings and no stop token.
    pub fn new(prompt: Vec<TokenId>) -> Self {
        Self { prompt_len: prompt.len() as u32, tokens: prompt, ..Self::default() }
    }

    /// A request for the vector of `prompt`.
    pub fn pooled(prompt: Vec<TokenId>, params: PoolingParams) -> Self {
        Self { max_tokens: Some(0), pooling: Some(params), ..Self::new(prompt) }
    }

    /// The tokens generated so far.
    pub fn output(&self) -> &[TokenId] {
        &self.tokens[self.prompt_len as usize..]
    }

    /// The length, prompt included, at which a valid request ends.
    pub fn final_len(&self, max_model_len: u32) -> u32 {
        self.max_tokens.map_or(max_model_len, |max_tokens| self.prompt_len + max_tokens)
    }

    /// The same, where a vector counts as the one token that would follow the prompt.
    pub(crate) fn scheduled_len(&self, max_model_len: u32) -> u32 {
        self.final_len(max_model_len) + u32::from(self.pooling.is_some())
    }

    /// Why the request is over as its tokens stand, if it is.
    pub fn finish_reason(&self, max_model_len: u32) -> Option<FinishReason> {
        let output = self.output();
        let may_stop = output.len() > self.min_tokens as usize;
        if may_stop && output.last().is_some_and(|last| self.stop_tokens.contains(last)) {
            Some(FinishReason::Stop)
        } else if self.tokens.len() >= self.final_len(max_model_len) as usize {
            Some(FinishReason::Length)
        } else {
            None
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The last token is a stop token.
    Stop,
    /// `max_tokens` or the end of the context was reached.
    Length,
    Cancelled,
}

/// What one step added to one request.
#[derive(Clone, Debug, PartialEq)]
pub struct RequestOutput {
    pub id: RequestId,
    /// Tokens that came from the prefix cache; present on the first output of a request that ran.
    pub cached_tokens: Option<u32>,
    /// For the next prompt tokens in order, from the second one. All precede the first new token.
    pub prompt_logprobs: Vec<Logprobs>,
    /// For the next positions in order, as in [`RoutingShape`](crate::RoutingShape). Those before a
    /// token come no later than that token.
    pub routed_experts: Vec<u8>,
    /// A stop token is included.
    pub tokens: Vec<SampledToken>,
    /// The vector of a pooling request, on its last output.
    pub pooled: Vec<f32>,
    /// Present on exactly one output, the last.
    pub finish: Option<FinishReason>,
    /// With `Cancelled`, if the request was at fault: what to tell its client.
    pub failure: Option<String>,
}

impl RequestOutput {
    /// An output that only says that its request has begun to run.
    pub fn started(id: RequestId, cached_tokens: u32) -> Self {
        Self { cached_tokens: Some(cached_tokens), ..Self::empty(id) }
    }

    /// An output that only ends its request.
    pub fn finished(id: RequestId, reason: FinishReason) -> Self {
        Self { finish: Some(reason), ..Self::empty(id) }
    }

    pub(crate) fn empty(id: RequestId) -> Self {
        Self {
            id,
            cached_tokens: None,
            prompt_logprobs: Vec::new(),
            routed_experts: Vec::new(),
            tokens: Vec::new(),
            pooled: Vec::new(),
            finish: None,
            failure: None,
        }
    }
}
