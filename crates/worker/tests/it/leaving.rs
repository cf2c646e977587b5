//! Drains, deadlines and requests that are to be alone.

use std::time::Duration;

use baton_core::FinishReason;
use baton_proto::link::Terms;
use baton_proto::v1::GatewayFrame;
use baton_sim::Setup;
use tokio::time::timeout;
use tonic::Code;

use crate::harness::{DEADLINE, Served, gated, request};

#[tokio::test]
async fn a_drain_refuses_new_requests_and_ends_when_the_others_have_moved_or_finished() {
    let (engine, gate) = gated(&Setup::new(8192));
    let served = Served::new(engine).await;
    let mut link = served.link().await;
    link.submit(0, request(1, 4, 3));
    link.submit(1, request(1, 4, 8000));
    link.verdict(1).await;

    served.worker.start_drain();
    while !link.update().await.unwrap().draining {}
    link.submit(2, request(1, 4, 1));
    assert_eq!(link.answer(2).await.failure.unwrap().code(), Code::Unavailable);
    assert!(timeout(Duration::ZERO, served.worker.drained()).await.is_err());

    link.send(GatewayFrame::cancel(1));
    drop(gate);
    timeout(DEADLINE, served.worker.drained()).await.unwrap();
    served.worker.stop();
    assert_eq!(link.answer(0).await.completion.finish, Some(FinishReason::Length));
}

#[tokio::test]
async fn a_worker_keeps_a_deadline_by_itself() {
    let mut setup = Setup::new(8192);
    setup.scheduler.max_model_len = 100_000;
    let served = Served::new(setup.engine().unwrap()).await;
    let mut link = served.link().await;
    let within = |timeout| Terms { timeout: Some(timeout), ..Terms::default() };
    link.send(GatewayFrame::submit_on(0, request(1, 4, 99_000), within(Duration::from_millis(5))));
    link.send(GatewayFrame::submit_on(1, request(1, 4, 3), within(Duration::MAX / 2000)));
    assert_eq!(link.answer(0).await.failure.unwrap().code(), Code::DeadlineExceeded);
    assert_eq!(link.answer(1).await.completion.finish, Some(FinishReason::Length));
    served.wait_until_pool_is_whole().await;
}

#[tokio::test]
async fn a_request_that_is_to_be_alone_is_refused_beside_one_of_any_gateway() {
    let (engine, _gate) = gated(&Setup::new(8));
    let served = Served::new(engine).await;
    let mut links = [served.link().await, served.link().await];
    for (link, accepted) in links.iter_mut().zip([true, false]) {
        link.send(GatewayFrame::submit_on(
            0,
            request(1, 4, 3),
            Terms { alone: true, ..Terms::default() },
        ));
        assert_eq!(link.verdict(0).await.accepted, accepted);
    }
}
