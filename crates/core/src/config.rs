//! The limits that a scheduler works within.

use crate::{CacheGroups, PAGE_TOKENS, Request};

/// Room for 2,000 prompts of 1,000 tokens, in 8 MiB.
pub const QUEUED_TOKENS_DEFAULT: u64 = 1 << 21;
/// Bounds the queue when prompts are so short that their tokens do not.
pub const QUEUED_REQUESTS_MAX: u32 = 1 << 14;
/// A resumed request may fill the queue to this many times its limits. Otherwise new requests,
/// which keep an overloaded queue full, would shut out the streams of a lost worker.
const RESUMED_ROOM_FACTOR: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SchedulerConfig {
    /// Sequences that run at once, and positions that need logits in one step.
    pub max_num_seqs: u32,
    /// Tokens that one step feeds.
    pub max_num_batched_tokens: u32,
    /// Prompt and output together. The scheduler lowers it to what the pool can hold.
    pub max_model_len: u32,
    /// Tokens of the requests that wait. An empty queue takes a prompt of any valid length.
    pub max_queued_tokens: u64,
    pub prefix_caching: bool,
    /// Refuses a context that all sequences could not fill at once, so that none is preempted.
    pub reserve_kv: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("{0} must be at least 1")]
    Zero(&'static str),
    #[error(
        "--max-num-batched-tokens is {tokens}, too few for {seqs} sequences to decode in one step; \
         raise it or lower --max-num-seqs"
    )]
    BudgetTooSmall { tokens: u32, seqs: u32 },
    #[error(
        "the KV pool is smaller than one page of {PAGE_TOKENS} tokens; raise --kv-cache-tokens"
    )]
    EmptyPool,
    #[error(
        "the KV pool holds {pool_tokens} tokens, but one request's recurrent states need the room \
         of {needed}; raise --kv-cache-tokens, or give the pool more memory"
    )]
    NoRoomForState { pool_tokens: u64, needed: u64 },
    #[error(
        "--reserve-kv splits a pool of {pool_tokens} tokens over {seqs} sequences, which leaves each \
         a context of only {share}; lower --max-model-len or --max-num-seqs, or enlarge the pool"
    )]
    Overcommitted { pool_tokens: u64, seqs: u32, share: u32 },
}

/// The requests that wait for a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    pub requests: u32,
    pub tokens: u64,
}

impl Backlog {
    /// This backlog with one more request.
    pub fn with(self, tokens: usize) -> Self {
        Self { requests: self.requests + 1, tokens: self.tokens + tokens as u64 }
    }

    /// This backlog less one of its requests.
    pub fn without(self, tokens: usize) -> Self {
        Self { requests: self.requests - 1, tokens: self.tokens - tokens as u64 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the queue is full with {} requests of {} tokens (limits: {QUEUED_REQUESTS_MAX} requests, \
     {max_queued_tokens} tokens); retry later",
    backlog.requests,
    backlog.tokens
)]
pub struct QueueFull {
    pub backlog: Backlog,
    pub max_queued_tokens: u64,
}

impl SchedulerConfig {
    /// With prefix caching and the default queue.
    pub fn new(max_num_seqs: u32, max_num_batched_tokens: u32, max_model_len: u32) -> Self {
        Self {
            max_num_seqs,
            max_num_batched_tokens,
            max_model_len,
            max_queued_tokens: QUEUED_TOKENS_DEFAULT,
            prefix_caching: true,
            reserve_kv: false,
        }
    }

    /// Checks what can be checked before the size of the pool is known.
    pub fn validate(&self) -> Result<(), ConfigError> {
        let limits = [
            ("--max-num-seqs", self.max_num_seqs.into()),
            ("--max-num-batched-tokens", self.max_num_batched_tokens.into()),
            ("--max-model-len", self.max_model_len.into()),
            ("--max-queued-tokens", self.max_queued_tokens),
        ];
        if let Some((flag, _)) = limits.into_iter().find(|&(_, limit)| limit == 0) {
            return Err(ConfigError::Zero(flag));
        }
        // A sequence in prefill holds a slot and does not decode, so this leaves it a token.
        let (tokens, seqs) = (self.max_num_batched_tokens, self.max_num_seqs);
        if tokens < seqs {
            return Err(ConfigError::BudgetTooSmall { tokens, seqs });
        }
        Ok(())
    }

    /// Caps the context by the pool, so that any valid request can finish once it runs alone.
    pub fn fit_to_pool(mut self, kv_pages: u32, groups: &CacheGroups) -> Result<Self, ConfigError> {
        let seqs = self.max_num_seqs;
        let longest = groups.longest_context(kv_pages, 1);
        let share = groups.longest_context(kv_pages, seqs);
        let pool_tokens = groups.tokens_in(kv_pages);
        if longest == 0 && groups.state_pages() > 0 {
            let pages = groups.pages_needed(1).next_multiple_of(groups.count());
            let needed = groups.tokens_in(pages as u32);
            return Err(ConfigError::NoRoomForState { pool_tokens, needed });
        }
        if longest == 0 {
            return Err(ConfigError::EmptyPool);
        }
        if self.reserve_kv && seqs > 0 && self.max_model_len.max(1) > share {
            return Err(ConfigError::Overcommitted { pool_tokens, seqs, share });
        }
        self.validate()?;
        self.max_model_len = self.max_model_len.min(longest);
        Ok(self)
    }

    /// Whether a request may join `backlog`.
    pub fn check_room(&self, backlog: Backlog, request: &Request) -> Result<(), QueueFull> {
        if self.fits_part_of_queue(backlog, request, 1) {
            return Ok(());
        }
        Err(QueueFull { backlog, max_queued_tokens: self.max_queued_tokens })
    }

    /// Whether `backlog` and the request fit one of so many equal `parts` of the queue.
    pub(crate) fn fits_part_of_queue(
        &self,
        backlog: Backlog,
        request: &Request,
        parts: u32,
    ) -> bool {
        let after = backlog.with(request.tokens.len());
        let factor = if request.output().is_empty() { 1 } else { RESUMED_ROOM_FACTOR };
        let tokens_max = self.max_queued_tokens.saturating_mul(factor.into()) / u64::from(parts);
        backlog.requests == 0
            || (after.tokens <= tokens_max
                && after.requests <= QUEUED_REQUESTS_MAX * factor / parts)
    }
}
