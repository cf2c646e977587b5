//! The answers of one request, which are accepted or refused together.
//!
//! A batch that exceeds a limit by itself would be refused even by an idle server. Its client is
//! told that the request is invalid, because "retry later" would never come true.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::{Error, Tenant};

pub struct Batch {
    /// The prompt tokens of the answers that have been prepared so far.
    tokens: AtomicU64,
    /// Whether a worker has accepted one of them.
    has_begun: AtomicBool,
}

impl Batch {
    pub fn new(answers: usize, tenant: &Tenant) -> Result<Self, Error> {
        let limit = tenant.max_concurrent_requests;
        if answers > 1 && answers > limit as usize {
            let message = format!(
                "the request has {answers} answers, and this API key may have {limit} under way; \
                 ask for fewer in one request"
            );
            return Err(Error::Invalid { field: None, message });
        }
        Ok(Self { tokens: AtomicU64::new(0), has_begun: AtomicBool::new(false) })
    }

    pub fn begin(&self) {
        self.has_begun.store(true, Ordering::Relaxed);
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }

    pub fn add(&self, prompt_tokens: u32) {
        self.tokens.fetch_add(prompt_tokens.into(), Ordering::Relaxed);
    }

    /// What to tell the client when an answer of `prompt_tokens` has met with `error`.
    /// `queue_limits` has the `--max-queued-tokens` of each worker that could have taken it.
    pub fn explain(&self, error: Error, prompt_tokens: u32, queue_limits: &[u64]) -> Error {
        // The batch's other answers can fill each queue up to where this one no longer fits.
        let own = u64::from(prompt_tokens);
        let room = queue_limits.iter().map(|limit| limit.saturating_sub(own));
        let fits = self.tokens.load(Ordering::Relaxed) <= room.fold(own, u64::saturating_add);
        if fits || queue_limits.is_empty() || !matches!(error, Error::Overloaded(_)) {
            return error;
        }
        let limit = queue_limits.iter().copied().fold(0, u64::saturating_add);
        let message = format!(
            "the request's prompts, counted once for each answer, do not fit the server's queue of \
             {limit} tokens (--max-queued-tokens); ask for fewer answers in one request"
        );
        Error::Invalid { field: None, message }
    }
}
