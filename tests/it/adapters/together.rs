//! Adapters together with new weights, sleep, what trainers read, speculation and images.

use std::process::Command;

use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{GenerateRequest, Tokens};
use baton_testkit::torch;
use baton_tests::crowd::Crowd;
use baton_tests::handoff::content;
use baton_tests::models::{fixture, tiny};
use baton_tests::{Cluster, Server, assert_contains, root, run_client};
use futures::future::join_all;
use serde_json::json;

use super::{ONE, TWO, answer, ask, flags, listed, load};
use crate::admin::{KEY, SECRETS, checkpoint, post, update};
use crate::failover::Reader;

#[tokio::test]
async fn adapters_stay_through_an_update_and_then_answer_as_on_a_fresh_start() {
    let (cluster, new) = (Cluster::start().await, checkpoint(tiny(), 1));
    let (one, both) = (flags(&[("a", ONE)]), flags(&[("a", ONE), ("b", TWO)]));
    let worker = || cluster.worker(tiny(), &one);
    let (_first, _second, gateway, fresh) =
        tokio::join!(worker(), worker(), cluster.gateway(2, SECRETS), Server::serve(&new, &both));
    load(&gateway, "b", TWO).await;
    let old = answer(&gateway, "b", 600).await;
    let running = Reader::open(&gateway, ask("b", 600)).await;
    let (_, finished) = tokio::join!(update(&gateway, &new), running.finish());
    assert_eq!(content(finished), old);

    assert_eq!(listed(&gateway).await, listed(&fresh).await);
    for name in ["a", "b", "base"] {
        let got = gateway.grpc.generate(ask(name, 20)).await.unwrap();
        assert_eq!(got.usage.unwrap().cached_tokens, 0, "{name}");
        assert_ne!(got.logprobs, old.logprobs[..20], "{name}");
        assert_eq!(content(got), answer(&fresh, name, 20).await, "{name}");
    }
    let stale = GenerateRequest { fingerprint: old.fingerprint, ..ask("b", 1) };
    let refusal = gateway.grpc.generate(stale).await.unwrap_err();
    assert_contains(refusal.message(), "no worker has the version");
}

#[tokio::test]
async fn adapters_outlast_sleep_and_one_can_be_replaced_during_it() {
    let flags = format!("{} --max-loras 1", flags(&[("a", ONE), ("b", TWO), ("live", ONE)]));
    let server = Server::serve(tiny(), &format!("{flags} -tp 2")).await;
    let want = [answer(&server, "a", 1500).await, answer(&server, "b", 20).await];
    for (level, adapter, want_live) in [(1, TWO, &want[1]), (2, ONE, &want[0])] {
        // One adapter has the slot, and the other waits for it.
        let crowd = Crowd::on(&server, Some("a")).await;
        server.wait_for_load(Crowd::SIZE, 0).await;
        let running = Reader::open(&server, ask("a", 1500)).await;
        let admin = async {
            server.wait_for_load(Crowd::SIZE + 1, 1).await;
            post(&server, &format!("/sleep?level={level}&mode=keep")).await;
            drop(crowd);
            let wake = async {
                server.wait_for_metric("baton_requests_awaiting_worker", 1.0).await;
                load(&server, "live", adapter).await;
                post(&server, "/wake_up").await;
            };
            tokio::join!(answer(&server, "live", 20), wake).0
        };
        let (finished, waited, live) =
            tokio::join!(running.finish(), answer(&server, "b", 20), admin);
        assert_eq!([content(finished), waited], want, "level {level}");
        assert_eq!(live.logprobs, want_live.logprobs[..20], "level {level}");
    }
}

#[tokio::test]
async fn a_sample_of_an_adapter_is_rescored_exactly_and_has_its_own_experts() {
    let flags = flags(&[("a", "qwen3-moe"), ("router", "qwen3-moe-router")]);
    let flags = format!("{flags} --enable-return-routed-experts");
    let server = Server::serve(fixture("qwen3-moe"), &flags).await;
    let mut seen = Vec::new();
    for name in ["base", "a", "router"] {
        let request =
            GenerateRequest { routed_experts_prompt_start: Some(0), echo: true, ..ask(name, 20) };
        let sample = server.grpc.generate(request.clone()).await.unwrap();
        let again = server.grpc.generate(request.clone()).await.unwrap();
        assert!(again.usage.unwrap().cached_tokens > 0, "{name}");
        assert_eq!(again.routed_experts, sample.routed_experts, "{name}");

        let ids = [&sample.prompt_token_ids[..], &sample.token_ids].concat();
        let input = Some(Input::Tokens(Tokens { ids }));
        let rescore =
            GenerateRequest { input, max_tokens: Some(0), prompt_logprobs: Some(0), ..request };
        let scored = server.grpc.generate(rescore).await.unwrap();
        assert!(sample.logprobs.len() == 20 && scored.prompt_logprobs.ends_with(&sample.logprobs));
        assert_eq!(scored.routed_experts, sample.routed_experts, "{name}");

        let experts = sample.routed_experts.unwrap();
        let of_prompt = sample.prompt_token_ids.len() * (experts.layers * experts.top_k) as usize;
        let of_prompt = experts.ids[..of_prompt].to_vec();
        assert!(!seen.contains(&of_prompt), "{name}");
        seen.push(of_prompt);
    }
}

#[tokio::test]
async fn no_drafter_changes_an_adapters_answer() {
    let named = |method: &str, model: &str| json!({"method": method, "model": fixture(model)});
    for (model, mut config) in [
        ("llama", json!({"method": "lookahead"})),
        ("llama", named("draft_model", "llama")),
        ("llama", named("eagle3", "llama-eagle3")),
        ("deepseek-v3", json!({"method": "mtp"})),
        ("qwen3.5", json!({"method": "mtp"})),
    ] {
        config["adaptive"] = false.into();
        let flags = flags(&[("a", model)]);
        let drafting = format!("{flags} --speculative-config {config}");
        let model = fixture(model);
        let (plain, drafting) =
            tokio::join!(Server::serve(&model, &flags), Server::serve(&model, &drafting));
        let names = ["a", "base", "a"];
        let answers = |server| join_all(names.map(|name| answer(server, name, 60)));
        assert_eq!(answers(&drafting).await, answers(&plain).await, "{config}");
        let drafts = drafting.http.metric("baton_speculative_draft_tokens_total").await;
        assert!(drafts > 0.0, "{config}");
    }
}

#[tokio::test]
async fn an_adapter_answers_about_an_image_as_peft_does() {
    let names = ["smolvlm", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "gemma3", "gemma4-small"];
    let flags = flags(&[]);
    let servers = names.map(|name| Server::serve(fixture(&format!("images/{name}")), &flags));
    let servers = join_all(servers).await;
    let mut python = Command::new(torch::programs().join("python3"));
    python.arg(root().join("tests/it/adapters/images_against_peft.py")).arg(KEY);
    for (name, server) in names.iter().zip(&servers) {
        python.arg(name).arg(server.http.address.to_string());
    }
    python.env("PYTHONPATH", root().join("tools/models")).env("PYTHONDONTWRITEBYTECODE", "1");
    python.env("no_proxy", "127.0.0.1").env("OMP_NUM_THREADS", "1");
    assert_contains(&run_client(&mut python).await, "\nOK");
}
