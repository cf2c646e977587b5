//! How far prompts fill a step that has decodes.
//!
//! Such a step reads all the weights anyway, and up to the device's *ridge* further tokens add little
//! to its time. So prompts are spread over small steps, which grow with the backlog. In a *rush*, the
//! prompts that wait matter more than the streams that would pause, and take all that they may.

use super::backlog::PrefillBacklog;
use super::budget::{CROWD_OF_DECODES, PACED_STEP_TOKENS};

/// A rush starts when the prompts outnumber the decodes by more than this.
const RUSH_MARGIN: u32 = 3;
/// More prompts than this are a rush beside any number of decodes.
const PACED_PROMPTS_MAX: u32 = 20;
/// Beside this many decodes, small steps would slow the end of a rush by more than they save.
const RUSH_KEPT_DECODES: u32 = 32;
/// A step takes this part of the backlog, as far as [`TOKENS_PER_DECODE`] allows.
const BACKLOG_PARTS: u64 = 8;
/// The more streams there are, the longer their steps take anyway, and the more prompts arrive.
const TOKENS_PER_DECODE: u64 = 6;
/// It takes at least this part for each decode, which bounds the wait when the backlog is deep.
const DEEP_BACKLOG_PARTS: u64 = 1280;
/// With no ridge, a backlog of more than this many tokens for each decode starts a rush.
const TRICKLE_TOKENS_EACH: u64 = 128;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pacer {
    pub ridge_tokens: Option<u32>,
    is_rush: bool,
}

impl Pacer {
    /// The most prefill tokens for the next step, unless only its `budget` of tokens limits them.
    pub fn next(&mut self, backlog: PrefillBacklog, decodes: u32, budget: u32) -> Option<u32> {
        let was_rush = self.is_rush && backlog.tokens > 0;
        let Some(ridge) = self.ridge_tokens else {
            self.is_rush = was_rush || backlog.tokens > TRICKLE_TOKENS_EACH * u64::from(decodes);
            let is_paced = !self.is_rush && (1..CROWD_OF_DECODES).contains(&decodes);
            return is_paced.then(|| PACED_STEP_TOKENS - decodes);
        };
        // A rush that ends early staggers its streams, so their next prompts find decodes to join.
        let is_nearly_over = backlog.distinct_tokens() <= budget.into();
        self.is_rush = decodes == 0
            || backlog.prompts > PACED_PROMPTS_MAX.min(decodes + RUSH_MARGIN)
            || (was_rush && (is_nearly_over || decodes >= RUSH_KEPT_DECODES));
        (!self.is_rush)
            .then(|| step_tokens(ridge, backlog, decodes).min(budget.into()) as u32 - decodes)
    }

    /// A tenant's first prompt in line can count on one part in this many of the tenant's tokens. In
    /// a step near the ridge, a larger part would keep short prompts waiting for several more.
    pub fn first_in_line_parts(&self) -> u32 {
        if self.ridge_tokens.is_some() && !self.is_rush { 8 } else { 2 }
    }
}

/// A matmul's time rises in stairs of half the ridge, so a step is filled to the end of its stair.
fn step_tokens(ridge: u32, backlog: PrefillBacklog, decodes: u32) -> u64 {
    let (tokens, streams) = (backlog.distinct_tokens(), u64::from(decodes));
    let part = (tokens / BACKLOG_PARTS)
        .min(streams * TOKENS_PER_DECODE)
        .max(streams * tokens / DEEP_BACKLOG_PARTS);
    let prefill = part.max(backlog.chunk_tokens.max(ridge.div_ceil(4)).into());
    (streams + prefill).next_multiple_of(ridge.div_ceil(2).into()).max(ridge.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUSH: u32 = 0;

    /// Each row is a step's decodes, its equal prompts, their length, and the step's size.
    #[track_caller]
    fn check(ridge_tokens: Option<u32>, steps: &[(u32, u32, u32, u32)]) {
        let mut pacer = Pacer { ridge_tokens, ..Pacer::default() };
        for &(decodes, prompts, len, want) in steps {
            let (tokens, chunk_tokens) = (u64::from(prompts * len), len / 16);
            let backlog = PrefillBacklog { tokens, repeated_tokens: 0, prompts, chunk_tokens };
            let got = pacer.next(backlog, decodes, 8192).map_or(RUSH, |tokens| decodes + tokens);
            assert_eq!(got, want, "{prompts} prompts of {len} beside {decodes} decodes");
        }
    }

    #[test]
    fn steps_grow_from_the_ridge_by_whole_stairs() {
        check(Some(256), &[(1, 1, 600, 256), (60, 2, 600, 256), (200, 1, 100, 384)]);
        // With the backlog, as far as the decodes allow.
        check(Some(256), &[(60, 3, 600, 384), (60, 12, 600, 512), (30, 8, 600, 256)]);
        // With a deep backlog, up to the budget.
        check(Some(256), &[(60, 20, 1200, 1280), (100, 20, 8000, 8192)]);
        // With the longest prompt.
        check(Some(256), &[(2, 1, 4000, 256), (2, 1, 12_000, 768)]);
        check(Some(64), &[(1, 1, 600, 64), (60, 1, 600, 160)]);
    }

    #[test]
    fn a_rush_lasts_while_prompts_outnumber_decodes() {
        check(Some(256), &[(10, 13, 1000, 256), (10, 14, 1000, RUSH), (18, 14, 1000, 256)]);
        check(Some(256), &[(100, 20, 100, 384), (100, 21, 100, RUSH)]);
    }

    #[test]
    fn a_rush_goes_on_to_its_end_if_that_is_near_or_many_decode() {
        let (start, end) = ((0, 1, 1000, RUSH), (40, 0, 0, 256));
        check(Some(256), &[start, (8, 8, 1000, RUSH), end, (8, 8, 1000, 256)]);
        check(Some(256), &[start, (8, 9, 1000, 256)]);
        check(Some(256), &[start, (32, 20, 1000, RUSH), end, (32, 20, 1000, 640)]);
    }

    #[test]
    fn with_no_ridge_only_a_trickle_is_paced() {
        let trickle = (16, 1, 2048, 512);
        check(None, &[trickle, (16, 1, 2049, RUSH), (16, 1, 9, RUSH), (16, 0, 0, 512), trickle]);
    }
}
