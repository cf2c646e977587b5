//! From the released chart to this one.

use std::net::SocketAddr;

use baton_proto::v1::{GenerateRequest, GetSessionRequest, OpenSessionRequest, SessionTurn};
use baton_tests::grpc::{Grpc, greedy, whole};
use baton_tests::{assert_contains, eventually, merged};
use futures::future::join_all;
use serde_json::json;
use tonic::Request;

use super::kubelet::Kubelet;
use super::kubernetes::{Kubernetes, Namespace};
use super::{MADE, small_worker};

const RELEASED: &str = "../../tests/released/chart.tgz";
const SESSION: &str = "kept";

#[tokio::test]
async fn an_upgrade_from_the_released_chart_keeps_its_secrets_and_sessions() {
    let kubernetes = Kubernetes::start().await;
    let namespace = kubernetes.namespace("one-etcd").await;
    let values = json!({"worker": small_worker(), "pools": {"cpu": {"replicas": 1}}});
    namespace.apply_chart(RELEASED, "cpu-trial", &values).await.unwrap();
    let token = namespace.secret("baton-cluster-token").await;
    let mut kubelet = Kubelet::run_all(&namespace).await;
    let client = Client::of(&kubelet, String::new()).await;
    let open = OpenSessionRequest { session_id: SESSION.into() };
    client.grpc.sessions().open_session(open).await.unwrap();
    let before = client.take_turn().await;
    assert_eq!(before.len(), 1);
    drop(client);

    let refusal = namespace.apply_chart(". --reuse-values", "cpu-trial", &values).await;
    assert_contains(&refusal.unwrap_err(), "use --reset-then-reuse-values");
    let labelled = |team| merged(values.clone(), json!({"commonLabels": {"team": team}}));
    namespace.apply("cpu-trial", &labelled("a")).await.unwrap();
    kubelet.settle().await;
    assert_eq!(namespace.secret("baton-cluster-token").await, token);
    assert!(kubelet.pods.iter().all(|pod| pod.manifest["metadata"]["labels"]["team"] == "a"));
    let after = Client::of(&kubelet, namespace.api_key().await).await.take_turn().await;
    assert_eq!((&after[..1], after.len()), (&before[..], 2));

    let secrets = async || join_all(MADE.map(|name| namespace.secret(name))).await;
    let made = secrets().await;
    namespace.apply("cpu-trial", &labelled("b")).await.unwrap();
    assert_eq!(secrets().await, made);
    check_three_members(&kubernetes.namespace("three-etcds").await).await;
}

async fn check_three_members(namespace: &Namespace<'_>) {
    let file = "expert-parallel";
    namespace.apply_chart(RELEASED, file, &json!({})).await.unwrap();
    let refusal = namespace.apply(file, &json!({})).await.unwrap_err();
    assert_contains(&refusal, "set etcd.plainPeers to true");
    let values = json!({"etcd": {"plainPeers": true}, "commonLabels": {"team": "a"}});
    namespace.apply_chart(". --reset-then-reuse-values", file, &values).await.unwrap();
}

struct Client {
    grpc: Grpc,
    key: String,
}

impl Client {
    async fn of(kubelet: &Kubelet<'_>, key: String) -> Self {
        let gateway = SocketAddr::from((kubelet.fronts().next().unwrap().ip, 8001));
        Self { grpc: Grpc::connect(gateway).await, key }
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let bearer = format!("Bearer {}", self.key).parse().unwrap();
        request.metadata_mut().insert("authorization", bearer);
        request
    }

    /// Returns all the turns of the session.
    async fn take_turn(&self) -> Vec<SessionTurn> {
        let turn = GenerateRequest { session_id: SESSION.into(), ..greedy("1, 2,", 4) };
        whole(self.grpc.inference().generate(self.request(turn))).await.unwrap();
        eventually("the session is free", async || {
            let get = self.request(GetSessionRequest { session_id: SESSION.into(), first_turn: 0 });
            let session = self.grpc.sessions().get_session(get).await.unwrap().into_inner();
            (!session.busy).then_some(session.turns)
        })
        .await
    }
}
