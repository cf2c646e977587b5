//! A stream of a model with a recurrent state, broken between two of its boundaries.

use baton_tests::handoff::{fresh, seeded};
use baton_tests::models::fixture;
use baton_tests::{Cluster, Server};

use super::exact::tapped;
use super::{Reader, SMALL_POOL, content, failovers};

#[tokio::test]
async fn a_hybrid_models_log_probabilities_are_the_same_after_a_kill() {
    let (cluster, model) = (Cluster::start().await, fixture("qwen3.5"));
    let (plain, (worker, tap)) =
        tokio::join!(Server::serve(&model, SMALL_POOL), tapped(&cluster, &model, ""));
    let request = seeded(fresh(100, 90));
    let want = content(plain.grpc.generate(request.clone()).await.unwrap());

    let gateway = cluster.gateway(1, "").await;
    tap.cut_after(40);
    let mut reader = Reader::open(&gateway, request).await;
    reader.read(40 - reader.answer.token_ids.len()).await;
    let _successor = cluster.worker(&model, SMALL_POOL).await;
    gateway.wait_for_workers(2).await;
    worker.process.signal("KILL");
    assert_eq!((reader.finish().await, failovers(&gateway).await), (want, 1));
}
