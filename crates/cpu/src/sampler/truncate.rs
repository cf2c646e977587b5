//! `min_p`, `top_k` and `top_p`. Each keeps the tokens from some logit up, ties included, and that
//! logit is found by selection in linear time.

use crate::{Isa, math};

/// Weights are added as multiples of 2^-40, so that their order cannot change the sum.
const MASS_SCALE: f32 = (1u64 << 40) as f32;

#[derive(Clone, Debug)]
pub(super) struct Truncation {
    pub min_p: f32,
    pub top_k: usize,
    pub top_p: f32,
}

#[derive(Clone, Copy)]
struct Candidate {
    logit: f32,
    weight: f32,
}

impl Truncation {
    /// Tokens with a lower logit than this are dropped. `max` is the largest of `logits`.
    pub fn lowest_survivor(&self, logits: &[f32], max: f32, temperature: f32) -> f32 {
        if self.min_p <= 0.0 && self.top_k == 0 && self.top_p >= 1.0 {
            return f32::MIN;
        }
        let mut candidates = weigh(logits, max, temperature);
        candidates.retain(|x| x.logit.is_finite() && x.weight >= self.min_p);
        if (1..candidates.len()).contains(&self.top_k) {
            let last = select(&mut candidates, self.top_k - 1);
            candidates.retain(|x| x.logit >= last.logit);
        }
        if self.top_p < 1.0 {
            return nucleus_edge(&mut candidates, self.top_p);
        }
        candidates.iter().map(|x| x.logit).fold(max, f32::min)
    }
}

fn weigh(logits: &[f32], max: f32, temperature: f32) -> Vec<Candidate> {
    let mut candidates: Vec<_> =
        logits.iter().map(|&logit| Candidate { logit, weight: 0.0 }).collect();
    let all = &mut candidates[..];
    Isa::best().vectorize(
        #[inline(always)]
        move || {
            for candidate in all {
                candidate.weight = math::exp((candidate.logit - max) / temperature);
            }
        },
    );
    candidates
}

/// The candidate that would be at `index` with the heaviest first; no lighter one precedes it.
fn select(candidates: &mut [Candidate], index: usize) -> Candidate {
    *candidates.select_nth_unstable_by(index, |a, b| b.logit.total_cmp(&a.logit)).1
}

fn mass(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|x| (x.weight * MASS_SCALE) as u64).sum()
}

/// The logit at which the mass, counted from the heaviest, first reaches `top_p` of the whole.
fn nucleus_edge(mut candidates: &mut [Candidate], top_p: f32) -> f32 {
    let mut needed = (mass(candidates) as f64 * f64::from(top_p)).ceil() as u64;
    while candidates.len() > 1 {
        let middle = candidates.len() / 2;
        select(candidates, middle);
        let (heavier, lighter) = candidates.split_at_mut(middle);
        candidates = match needed.checked_sub(mass(heavier)) {
            None | Some(0) => heavier,
            Some(rest) => {
                needed = rest;
                lighter
            }
        };
    }
    candidates[0].logit
}
