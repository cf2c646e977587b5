//! The engine's state under vLLM's names. What vLLM says of requests is the gateway's to export, so
//! that a sum over a cluster counts nothing twice.

use std::fmt;
use std::sync::{Arc, Weak};

use baton_core::PAGE_TOKENS;
use baton_engine::{Status, StepLoop};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;

use crate::Worker;
use crate::handoff::Metrics as HandOffMetrics;

/// Counts the tokens of each step, in vLLM's buckets.
pub(crate) fn step_tokens() -> Histogram {
    Histogram::new([0].into_iter().chain(3..=14).map(|power| f64::from(1 << power)))
}

/// One for each rank of the process. As in vLLM, the label `engine` has the rank.
pub(super) struct Engines(Vec<Engine>);

struct Engine {
    step_loop: Weak<StepLoop>,
    step_tokens: Histogram,
    hand_offs: Option<HandOffMetrics>,
}

/// An engine at the time of a scrape.
struct Reading {
    rank: String,
    status: Status,
    /// Without the requests that are on a prefill worker, since that one counts them.
    waiting: u32,
    prefix_caching: bool,
    step_tokens: Histogram,
}

impl Engines {
    pub fn of(workers: &[&Worker]) -> Self {
        let engine = |worker: &&Worker| Engine {
            step_loop: Arc::downgrade(&worker.step_loop),
            step_tokens: worker.step_tokens.clone(),
            hand_offs: worker.importer().map(|importer| importer.metrics.clone()),
        };
        Self(workers.iter().map(engine).collect())
    }
}

impl Engine {
    fn read(&self) -> Option<Reading> {
        let step_loop = self.step_loop.upgrade()?;
        let (info, status) = (step_loop.info(), step_loop.status());
        let handed_off = self.hand_offs.as_ref().map_or(0, HandOffMetrics::under_way);
        Some(Reading {
            rank: info.placement.rank.to_string(),
            waiting: status.stats.waiting.requests.saturating_sub(handed_off),
            status,
            prefix_caching: info.scheduler.prefix_caching,
            step_tokens: self.step_tokens.clone(),
        })
    }
}

impl Collector for Engines {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let readings = self.0.iter().filter_map(Engine::read).collect();
        let mut page = Page { encoder, readings };
        page.add("vllm:num_requests_running", "Requests that have a slot.", |it| {
            ConstGauge::new(it.status.stats.running)
        })?;
        let help = "Requests in the queue, apart from those that are on a prefill worker.";
        page.add("vllm:num_requests_waiting", help, |it| ConstGauge::new(it.waiting))?;
        let help = "Share of the KV pages that requests hold, from 0 to 1.";
        page.add("vllm:kv_cache_usage_perc", help, |it| {
            let pool = it.status.stats.pool;
            ConstGauge::new(f64::from(pool.held) / f64::from(pool.total()))
        })?;
        page.add("vllm:num_preemptions", "Requests that gave up their pages.", |it| {
            ConstCounter::new(it.status.stats.preemptions)
        })?;
        let help = "Tokens computed in one step.";
        page.add("vllm:iteration_tokens_total", help, |it| it.step_tokens.clone())?;
        page.add("vllm:spec_decode_num_drafts", "Drafts verified.", |it| {
            ConstCounter::new(it.status.speculation.trees)
        })?;
        page.add("vllm:spec_decode_num_draft_tokens", "Drafted tokens verified.", |it| {
            ConstCounter::new(it.status.speculation.draft_tokens)
        })?;
        page.add("vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted.", |it| {
            ConstCounter::new(it.status.speculation.accepted_tokens)
        })?;
        page.add_cache_config()
    }
}

impl fmt::Debug for Engines {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Engines").finish_non_exhaustive()
    }
}

struct Page<'a> {
    encoder: DescriptorEncoder<'a>,
    readings: Vec<Reading>,
}

impl Page<'_> {
    /// A metric with a series for each engine.
    fn add<M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        of: fn(&Reading) -> M,
    ) -> fmt::Result {
        let Some(kind) = self.readings.first().map(|it| of(it).metric_type()) else {
            return Ok(());
        };
        let mut family = self.encoder.encode_descriptor(name, help, None, kind)?;
        for reading in &self.readings {
            of(reading).encode(family.encode_family(&[("engine", &reading.rank)])?)?;
        }
        Ok(())
    }

    /// Routers read these labels to model the prefix cache. vLLM writes its values as Python does.
    fn add_cache_config(&mut self) -> fmt::Result {
        let help = "Always 1. Its labels have the tokens of a KV page and the pages of the pool.";
        let mut family =
            self.encoder.encode_descriptor("vllm:cache_config", help, None, MetricType::Info)?;
        for Reading { rank, status, prefix_caching, .. } in &self.readings {
            family.encode_info(&[
                ("engine", rank.clone()),
                ("block_size", PAGE_TOKENS.to_string()),
                ("num_gpu_blocks", status.stats.pool.total().to_string()),
                ("enable_prefix_caching", if *prefix_caching { "True" } else { "False" }.into()),
            ])?;
        }
        Ok(())
    }
}
