//! What admission control knows of one request.

use std::time::Duration;

use crate::Request;

/// How long a request's client will wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Patience {
    /// This long from its arrival.
    Deadline(Duration),
    /// As long as its tenant's other clients, as far as is known.
    Unknown,
    /// It has outlasted those, or it is a stream that has moved here. It is never paused.
    Unlimited,
}

/// What was last decided about a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    /// Its tenant does not shed load.
    Unplanned,
    /// It is among those that should end in time while its tenant sheds load.
    Planned,
    /// It would be late, and is paused.
    Deferred,
}

#[derive(Debug)]
pub(super) struct Job {
    pub arrived: Duration,
    pub patience: Patience,
    pub priority: i32,
    /// The tokens that it arrived with.
    pub prompt_tokens: u32,
    /// How many of them the cache had; `None` until it has had a slot.
    pub cached_tokens: Option<u32>,
    pub max_tokens: u32,
    /// Whether a stop token may end it before `max_tokens`.
    pub may_stop: bool,
    pub generated: u32,
    pub standing: Standing,
    /// It was accepted in place of a refusal, to see whether clients still hang up.
    pub is_probe: bool,
}

impl Job {
    pub fn new(
        request: &Request,
        timeout: Option<Duration>,
        max_model_len: u32,
        now: Duration,
    ) -> Self {
        let prompt_tokens = request.tokens.len() as u32;
        let max_tokens = request.final_len(max_model_len).saturating_sub(prompt_tokens);
        Self {
            arrived: now,
            patience: match timeout {
                _ if !request.output().is_empty() => Patience::Unlimited,
                Some(timeout) => Patience::Deadline(timeout),
                None => Patience::Unknown,
            },
            priority: request.priority,
            prompt_tokens,
            cached_tokens: None,
            max_tokens,
            may_stop: !request.stop_tokens.is_empty() && request.min_tokens < max_tokens,
            generated: 0,
            standing: Standing::Unplanned,
            is_probe: false,
        }
    }

    pub fn has_started(&self) -> bool {
        self.cached_tokens.is_some()
    }

    pub fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(self.arrived)
    }
}
