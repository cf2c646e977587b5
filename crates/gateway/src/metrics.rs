//! The gateway's Prometheus metrics.

use baton_router::Role;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

/// Clones share their values.
#[derive(Clone)]
pub struct Metrics {
    pub workers: [(Role, Gauge); 3],
    pub rejections: Counter,
    pub failovers: Counter,
    pub queue_time: Histogram,
    pub time_to_first_token: Histogram,
    pub time_between_tokens: Histogram,
    pub request_duration: Histogram,
    pub in_flight: Gauge,
    requests: Family<[(&'static str, String); 2], Counter>,
    pub prompt_tokens: ByModel,
    pub cached_tokens: ByModel,
    pub completion_tokens: ByModel,
}

#[derive(Clone, Default)]
pub struct ByModel(Family<[(&'static str, String); 1], Counter>);

impl ByModel {
    fn register(registry: &mut Registry, name: &str, help: &str) -> Self {
        let counters = Self::default();
        registry.register(name, help, counters.0.clone());
        counters
    }

    pub fn of(&self, model: &str) -> Counter {
        self.0.get_or_create(&[("model", model.to_owned())]).clone()
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let by_role = Family::<[(&str, &str); 1], Gauge>::default();
        let roles =
            [(Role::Both, "both"), (Role::Prefill, "prefill"), (Role::Generation, "generation")];
        let workers =
            roles.map(|(role, name)| (role, by_role.get_or_create(&[("role", name)]).clone()));
        registry.register("baton_workers", "Workers that the gateway has a link to", by_role);

        let rejections = Counter::default();
        let help = "Requests refused for overload or for want of a worker";
        registry.register("baton_rejections", help, rejections.clone());

        let failovers = Counter::default();
        let help = "Requests that moved from a lost or draining worker to another";
        registry.register("baton_failovers", help, failovers.clone());

        let in_flight = Gauge::default();
        let help = "Requests that the gateway has taken and not ended";
        registry.register("baton_requests_in_flight", help, in_flight.clone());

        let requests = Family::default();
        registry.register("baton_requests", "Requests that have ended", requests.clone());

        let [prompt_tokens, cached_tokens, completion_tokens] = [
            ("baton_prompt_tokens", "Tokens in the prompts of answered requests"),
            ("baton_cached_tokens", "Prompt tokens that came from a prefix cache"),
            ("baton_completion_tokens", "Tokens sent to clients"),
        ]
        .map(|(name, help)| ByModel::register(registry, name, help));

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
            in_flight,
            requests,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
            request_duration: seconds(
                "baton_request_duration",
                "From reaching the gateway to the end of a whole answer",
            ),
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

    pub fn requests(&self, model: &str, outcome: &str) -> Counter {
        let labels = [("model", model.to_owned()), ("outcome", outcome.to_owned())];
        self.requests.get_or_create(&labels).clone()
    }
}
