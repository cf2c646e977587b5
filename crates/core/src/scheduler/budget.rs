//! How much prefill a step may have beside its decodes, each of which waits for the whole step.

use std::ops::{Add, Sub};

use crate::SchedulerConfig;

/// With this many decodes, prefill gets a third of the tokens.
pub(super) const CROWD_OF_DECODES: u32 = 128;
/// A step of this size keeps a GPU's products busy, and is short enough for streams to flow.
pub(super) const PACED_STEP_TOKENS: u32 = 512;
/// Paced steps grow until this many of them would clear the backlog.
const PACED_STEPS_MAX: u64 = 64;

/// Room in a step.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Budget {
    pub tokens: u32,
    /// How many of the tokens may go to long prompts, which are paced.
    pub long_tokens: u32,
    pub logits: u32,
}

impl Budget {
    /// `paced` is the [`Pacer`](super::pacing::Pacer)'s limit, and `backlog` counts the tokens that are
    /// left to prefill.
    pub fn beside(
        decodes: u32,
        paced: Option<u32>,
        backlog: u64,
        config: &SchedulerConfig,
    ) -> Self {
        let left = config.max_num_batched_tokens - decodes;
        let most = if decodes < CROWD_OF_DECODES { left } else { left.div_ceil(3) };
        let tokens = paced.map_or(most, |paced| paced.min(most));
        let pace = u64::from(PACED_STEP_TOKENS);
        let step = backlog.div_ceil(PACED_STEPS_MAX).next_multiple_of(pace);
        let long = step.saturating_sub(decodes.into()).max(pace / 2).min(tokens.into()) as u32;
        let long_tokens = if decodes == 0 { tokens } else { long };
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

    pub fn part(self, parts: u32) -> Self {
        self.join(self, |whole, _| whole.div_ceil(parts))
    }

    fn join(self, other: Self, join: impl Fn(u32, u32) -> u32) -> Self {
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
