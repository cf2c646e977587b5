//! What the requests of one level of load add up to.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{Answer, Timings};

/// Failures beyond this many different ones are counted together.
const ERROR_KINDS_MAX: usize = 16;
const ERROR_CHARS_MAX: usize = 300;
const OTHER_ERRORS: &str = "other errors";

/// A request is good if it completes within each limit that is set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goal {
    pub ttft_millis: Option<u64>,
    pub tpot_millis: Option<u64>,
    pub latency_millis: Option<u64>,
}

/// Of the requests that were due within the measured time, unless a field says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub completed: u64,
    pub good: u64,
    /// The failed ones, by cause.
    pub errors: BTreeMap<String, u64>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// The embeddings.
    #[serde(default)]
    pub vectors: u64,
    /// Those that arrived within the measured time, for whatever request.
    pub output_tokens: u64,
    /// The messages that they came in.
    pub chunks: u64,
    /// Time until each of a request's answers has its first token.
    pub ttft: Timings,
    /// A request's mean time per output token after the first, over all its answers.
    pub tpot: Timings,
    /// Between the chunks of an answer.
    pub gap: Timings,
    pub latency: Timings,
}

impl Tally {
    pub fn failed(&self) -> u64 {
        self.errors.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Times count from when the request was `due`, so a late start hides nothing.
    pub(crate) fn complete(&mut self, due: Instant, ended: Instant, answer: &Answer, goal: Goal) {
        let each = || answer.arrivals.values();
        let first = each().map(|times| times[0]).max().unwrap_or(ended);
        let (ttft, latency) = (first - due, ended - due);
        let decoding: Duration = each().map(|times| times[times.len() - 1] - times[0]).sum();
        let tpot = decoding.checked_div(answer.output_tokens.saturating_sub(each().len() as u32));
        self.ttft.record(ttft);
        self.latency.record(latency);
        tpot.into_iter().for_each(|tpot| self.tpot.record(tpot));
        let pairs = each().flat_map(|times| times.windows(2));
        pairs.for_each(|pair| self.gap.record(pair[1] - pair[0]));

        let meets =
            |time, limit: Option<u64>| limit.is_none_or(|ms| time <= Duration::from_millis(ms));
        let good = meets(ttft, goal.ttft_millis)
            && meets(tpot.unwrap_or_default(), goal.tpot_millis)
            && meets(latency, goal.latency_millis);
        self.completed += 1;
        self.good += u64::from(good);
        self.prompt_tokens += u64::from(answer.prompt_tokens);
        self.cached_tokens += u64::from(answer.cached_tokens);
        self.vectors += u64::from(answer.vectors);
    }

    pub(crate) fn fail(&mut self, cause: &str, count: u64) {
        let mut cause: String = cause.chars().take(ERROR_CHARS_MAX).collect();
        if self.errors.len() >= ERROR_KINDS_MAX && !self.errors.contains_key(&cause) {
            cause = OTHER_ERRORS.into();
        }
        let total = self.errors.entry(cause).or_default();
        *total = total.saturating_add(count);
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (sum, more) in [
            (&mut self.completed, other.completed),
            (&mut self.good, other.good),
            (&mut self.prompt_tokens, other.prompt_tokens),
            (&mut self.cached_tokens, other.cached_tokens),
            (&mut self.vectors, other.vectors),
            (&mut self.output_tokens, other.output_tokens),
            (&mut self.chunks, other.chunks),
        ] {
            *sum = sum.saturating_add(more);
        }
        other.errors.iter().for_each(|(cause, &count)| self.fail(cause, count));
        self.ttft.add(&other.ttft);
        self.tpot.add(&other.tpot);
        self.gap.add(&other.gap);
        self.latency.add(&other.latency);
    }
}
