//! Chooses a token from logits, step by step as [`SamplingParams`] describes.
//!
//! [`SamplingParams`]: baton_core::SamplingParams

mod logprobs;
mod truncate;

use std::borrow::Cow;
use std::collections::HashMap;

use baton_core::{Logprobs, LogprobsMode, SampledToken, SlotSetups, TokenId, noise::Noise};

use self::logprobs::as_logits;
pub use self::logprobs::logprobs;
use self::truncate::Truncation;
use crate::{Isa, math};

/// The logit of a token that may not be chosen. Every other is kept finite, so it is larger.
const DROPPED: f32 = f32::NEG_INFINITY;
/// No Gumbel variate of [`Noise`] is larger.
const NOISE_MAX: f32 = 23.0;

/// One sequence's sampling settings, and the tokens that its penalties count.
#[derive(Clone, Debug)]
pub struct Sampler {
    temperature: f32,
    truncation: Truncation,
    seed: u64,
    logit_bias: Vec<(TokenId, f32)>,
    penalties: Option<Penalties>,
    banned: Vec<TokenId>,
    banned_until: u32,
    logprobs: Option<u32>,
    mode: LogprobsMode,
}

#[derive(Clone, Debug)]
struct Penalties {
    repetition: f32,
    frequency: f32,
    presence: f32,
    /// How often each token is in the output; zero for one that is only in the prompt.
    counts: HashMap<TokenId, u32>,
}

impl Sampler {
    /// The sampler of `setups.slots[index]`.
    pub fn new(setups: &SlotSetups, index: usize) -> Self {
        let mut penalties = Penalties {
            repetition: setups.repetition_penalty[index],
            frequency: setups.frequency_penalty[index],
            presence: setups.presence_penalty[index],
            counts: HashMap::new(),
        };
        for (position, &token) in (0..).zip(&setups.history[index]) {
            *penalties.counts.entry(token).or_default() +=
                u32::from(position >= setups.prompt_len[index]);
        }
        let neutral =
            (penalties.repetition, penalties.frequency, penalties.presence) == (1.0, 0.0, 0.0);
        Self {
            temperature: setups.temperature[index],
            truncation: Truncation {
                min_p: setups.min_p[index],
                top_k: setups.top_k[index] as usize,
                top_p: setups.top_p[index],
            },
            seed: setups.seed[index],
            logit_bias: setups.logit_bias[index].clone(),
            penalties: (!neutral).then_some(penalties),
            banned: setups.banned[index].clone(),
            banned_until: setups.banned_until[index],
            logprobs: setups.logprobs[index],
            mode: setups.logprobs_mode[index],
        }
    }

    /// The token for `position`, which counts the prompt too. `mask` is as in `TokenMask`.
    /// A token whose logit is NaN is never chosen, and if nothing may be chosen, token 0 is.
    pub fn sample(&self, logits: &[f32], position: u32, mask: Option<&[u32]>) -> SampledToken {
        self.report(logits, position, mask, self.pick(logits, position, mask))
    }

    /// The same, without log-probabilities.
    pub fn pick(&self, logits: &[f32], position: u32, mask: Option<&[u32]>) -> TokenId {
        self.choose(&self.adjust(logits, position, mask), position)
    }

    /// The sampler as it would be if `drafts` were output too.
    pub fn after(&self, drafts: &[TokenId]) -> Cow<'_, Self> {
        let mut sampler = Cow::Borrowed(self);
        if self.penalties.is_some() {
            drafts.iter().for_each(|&token| sampler.to_mut().accept(token));
        }
        sampler
    }

    /// A token that was picked, with the log-probabilities that the settings ask for.
    pub fn report(
        &self,
        logits: &[f32],
        position: u32,
        mask: Option<&[u32]>,
        id: TokenId,
    ) -> SampledToken {
        let logprobs = self.logprobs.map(|_| match self.mode.is_processed() {
            true => self.score(&self.process(logits, position, mask), id),
            false => self.score(logits, id),
        });
        SampledToken { id, logprobs }
    }

    /// The log-probability of a known token, with as many alternatives as the settings ask for.
    pub fn score(&self, logits: &[f32], token: TokenId) -> Logprobs {
        let report = if self.mode.gives_logits() { as_logits } else { logprobs };
        report(logits, token, self.logprobs.unwrap_or(0))
    }

    /// Counts `token` as output from now on.
    pub fn accept(&mut self, token: TokenId) {
        if let Some(penalties) = &mut self.penalties {
            *penalties.counts.entry(token).or_default() += 1;
        }
    }

    /// Applies biases, penalties, the mask and bans.
    fn adjust(&self, logits: &[f32], position: u32, mask: Option<&[u32]>) -> Vec<f32> {
        let mut logits = logits.to_vec();
        for &(token, bias) in &self.logit_bias {
            logits[token as usize] += bias;
        }
        if let Some(penalties) = &self.penalties {
            penalties.apply(&mut logits);
        }
        for logit in &mut logits {
            *logit = if logit.is_nan() { DROPPED } else { logit.clamp(f32::MIN, f32::MAX) };
        }
        if let Some(mask) = mask {
            for (token, logit) in logits.iter_mut().enumerate() {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *logit = DROPPED;
                }
            }
        }
        if position < self.banned_until {
            self.banned.iter().for_each(|&token| logits[token as usize] = DROPPED);
        }
        logits
    }

    /// The logits of the distribution that [`Self::pick`] draws from.
    fn process(&self, logits: &[f32], position: u32, mask: Option<&[u32]>) -> Vec<f32> {
        let mut logits = self.adjust(logits, position, mask);
        let max = largest(&logits);
        if self.temperature == 0.0 || max == DROPPED {
            return logits;
        }
        let floor = self.truncation.lowest_survivor(&logits, max, self.temperature);
        // Log-probabilities do not depend on the origin, and a low temperature would round away
        // the differences between logits that are far from it.
        let origin = if self.mode.gives_logits() { 0.0 } else { max };
        for logit in &mut logits {
            *logit = if *logit >= floor { (*logit - origin) / self.temperature } else { DROPPED };
        }
        logits
    }

    fn choose(&self, logits: &[f32], position: u32) -> TokenId {
        let max = largest(logits);
        let greedy = logits.iter().position(|&logit| logit == max).unwrap_or(0) as TokenId;
        if self.temperature == 0.0 || max == DROPPED {
            return greedy;
        }
        let floor = self.truncation.lowest_survivor(logits, max, self.temperature);
        let noise = Noise::new(self.seed, position);
        // Starting from the likeliest token spares the noise of those too far behind it to win.
        let (mut best, mut best_score) = (greedy, noise.gumbel(greedy));
        for (token, &logit) in (0..).zip(logits).filter(|&(_, &logit)| logit >= floor) {
            let scaled = (logit - max) / self.temperature;
            if scaled + NOISE_MAX >= best_score {
                let score = scaled + noise.gumbel(token);
                if score > best_score || (score == best_score && token < best) {
                    (best, best_score) = (token, score);
                }
            }
        }
        best
    }
}

fn largest(logits: &[f32]) -> f32 {
    Isa::best().vectorize(
        #[inline(always)]
        || math::max(logits),
    )
}

impl Penalties {
    fn apply(&self, logits: &mut [f32]) {
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
            if count > 0 {
                *logit -= count as f32 * self.frequency + self.presence;
            }
        }
    }
}
