//! What is reported of a row of logits.

use baton_core::{LOGPROB_FLOOR, Logprobs, TokenId};

use crate::{Isa, math};

/// Terms that are added in float32; the blocks are added in float64, or the many small terms of a
/// large vocabulary would be rounded away.
const BLOCK_TOKENS: usize = 1024;

/// The log-probability of `chosen` and of the `top` likeliest tokens. Each is finite.
pub fn logprobs(logits: &[f32], chosen: TokenId, top: u32) -> Logprobs {
    let (max, total) = Isa::best().vectorize(
        #[inline(always)]
        || {
            let (max, mut total) = (math::max(logits), 0.0);
            let mut terms = [0.0; BLOCK_TOKENS];
            for block in logits.chunks(BLOCK_TOKENS) {
                for (term, &logit) in terms.iter_mut().zip(block) {
                    *term = if logit.is_nan() { 0.0 } else { math::exp(logit - max) };
                }
                total += f64::from(math::sum(&terms[..block.len()], |term| term));
            }
            (max, total)
        },
    );
    let log_total = total.ln() as f32;
    // `max` also turns NaN into the floor.
    let entry = |token: TokenId| (logits[token as usize] - max - log_total).max(LOGPROB_FLOOR);
    report(logits, chosen, top, entry)
}

/// The same tokens, with their logits as they are, but finite.
pub(super) fn as_logits(logits: &[f32], chosen: TokenId, top: u32) -> Logprobs {
    let entry = |token: TokenId| match logits[token as usize] {
        logit if logit > LOGPROB_FLOOR => logit.min(f32::MAX),
        _ => LOGPROB_FLOOR,
    };
    report(logits, chosen, top, entry)
}

fn report(logits: &[f32], chosen: TokenId, top: u32, entry: impl Fn(TokenId) -> f32) -> Logprobs {
    let top = likeliest(logits, top as usize).into_iter().map(|token| (token, entry(token)));
    Logprobs { chosen: entry(chosen), top: top.collect() }
}

/// The tokens with the `count` largest logits, in order, and the lower id first among equals.
fn likeliest(logits: &[f32], count: usize) -> Vec<TokenId> {
    if count == 0 {
        return Vec::new();
    }
    let mut best: Vec<(TokenId, f32)> = Vec::with_capacity(count + 1);
    for (token, logit) in (0..).zip(logits) {
        let logit = logit.max(f32::NEG_INFINITY);
        if best.get(count - 1).is_none_or(|&(_, last)| logit > last) {
            best.insert(best.partition_point(|&(_, other)| other >= logit), (token, logit));
            best.truncate(count);
        }
    }
    best.into_iter().map(|(token, _)| token).collect()
}
