//! The metric and the line in the log that each refused request leaves, whichever layer refused it.
//! Invariant: neither has text from the request but its id.

mod reason;
mod status;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_gateway::{REQUESTS_LOG, check_request_id};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

pub(crate) use self::reason::Reason;
pub(crate) use self::status::{reason_of, with_reason, with_request_id};

/// The fronts, as the log names them.
pub(crate) const HTTP: &str = "http";
pub(crate) const GRPC: &str = "grpc";
pub(crate) const KSERVE: &str = "kserve";

/// For each reason. Further lines have the level `debug`, so that no client can flood the log.
const LINES_PER_SECOND_MAX: u32 = 100;

pub(crate) struct Refused<'a> {
    pub front: &'static str,
    pub reason: Reason,
    pub request_id: Option<&'a str>,
    /// One of the API's own names, and never one that the client has made up.
    pub field: Option<&'a str>,
    /// What the client was told.
    pub message: &'a str,
}

/// Clones share their counts.
#[derive(Clone)]
pub struct Refusals(Arc<HashMap<&'static str, Tally>>);

#[derive(Default)]
struct Tally {
    count: Counter,
    lines: Mutex<LineBudget>,
}

impl Default for Refusals {
    fn default() -> Self {
        Self(Arc::new(all_reasons().map(|reason| (reason.name(), Tally::default())).collect()))
    }
}

impl Refusals {
    /// For the ports that clients use.
    pub fn register(registry: &mut Registry) -> Self {
        let refusals = Self::register_callers(registry);
        let help = "Requests and calls that got an error in place of an answer";
        registry.register("baton_refusals", help, refusals.counts(all_reasons()));
        refusals
    }

    /// For a worker's ports. What else a worker refuses, its gateway counts.
    pub fn register_callers(registry: &mut Registry) -> Self {
        let refusals = Self::default();
        let help = "Calls refused for their key, token or certificate";
        registry.register("baton_callers_refused", help, refusals.counts(Reason::OF_CALLERS));
        refusals
    }

    /// Each series is there from the start, so that the first refusal shows as a rise.
    fn counts(&self, reasons: impl IntoIterator<Item = Reason>) -> Counts {
        Counts(reasons.into_iter().map(|it| (it.name(), self.0[it.name()].count.clone())).collect())
    }

    pub(crate) fn record(&self, refused: Refused<'_>) {
        let Refused { front, reason, request_id, field, message } = refused;
        let request_id = request_id.filter(|id| !id.is_empty() && check_request_id(id).is_ok());
        let error = (!Reason::OF_REQUESTS.contains(&reason)).then_some(message);
        let (tally, reason) = (&self.0[reason.name()], reason.name());
        tally.count.inc();
        if tally.lines.lock().unwrap_or_else(PoisonError::into_inner).spend(Instant::now()) {
            tracing::info!(target: REQUESTS_LOG, request_id, front, reason, field, error, "request refused");
        } else {
            tracing::debug!(target: REQUESTS_LOG, request_id, front, reason, field, error, "request refused");
        }
    }
}

fn all_reasons() -> impl Iterator<Item = Reason> {
    Reason::OF_CALLERS.into_iter().chain(Reason::OF_REQUESTS).chain(Reason::OF_THE_SERVER)
}

/// Counters by their reason. Unlike a `Family`, two metrics can share them.
#[derive(Debug)]
struct Counts(Vec<(&'static str, Counter)>);

impl EncodeMetric for Counts {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let mut counts = self.0.iter();
        counts.try_for_each(|(it, count)| count.encode(encoder.encode_family(&[("reason", *it)])?))
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

#[derive(Default)]
struct LineBudget {
    second_began: Option<Instant>,
    spent: u32,
}

impl LineBudget {
    /// Whether there is room for another line.
    fn spend(&mut self, now: Instant) -> bool {
        if self.second_began.is_none_or(|began| now - began >= Duration::from_secs(1)) {
            *self = Self { second_began: Some(now), spent: 0 };
        }
        self.spent = self.spent.saturating_add(1);
        self.spent <= LINES_PER_SECOND_MAX
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_second_has_room_for_a_hundred_lines() {
        let (mut budget, start) = (LineBudget::default(), Instant::now());
        for (millis, want) in [(0, 100), (999, 0), (1000, 100)] {
            let now = start + Duration::from_millis(millis);
            assert_eq!((0..150).filter(|_| budget.spend(now)).count(), want);
        }
    }
}
