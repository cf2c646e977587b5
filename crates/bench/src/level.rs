//! The result at one level of load.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;

use crate::{Counters, Load, Tally};

pub const HEADINGS: [&str; 13] = [
    "LOAD", "DONE", "FAILED", "REQ/S", "GOODPUT", "TOKENS/S", "CACHED", "TTFT P50", "TTFT P99",
    "TPOT P50", "TPOT P99", "GAP P99", "ALL P99",
];

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Level {
    pub load: Load,
    /// When the measured time began, in seconds since 1970.
    pub started: f64,
    pub seconds: f64,
    pub tally: Tally,
    /// What the server itself counted meanwhile, the warm-up included.
    pub counters: Option<Counters>,
}

/// For each measured second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rates {
    pub requests: f64,
    pub goodput: f64,
    pub prompt_tokens: f64,
    pub output_tokens: f64,
}

impl Level {
    pub fn rates(&self) -> Rates {
        let Tally { completed, good, prompt_tokens, output_tokens, .. } = self.tally;
        let [requests, goodput, prompt_tokens, output_tokens] =
            [completed, good, prompt_tokens, output_tokens]
                .map(|count| count as f64 / self.seconds);
        Rates { requests, goodput, prompt_tokens, output_tokens }
    }

    /// Of the answers, or of the prompts if they were embedded.
    pub(crate) fn tokens_per_second(&self) -> f64 {
        if self.tally.vectors > 0 { self.rates().prompt_tokens } else { self.rates().output_tokens }
    }

    /// Its row under [`HEADINGS`], with times in milliseconds.
    pub fn cells(&self) -> [String; HEADINGS.len()] {
        let (tally, rates) = (&self.tally, self.rates());
        let time = |millis: Option<f64>| millis.map_or("-".into(), figure);
        let cached = tally.cached_tokens as f64 / tally.prompt_tokens.max(1) as f64;
        [
            self.load.to_string(),
            tally.completed.to_string(),
            tally.failed().to_string(),
            figure(rates.requests),
            figure(rates.goodput),
            figure(self.tokens_per_second()),
            format!("{:.0}%", 100.0 * cached),
            time(tally.ttft.percentile(50.0)),
            time(tally.ttft.percentile(99.0)),
            time(tally.tpot.percentile(50.0)),
            time(tally.tpot.percentile(99.0)),
            time(tally.gap.percentile(99.0)),
            time(tally.latency.percentile(99.0)),
        ]
    }

    /// Adds what another machine measured at the same time.
    pub(crate) fn add(&mut self, other: &Self) -> Result<()> {
        let ends = [&*self, other].map(|level| level.started + level.seconds);
        ensure!(
            self.started < ends[1] && other.started < ends[0],
            "they did not run at the same time; start them with the same --start-at"
        );
        self.load = match (self.load, other.load) {
            (Load::Clients(a), Load::Clients(b)) => Load::Clients(a.saturating_add(b)),
            (Load::Rate(a), Load::Rate(b)) => Load::Rate(a + b),
            _ => bail!("one has a closed loop and the other an open one"),
        };
        self.started = self.started.min(other.started);
        self.seconds = ends[0].max(ends[1]) - self.started;
        self.tally.add(&other.tally);
        Ok(())
    }
}

/// With the rates, for other readers.
impl Serialize for Level {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { load, started, seconds, tally, counters } = self;
        let level = json!({
            "load": load, "started": started, "seconds": seconds, "per_second": self.rates(),
            "tally": tally, "counters": counters,
        });
        level.serialize(serializer)
    }
}

fn figure(value: f64) -> String {
    match value {
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}
