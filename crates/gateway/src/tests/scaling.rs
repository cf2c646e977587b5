//! Models with no worker, and requests that wait for one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_proto::v1;
use futures::FutureExt;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::registry::Registry;

use super::{ask, start};
use crate::gateway::waiting_room::REQUESTS_MAX;
use crate::testing::{MODEL, ScriptedWorker, soon, tokens, until};
use crate::{Error, ErrorKind, Gateway, Prompt, Tenant, WorkerState};

const LONG: Duration = Duration::from_secs(3600);

/// A gateway of an empty cluster, which expects the scripted worker's model.
fn holding_for(timeout: Duration) -> (Gateway, Registry) {
    let mut registry = Registry::default();
    let gateway = Gateway::new(&mut registry);
    gateway.set_scale_from_zero_timeout(timeout);
    gateway.expect_models([MODEL.to_owned()]);
    assert!(!gateway.is_ready(), "it has not heard of its cluster yet");
    gateway.set_workers([]);
    gateway.set_models([]);
    (gateway, registry)
}

fn gauge(registry: &Registry, name: &str, model: &str) -> Option<usize> {
    let (mut page, series) = (String::new(), format!("{name}{{model_name={model:?}}} "));
    encode(&mut page, registry).unwrap();
    page.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

fn awaiting(registry: &Registry) -> usize {
    gauge(registry, "baton_requests_awaiting_worker", MODEL).unwrap()
}

#[tokio::test]
async fn a_request_waits_for_the_first_worker_and_for_the_successor_of_a_draining_one() {
    let (gateway, registry) = holding_for(LONG);
    assert!(gateway.is_ready());
    assert_eq!((awaiting(&registry), gateway.models_at_zero()), (0, vec![MODEL.to_owned()]));
    let mut leaving = Vec::new();
    for (name, model) in [("first", None), ("second", Some(MODEL.to_owned()))] {
        let worker = async {
            until(|| awaiting(&registry) == 2).await;
            let mut worker = ScriptedWorker::join_as(&gateway, name, |_| {}).await;
            assert_eq!(worker.accept().await.1.tokens, tokens("Hi"));
            worker
        };
        let tokenized = gateway.tokenize(model.as_deref(), Prompt::text("a"));
        let generation = gateway.generate(ask(|r| r.model = model.clone()));
        let (generation, tokenized, worker) = tokio::join!(generation, tokenized, worker);
        assert_eq!(tokenized.unwrap().tokens, tokens("a"));
        assert_eq!(generation.unwrap().model().name, MODEL);
        assert_eq!((awaiting(&registry), gateway.models_at_zero()), (0, vec![]));

        worker.update(v1::LinkUpdate { draining: true, ..Default::default() }).await;
        until(|| gateway.workers().iter().all(|it| it.state == WorkerState::Draining)).await;
        assert!(gateway.is_ready());
        leaving.push(worker);
    }
}

#[tokio::test]
async fn a_request_that_the_last_worker_refuses_as_it_leaves_waits_for_the_next() {
    let (gateway, registry) = holding_for(LONG);
    let mut last = ScriptedWorker::join_as(&gateway, "last", |_| {}).await;
    let workers = async {
        last.expect_request().await;
        drop(last);
        until(|| awaiting(&registry) == 1).await;
        let mut next = ScriptedWorker::join_as(&gateway, "next", |_| {}).await;
        next.accept().await;
        next
    };
    let (generation, _next) = tokio::join!(gateway.generate(ask(|_| {})), workers);
    assert_eq!(generation.unwrap().prompt_tokens(), tokens("Hi"));
}

#[tokio::test]
async fn a_wait_ends_at_the_timeout_or_the_deadline_and_an_unknown_model_has_none() {
    let brief = Duration::from_millis(20);
    let unknown = Error::UnknownModel { name: "typo".into(), served: vec![MODEL.into()] };
    for (timeout, deadline, model, want) in [
        (Duration::ZERO, LONG, MODEL, Error::NoWorker),
        (brief, LONG, MODEL, Error::NoWorker),
        (LONG, brief, MODEL, Error::DeadlineExceeded),
        (LONG, LONG, "typo", unknown),
    ] {
        let (gateway, registry) = holding_for(timeout);
        assert_eq!(gateway.is_ready(), !timeout.is_zero());
        let deadline = Some(Instant::now() + deadline);
        let request = ask(|r| (r.model, r.deadline) = (Some(model.into()), deadline));
        assert_eq!(soon(gateway.generate(request)).await.unwrap_err(), want);
        assert_eq!(awaiting(&registry), 0);
        let rejections = gauge(&registry, "baton_rejections_total", MODEL);
        assert_eq!(rejections, Some(usize::from(want == Error::NoWorker)));
    }
}

#[tokio::test]
async fn only_so_many_requests_and_bytes_wait_and_one_that_leaves_frees_its_place() {
    let (gateway, registry) = holding_for(LONG);
    let tenant = Tenant { max_concurrent_requests: 3, ..Tenant::default() };
    let limited = gateway.for_tenant(Arc::new(tenant));
    let full = Error::WaitingRoomFull { requests: REQUESTS_MAX, mebibytes: 256 };
    for (gateway, tokens, room, want) in [
        (&gateway, 1, REQUESTS_MAX, full.clone()),
        (&gateway, 31 << 20, 2, full),
        (&limited, 1, 3, Error::TenantLimit(3)),
    ] {
        let ask = || gateway.generate(ask(|r| r.prompt = Prompt::Tokens(vec![0; tokens]))).boxed();
        let mut waiting: Vec<_> = (0..room).map(|_| ask()).collect();
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        assert_eq!(awaiting(&registry), room);
        assert_eq!(ask().now_or_never().unwrap().unwrap_err(), want);
        waiting.pop();
        assert!(ask().now_or_never().is_none());
    }
    assert_eq!(awaiting(&registry), 0);
}

#[tokio::test]
async fn a_model_is_unavailable_until_the_cluster_forgets_it_and_its_series_then_go() {
    let mut registry = Registry::default();
    let gateway = Gateway::new(&mut registry);
    let mut worker = ScriptedWorker::join(&gateway).await;
    let workers = |model| gauge(&registry, "baton_model_workers", model);
    let refusal = |name| gateway.card(Some(name)).unwrap_err().kind();

    gateway.set_models([("lost".to_owned(), vec!["alias".to_owned()])]);
    assert_eq!([MODEL, "lost", "alias"].map(workers), [Some(1), Some(0), None]);
    assert_eq!(["lost", "alias"].map(refusal), [ErrorKind::Unavailable; 2]);
    assert_eq!(start(&gateway, &mut worker, ask(|_| {})).await.generation.model().name, MODEL);

    gateway.set_models([]);
    assert_eq!([MODEL, "lost"].map(workers), [Some(1), None]);
    assert_eq!(["lost", "alias"].map(refusal), [ErrorKind::NotFound; 2]);
}
