//! The worker's metrics, read from the step loop at each scrape so that a step pays nothing.

use std::fmt;
use std::sync::{Arc, Weak};

use baton_core::SchedulerStats;
use baton_engine::{Status, StepCounts, StepLoop};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::Worker;

/// Registers the totals of `workers`, which are the ranks of one process if there are several.
pub fn register_metrics<'a>(
    workers: impl IntoIterator<Item = &'a Worker>,
    registry: &mut Registry,
) {
    let step_loops = workers.into_iter().map(|worker| Arc::downgrade(&worker.step_loop));
    registry.register_collector(Box::new(Metrics(step_loops.collect())));
}

#[derive(Debug)]
struct Metrics(Vec<Weak<StepLoop>>);

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let all: Vec<_> = self.0.iter().filter_map(Weak::upgrade).map(|one| one.status()).collect();
        if all.is_empty() {
            return Ok(());
        }
        let sum =
            |of: fn(&SchedulerStats) -> u64| all.iter().map(|one| of(&one.stats)).sum::<u64>();
        let counts = [
            ("baton_requests_running", "Requests that have a slot.", sum(|s| s.running.into())),
            (
                "baton_requests_waiting",
                "Requests in the queue.",
                sum(|s| s.waiting.requests.into()),
            ),
            ("baton_queued_tokens", "Tokens of the queued requests.", sum(|s| s.waiting.tokens)),
        ];
        for (name, help, value) in counts {
            encode(&mut encoder, name, help, ConstGauge::new(value as i64))?;
        }
        let (held, pages) = (sum(|s| s.pool.held.into()), sum(|s| s.pool.total().into()));
        let usage = ConstGauge::new(held as f64 / pages as f64);
        let help = "Share of the KV pages that requests hold.";
        encode(&mut encoder, "baton_kv_cache_usage_ratio", help, usage)?;

        // The encoder adds `_total` to the name of a counter.
        let totals = [
            ("baton_preemptions", "Requests that gave up their pages.", sum(|s| s.preemptions)),
            (
                "baton_prefill_tokens",
                "Known tokens computed, not cached.",
                sum(|s| s.prefill_tokens),
            ),
        ];
        for (name, help, value) in totals {
            encode(&mut encoder, name, help, ConstCounter::new(value))?;
        }
        encode_steps(&mut encoder, &all)
    }
}

fn encode(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    metric: impl EncodeMetric,
) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}

fn encode_steps(encoder: &mut DescriptorEncoder, all: &[Status]) -> fmt::Result {
    let help = "Steps launched, by the mode of their descriptor.";
    let mut family = encoder.encode_descriptor("baton_steps", help, None, MetricType::Counter)?;
    let sum = |of: fn(StepCounts) -> u64| all.iter().map(|one| of(one.steps)).sum::<u64>();
    let by_mode =
        [("uniform", sum(|s| s.uniform)), ("mixed", sum(|s| s.mixed)), ("eager", sum(|s| s.eager))];
    for (mode, count) in by_mode {
        ConstCounter::new(count).encode(family.encode_family(&[("mode", mode)])?)?;
    }
    Ok(())
}
