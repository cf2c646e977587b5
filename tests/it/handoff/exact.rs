//! With nothing going wrong: the same answers, and no more computed or moved than is needed.

use baton_proto::v1::generate_request::{Constraint, Input};
use baton_proto::v1::{self, GenerateRequest, Sampling};
use baton_tests::groups::{self, Device, Direct};
use baton_tests::grpc::greedy;
use baton_tests::handoff::{
    Counts, PAGE, Pools, SMALL_STEPS, answer, check_boundaries, check_lost_prefill_worker,
    computed, fresh, seeded, until_handing_off,
};
use baton_tests::models::{fixture, smol, tiny};
use baton_tests::speculation::{ACCEPTED, pinned};
use baton_tests::{Server, eventually};
use futures::future::join_all;

use super::{PAGE_BYTES, run_via, tiny_pools};

/// Checks a request's answer, and returns what the generation worker has counted for it.
async fn check([solo, gateway, generation]: [&Server; 3], request: &GenerateRequest) -> Counts {
    let before = Counts::of(generation).await;
    assert_eq!(answer(gateway, request).await, answer(solo, request).await, "{request:?}");
    before.gained(generation).await
}

#[tokio::test]
async fn answers_are_one_workers_around_every_boundary() {
    check_boundaries(Device::Cpu, &tiny(), "", "grpc").await;
}

#[tokio::test]
async fn answers_are_one_workers_without_a_prefix_cache() {
    let flags = "--no-enable-prefix-caching --kv-cache-dtype bfloat16";
    check_boundaries(Device::Cpu, &tiny(), flags, "grpc").await;
}

#[tokio::test]
async fn the_prefill_pool_may_shrink_and_grow_while_serving() {
    check_lost_prefill_worker(Device::Cpu, &tiny(), "grpc").await;
}

#[tokio::test]
async fn settings_scores_constraints_and_sessions_cross_a_hand_off() {
    let pools = tiny_pools("").await;
    let (solo, [gateway, _prefill, generation]) = tokio::join!(pools.solo(), pools.start(""));
    let servers = [&solo, &gateway, &generation];
    let sampling = Sampling {
        temperature: Some(0.8),
        top_k: Some(40),
        top_p: Some(0.9),
        seed: Some(3),
        repetition_penalty: Some(1.3),
        frequency_penalty: Some(0.9),
        presence_penalty: Some(0.7),
        logit_bias: [(70, 2.0)].into(),
        ..Sampling::default()
    };
    let longing = Sampling { logit_bias: [(9, 100.0)].into(), ..sampling.clone() };
    let schema = r#"{"type":"object","properties":{"a":{"type":"boolean"}},"required":["a"]}"#;
    let constraint = Some(Constraint::JsonSchema(schema.into()));
    for request in [
        GenerateRequest { sampling: Some(sampling), ..fresh(100, 40) },
        GenerateRequest {
            sampling: Some(longing),
            stop_token_ids: vec![9],
            min_tokens: 5,
            ..fresh(100, 40)
        },
        GenerateRequest { prompt_logprobs: Some(2), ..fresh(100, 4) },
        GenerateRequest { prompt_logprobs: Some(0), ..fresh(100, 0) },
        GenerateRequest { resume_token_ids: vec![5, 6, 7], ..seeded(fresh(94, 9)) },
        GenerateRequest { constraint, ignore_eos: false, ..seeded(fresh(100, 40)) },
    ] {
        let counts = check(servers, &request).await;
        assert!(counts.ok == 1 && counts.computed <= PAGE, "{counts:?} for {request:?}");
    }

    let session_id = "s".to_owned();
    for server in [&solo, &gateway] {
        let open = v1::OpenSessionRequest { session_id: session_id.clone() };
        server.grpc.sessions().open_session(open).await.unwrap();
    }
    // The first turn leaves 119 computed tokens, and the second has 220.
    for pages in [100 / 16, 220 / 16 - 119 / 16] {
        let turn = GenerateRequest { session_id: session_id.clone(), ..seeded(fresh(100, 20)) };
        let counts = check(servers, &turn).await;
        assert_eq!((counts.ok, counts.grpc_bytes), (1, pages * PAGE_BYTES));
    }
}

#[tokio::test]
async fn speculation_goes_on_from_a_hand_off() {
    let pools = tiny_pools("").await;
    let flags =
        r#"--speculative-config {"method":"ngram","num_speculative_tokens":4,"adaptive":false}"#;
    let (solo, [gateway, _prefill, generation]) = tokio::join!(pools.solo(), pools.start(flags));
    let steps = generation.grpc.describe_worker().await.steps;
    // Its few tokens soon repeat themselves.
    let logit_bias = [(40, 100.0), (41, 100.0)].into();
    let sampling = Some(Sampling { temperature: Some(0.0), logit_bias, ..Sampling::default() });
    let request = GenerateRequest { sampling, ..fresh(100, 200) };
    let counts = check([&solo, &gateway, &generation], &request).await;
    assert_eq!((counts.ok, counts.computed), (1, 100 % PAGE + 1));
    assert!(generation.grpc.describe_worker().await.steps - steps < 150, "no draft was accepted");
}

/// What a drafter keeps is not handed off. A draft model recomputes it, and a head does without.
#[tokio::test]
async fn model_drafters_go_on_from_a_hand_off() {
    for (method, model) in [("draft_model", tiny()), ("eagle3", fixture("llama-eagle3"))] {
        let (pools, flags) =
            (tiny_pools("").await, pinned(&serde_json::json!({"method": method, "model": model})));
        let (solo, [gateway, _prefill, generation]) =
            tokio::join!(pools.solo(), pools.start(&flags));
        let sampling =
            Some(Sampling { temperature: Some(4.0), seed: Some(1), ..Sampling::default() });
        let request = GenerateRequest { sampling, ..fresh(100, 100) };
        assert_eq!(check([&solo, &gateway, &generation], &request).await.ok, 1);
        let drafted = generation.http.metric("baton_speculative_draft_tokens_total").await;
        let accepted = generation.http.metric(ACCEPTED).await;
        assert!(accepted > 10.0, "{method}: {accepted} of {drafted}");
        assert_eq!(accepted == drafted, method == "draft_model", "{accepted} of {drafted}");
    }
}

#[tokio::test]
async fn only_what_is_missing_is_computed_or_moved() {
    let pools = tiny_pools("").await;
    let (solo, [eager, prefill, generation]) = tokio::join!(pools.solo(), pools.start(""));
    let gateway = pools.cluster.gateway(0, "--remote-prefill-min-tokens 100").await;
    until_linked(&gateway).await;
    let Some(Input::Tokens(all)) = fresh(400, 1).input else { unreachable!() };
    let prefix = |len: usize, max_tokens| {
        let input = Some(Input::Tokens(v1::Tokens { ids: all.ids[..len].to_vec() }));
        GenerateRequest { input, ..greedy("", max_tokens) }
    };
    let first = answer(&solo, &fresh(48, 1)).await;
    let sampling = Sampling {
        logit_bias: [(first.token_ids[0], 100.0)].into(),
        seed: Some(1),
        ..Sampling::default()
    };
    let stops = GenerateRequest {
        sampling: Some(sampling),
        stop_token_ids: first.token_ids,
        ..fresh(48, 9)
    };

    // Hand-offs, pages moved, and tokens computed by the generation worker and the prefill worker.
    for (gateway, request, want) in [
        (&gateway, fresh(99, 2), (0, 0, 99, 0)),
        (&gateway, fresh(100, 2), (1, 6, 5, 100)),
        (&gateway, prefix(160, 1), (1, 0, 0, 160)),
        (&eager, stops, (1, 0, 0, 48)),
        (&gateway, prefix(200, 2), (1, 12, 9, 40)),
        (&gateway, prefix(291, 2), (0, 0, 99, 0)),
        (&gateway, prefix(400, 2), (1, 7, 1, 208)),
    ] {
        let remote = computed(&prefill).await;
        let Counts { ok, grpc_bytes, computed: local, .. } =
            check([&solo, gateway, &generation], &request).await;
        prefill.wait_until_idle().await;
        assert_eq!((ok, grpc_bytes / PAGE_BYTES, local, computed(&prefill).await - remote), want);
    }
    // What the client is told was cached is what nobody computed.
    let again = GenerateRequest { cache_salt: "other".into(), ..prefix(400, 2) };
    assert_eq!(gateway.grpc.generate(again).await.unwrap().usage.unwrap().cached_tokens, 0);
}

async fn until_linked(gateway: &Server) {
    for role in ["prefill", "generation"] {
        let name = format!(r#"baton_workers{{role="{role}"}}"#);
        eventually(&name, async || (gateway.http.metric(&name).await == 1.0).then_some(())).await;
    }
}

#[tokio::test]
async fn ranks_of_groups_hand_off_to_each_other() {
    let pools = Pools::new(Device::Cpu, fixture("mixtral"), SMALL_STEPS).await;
    let rank = |(role, rank)| {
        let group = format!("--data-parallel-group {role} --data-parallel-size 2");
        let flags = format!("{group} --data-parallel-rank {rank} --enable-expert-parallel");
        Server::ready(pools.spawn(role, &flags))
    };
    let ranks = [("prefill", 0), ("prefill", 1), ("generation", 0), ("generation", 1)];
    let (solo, gateway, ranks) =
        tokio::join!(pools.solo(), pools.gateway(), join_all(ranks.map(rank)));
    until_handing_off(&gateway, &[&ranks[2], &ranks[3]]).await;

    let before = [Counts::of(&ranks[2]).await, Counts::of(&ranks[3]).await];
    let crowd: Vec<_> = (0..6).map(|at| seeded(fresh(64 + 16 * at, 20))).collect();
    let ask = |server| join_all(crowd.iter().map(move |request| answer(server, request)));
    assert_eq!(ask(&gateway).await, ask(&solo).await);
    let (a, b) = (before[0].gained(&ranks[2]).await, before[1].gained(&ranks[3]).await);
    assert_eq!((a.ok + b.ok, a.computed + b.computed), (6, 6));
    join_all(ranks.iter().map(Server::wait_until_idle)).await;
}

#[tokio::test]
async fn pages_far_beyond_grpcs_default_message_size_move_with_default_settings() {
    let cluster = baton_tests::Cluster::start().await;
    let worker = |role| cluster.worker(smol(), role);
    let prefill = worker("--role prefill").await;
    let generation = worker("--role generation").await;
    let (request, prefill_name) = (groups::request(1, 1000, 4), prefill.name());
    let alone = baton_core::Request { cache_key: baton_core::CacheKey([1; 32]), ..request.clone() };

    let (handed_off, want) = tokio::join!(
        run_via(&generation, &prefill_name, &request),
        Direct::run(&generation, &alone)
    );
    assert_eq!(handed_off, want);
    let counts = Counts::default().gained(&generation).await;
    assert_eq!((counts.ok, counts.computed), (1, 1000 + 1000 % PAGE + 1));
    assert!(counts.grpc_bytes > 23_000_000, "{counts:?}");
}
