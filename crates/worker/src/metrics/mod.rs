//! The worker's metrics, read from the step loop at each scrape so that a step pays nothing.

mod adapters;
mod tiers;
pub(crate) mod vllm;

use std::fmt;
use std::sync::{Arc, Weak};

use baton_core::SchedulerStats;
use baton_engine::{SpeculationStats, Status, StepCounts, StepLoop};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::Worker;
use crate::admin::Modes;

/// Registers the totals of `workers`, which are the ranks of one process if there are several.
pub fn register_metrics<'a>(
    workers: impl IntoIterator<Item = &'a Worker>,
    registry: &mut Registry,
) {
    let workers = Vec::from_iter(workers);
    let Some(first) = workers.first() else { return };
    let registry =
        registry.sub_registry_with_label(("model_name".into(), first.model().to_owned().into()));
    // Only a worker that is alone in its process has a role.
    if let Some(importer) = first.importer() {
        importer.metrics.register(registry);
    }
    registry.register_collector(Box::new(vllm::Engines::of(&workers)));
    registry.register_collector(Box::new(Modes::of(&workers)));
    if let Some(adapters) = adapters::AdapterMetrics::of(&workers) {
        registry.register_collector(Box::new(adapters));
    }
    let page_bytes =
        first.page_store.as_ref().map_or(0, |store| store.layout().page_bytes() as u64);
    let step_loops = workers.into_iter().map(|worker| Arc::downgrade(&worker.step_loop)).collect();
    registry.register_collector(Box::new(Metrics { step_loops, page_bytes }));
}

#[derive(Debug)]
struct Metrics {
    step_loops: Vec<Weak<StepLoop>>,
    page_bytes: u64,
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let all: Vec<_> =
            self.step_loops.iter().filter_map(Weak::upgrade).map(|one| one.status()).collect();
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
            (
                "baton_requests_paused",
                "Requests in the queue that are set aside because of overload.",
                sum(|s| s.paused.into()),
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

        let is_available = all.iter().all(|one| one.problem.is_none());
        let help = "1 unless the step loop is stuck or the worker's group is not whole.";
        encode(&mut encoder, "baton_worker_available", help, ConstGauge::new(is_available as i64))?;
        let busy_for = all.iter().map(|one| one.busy_for).max().unwrap_or_default();
        let (busy_for, help) =
            (ConstGauge::new(busy_for.as_secs_f64()), "Time in the current step.");
        encode(&mut encoder, "baton_current_step_seconds", help, busy_for)?;

        // The encoder adds `_total` to the name of a counter.
        let totals = [
            ("baton_preemptions", "Requests that gave up their pages.", sum(|s| s.preemptions)),
            (
                "baton_yields",
                "Requests that gave up their slots for another tenant or under overload.",
                sum(|s| s.yields),
            ),
            (
                "baton_prefill_tokens",
                "Prompt tokens computed, apart from cache hits.",
                sum(|s| s.prefill_tokens),
            ),
        ];
        for (name, help, value) in totals {
            encode(&mut encoder, name, help, ConstCounter::new(value))?;
        }
        tiers::encode(&mut encoder, &all, self.page_bytes)?;
        encode_speculation(&mut encoder, &all)?;
        encode_steps(&mut encoder, &all)
    }
}

pub(crate) fn encode(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    metric: impl EncodeMetric,
) -> fmt::Result {
    metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
}

/// One series for each of a label's `values`.
fn encode_by<const N: usize>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    label: &str,
    values: [&str; N],
    metrics: [impl EncodeMetric; N],
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, metrics[0].metric_type())?;
    for (value, metric) in values.into_iter().zip(metrics) {
        metric.encode(family.encode_family(&[(label, value)])?)?;
    }
    Ok(())
}

fn encode_speculation(encoder: &mut DescriptorEncoder, all: &[Status]) -> fmt::Result {
    let sum = |of: fn(SpeculationStats) -> u64| all.iter().map(|one| of(one.speculation)).sum();
    let totals: [(_, _, u64); 3] = [
        ("baton_speculative_drafts", "Drafts verified.", sum(|s| s.trees)),
        ("baton_speculative_draft_tokens", "Drafted tokens verified.", sum(|s| s.draft_tokens)),
        (
            "baton_speculative_accepted_tokens",
            "Drafted tokens accepted.",
            sum(|s| s.accepted_tokens),
        ),
    ];
    for (name, help, value) in totals {
        encode(encoder, name, help, ConstCounter::new(value))?;
    }
    let length = all.iter().map(|one| one.speculation.draft_length).max().unwrap_or(0);
    let help = "Tokens to guess ahead in the latest step; 0 while speculation is off.";
    encode(encoder, "baton_speculative_draft_length", help, ConstGauge::new(i64::from(length)))
}

fn encode_steps(encoder: &mut DescriptorEncoder, all: &[Status]) -> fmt::Result {
    let help = "Steps launched: uniform (decode only), mixed, or eager (no CUDA graph).";
    let sum = |of: fn(StepCounts) -> u64| all.iter().map(|one| of(one.steps)).sum::<u64>();
    let counts = [sum(|s| s.uniform), sum(|s| s.mixed), sum(|s| s.eager)].map(ConstCounter::new);
    encode_by(encoder, "baton_steps", help, "mode", ["uniform", "mixed", "eager"], counts)
}
