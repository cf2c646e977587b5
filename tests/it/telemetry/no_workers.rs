//! A model that has lost its workers, or has been scaled to zero.

use baton_proto::v1::{GenerateRequest, ListModelsRequest, OpenSessionRequest};
use baton_tests::grpc::greedy;
use baton_tests::http::{COMPLETIONS, sum_of};
use baton_tests::models::tiny;
use baton_tests::{Cluster, Process, Server, eventually};
use serde_json::{Value, json};
use tonic::Code;

use crate::kserve::extend;

async fn status(gateway: &Server, model: &str) -> u16 {
    let body = json!({"model": model, "prompt": "a", "max_tokens": 1});
    gateway.http.post(COMPLETIONS).json(&body).send().await.unwrap().status().as_u16()
}

async fn wait_for_metric(gateway: &Server, series: &str, want: Option<f64>) {
    eventually(&format!("{series} is {want:?}"), async || {
        (sum_of(&gateway.http.metrics().await, series) == want).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_model_that_has_lost_its_workers_is_unavailable_on_every_gateway_until_it_is_retired() {
    const WORKERS: &str = r#"baton_model_workers{model_name="org/lost"}"#;
    let cluster = Cluster::start().await;
    let (_other, mut lost, early) = tokio::join!(
        cluster.worker(tiny(), "--served-model-name other"),
        cluster.worker(tiny(), "--served-model-name org/lost alias"),
        cluster.gateway(2, ""),
    );
    assert_eq!(early.http.metric(WORKERS).await, 1.0);
    lost.process.signal("TERM");
    lost.process.wait().await;
    early.wait_for_workers(1).await;
    let late = cluster.gateway(1, "").await;

    for gateway in [&early, &late] {
        for (model, want) in [("other", 200), ("org/lost", 503), ("alias", 503), ("typo", 404)] {
            assert_eq!(status(gateway, model).await, want, "{model}");
            assert_eq!(gateway.http.status(&format!("/v1/models/{model}")).await, want, "{model}");
        }
        let request = GenerateRequest { model: "org/lost".into(), ..greedy("a", 1) };
        assert_eq!(gateway.grpc.generate(request).await.unwrap_err().code(), Code::Unavailable);
        let page = gateway.http.metrics().await;
        assert_eq!(sum_of(&page, WORKERS), Some(0.0));
        assert_eq!(sum_of(&page, r#"baton_rejections_total{model_name="org/lost"}"#), Some(3.0));
        assert!(!page.contains("typo"), "{page}");
    }

    assert_eq!(cluster.etcd.ctl("del /baton/default/models/org%2Flost").await, "1\n");
    for gateway in [&early, &late] {
        wait_for_metric(gateway, WORKERS, None).await;
        assert_eq!(status(gateway, "org/lost").await, 404);
    }
}

#[tokio::test]
async fn requests_on_every_front_wait_for_a_worker_to_come_up() {
    const AWAITING: &str = r#"baton_requests_awaiting_worker{model_name="tiny"}"#;
    let cluster = Cluster::start().await;
    let mut command =
        cluster.command("gateway", "--expect-model tiny --scale-from-zero-timeout 600");
    let gateway = Server::ready(Process::spawn(&mut command)).await;
    assert_eq!(gateway.http.metric(AWAITING).await, 0.0);
    assert_eq!(status(&gateway, "typo").await, 404);
    let models: Value = gateway.http.get("/v1/models").send().await.unwrap().json().await.unwrap();
    assert_eq!(models["data"][0]["id"], "tiny");
    let models = gateway.grpc.inference().list_models(ListModelsRequest {}).await.unwrap();
    assert_eq!(models.into_inner().models[0].name, "tiny");
    let session = gateway.grpc.sessions().open_session(OpenSessionRequest::default()).await;
    let session_id = session.unwrap().into_inner().session_id;

    let body = json!({"model": "tiny", "prompt": "abc", "max_tokens": 8, "temperature": 0, "ignore_eos": true});
    let (text, answer, turn, sequence, _worker) = tokio::join!(
        gateway.http.complete(&body),
        gateway.grpc.generate(greedy("abc", 8)),
        gateway.grpc.generate(GenerateRequest { session_id, ..greedy("abc", 8) }),
        extend(&gateway, true, 2, "text_output"),
        async {
            wait_for_metric(&gateway, AWAITING, Some(4.0)).await;
            cluster.worker(tiny(), "--served-model-name tiny").await
        },
    );
    let want = gateway.grpc.generate(greedy("abc", 8)).await.unwrap();
    assert_eq!(text, want.text);
    assert_eq!(
        [answer, turn].map(|it| it.unwrap().token_ids),
        [(); 2].map(|()| want.token_ids.clone())
    );
    assert_eq!(sequence.unwrap().bytes_contents.len(), 1);
    assert_eq!(gateway.http.metric(AWAITING).await, 0.0);
}
