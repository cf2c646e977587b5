//! How much prefill a step may have beside its decodes, each of which waits for the whole step.

use std::ops::{Add, Sub};

use crate::SchedulerConfig;

/// With this many decodes, prefill gets a third of the tokens.
const CROWD_OF_DECODES: u32 = 128;
/// A step of this size keeps a GPU's products busy, and is short enough for streams to flow.
const PACED_STEP_TOKENS: u32 = 512;
/// Paced steps grow until this many of them would clear the backlog.
const PACED_STEPS_MAX: u64 = 64;
/// A backlog of up to this many tokens for each decode is a trickle.
const TRICKLE_TOKENS_EACH: u64 = 128;

/// The tokens that are left to prefill.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PrefillBacklog {
    tokens: u64,
    /// Whether it has been more than a trickle since it was last empty.
    is_rush: bool,
}

impl PrefillBacklog {
    pub fn update(&mut self, tokens: u64, decodes: u32) {
        let is_trickle = tokens <= TRICKLE_TOKENS_EACH * u64::from(decodes);
        *self = Self { tokens, is_rush: !is_trickle || (self.is_rush && tokens > 0) };
    }
}

/// Room in a step.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Budget {
    pub tokens: u32,
    /// How many of the tokens may go to long prompts, which are paced.
    pub long_tokens: u32,
    pub logits: u32,
}

impl Budget {
    /// A trickle of prompts is spread over steps that read the weights for their decodes anyway. A crowd's
    /// steps have no arithmetic to spare for that.
    pub fn beside(decodes: u32, backlog: PrefillBacklog, config: &SchedulerConfig) -> Self {
        let left = config.max_num_batched_tokens - decodes;
        let tokens = match decodes {
            CROWD_OF_DECODES.. => left.div_ceil(3),
            1.. if !backlog.is_rush => left.min(PACED_STEP_TOKENS - decodes),
            _ => left,
        };
        let pace = u64::from(PACED_STEP_TOKENS);
        let step = backlog.tokens.div_ceil(PACED_STEPS_MAX).next_multiple_of(pace);
        let paced = step.saturating_sub(decodes.into()).max(pace / 2).min(tokens.into()) as u32;
        let long_tokens = if decodes == 0 { tokens } else { paced };
        Self { tokens, long_tokens, logits: config.max_num_seqs - decodes }
    }

    pub fn is_spent(self) -> bool {
        self.tokens == 0 || self.logits == 0
    }

    pub fn tokens_for(self, is_long: bool) -> u32 {
        if is_long { self.tokens.min(self.long_tokens) } else { self.tokens }
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        self.join(other, u32::saturating_sub)
    }

    pub fn half(self) -> Self {
        self.join(self, |whole, _| whole.div_ceil(2))
    }

    fn join(self, other: Self, join: fn(u32, u32) -> u32) -> Self {
        Self {
            tokens: join(self.tokens, other.tokens),
            long_tokens: join(self.long_tokens, other.long_tokens),
            logits: join(self.logits, other.logits),
        }
    }
}

impl Add for Budget {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.join(other, u32::add)
    }
}

impl Sub for Budget {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.join(other, u32::sub)
    }
}
