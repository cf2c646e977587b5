//! Clients that leave or stall, and workers that refuse, fail or go away.

use baton_proto::v1;
use futures::{StreamExt, TryStreamExt};
use tonic::Status;

use super::{Started, ask, start};
use crate::link::UNREAD_OUTPUTS_MAX;
use crate::testing::{ScriptedWorker, output, soon, tokens};
use crate::{Error, ErrorKind, Generation};

/// The text of a stream that must end with exactly one error and no finish.
async fn broken(generation: Generation) -> (String, Error) {
    let mut items: Vec<_> = soon(generation.collect()).await;
    let error = items.pop().unwrap().unwrap_err();
    let chunks = items.into_iter().map(Result::unwrap);
    let chunks = chunks.inspect(|chunk| assert_eq!(chunk.finish, None));
    (chunks.map(|chunk| chunk.parts.text()).collect(), error)
}

#[tokio::test]
async fn a_workers_refusal_is_known_before_the_stream_starts() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for (status, kind) in [
        (Status::resource_exhausted("the queue is full"), ErrorKind::ResourceExhausted),
        (Status::invalid_argument("prompt is odd"), ErrorKind::InvalidArgument),
        (Status::unavailable("it is stopping"), ErrorKind::Unavailable),
    ] {
        let refuse = async {
            let (id, _) = worker.expect_request().await;
            worker.end(id, &[], Err(status.clone())).await;
        };
        let (outcome, ()) = tokio::join!(soon(gateway.generate(ask(|_| {}))), refuse);
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains(status.message()), "{error}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_is_cancelled_at_any_stage() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let unanswered = tokio::select! {
        outcome = gateway.generate(ask(|_| {})) => panic!("nobody accepted {outcome:?}"),
        (id, _) = worker.expect_request() => id,
    };
    assert_eq!(worker.expect_cancel().await, unanswered);

    let queued = start(&gateway, &mut worker, ask(|_| {})).await.id;
    assert_eq!(worker.expect_cancel().await, queued);

    let Started { mut generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    // Late outputs of the cancelled requests reach nobody.
    worker.step([unanswered, queued, id].map(|id| output(id, &tokens("a"))).into()).await;
    assert_eq!(soon(generation.try_next()).await.unwrap().unwrap().parts.text(), "a");
    drop(generation);
    assert_eq!(worker.expect_cancel().await, id);
}

#[tokio::test]
async fn a_finished_request_is_not_cancelled() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    worker.say_last(id, "a").await;
    assert_eq!(soon(generation.collect_all()).await.unwrap().parts.text(), "a");
    assert_ne!(start(&gateway, &mut worker, ask(|_| {})).await.id, id);
}

#[tokio::test]
async fn a_client_that_stops_reading_is_cancelled_alone() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let stalled = start(&gateway, &mut worker, ask(|_| {})).await;
    let mut reading = start(&gateway, &mut worker, ask(|_| {})).await;
    let step = [stalled.id, reading.id].map(|id| output(id, &tokens("a")));
    for _ in 0..UNREAD_OUTPUTS_MAX + 2 {
        worker.step(step.to_vec()).await;
        assert_eq!(soon(reading.generation.try_next()).await.unwrap().unwrap().parts.text(), "a");
    }
    assert_eq!(worker.expect_cancel().await, stalled.id);
    let want = ("a".repeat(UNREAD_OUTPUTS_MAX), Error::SlowConsumer);
    assert_eq!(broken(stalled.generation).await, want);
}

#[tokio::test]
async fn a_failure_follows_the_text_that_came_before_it() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    worker.end(id, &tokens("ab"), Err(Status::unavailable("the device failed"))).await;
    let want = ("ab".into(), Error::WorkerLost("the device failed".into()));
    assert_eq!(broken(generation).await, want);
}

#[tokio::test]
async fn a_dead_link_fails_its_requests_and_the_gateway_takes_a_new_worker() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    worker.say(id, "ab").await;
    let die = async move { drop(worker.expect_request().await) };
    let (unanswered, ()) = tokio::join!(soon(gateway.generate(ask(|_| {}))), die);
    assert_eq!(unanswered.unwrap_err().kind(), ErrorKind::Unavailable);
    let (text, error) = broken(generation).await;
    assert_eq!((text.as_str(), error.kind()), ("ab", ErrorKind::Unavailable));

    assert!(!gateway.is_ready());
    assert_eq!(gateway.generate(ask(|_| {})).await.unwrap_err(), Error::NoWorker);
    let mut successor = ScriptedWorker::join(&gateway).await;
    assert_eq!(start(&gateway, &mut successor, ask(|_| {})).await.sent.tokens, tokens("Hi"));
}

#[tokio::test]
async fn giving_a_worker_up_fails_its_requests() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let started = start(&gateway, &mut worker, ask(|_| {})).await;
    worker.link.abort();
    assert_eq!(broken(started.generation).await.1.kind(), ErrorKind::Unavailable);
    assert!(!gateway.is_ready());
}

#[tokio::test]
async fn a_stalled_worker_gets_no_requests_until_it_moves_again() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    worker.update(v1::LinkUpdate { stalled: true, ..Default::default() }).await;
    soon(gateway.readiness().any(async |ready| !ready)).await;
    assert_eq!(gateway.generate(ask(|_| {})).await.unwrap_err(), Error::NoWorker);

    worker.step(Vec::new()).await;
    soon(gateway.readiness().any(async |ready| ready)).await;
    assert_eq!(start(&gateway, &mut worker, ask(|_| {})).await.sent.tokens, tokens("Hi"));
}
