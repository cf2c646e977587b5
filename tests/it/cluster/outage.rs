//! What takes a long time to show.

use std::time::{Duration, Instant};

use baton_cluster::members::LEASE_TTL;
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::multiplex_request::Action;
use baton_proto::v1::multiplex_response::Event;
use baton_proto::v1::{self, FinishReason, GenerateRequest};
use baton_tests::grpc::greedy;
use baton_tests::models::{smol, tiny};
use baton_tests::{Cluster, Flow, Proxy, Server, assert_contains, eventually};
use futures::stream;
use tokio::time::sleep;
use tonic::transport::Endpoint;
use tonic::{Code, Status};

use super::{check_serves, wait_for_members};
use crate::{COUNT, COUNTED};

const MINUTE: Duration = Duration::from_secs(60);
/// Far longer than a refused connection takes, and far shorter than the outage.
const QUICKLY: Duration = Duration::from_secs(10);

/// These mostly sleep, so they share one test thread and one minute.
#[tokio::test]
async fn long_outages_and_long_silences_are_outlasted() {
    tokio::join!(
        Box::pin(without_etcd_only_sessions_fail_and_all_recovers()),
        Box::pin(workers_whose_leases_lapse_keep_serving_and_register_again()),
        Box::pin(a_silent_call_survives_its_clients_pings()),
    );
}

async fn repeat_for(span: Duration, pause: Duration, check: impl AsyncFn()) {
    let start = Instant::now();
    while start.elapsed() < span {
        check().await;
        sleep(pause).await;
    }
}

async fn check_unavailable<T>(call: impl Future<Output = Result<T, Status>>) {
    let start = Instant::now();
    assert_eq!(call.await.err().map(|status| status.code()), Some(Code::Unavailable));
    assert!(start.elapsed() < QUICKLY, "it took {:?}", start.elapsed());
}

async fn without_etcd_only_sessions_fail_and_all_recovers() {
    let mut cluster = Cluster::start().await;
    let flags = "--served-model-name smol";
    let (a, b) = tokio::join!(cluster.worker(smol(), flags), cluster.worker(smol(), flags));
    let gateway = cluster.gateway(2, "").await;
    let sessions = || gateway.grpc.sessions();
    let open = async |id: &str| {
        sessions().open_session(v1::OpenSessionRequest { session_id: id.into() }).await
    };
    let get = async || {
        let request = v1::GetSessionRequest { session_id: "s".into(), ..Default::default() };
        sessions().get_session(request).await
    };
    let turn = async |text| {
        gateway.grpc.generate(GenerateRequest { session_id: "s".into(), ..greedy(text, 3) }).await
    };
    open("s").await.unwrap();
    assert_eq!(turn(COUNT).await.unwrap().text, " 6,");

    cluster.etcd.stop();
    repeat_for(MINUTE, Duration::from_secs(3), async || {
        assert_eq!(gateway.grpc.generate(greedy(COUNT, 3)).await.unwrap().text, COUNTED[..3]);
        check_unavailable(open("another")).await;
        check_unavailable(get()).await;
        check_unavailable(turn(" 7,")).await;
        assert!(gateway.is_ready().await && a.is_ready().await && b.is_ready().await);
    })
    .await;
    assert_contains(&gateway.grpc.describe_cluster().await.registry_problem, "unavailable");

    cluster.etcd.restart().await;
    let c = cluster.worker(smol(), flags).await;
    wait_for_members(&gateway, &[&a, &b, &c]).await;
    let second = eventually("the session takes a turn", async || turn(" 7,").await.ok()).await;
    assert_eq!(second.text, " 8,");
    assert_eq!(get().await.unwrap().into_inner().turn_count, 2);
}

/// An etcd that restarts renews every lease. One that is merely out of reach lets them lapse.
async fn workers_whose_leases_lapse_keep_serving_and_register_again() {
    let cluster = Cluster::start().await;
    let for_workers = Proxy::to(cluster.etcd.address()).await;
    let for_gateway = Proxy::to(cluster.etcd.address()).await;
    let through = |proxy: &Proxy| format!("--etcd-endpoints {}", proxy.url());
    let flags = through(&for_workers);
    let (a, b) = tokio::join!(cluster.worker(tiny(), &flags), cluster.worker(tiny(), &flags));
    let gateway = cluster.gateway(2, &through(&for_gateway)).await;

    for_workers.set(Flow::Stalled);
    for_gateway.set(Flow::Stalled);
    repeat_for(3 * LEASE_TTL, Duration::from_millis(500), async || check_serves(&gateway).await)
        .await;

    // The worst order: the gateway is back first, and finds the registry empty.
    for_gateway.set(Flow::Open);
    wait_until_none_is_registered(&gateway).await;
    check_serves(&gateway).await;
    gateway.wait_for_workers(2).await;

    for_workers.set(Flow::Open);
    let back = Instant::now();
    wait_for_members(&gateway, &[&a, &b]).await;
    assert!(back.elapsed() < LEASE_TTL, "registering again took {:?}", back.elapsed());
}

async fn wait_until_none_is_registered(gateway: &Server) {
    eventually("the gateway sees that the leases have lapsed", async || {
        let workers = gateway.grpc.describe_cluster().await.workers;
        workers.iter().all(|worker| !worker.registered).then_some(())
    })
    .await;
}

/// Some servers take a ping every 10 s for abuse, and hang up.
async fn a_silent_call_survives_its_clients_pings() {
    let cluster = Cluster::start().await;
    let (_worker, gateway) = tokio::join!(cluster.worker(tiny(), ""), cluster.gateway(1, ""));
    let endpoint = Endpoint::from_shared(format!("http://{}", gateway.grpc.address)).unwrap();
    let endpoint = endpoint.http2_keep_alive_interval(Duration::from_secs(10));
    let mut client = InferenceClient::new(endpoint.connect().await.unwrap());

    let late_request = stream::once(async {
        sleep(MINUTE).await;
        let action = Some(Action::Generate(greedy("abc", 1)));
        v1::MultiplexRequest { request_id: "late".into(), action }
    });
    let mut events = client.multiplex(late_request).await.unwrap().into_inner();
    let mut last = None;
    while let Some(next) = events.message().await.unwrap() {
        last = next.event;
    }
    let Some(Event::Response(last)) = last else { panic!("{last:?}") };
    assert_eq!(last.finish_reason(), FinishReason::Length);
}
