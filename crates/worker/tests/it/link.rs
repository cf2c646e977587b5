//! Requests, refusals and page changes on a healthy link.

use std::collections::HashMap;
use std::time::Instant;

use baton_core::{CacheKey, FinishReason, Request, SamplingParams};
use baton_proto::v1::{self, GatewayFrame, gateway_frame};
use baton_sim::{Setup, VOCAB_SIZE, expected};
use baton_worker::{ModelCard, STALL_LIMIT_DEFAULT};
use tonic::Code;

use crate::harness::{Served, gated, request};

fn wire(id: u64, request: Request) -> v1::LinkRequest {
    match GatewayFrame::submit(id, request).kind {
        Some(gateway_frame::Kind::Submit(wire)) => wire,
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_field_of_a_request_crosses_the_wire() {
    let request = Request {
        images: Vec::new(),
        pooling: None,
        tenant: baton_core::TenantId(7),
        tokens: vec![1, 2, 3],
        prompt_len: 2,
        max_tokens: Some(9),
        min_tokens: 4,
        stop_tokens: vec![5],
        sampling: SamplingParams {
            temperature: 0.1,
            top_k: 6,
            top_p: 0.2,
            min_p: 0.3,
            repetition_penalty: 0.4,
            frequency_penalty: 0.5,
            presence_penalty: 0.6,
            seed: u64::MAX,
            logit_bias: vec![(7, 0.7)],
            suppress_tokens: vec![3, 4],
            begin_suppress_tokens: vec![5],
            logprobs: Some(0),
            logprobs_mode: baton_core::LogprobsMode::ProcessedLogits,
        },
        routed_experts_from: Some(0),
        priority: -8,
        cache_key: CacheKey::new("tenant", "salt"),
        prompt_logprobs: true,
        grammar: Some("start: /a/".into()),
        always_cached: false,
        adapter: Some(baton_core::Adapter::named(baton_core::AdapterDigest([9; 32]))),
    };
    assert_eq!(Request::try_from(wire(1, request.clone())), Ok(request));
}

#[tokio::test]
async fn a_gateway_learns_the_model_and_gets_a_large_tokenizer() {
    let card = ModelCard {
        images: None,
        routing: Some(v1::LinkRouting { layers: 1, top_k: 2, experts: 3 }),
        pooler: None,
        name: "tiny".into(),
        reloader: None,
        adapters: None,
        aliases: Vec::new(),
        stop_tokens: vec![2, 28],
        sampling_defaults: v1::LinkSamplingDefaults { top_k: Some(20), ..Default::default() },
        text_files: HashMap::from([("tokenizer.json".into(), vec![b' '; 5 << 20])]),
    };
    let engine = Setup::new(8).engine().unwrap();
    let served = Served::with(engine, card.clone(), STALL_LIMIT_DEFAULT).await;
    let want = v1::LinkHello {
        weights_update: None,
        first_fingerprint: String::new(),
        adapters: Some(v1::LinkAdapters::default()),
        images: None,
        routing: card.routing,
        pooler: None,
        cache_groups: vec![v1::CacheGroup { window: None }],
        state_pages: 0,
        max_num_batched_tokens: 64,
        max_queued_tokens: baton_core::QUEUED_TOKENS_DEFAULT,
        prefix_caching: true,
        protocol_version: 1,
        model: "tiny".into(),
        aliases: Vec::new(),
        fingerprint: "fake-model".into(),
        numerics_class: "fake-model/fake-v1".into(),
        max_model_len: 128,
        vocab_size: VOCAB_SIZE,
        max_num_seqs: 8,
        stop_token_ids: vec![2, 28],
        sampling_defaults: Some(card.sampling_defaults),
        role: v1::WorkerRole::Both.into(),
    };
    assert_eq!(served.link().await.hello, want);
    let files = served.client().get_text_files(v1::GetTextFilesRequest {}).await.unwrap();
    assert!(files.get_ref().files == card.text_files);
}

#[tokio::test]
async fn two_gateways_use_the_same_ids_and_get_their_own_answers() {
    let served = Served::new(Setup { overlap: true, ..Setup::new(16) }.engine().unwrap()).await;
    let nth = |link: u32, id: u32| Request {
        sampling: SamplingParams { logprobs: Some(0), ..Default::default() },
        prompt_logprobs: id == 3,
        ..request(link * 10 + id, 20, 60)
    };
    let mut links = [served.link().await, served.link().await];
    for (at, link) in (0..).zip(&links) {
        (0..6).for_each(|id| link.submit(id.into(), nth(at, id)));
    }
    for (at, link) in (0..).zip(&mut links) {
        for id in 0..6 {
            assert_eq!(link.answer(id.into()).await.completion, expected(&nth(at, id), 256));
        }
    }
    served.wait_until_pool_is_whole().await;
}

#[tokio::test]
async fn verdicts_do_not_wait_for_a_step_and_refusals_touch_nobody_else() {
    let mut setup = Setup::new(8);
    setup.scheduler.max_queued_tokens = 30;
    let (engine, gate) = gated(&setup);
    let served = Served::new(engine).await;
    let mut link = served.link().await;
    link.submit(0, request(1, 20, 5));
    assert!(link.verdict(0).await.accepted);

    let good = || wire(1, request(1, 4, 1));
    let nan = v1::LinkSampling { temperature: f32::NAN, ..good().sampling.unwrap() };
    let invalid = Code::InvalidArgument;
    let refused = [
        (wire(1, request(1, 0, 1)), invalid, "prompt is empty"),
        (wire(1, request(1, 200, 1)), invalid, "context of 128"),
        // Beyond gRPC's default limit on a message.
        (wire(1, request(u32::MAX, 900_000, 1)), invalid, "context of 128"),
        (wire(1, request(VOCAB_SIZE, 4, 1)), invalid, "outside the vocabulary"),
        (v1::LinkRequest { prompt_len: 5, ..good() }, invalid, "but has 4"),
        (v1::LinkRequest { sampling: Some(nan), ..good() }, invalid, "temperature"),
        (v1::LinkRequest { sampling: None, ..good() }, invalid, "sampling is missing"),
        (v1::LinkRequest { cache_key: vec![1], ..good() }, invalid, "cache_key"),
        (wire(1, request(1, 11, 1)), Code::ResourceExhausted, "queue is full"),
    ];
    for (request, code, part) in refused {
        link.send(gateway_frame::Kind::Submit(request).into());
        let failure = link.answer(1).await.failure.unwrap();
        assert!(failure.code() == code && failure.message().contains(part), "{failure}");
    }
    drop(gate);
    assert_eq!(link.answer(0).await.completion, expected(&request(1, 20, 5), 128));
}

#[tokio::test]
async fn a_cancel_lands_before_the_next_step_wherever_the_request_is() {
    // 63 steps of prefill, then decode. The second request stays in the queue.
    for (steps, cancelled) in [(2, [1, 0]), (2, [0, 1]), (70, [0, 1])] {
        let mut setup = Setup { overlap: true, ..Setup::new(512) };
        setup.scheduler.max_num_seqs = 1;
        let (engine, gate) = gated(&setup);
        let served = Served::new(engine).await;
        let mut link = served.link().await;
        (0..2).for_each(|id| link.submit(id, request(1, 4000, 100)));
        (1..steps).for_each(|_| gate.send(()).unwrap());
        served.wait_until(|worker| worker.steps == steps).await;

        // Cancels of an unknown or a cancelled request are ignored. Frames are handled in order,
        // so the verdict on a later one shows that the worker has been told.
        cancelled.iter().chain(&[0, 9]).for_each(|&id| link.send(GatewayFrame::cancel(id)));
        link.submit(2, request(1, 0, 1));
        link.verdict(2).await;
        drop(gate);
        for id in cancelled {
            assert_eq!(link.answer(id).await.completion.finish, Some(FinishReason::Cancelled));
        }
        served.wait_until_pool_is_whole().await;
        assert!(served.worker.describe().steps <= steps + 1);
    }
}

#[tokio::test]
async fn the_start_reports_cached_tokens_and_time_in_the_queue() {
    let mut setup = Setup::new(8);
    setup.scheduler.max_num_seqs = 1;
    let (engine, gate) = gated(&setup);
    let served = Served::new(engine).await;
    let mut link = served.link().await;
    let sent = Instant::now();
    (0..2).for_each(|id| link.submit(id, request(1, 40, 1)));
    link.verdict(1).await;
    let queued = Instant::now();
    link.update().await.unwrap();
    let at_least = queued.elapsed().as_micros() as u64;
    drop(gate);

    let second = link.answer(1).await;
    assert_eq!(second.completion.cached_tokens, 32);
    let at_most = sent.elapsed().as_micros() as u64;
    assert!((at_least..=at_most).contains(&second.queue_micros.unwrap()));
}

#[tokio::test]
async fn a_late_link_knows_the_same_pages_as_an_early_one() {
    let served = Served::new(Setup::new(6).engine().unwrap()).await;
    let mut early = served.link().await;
    early.submit(0, request(1, 65, 1));
    early.answer(0).await;
    let first_pages = early.pages.clone();
    assert_eq!(first_pages.len(), 4);

    let mut late = served.link().await;
    late.read_until(|late| late.pages == first_pages).await;
    early.submit(0, request(2, 65, 1));
    early.answer(0).await;
    assert_eq!((early.pages.len(), early.pages.intersection(&first_pages).count()), (5, 1));
    late.read_until(|late| late.pages == early.pages).await;
}
