//! A distribution of times that can be stored and added to another.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// A day. Longer times count as this.
const MICROS_MAX: u64 = 86_400_000_000;
const SIGNIFICANT_DIGITS: u8 = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Timings(Histogram<u64>);

impl Default for Timings {
    fn default() -> Self {
        Self(Histogram::new_with_max(MICROS_MAX, SIGNIFICANT_DIGITS).expect("the bounds are valid"))
    }
}

impl Timings {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros().try_into().unwrap_or(u64::MAX));
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    /// In milliseconds; `None` if nothing was recorded.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_percentile(percent) as f64 / 1e3)
    }
}

/// The percentiles are for other readers.
#[derive(Serialize, Deserialize)]
struct Stored {
    p50_ms: Option<f64>,
    p90_ms: Option<f64>,
    p99_ms: Option<f64>,
    max_ms: Option<f64>,
    /// Microseconds, and how often.
    counts: Vec<(u64, u32)>,
}

impl From<Timings> for Stored {
    fn from(timings: Timings) -> Self {
        let [p50_ms, p90_ms, p99_ms, max_ms] =
            [50.0, 90.0, 99.0, 100.0].map(|percent| timings.percentile(percent));
        let counts = timings.0.iter_recorded().map(|step| {
            (step.value_iterated_to(), step.count_at_value().try_into().unwrap_or(u32::MAX))
        });
        Self { p50_ms, p90_ms, p99_ms, max_ms, counts: counts.collect() }
    }
}

impl From<Stored> for Timings {
    fn from(stored: Stored) -> Self {
        let mut timings = Self::default();
        for (micros, count) in stored.counts {
            timings.0.saturating_record_n(micros, count.into());
        }
        timings
    }
}
