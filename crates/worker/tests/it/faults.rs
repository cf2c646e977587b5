//! Gateways that misbehave or vanish, and devices that stick or fail.

use std::time::Duration;

use baton_engine::DeviceError;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{GatewayFrame, LinkOpen, gateway_frame};
use baton_sim::{Setup, expected};
use baton_worker::{ModelCard, STALL_LIMIT_DEFAULT};
use tokio_stream::StreamExt;
use tonic::Code;

use crate::harness::{Served, gated, request};

/// A worker whose steps take a while, and which would need minutes for a request of 60,000 tokens.
async fn slow_worker() -> Served {
    let mut setup = Setup::new(8192);
    setup.scheduler.max_model_len = 65_536;
    let step = || {
        std::thread::sleep(Duration::from_millis(3));
        Ok(())
    };
    Served::new(setup.engine_on(step).unwrap()).await
}

#[tokio::test]
async fn a_link_must_open_with_the_workers_protocol_version() {
    let served = Served::new(Setup::new(8).engine().unwrap()).await;
    let open = gateway_frame::Kind::Open(LinkOpen { protocol_version: 99 });
    for (first, code, part) in [
        (GatewayFrame::from(open), Code::FailedPrecondition, "protocol 99"),
        (GatewayFrame::cancel(1), Code::InvalidArgument, "open frame"),
    ] {
        let error = served.link_with(first).await.err().unwrap();
        assert!(error.code() == code && error.message().contains(part), "{error}");
    }
}

#[tokio::test]
async fn a_link_that_dies_or_breaks_the_protocol_loses_only_its_own_requests() {
    let served = slow_worker().await;
    let mut bystander = served.link().await;
    let duplicate = GatewayFrame::submit(0, request(1, 4, 1));
    for breach in [None, Some(duplicate), Some(GatewayFrame::open()), Some(Default::default())] {
        let mut link = served.link().await;
        bystander.submit(0, request(2, 4, 30));
        // More than there are slots, so some are still queued.
        (0..10).for_each(|id| link.submit(id, request(1, 4, 60_000)));
        link.verdict(9).await;
        if let Some(frame) = breach {
            link.send(frame);
            assert_eq!(link.error().await.code(), Code::InvalidArgument);
        }
        drop(link);
        let got = bystander.answer(0).await.completion;
        assert_eq!(got, expected(&request(2, 4, 30), 128));
        served.wait_until_pool_is_whole().await;
    }
}

#[tokio::test]
async fn a_gateway_that_stops_reading_holds_up_nobody_and_is_dropped() {
    let served = slow_worker().await;
    // With no transport in between, no socket buffer hides that nothing is read.
    let frames = [GatewayFrame::open(), GatewayFrame::submit(0, request(1, 4, 60_000))];
    let frames = tokio_stream::iter(frames).chain(tokio_stream::pending());
    let mut client = WorkerClient::new(served.worker.link_service());
    let mut unread = client.link(frames).await.unwrap().into_inner();
    served.wait_until(|worker| worker.steps > 0).await;

    let mut link = served.link().await;
    link.submit(0, request(2, 4, 100));
    assert_eq!(link.answer(0).await.completion, expected(&request(2, 4, 100), 128));
    drop(link);
    served.wait_until_pool_is_whole().await;
    let error = loop {
        match unread.message().await {
            Ok(frame) => assert!(frame.is_some(), "the link ended without a reason"),
            Err(error) => break error,
        }
    };
    assert_eq!(error.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn heartbeats_tell_a_stuck_step_from_a_long_one() {
    for (stall_limit, stalled) in [(STALL_LIMIT_DEFAULT, false), (Duration::from_millis(500), true)]
    {
        let (engine, gate) = gated(&Setup::new(8));
        let served = Served::with(engine, ModelCard::default(), stall_limit).await;
        let mut link = served.link().await;
        let idle = link.update().await.unwrap();
        assert!(!idle.stalled && served.worker.liveness().is_ok());

        link.submit(0, request(1, 4, 1));
        let heartbeat = loop {
            let update = link.update().await.unwrap();
            if update.busy_millis > 500 {
                break update;
            }
        };
        assert_eq!((heartbeat.stalled, served.worker.liveness().is_err()), (stalled, stalled));
        assert_eq!(served.worker.describe().problem.contains("stuck"), stalled);
        drop(gate);
        assert_eq!(link.answer(0).await.completion.tokens.len(), 1);
        assert_eq!(served.worker.liveness(), Ok(()));
    }
}

#[tokio::test]
async fn a_device_error_or_a_panic_fails_every_request_and_the_worker() {
    let faults: [fn() -> Result<(), DeviceError>; 2] =
        [|| Err(DeviceError("bus fault".into())), || panic!("bus fault")];
    for fault in faults {
        let (gate, permits) = std::sync::mpsc::channel();
        let mut setup = Setup::new(8);
        setup.scheduler.max_num_seqs = 1;
        let engine = setup.engine_on(move || permits.recv().or_else(|_| fault())).unwrap();
        let served = Served::new(engine).await;
        let mut link = served.link().await;
        (0..2).for_each(|id| link.submit(id, request(1, 4, 9)));
        link.verdict(1).await;
        (0..3).for_each(|_| gate.send(()).unwrap());
        drop(gate);

        for (id, tokens) in [(0, 3), (1, 0)] {
            let answer = link.answer(id).await;
            let failure = answer.failure.unwrap();
            assert_eq!(
                (answer.completion.tokens.len(), failure.code()),
                (tokens, Code::Unavailable)
            );
            assert!(failure.message().contains("bus fault"), "{failure}");
        }
        assert_eq!(link.error().await.code(), Code::Unavailable);
        assert!(served.worker.failed().await.contains("bus fault"));
        assert!(served.worker.liveness().unwrap_err().contains("bus fault"));
        let reopened = served.link_with(GatewayFrame::open()).await;
        assert_eq!(reopened.err().unwrap().code(), Code::Unavailable);
    }
}

#[tokio::test]
async fn stopping_fails_what_is_left_and_ends_the_links() {
    let served = slow_worker().await;
    let mut link = served.link().await;
    link.submit(0, request(1, 4, 60_000));
    link.verdict(0).await;
    served.worker.stop();
    assert!(link.answer(0).await.failure.unwrap().message().contains("stopping"));
    assert_eq!(link.error().await.code(), Code::Unavailable);
}
