//! The choice of a transport, and the calls around a pair of devices. The pair itself is a fake.

use baton_cluster::members::{Member, Role};
use baton_proto::link::Terms;
use baton_proto::v1::GatewayFrame;
use baton_sim::{Setup, WireFault, expected};
use baton_worker::{HandOffConfig, KvTransport};
use prometheus_client::encoding::text::encode;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::harness::{Link, Served, request};

/// Of the fake model.
const PAGE_BYTES: u64 = 128;

struct Pools {
    prefill: Served,
    generation: Served,
    link: Link,
    requests: u64,
}

impl Pools {
    async fn start(prefill: KvTransport, generation: KvTransport) -> Self {
        Self::with(Setup::new(512), prefill, generation).await
    }

    async fn with(setup: Setup, prefill: KvTransport, generation: KvTransport) -> Self {
        let start = async |role, transport, roster| {
            let served = Served::new(setup.engine().unwrap()).await;
            let config = HandOffConfig::new(role, watch::channel(roster).1);
            let config = HandOffConfig { transport, streams: 3, chunk_bytes: 1, ..config };
            served.worker.take_role(config).unwrap();
            served
        };
        let prefill = start(Role::Prefill, prefill, Default::default()).await;
        let member =
            Member { role: Role::Prefill, address: prefill.address.clone(), ..Default::default() };
        let generation = start(Role::Generation, generation, [member].into_iter().collect()).await;
        Self { link: generation.link().await, prefill, generation, requests: 0 }
    }

    /// Ten pages that no other request has. Its id is also its token.
    fn submit(&mut self) -> u64 {
        self.requests += 1;
        let terms = Terms { prefill_worker: self.prefill.address.clone(), ..Terms::default() };
        let request = request(self.requests as u32, 170, 5);
        self.link.send(GatewayFrame::submit_on(self.requests, request, terms));
        self.requests
    }

    async fn check(&mut self, id: u64) {
        let want = expected(&request(id as u32, 170, 5), 8192);
        assert_eq!(self.link.answer(id).await.completion, want);
    }

    async fn run(&mut self) {
        let id = self.submit();
        self.check(id).await;
    }

    /// Fallbacks, and pages moved by gRPC and by the pair.
    fn counts(&self) -> [u64; 3] {
        let (mut registry, mut text) = (Registry::default(), String::new());
        baton_worker::register_metrics([&self.generation.worker], &mut registry);
        encode(&mut text, &registry).unwrap();
        let read = |name: &str, label: &str| -> u64 {
            let line = text.lines().find(|line| line.starts_with(name) && line.contains(label));
            line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
        };
        let pages = |kind| read("baton_handoff_bytes_total", kind) / PAGE_BYTES;
        [read("baton_handoffs_total", "fallback"), pages("grpc"), pages("nccl")]
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_share_a_pair_and_cancels_do_not_put_it_out_of_step() {
    let mut pools = Pools::start(KvTransport::Auto, KvTransport::Nccl).await;
    for id in [(); 8].map(|()| pools.submit()) {
        pools.check(id).await;
    }
    assert_eq!(pools.counts(), [0, 0, 80]);

    for _ in 0..20 {
        let [cancelled, kept] = [(); 2].map(|()| pools.submit());
        let has_token = |link: &Link| {
            link.answers.get(&cancelled).is_some_and(|answer| !answer.completion.tokens.is_empty())
        };
        pools.link.read_until(has_token).await;
        pools.link.send(GatewayFrame::cancel(cancelled));
        pools.check(kept).await;
    }
    assert_eq!(pools.counts()[..2], [0, 0]);
    pools.generation.wait_until_pool_is_whole().await;
    pools.prefill.wait_until_pool_is_whole().await;

    pools.prefill.worker.stop();
    pools.run().await;
    assert_eq!(pools.counts()[0], 1);
}

#[tokio::test]
async fn auto_uses_grpc_until_a_pair_is_up() {
    let mut pools = Pools::start(KvTransport::Auto, KvTransport::Auto).await;
    pools.run().await;
    assert_eq!(pools.counts(), [0, 10, 0]);
    while pools.counts()[2] == 0 {
        pools.run().await;
    }
    assert_eq!(pools.counts(), [0, 10 * (pools.requests - 1), 10]);
}

#[tokio::test]
async fn auto_goes_back_to_grpc_after_a_pair_has_hung() {
    check_falls_back_once(WireFault::Lost).await;
}

#[tokio::test]
async fn pages_that_a_pair_has_changed_are_computed_again() {
    check_falls_back_once(WireFault::Changed).await;
}

async fn check_falls_back_once(fault: WireFault) {
    let setup = Setup { wire_fault: Some(fault), ..Setup::new(512) };
    let mut pools = Pools::with(setup, KvTransport::Auto, KvTransport::Auto).await;
    while pools.counts()[0] == 0 {
        pools.run().await;
    }
    // More than it took the first pair to connect.
    for _ in 0..pools.requests + 5 {
        pools.run().await;
    }
    assert_eq!(pools.counts(), [1, 10 * (pools.requests - 1), 0]);
}

#[tokio::test]
async fn with_a_prefill_worker_that_will_not_pair_only_auto_hands_off() {
    for (transport, want) in [(KvTransport::Auto, [0, 30, 0]), (KvTransport::Nccl, [3, 0, 0])] {
        let mut pools = Pools::start(KvTransport::Grpc, transport).await;
        for _ in 0..3 {
            pools.run().await;
        }
        assert_eq!(pools.counts(), want);
    }
}
