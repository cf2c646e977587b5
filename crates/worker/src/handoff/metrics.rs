//! What a generation worker counts of its hand-offs.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

type By<C = Counter> = Family<[(&'static str, &'static str); 1], C>;

/// Clones share their values.
#[derive(Clone, Default)]
pub(crate) struct Metrics {
    outcomes: By,
    bytes: By,
    seconds: By<Counter<f64, AtomicU64>>,
    under_way: Arc<AtomicU32>,
}

/// Counts a hand-off as under way until it is dropped.
pub(super) struct UnderWay(Arc<AtomicU32>);

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry) {
        for outcome in ["ok", "fallback"] {
            drop(self.outcomes.get_or_create(&[("outcome", outcome)]));
        }
        ["grpc", "nccl"].into_iter().for_each(|transport| self.moved(transport, 0, 0.0));
        let help = "Hand-offs received: ok, or fallback if this worker computed the prompt";
        registry.register("baton_handoffs", help, self.outcomes.clone());
        registry.register("baton_handoff_bytes", "Bytes of KV pages received", self.bytes.clone());
        let help = "Time in which a hand-off had pages on their way, summed over hand-offs";
        registry.register("baton_handoff_transfer_seconds", help, self.seconds.clone());
    }

    pub fn under_way(&self) -> u32 {
        self.under_way.load(Ordering::Relaxed)
    }

    pub(super) fn began(&self) -> UnderWay {
        self.under_way.fetch_add(1, Ordering::Relaxed);
        UnderWay(self.under_way.clone())
    }

    pub(super) fn ended(&self, is_ok: bool) {
        self.outcomes.get_or_create(&[("outcome", if is_ok { "ok" } else { "fallback" })]).inc();
    }

    pub(super) fn moved(&self, transport: &'static str, bytes: usize, seconds: f64) {
        self.bytes.get_or_create(&[("transport", transport)]).inc_by(bytes as u64);
        self.seconds.get_or_create(&[("transport", transport)]).inc_by(seconds);
    }
}
