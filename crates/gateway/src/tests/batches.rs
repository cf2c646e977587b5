//! Requests with several answers.

use std::sync::Arc;
use std::time::Duration;

use baton_proto::link::End;
use baton_proto::v1;
use prometheus_client::registry::Registry;
use tonic::Status;

use super::ask;
use super::failover::{cluster, join};
use crate::testing::{ScriptedWorker, output, soon};
use crate::{Error, ErrorKind, Fanout, Gateway, Tenant};

fn answers(n: u32) -> Fanout {
    Fanout { n, ..Fanout::default() }
}

#[tokio::test]
async fn a_batch_that_no_queue_could_hold_is_invalid_and_one_that_meets_a_full_queue_is_not() {
    // Three answers to a prompt of two tokens, of which the worker refuses the last.
    for (limit, want) in [(5, ErrorKind::InvalidArgument), (6, ErrorKind::ResourceExhausted)] {
        let gateway = Gateway::new(&mut Registry::default());
        let mut worker =
            ScriptedWorker::join_as(&gateway, "only", |hello| hello.max_queued_tokens = limit)
                .await;
        let script = async {
            worker.accept().await;
            worker.accept().await;
            let (id, _) = worker.expect_request().await;
            worker.end(id, &[], Err(Status::resource_exhausted("the queue is full"))).await;
        };
        let (refused, ()) =
            tokio::join!(soon(gateway.generate_choices(ask(|_| {}), answers(3))), script);
        assert_eq!(refused.err().unwrap().kind(), want);
    }
}

#[tokio::test]
async fn the_answers_to_one_prompt_go_to_one_worker() {
    let (gateway, mut first) = cluster().await;
    let mut second = join(&gateway, "second").await;
    let script = async {
        let taker = tokio::select! {
            _ = first.accept() => &mut first,
            _ = second.accept() => &mut second,
        };
        for _ in 1..3 {
            taker.accept().await;
        }
    };
    let (choices, ()) =
        tokio::join!(soon(gateway.generate_choices(ask(|_| {}), answers(3))), script);
    assert_eq!(choices.unwrap().1.openings.len(), 3);
}

#[tokio::test]
async fn a_batch_that_an_update_cuts_in_two_is_aborted() {
    let (gateway, mut old) = cluster().await;
    gateway.set_max_pause_wait(Duration::from_secs(600));
    let script = async {
        old.accept().await;
        let (id, _) = old.expect_request().await;
        let end: End = Err(Status::unavailable("the worker is paused"));
        let outputs = vec![v1::LinkOutput { end: Some(end.into()), ..output(id, &[]) }];
        old.update(v1::LinkUpdate { paused: true, outputs, ..Default::default() }).await;
        ScriptedWorker::join_as(&gateway, "new", |hello| hello.fingerprint = "beef".into()).await
    };
    let (choices, _new) =
        tokio::join!(soon(gateway.generate_choices(ask(|_| {}), answers(2))), script);
    assert_eq!(choices.err(), Some(Error::Aborted));
}

#[tokio::test]
async fn more_answers_than_a_key_may_ever_have_are_invalid() {
    let (gateway, _worker) = ScriptedWorker::with_gateway().await;
    let gateway =
        gateway.for_tenant(Arc::new(Tenant { max_concurrent_requests: 2, ..Tenant::default() }));
    let error = gateway.generate_choices(ask(|_| {}), answers(3)).await.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("may have 2 under way"), "{error}");
}
