//! The metrics of a worker that takes LoRA adapters.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use baton_engine::StepLoop;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::encode;
use crate::Worker;
use crate::adapters::Adapters;

/// Those of all the ranks of a process.
pub(super) struct AdapterMetrics {
    slots: u32,
    ranks: Vec<(Arc<Adapters>, Weak<StepLoop>)>,
}

impl AdapterMetrics {
    pub fn of(workers: &[&Worker]) -> Option<Self> {
        let slots = workers.first()?.step_loop.info().adapters?.slots;
        let rank = |it: &&Worker| (it.adapters.clone(), Arc::downgrade(&it.step_loop));
        Some(Self { slots, ranks: workers.iter().map(rank).collect() })
    }

    /// The names of the adapters with such users, or of all.
    fn names(&self, started: Option<bool>) -> Vec<String> {
        let mut names = BTreeSet::new();
        for (adapters, _) in &self.ranks {
            let loaded = adapters.loaded.borrow();
            let used = loaded.named.iter().filter(|it| started.is_none_or(|x| it.1.has_users(x)));
            names.extend(used.map(|(name, _)| name.clone()));
        }
        names.into_iter().collect()
    }
}

impl Collector for AdapterMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let loaded = ConstGauge::new(self.names(None).len() as i64);
        let help = "LoRA adapters that requests may name.";
        encode(&mut encoder, "baton_adapters", help, loaded)?;
        let step_loops = self.ranks.iter().filter_map(|(_, step_loop)| step_loop.upgrade());
        let swaps: u64 = step_loops.map(|it| it.status().stats.adapter_swaps).sum();
        let help = "Times that an adapter was put into one of the slots of --max-loras.";
        encode(&mut encoder, "baton_adapter_swaps", help, ConstCounter::new(swaps))?;

        let list = |started| self.names(Some(started)).join(",");
        let labels = [
            ("max_lora", self.slots.to_string()),
            ("running_lora_adapters", list(true)),
            ("waiting_lora_adapters", list(false)),
        ];
        let help = "The time of the scrape. Its labels have the adapters of the worker's requests.";
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let name = "vllm:lora_requests_info";
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        ConstGauge::new(now).encode(family.encode_family(&labels)?)
    }
}

impl fmt::Debug for AdapterMetrics {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AdapterMetrics").finish_non_exhaustive()
    }
}
