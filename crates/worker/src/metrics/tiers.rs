//! What the cache's tiers hold and have copied. A tier that is off has zeros.

use std::fmt;

use baton_core::{Tier, TierStats};
use baton_engine::Status;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::encode_by;

pub(super) fn encode(
    encoder: &mut DescriptorEncoder,
    all: &[Status],
    page_bytes: u64,
) -> fmt::Result {
    let bytes = |pages: fn(TierStats) -> u64| {
        let of_tier = |tier| all.iter().filter_map(move |one| one.stats.tiers[tier as usize]);
        Tier::ALL.map(|tier| of_tier(tier).map(pages).sum::<u64>() * page_bytes)
    };
    let gauges = [
        ("capacity", "The most that a tier of the prefix cache may hold.", bytes(|it| it.capacity)),
        ("used", "What a tier holds.", bytes(|it| it.used)),
    ];
    for (name, help, bytes) in gauges {
        by_tier(encoder, name, help, bytes.map(ConstGauge::new))?;
    }
    let counters = [
        ("saved", "What was copied to a tier.", bytes(|it| it.saved)),
        ("loaded", "What came back from a tier, and was not computed.", bytes(|it| it.loaded)),
        ("failed", "What could not be saved or loaded.", bytes(|it| it.failed)),
    ];
    for (name, help, bytes) in counters {
        by_tier(encoder, name, help, bytes.map(ConstCounter::new))?;
    }
    Ok(())
}

fn by_tier(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    metrics: [impl EncodeMetric; Tier::ALL.len()],
) -> fmt::Result {
    let name = format!("baton_kv_offload_{name}_bytes");
    encode_by(encoder, &name, help, "tier", Tier::ALL.map(Tier::name), metrics)
}
