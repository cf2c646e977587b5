//! A stream that is broken between two accepted runs.

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_tests::models::fixture;
use baton_tests::speculation::{ACCEPTED, Letters, drafters, pinned};
use baton_tests::{Cluster, Server};

use super::exact::tapped;
use super::{Reader, SMALL_POOL, content, failovers, sampled};

#[tokio::test]
async fn an_answer_with_drafts_is_the_same_after_a_kill() {
    for drafter in drafters() {
        let (cluster, model) = (Cluster::start().await, fixture(drafter.target));
        let plain = Server::serve(&model, SMALL_POOL).await;
        let letters = Letters::of(&plain).await;
        let input = Some(Input::Tokens(Tokens { ids: letters.prompt(0, 40) }));
        let mut request = GenerateRequest { input, logprobs: Some(2), ..sampled("", 90, 1.5) };
        let sampling = request.sampling.as_mut().unwrap();
        sampling.frequency_penalty = Some(0.5);
        sampling.logit_bias = letters.0.iter().map(|&id| (id, 100.0)).collect();
        let want = content(plain.grpc.generate(request.clone()).await.unwrap());

        let flags = pinned(&drafter.config);
        let (worker, tap) = tapped(&cluster, &model, &flags).await;
        let gateway = cluster.gateway(1, "").await;
        tap.cut_after(40);
        let mut reader = Reader::open(&gateway, request).await;
        reader.read(30_usize.saturating_sub(reader.answer.token_ids.len())).await;
        let successor = cluster.worker(&model, &format!("{SMALL_POOL} {flags}")).await;
        gateway.wait_for_workers(2).await;
        assert!(worker.http.metric(ACCEPTED).await > 0.0, "{drafter:?}");
        worker.process.signal("KILL");
        assert_eq!((reader.finish().await, failovers(&gateway).await), (want, 1), "{drafter:?}");
        assert!(successor.http.metric(ACCEPTED).await > 0.0, "{drafter:?}");
    }
}
