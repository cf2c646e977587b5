//! Loading and unloading while serving.

use std::cell::Cell;

use baton_proto::v1::{self, GenerateRequest};
use baton_tests::handoff::content;
use baton_tests::models::{Variant, tiny};
use baton_tests::{Server, assert_contains};
use futures::future::join_all;
use serde_json::json;
use tonic::Code;

use super::{LOAD, ONE, TWO, UNLOAD, answer, ask, flags, folder, listed, load, unload};
use crate::admin::{SECRETS, try_post};
use crate::failover::Reader;

#[tokio::test]
async fn a_bad_call_is_refused_and_changes_nothing() {
    let flags = flags(&[("a", ONE)]);
    let (server, plain) =
        tokio::join!(Server::serve(tiny(), &flags), Server::serve(tiny(), SECRETS));
    let (want, dora) = (answer(&server, "a", 4).await, Variant::of(folder(TWO)));
    dora.edit("adapter_config.json", |config| config["use_dora"] = true.into());
    let replace = |path| json!({"lora_name": "a", "lora_path": path, "load_inplace": true});
    let new = |name| json!({"lora_name": name, "lora_path": folder(TWO)});
    for (path, body, want, message) in [
        (LOAD, new("a"), 400, "load_inplace"),
        (LOAD, new("base"), 400, "name of a model"),
        (LOAD, new("a\nb"), 400, "no control character"),
        (LOAD, json!({"lora_name": "b"}), 400, "lora_path is required"),
        (LOAD, replace(dora.as_ref().display().to_string()), 400, "use_dora"),
        (LOAD, replace(folder("qwen2")), 400, "another base model"),
        (LOAD, replace(tiny().display().to_string()), 400, "adapter_config.json"),
        (LOAD, replace("/no/such/folder".into()), 400, "neither a folder"),
        (UNLOAD, json!({"lora_name": "b"}), 404, r#"use one of ["a"]"#),
        (UNLOAD, json!({"lora_name": "base"}), 400, "not an adapter"),
        ("/pause?model=a", json!({}), 400, "is an adapter"),
        (
            "/update_weights_from_disk",
            json!({"model": "a", "model_path": tiny()}),
            400,
            "is an adapter",
        ),
    ] {
        let (status, body) = try_post(&server, path, body).await;
        assert_eq!(status, want, "{body}");
        assert_contains(body["error"]["message"].as_str().unwrap(), message);
    }
    // The same weights again are no mistake.
    let again = json!({"lora_name": "a", "lora_path": folder(ONE)});
    assert_eq!(try_post(&server, LOAD, again).await.0, 200);
    assert_eq!(listed(&server).await, json!([["base", null], ["a", "base"]]));
    assert_eq!(answer(&server, "a", 4).await, want);

    let (status, body) = try_post(&plain, LOAD, new("b")).await;
    assert_eq!(status, 409);
    assert_contains(body["message"].as_str().unwrap(), "--enable-lora");
}

#[tokio::test]
async fn under_traffic_no_request_fails_and_no_answer_mixes_two_adapters() {
    let flags = format!("{} --max-loras 2", flags(&[("one", ONE), ("two", TWO), ("live", ONE)]));
    let server = Server::serve(tiny(), &flags).await;
    let mut want = Vec::new();
    for name in ["one", "two", "base"] {
        want.push(answer(&server, name, 24).await);
    }
    let (is_over, answers) = (Cell::new(false), Cell::new(0));
    let client = async |name: &str, allowed: &[v1::GenerateResponse]| {
        while !is_over.get() {
            assert!(allowed.contains(&answer(&server, name, 24).await), "{name}");
            answers.set(answers.get() + 1);
        }
    };
    let admin = async {
        for round in 0..12 {
            let (adapter, want) = [(TWO, &want[1]), (ONE, &want[0])][round % 2];
            load(&server, "live", adapter).await;
            load(&server, "brief", adapter).await;
            assert_eq!(answer(&server, "live", 24).await, *want);
            assert_eq!(answer(&server, "brief", 24).await, *want);
            unload(&server, "brief").await;
            let gone = server.grpc.generate(ask("brief", 1)).await.unwrap_err();
            assert_eq!(gone.code(), Code::NotFound);
        }
        is_over.set(true);
    };
    let live = join_all((0..4).map(|_| client("live", &want[..2])));
    tokio::join!(admin, live, client("base", &want[2..]));
    assert!(answers.get() >= 24);
}

#[tokio::test]
async fn an_answer_outlasts_its_adapters_name_and_resumes_only_on_the_same_weights() {
    let server = Server::serve(tiny(), &flags(&[("a", ONE)])).await;
    let want = answer(&server, "a", 600).await;
    let running = Reader::open(&server, ask("a", 600)).await;
    let resume = |model| GenerateRequest {
        fingerprint: want.fingerprint.clone(),
        resume_token_ids: want.token_ids[..10].into(),
        ..ask(model, 40)
    };
    assert_eq!(server.http.status("/v2/models/a/ready").await, 200);
    unload(&server, "a").await;
    assert_eq!(server.http.status("/v2/models/a/ready").await, 400);
    assert_eq!(server.grpc.generate(resume("a")).await.unwrap().token_ids, want.token_ids[10..40]);
    load(&server, "a", TWO).await;
    assert_eq!(content(running.finish().await), want);

    let fresh = server.grpc.generate(ask("a", 8)).await.unwrap();
    assert_eq!(fresh.usage.unwrap().cached_tokens, 0);
    assert_ne!(fresh.fingerprint, want.fingerprint);
    assert_eq!(server.grpc.generate(resume("a")).await.unwrap().token_ids, want.token_ids[10..40]);

    let other = Server::serve(tiny(), &flags(&[("a", TWO)])).await;
    for model in ["a", "base"] {
        let refusal = other.grpc.generate(resume(model)).await.unwrap_err();
        assert_contains(refusal.message(), "no worker has the version");
    }
}

#[tokio::test]
async fn a_session_goes_on_with_its_adapter_and_never_on_pages_of_other_weights() {
    let flags = format!("{} --session-store memory", flags(&[("a", ONE), ("two", TWO)]));
    let server = Server::serve(tiny(), &flags).await;
    let open = v1::OpenSessionRequest { session_id: "s".into() };
    server.grpc.sessions().open_session(open).await.unwrap();
    let turn = async |model, id: &str| {
        let request =
            GenerateRequest { session_id: "s".into(), turn_id: id.into(), ..ask(model, 8) };
        server.grpc.generate(request).await.unwrap()
    };
    let first = turn("a", "1").await;
    let second = turn("", "2").await;
    assert!(second.fingerprint == first.fingerprint && second.usage.unwrap().cached_tokens > 0);

    load(&server, "a", TWO).await;
    let third = turn("", "3").await;
    assert_eq!(third.usage.unwrap().cached_tokens, 0);
    assert_eq!(third.fingerprint, answer(&server, "two", 1).await.fingerprint);
    let replayed = turn("", "2").await;
    assert_eq!((replayed.token_ids, replayed.fingerprint), (second.token_ids, first.fingerprint));
}
