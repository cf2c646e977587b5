//! Whether the workers are paused or asleep, and how often their weights have changed.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use tokio::sync::watch;

use super::Mode;
use crate::Worker;
use crate::metrics::encode;

/// Of each rank of the process.
#[derive(Debug)]
pub(crate) struct Modes(Vec<(String, watch::Receiver<Mode>)>);

impl Modes {
    pub fn of(workers: &[&Worker]) -> Self {
        let of = |it: &&Worker| (it.placement().rank.to_string(), it.control.mode.subscribe());
        Self(workers.iter().map(of).collect())
    }
}

impl Collector for Modes {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let modes = Vec::from_iter(self.0.iter().map(|(rank, mode)| (rank, *mode.borrow())));
        let is_paused = modes.iter().any(|(_, mode)| mode.is_paused || mode.phase.is_some());
        let help = "1 while the worker is paused, asleep or changing its weights.";
        encode(&mut encoder, "baton_worker_paused", help, ConstGauge::new(i64::from(is_paused)))?;
        let updates = modes.iter().map(|(_, mode)| mode.updates).min().unwrap_or(0);
        let help = "Times that the weights were replaced.";
        encode(&mut encoder, "baton_weight_updates", help, ConstCounter::new(updates))?;

        let help = "1 for the state that holds: awake, weights_offloaded (level 1) or discard_all (level 2).";
        let mut family =
            encoder.encode_descriptor("vllm:engine_sleep_state", help, None, MetricType::Gauge)?;
        for (rank, mode) in modes {
            let level = mode.sleep.map_or(0, |sleep| sleep.level);
            for (state, its_level) in
                ["awake", "weights_offloaded", "discard_all"].into_iter().zip(0..)
            {
                let labels = [("engine", rank.as_str()), ("sleep_state", state)];
                let gauge = ConstGauge::new(i64::from(level == its_level));
                gauge.encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
