//! Streams that move between workers, and streams that clients resume.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use baton_core::{FinishReason as TokenFinish, Request};
use baton_proto::v1;
use baton_router::CRASHES_MAX;
use futures::TryStreamExt;
use prometheus_client::registry::Registry;
use tokio::task::JoinHandle;
use tonic::Status;

use super::{Started, ask, start};
use crate::testing::{FINGERPRINT, MODEL, ScriptedWorker, output, soon, tokens, until};
use crate::{Chunk, Error, FinishReason, Gateway, Generation, LinkError, WorkerState};

/// A gateway that expects workers to come and go, and the first of them.
pub async fn cluster() -> (Gateway, ScriptedWorker) {
    let gateway = Gateway::new(&mut Registry::default());
    gateway.set_workers([]);
    let worker = join(&gateway, "first").await;
    (gateway, worker)
}

pub async fn join(gateway: &Gateway, name: &'static str) -> ScriptedWorker {
    ScriptedWorker::join_as(gateway, name, |_| {}).await
}

pub fn read(generation: Generation) -> JoinHandle<Result<Chunk, Error>> {
    tokio::spawn(soon(generation.collect_all()))
}

pub async fn drain(gateway: &Gateway, worker: &ScriptedWorker) {
    worker.update(v1::LinkUpdate { draining: true, ..Default::default() }).await;
    until(|| gateway.workers().iter().any(|worker| worker.state == WorkerState::Draining)).await;
}

const SCRIPT: &str = "a🦀b STOP!";

fn script() -> Vec<u32> {
    tokens(SCRIPT)
}

#[tokio::test]
async fn a_crash_after_any_token_leaves_the_answer_as_it_was() {
    let through_stop = script().len() - 1;
    for cut in 0..through_stop {
        let (gateway, mut first) = cluster().await;
        let asked = ask(|r| r.stop = vec!["STOP".into()]);
        let Started { generation, id, sent } = start(&gateway, &mut first, asked).await;
        let (answer, mut second) = (read(generation), join(&gateway, "second").await);
        first.step(vec![output(id, &script()[..cut])]).await;
        drop(first);

        let (id, resent) = second.accept().await;
        let want = Request { tokens: [&sent.tokens, &script()[..cut]].concat(), ..sent };
        assert_eq!(resent, want);
        second.step(vec![output(id, &script()[cut..])]).await;
        let answer = answer.await.unwrap().unwrap();
        assert_eq!(
            (answer.parts.text().as_str(), &answer.tokens[..]),
            ("a🦀b ", &script()[..through_stop])
        );
        assert_eq!(answer.finish.unwrap().usage.completion_tokens as usize, through_stop);
    }
}

#[tokio::test]
async fn a_client_resumes_after_any_token() {
    let (gateway, mut worker) = cluster().await;
    let through_stop = script().len() - 1;
    let resume = |cut| {
        ask(|r| {
            (r.stop, r.sampling.seed) = (vec!["STOP".into()], Some(7));
            r.resume_token_ids = script()[..cut].to_vec();
        })
    };
    for cut in 1..through_stop {
        let Started { generation, id, sent } = start(&gateway, &mut worker, resume(cut)).await;
        assert_eq!(sent.output(), &script()[..cut]);
        let had = generation.start_of_answer().parts.text();
        worker.step(vec![output(id, &script()[cut..])]).await;
        let rest = soon(generation.collect_all()).await.unwrap();
        assert_eq!(had + &rest.parts.text(), "a🦀b ");
        assert_eq!(rest.tokens, script()[cut..through_stop]);
        assert_eq!(worker.expect_cancel().await, id);
    }
    let complete = gateway.generate(resume(through_stop)).await.unwrap();
    let last = soon(complete.collect_all()).await.unwrap();
    assert_eq!((last.parts.text().as_str(), last.finish.unwrap().reason), ("", FinishReason::Stop));

    let overlong = gateway.generate(resume(through_stop + 1)).await.unwrap_err();
    assert_eq!(overlong.field(), Some("resume_token_ids"));
    let unseeded = gateway.generate(ask(|r| r.resume_token_ids = script())).await.unwrap_err();
    assert_eq!(unseeded.field(), Some("seed"));
}

#[tokio::test]
async fn prompt_scores_arrive_once_wherever_the_crash_falls() {
    let scores = |id, count| v1::LinkOutput {
        prompt_logprobs: vec![v1::LinkLogprobs::default(); count],
        ..output(id, &[])
    };
    let (gateway, mut first) = cluster().await;
    let asked = ask(|r| (r.prompt, r.prompt_logprobs) = (crate::Prompt::text("Hello"), Some(0)));
    let Started { generation, id, .. } = start(&gateway, &mut first, asked).await;
    let answer = read(generation);
    first.step(vec![scores(id, 2)]).await;
    drop(first);

    let mut second = join(&gateway, "second").await;
    let (id, sent) = second.accept().await;
    assert!(sent.prompt_logprobs);
    second.step(vec![scores(id, 4), output(id, &tokens(&"a".repeat(64)))]).await;
    drop(second);

    let mut third = join(&gateway, "third").await;
    let (id, sent) = third.accept().await;
    assert!(!sent.prompt_logprobs);
    third.say_last(id, "").await;
    let scored = answer.await.unwrap().unwrap().prompt_logprobs;
    assert_eq!(scored.iter().map(|at| at.chosen.token).collect::<Vec<_>>(), tokens("ello"));
}

#[tokio::test]
async fn a_drain_moves_a_stream_once_it_is_accepted_and_drops_what_the_old_worker_adds() {
    let (gateway, mut first) = cluster().await;
    let Started { generation, id: old, .. } = start(&gateway, &mut first, ask(|_| {})).await;
    let (answer, mut second) = (read(generation), join(&gateway, "second").await);
    first.say(old, "a").await;
    drain(&gateway, &first).await;

    let (id, sent) = second.expect_request().await;
    assert_eq!(sent.output(), tokens("a"));
    first.say(old, "stale").await;
    second.step(vec![v1::LinkOutput { accepted: true, ..output(id, &[]) }]).await;
    assert_eq!(first.expect_cancel().await, old);
    let listed = gateway.requests().pop().unwrap();
    assert_eq!(
        (listed.worker.as_str(), listed.failovers, listed.completion_tokens),
        ("second", 1, 1)
    );

    first.say(old, "staler").await;
    second.say_last(id, "b").await;
    assert_eq!(answer.await.unwrap().unwrap().parts.text(), "ab");
    assert!(gateway.requests().is_empty());
    assert!(gateway.workers().iter().all(|worker| worker.requests == 0));
}

#[tokio::test]
async fn a_draining_worker_finishes_what_no_equal_can_take() {
    let (gateway, mut first) = cluster().await;
    let Started { generation, id, .. } = start(&gateway, &mut first, ask(|_| {})).await;
    let answer = read(generation);
    let _other_class =
        ScriptedWorker::join_as(&gateway, "gpu", |hello| hello.numerics_class = "gpu".into()).await;
    let mut full = join(&gateway, "full").await;
    drain(&gateway, &first).await;

    let (refused, _) = full.expect_request().await;
    first.say_last(id, "ab").await;
    full.end(refused, &[], Err(Status::resource_exhausted("full"))).await;
    assert_eq!(answer.await.unwrap().unwrap().parts.text(), "ab");
}

#[tokio::test]
async fn a_stream_leaves_a_stalled_worker_but_never_its_fingerprint() {
    let (gateway, mut first) = cluster().await;
    let Started { generation, id, .. } = start(&gateway, &mut first, ask(|_| {})).await;
    let answer = read(generation);
    let mut updated =
        ScriptedWorker::join_as(&gateway, "new", |hello| hello.fingerprint = "beef".into()).await;
    first.update(v1::LinkUpdate { stalled: true, ..Default::default() }).await;
    assert_eq!(first.expect_cancel().await, id);

    let fresh = start(&gateway, &mut updated, ask(|r| r.priority = 9)).await;
    assert_eq!((fresh.sent.priority, fresh.generation.model().fingerprint.as_str()), (9, "beef"));
    let mut equal = join(&gateway, "equal").await;
    let (id, _) = equal.accept().await;
    equal.say_last(id, "a").await;
    assert_eq!(answer.await.unwrap().unwrap().parts.text(), "a");

    let pinned = gateway.generate(ask(|r| r.fingerprint = Some("dead".into()))).await;
    assert_eq!(pinned.unwrap_err(), Error::VersionGone);
    assert_eq!(gateway.models()[0].fingerprint, FINGERPRINT);
}

#[tokio::test]
async fn a_new_request_that_one_version_turns_away_is_offered_to_the_other() {
    let (gateway, mut old) = cluster().await;
    let mut new =
        ScriptedWorker::join_as(&gateway, "new", |hello| hello.fingerprint = "beef".into()).await;
    let workers = async {
        let (id, asked, other) = tokio::select! {
            (id, _) = old.expect_request() => (id, &old, &mut new),
            (id, _) = new.expect_request() => (id, &new, &mut old),
        };
        asked.end(id, &[], Err(Status::unavailable("the worker is draining"))).await;
        other.accept().await;
    };
    tokio::join!(soon(gateway.generate(ask(|_| {}))), workers).0.unwrap();
}

#[tokio::test]
async fn a_request_that_crashes_worker_after_worker_is_refused_and_stays_refused() {
    let (gateway, mut first) = cluster().await;
    let answer = read(start(&gateway, &mut first, ask(|_| {})).await.generation);
    drop(first);
    for name in &["second", "third"][..CRASHES_MAX as usize - 1] {
        join(&gateway, name).await.accept().await;
    }
    assert_eq!(answer.await.unwrap().unwrap_err(), Error::Poisonous);

    let mut spared = join(&gateway, "spared").await;
    assert_eq!(gateway.generate(ask(|_| {})).await.unwrap_err(), Error::Poisonous);
    let other = ask(|r| r.prompt = crate::Prompt::text("Ho"));
    assert_eq!(start(&gateway, &mut spared, other).await.sent.tokens, tokens("Ho"));
}

#[tokio::test]
async fn a_full_cluster_is_asked_since_a_worker_may_have_room_for_the_tenant() {
    let (gateway, mut first) = cluster().await;
    let mut second = join(&gateway, "second").await;
    let load = v1::WorkerLoad { requests_waiting: 1, queued_tokens: 1 << 30, ..Default::default() };
    for worker in [&first, &second] {
        worker.update(v1::LinkUpdate { load: Some(load), ..Default::default() }).await;
    }
    until(|| gateway.workers().iter().all(|worker| worker.load == load)).await;
    let refuse = async |worker: &mut ScriptedWorker| {
        let (id, _) = worker.expect_request().await;
        worker.end(id, &[], Err(Status::resource_exhausted("full"))).await;
    };
    let asked = soon(gateway.generate(ask(|_| {})));
    let (refusal, ..) = tokio::join!(asked, refuse(&mut first), refuse(&mut second));
    assert_eq!(refusal.unwrap_err(), Error::Overloaded("full".into()));
}

#[tokio::test]
async fn an_operators_cancel_and_a_deadline_end_a_request() {
    let (gateway, mut worker) = cluster().await;
    let asked = ask(|r| r.request_id = Some("mine".into()));
    let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
    let answer = read(generation);
    assert_eq!((gateway.cancel("other"), gateway.cancel("mine")), (0, 1));
    assert_eq!(worker.expect_cancel().await, id);
    assert_eq!(answer.await.unwrap().unwrap_err(), Error::Cancelled);

    let Started { mut generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    worker.end(id, &[], Err(Status::deadline_exceeded("late"))).await;
    assert_eq!(soon(generation.try_next()).await.unwrap_err(), Error::DeadlineExceeded);

    let hurried = ask(|r| r.deadline = Some(Instant::now() + Duration::from_millis(1)));
    assert_eq!(soon(gateway.generate(hurried)).await.unwrap_err(), Error::DeadlineExceeded);
}

#[tokio::test]
async fn a_tokenizer_is_fetched_once_and_another_protocol_is_refused() {
    let (gateway, first) = cluster().await;
    let twin = join(&gateway, "twin").await;
    let sent = [&first, &twin].map(|worker| worker.files_sent.load(Ordering::Relaxed));
    assert_eq!(sent, [true, false]);
    // Stored sessions hold this value, so its definition is fixed.
    let digest = blake3::hash(&crate::testing::text_files()["tokenizer.json"]).to_hex();
    assert_eq!(gateway.models()[0].tokenizer_fingerprint, digest.as_str());

    let future = ScriptedWorker::join_as(&gateway, "v9", |hello| hello.protocol_version = 9).await;
    assert!(matches!(future.link.await.unwrap(), LinkError::Version(9)));
    assert_eq!(gateway.workers().len(), 2);
}

#[tokio::test]
async fn each_model_has_its_own_workers_and_is_known_after_they_have_gone() {
    let (gateway, first) = cluster().await;
    let mut other = ScriptedWorker::join_as(&gateway, "b", |hello| hello.model = "b".into()).await;
    assert_eq!(gateway.generate(ask(|_| {})).await.unwrap_err().field(), Some("model"));
    let started = start(&gateway, &mut other, ask(|r| r.model = Some("b".into()))).await;
    other.end(started.id, &[], Ok(TokenFinish::Length)).await;
    assert_eq!(started.generation.model().name, "b");

    drop(first);
    until(|| gateway.models().len() == 1).await;
    let gone = gateway.generate(ask(|r| r.model = Some(MODEL.into()))).await;
    assert_eq!(gone.unwrap_err(), Error::NoWorker);
}
