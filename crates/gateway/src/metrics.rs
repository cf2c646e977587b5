//! The gateway's Prometheus metrics.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

/// Clones share their values.
#[derive(Clone)]
pub struct Metrics {
    pub workers: Gauge,
    pub rejections: Counter,
    pub failovers: Counter,
    pub queue_time: Histogram,
    pub time_to_first_token: Histogram,
    pub time_between_tokens: Histogram,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let by_role = Family::<[(&str, &str); 1], Gauge>::default();
        let workers = by_role.get_or_create(&[("role", "both")]).clone();
        registry.register("baton_workers", "Workers that the gateway has a link to", by_role);

        let rejections = Counter::default();
        let help = "Requests refused for a full queue or for want of a worker";
        registry.register("baton_rejections", help, rejections.clone());

        let failovers = Counter::default();
        let help = "Requests that moved from a lost or draining worker to another";
        registry.register("baton_failovers", help, failovers.clone());

        let mut seconds = |name: &str, help: &str| {
            // From half a millisecond to over four minutes.
            let histogram = Histogram::new(exponential_buckets(0.0005, 2.0, 20));
            registry.register_with_unit(name, help, Unit::Seconds, histogram.clone());
            histogram
        };
        Self {
            workers,
            rejections,
            failovers,
            queue_time: seconds("baton_queue_time", "From reaching a worker to the first step"),
            time_to_first_token: seconds(
                "baton_time_to_first_token",
                "From reaching the gateway to the first token",
            ),
            time_between_tokens: seconds(
                "baton_time_between_tokens",
                "From one token of a request to its next, as they reach the gateway",
            ),
        }
    }
}
