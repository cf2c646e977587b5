//! The worker's metrics, read from the step loop at each scrape so that a step pays nothing.

use std::fmt;
use std::sync::Weak;

use baton_engine::{StepCounts, StepLoop};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

#[derive(Debug)]
pub(crate) struct Metrics(pub Weak<StepLoop>);

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let Some(status) = self.0.upgrade().map(|step_loop| step_loop.status()) else {
            return Ok(());
        };
        let stats = status.stats;
        let counts = [
            ("baton_requests_running", "Requests that have a slot.", stats.running.into()),
            ("baton_requests_waiting", "Requests in the queue.", stats.waiting.requests.into()),
            ("baton_queued_tokens", "Tokens of the queued requests.", stats.waiting.tokens as i64),
        ];
        for (name, help, value) in counts {
            encode(&mut encoder, name, help, ConstGauge::new(value))?;
        }
        let usage = ConstGauge::new(f64::from(stats.pool.held) / f64::from(stats.pool.total()));
        let help = "Share of the KV pages that requests hold.";
        encode(&mut encoder, "baton_kv_cache_usage_ratio", help, usage)?;

        // The encoder adds `_total` to the name of a counter.
        let totals = [
            ("baton_preemptions", "Requests that gave up their pages.", stats.preemptions),
            ("baton_prefill_tokens", "Known tokens computed, not cached.", stats.prefill_tokens),
        ];
        for (name, help, value) in totals {
            encode(&mut encoder, name, help, ConstCounter::new(value))?;
        }
        encode_steps(&mut encoder, status.steps)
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

fn encode_steps(encoder: &mut DescriptorEncoder, steps: StepCounts) -> fmt::Result {
    let help = "Steps launched, by the mode of their descriptor.";
    let mut family = encoder.encode_descriptor("baton_steps", help, None, MetricType::Counter)?;
    let by_mode = [("uniform", steps.uniform), ("mixed", steps.mixed), ("eager", steps.eager)];
    for (mode, count) in by_mode {
        ConstCounter::new(count).encode(family.encode_family(&[("mode", mode)])?)?;
    }
    Ok(())
}
