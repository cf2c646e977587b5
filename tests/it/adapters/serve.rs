//! One server with adapters from its flags.

use baton_proto::v1::{self, GenerateRequest};
use baton_tests::handoff::{content, fresh};
use baton_tests::http::{CHAT, COMPLETIONS, MESSAGES};
use baton_tests::models::{Variant, fixture, tiny};
use baton_tests::{Server, assert_contains, eventually, merged};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{ONE, PROMPT, TWO, answer, ask, flags, folder, listed};
use crate::failover::Reader;

#[tokio::test]
async fn every_front_gives_the_adapter_that_a_request_names() {
    let server = Server::serve(tiny(), &flags(&[("one", ONE), ("org/two", TWO)])).await;
    let want = json!([["base", null], ["one", "base"], ["org/two", "base"]]);
    assert_eq!(listed(&server).await, want);
    assert_eq!(server.http.status("/v1/models/org/two").await, 200);
    let models = server.grpc.inference().list_models(v1::ListModelsRequest {}).await;
    let models = models.unwrap().into_inner().models;

    let messages = json!([{"role": "user", "content": PROMPT}]);
    let mut seen = Vec::new();
    for model in models {
        let name = &model.name;
        let call = async |path, more| {
            let body = merged(json!({"model": name, "temperature": 0}), more);
            let reply = server.http.call(path, &body).await;
            assert_eq!(reply["model"], *name, "{path}");
            reply
        };
        let chat = call(CHAT, json!({"messages": messages, "max_tokens": 12})).await;
        let text = &chat["choices"][0]["message"]["content"];
        assert_eq!(chat["system_fingerprint"], model.fingerprint);
        let reply = call(MESSAGES, json!({"messages": messages, "max_tokens": 12})).await;
        assert_eq!(reply["content"][0]["text"], *text);
        let reply =
            call("/v1/responses", json!({"input": messages, "max_output_tokens": 12})).await;
        assert_eq!(reply["output"][0]["content"][0]["text"], *text);

        let reply = call(COMPLETIONS, json!({"prompt": PROMPT, "max_tokens": 12, "n": 2})).await;
        let text = &reply["choices"][1]["text"];
        let request = baton_tests::grpc::greedy(PROMPT, 12);
        let request = GenerateRequest { model: name.clone(), ignore_eos: false, ..request };
        assert_eq!(server.grpc.generate(request).await.unwrap().text, *text);
        let path = format!("/v2/models/{}/infer", name.replace('/', "%2F"));
        let input =
            json!({"name": "text_input", "datatype": "BYTES", "shape": [1], "data": [PROMPT]});
        let body = json!({"inputs": [input], "parameters": {"max_tokens": 12, "temperature": 0}});
        let output = server.http.call(&path, &body).await["outputs"][0]["data"][0].take();
        assert_eq!(output, format!("{PROMPT}{}", text.as_str().unwrap()));
        assert!(!seen.contains(text), "{name}");
        seen.push(text.clone());
    }
    assert_eq!(answer(&server, "", 4).await, answer(&server, "base", 4).await);
    let unknown = server.grpc.generate(ask("three", 1)).await.unwrap_err();
    assert_contains(unknown.message(), r#"["base", "one", "org/two"]"#);
}

#[tokio::test]
async fn an_adapter_scores_as_peft_does_in_shards_and_in_a_group() {
    for (name, more) in [
        ("qwen3.5-moe", "--tensor-parallel-size 2"),
        ("qwen3-moe", "--data-parallel-size 2"),
        ("awq", "--max-loras 1"),
    ] {
        let server =
            Server::serve(fixture(name), &format!("{} {more}", flags(&[("a", name)]))).await;
        let reference = std::fs::read(fixture(&format!("reference/adapters/{name}.json")));
        let reference: Value = serde_json::from_slice(&reference.unwrap()).unwrap();
        let case = &reference["cases"][1];
        let body = json!({"model": "a", "prompt": case["tokens"], "max_tokens": 0, "echo": true, "logprobs": 0});
        let reply = server.http.call(COMPLETIONS, &body).await;
        let got = &reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
        let want = case["logprobs"].as_array().unwrap();
        assert_eq!(got.len(), want.len());
        for (got, want) in got.iter().zip(want) {
            assert!((got.as_f64().unwrap() - want.as_f64().unwrap()).abs() < 1e-3, "{name}");
        }
    }
}

#[tokio::test]
async fn adapters_take_turns_in_one_slot_and_the_base_is_as_without_them() {
    let flags = flags(&[("one", ONE), ("t\"wo", TWO)]);
    let (plain, roomy, tight) = tokio::join!(
        Server::serve(tiny(), "--served-model-name base"),
        Server::serve(tiny(), &flags),
        async { Server::serve(tiny(), &format!("{flags} --max-loras 1")).await },
    );
    let names = ["base", "one", "t\"wo"];
    let mut want = vec![answer(&plain, "base", 30).await];
    for name in &names[1..] {
        want.push(answer(&roomy, name, 30).await);
    }
    for server in [&roomy, &tight] {
        let got = join_all((0..12).map(|at| answer(server, names[at % 3], 30))).await;
        assert!(got.chunks(3).all(|three| three == want));
        assert_eq!(server.http.metric("baton_adapters").await, 2.0);
    }
    assert_eq!(roomy.http.metric("baton_adapter_swaps_total").await, 2.0);
    assert!(!plain.http.metrics().await.contains("lora"));

    let running = Reader::open(&tight, ask("one", 8000)).await;
    let labels = r#"max_lora="1",running_lora_adapters="one",waiting_lora_adapters="t\"wo""#;
    let has_both = async || tight.http.metrics().await.contains(labels).then_some(());
    tokio::select! {
        () = eventually("the metric has both", has_both) => {}
        _ = running.finish() => panic!("{}", tight.http.metrics().await),
        _ = answer(&tight, "t\"wo", 1) => panic!("it has not waited for the slot"),
    }
}

#[tokio::test]
async fn an_adapter_that_overflows_harms_no_other_request() {
    for model in ["llama", "qwen3.5-moe", "deepseek-v32", "gpt-oss", "nemotron-h"] {
        let diverged = Variant::of(folder(model));
        diverged.edit("adapter_config.json", |config| config["lora_alpha"] = 1e38.into());
        let module = format!("--lora-modules diverged={}", diverged.as_ref().display());
        // So few pages that each is used again.
        let flags = format!("{} {module} --kv-cache-tokens 1024", flags(&[("a", model)]));
        let server = Server::serve(fixture(model), &flags).await;
        let healthy = |round: u32| {
            join_all(["base", "a"].map(|name| {
                let request = GenerateRequest { cache_salt: round.to_string(), ..ask(name, 12) };
                async { content(server.grpc.generate(request).await.unwrap()) }
            }))
        };
        let want = healthy(0).await;
        for round in 1..9 {
            let (_, got) = tokio::join!(answer(&server, "diverged", 30), healthy(round));
            assert_eq!(got, want, "{model}");
        }
    }
}

#[tokio::test]
async fn the_disk_keeps_pages_by_an_adapters_weights_and_not_by_its_name() {
    let disk = tempfile::tempdir().unwrap();
    let tiers = format!("--kv-cache-tokens 512 --kv-offloading-dir {}", disk.path().display());
    let killed = Server::serve(tiny(), &format!("{} {tiers}", flags(&[("a", ONE)]))).await;
    let want = answer(&killed, "a", 8).await;
    // These push its pages out of the pool.
    for _ in 0..4 {
        killed.grpc.generate(fresh(400, 1)).await.unwrap();
        killed.wait_until_idle().await;
    }
    drop(killed);

    let swapped = flags(&[("a", TWO), ("b", ONE)]);
    let server = Server::serve(tiny(), &format!("{swapped} {tiers}")).await;
    for (name, is_same) in [("base", false), ("a", false), ("b", true)] {
        let got = server.grpc.generate(ask(name, 8)).await.unwrap();
        let is_cached = got.usage.unwrap().cached_tokens > 0;
        assert_eq!((is_cached, got.logprobs == want.logprobs), (is_same, is_same), "{name}");
    }
}

#[tokio::test]
async fn what_cannot_be_served_stops_the_start() {
    let groups = "--data-parallel-size 2 --enable-expert-parallel";
    for (model, adapter, more, advice) in [
        ("llama", "qwen2", "", "the adapter is for another base model (\"qwen2\")"),
        ("llama", "llama-patterns", "", "has the rank 256, but --max-lora-rank is 16"),
        ("qwen3-moe", "qwen3-moe", groups, "under --enable-expert-parallel"),
        ("pooling/roberta", ONE, "", "--enable-lora is not for a model that gives embeddings"),
    ] {
        let flags = format!("--enable-lora --lora-modules a={} {more}", folder(adapter));
        let mut process = Server::spawn(fixture(model), &format!("--port 0 --grpc-port 0 {flags}"));
        assert!(!process.wait().await.success());
        assert_contains(&process.log(), advice);
    }
}
