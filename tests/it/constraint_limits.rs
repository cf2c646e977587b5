//! Constraints that are within the limit on size, and would take gigabytes or minutes.

use std::fs;

use baton_proto::v1::GenerateRequest;
use baton_proto::v1::generate_request::Constraint;
use baton_tests::grpc::greedy;
use baton_tests::http::{CHAT, COMPLETIONS};
use baton_tests::limits::{Call, Sender, wide_schema};
use baton_tests::models::tiny;
use baton_tests::usage::cap;
use baton_tests::{Server, assert_contains, eventually};
use serde_json::{Value, json};

use crate::ask;

fn constrained(kind: &str, constraint: impl Into<Value>) -> Value {
    json!({"prompt": "a", "max_tokens": 4, "structured_outputs": {kind: constraint.into()}})
}

/// Each definition holds two copies of the one before.
fn doubling_schema() -> Value {
    let definition = |n: u32| {
        let before = json!({"$ref": format!("#/$defs/{}", n - 1), "type": "object"});
        (n.to_string(), json!({"type": "object", "properties": {"a": before, "b": before}}))
    };
    let mut definitions = Value::from_iter((1..40).map(definition));
    definitions["0"] = json!({"const": {"a": "a".repeat(100_000)}});
    json!({"$ref": "#/$defs/39", "$defs": definitions})
}

/// The processes that `server` has started and not yet waited for.
fn children(server: &Server) -> usize {
    let parent = format!("PPid:\t{}\n", server.process.id());
    let status = |entry: fs::DirEntry| fs::read_to_string(entry.path().join("status")).ok();
    let statuses = fs::read_dir("/proc").unwrap().flatten().filter_map(status);
    statuses.filter(|status| status.contains(&parent)).count()
}

#[tokio::test]
async fn costly_constraints_are_refused_and_large_ones_served_under_a_cap() {
    let server = Server::serve(tiny(), "").await;
    let solo = server.grpc.generate(greedy("a", 20)).await.unwrap().token_ids;
    // The first constraint starts threads, whose stacks count against the cap.
    server.http.call(COMPLETIONS, &constrained("regex", "a")).await;
    cap(server.process.id(), 384 << 20, 120);

    let (sender, optional) = (Sender::new(&server), "a?".repeat(100_000));
    let hidden = format!("[xy]{{3}}{}", "a*".repeat(30_000));
    let in_schema = json!({"properties": {"a": {"pattern": hidden}}});
    let tool = json!({"type": "function", "function": {"name": "f", "parameters": in_schema}});
    let completion = |kind, constraint: Value| Call::completion(constrained(kind, constraint));
    for (call, limit) in [
        (completion("regex", optional.into()), "2000000 steps"),
        (completion("regex", hidden.into()), "2000000 steps"),
        (
            Call::http(CHAT, ask("a", json!({"tools": [tool], "tool_choice": tool}))),
            "2000000 steps",
        ),
        (completion("json", doubling_schema()), "256 MiB"),
    ] {
        let (status, message) = sender.send(&call).await.unwrap_err();
        assert_eq!(status, 400);
        assert_contains(&message, limit);
    }

    let words = Vec::from_iter((0..5000).map(|n| format!("word {n}")));
    let choice = server.http.complete(&constrained("choice", words)).await;
    assert!(!choice.is_empty() && "word ".starts_with(&choice[..choice.len().min(5)]), "{choice}");
    assert!(server.http.complete(&constrained("json", wide_schema(500))).await.starts_with('{'));
    assert_eq!(server.grpc.generate(greedy("a", 20)).await.unwrap().token_ids, solo);
}

#[tokio::test]
async fn work_on_a_constraint_ends_when_its_client_leaves() {
    let server = Server::serve(tiny(), "").await;
    // Each class has the case of every character folded, and then comes to one letter.
    let slow = format!("(?i){}", r"[\p{Any}&&a]".repeat(20_000));
    let request = GenerateRequest { constraint: Some(Constraint::Regex(slow)), ..greedy("a", 1) };
    tokio::select! {
        answer = server.grpc.generate(request) => panic!("{answer:?}"),
        () = eventually("it compiles", async || (children(&server) == 1).then_some(())) => {}
    }
    eventually("the child is gone", async || (children(&server) == 0).then_some(())).await;
    let children_time = fs::read_to_string(format!("/proc/{}/stat", server.process.id())).unwrap();
    let ticks = children_time.rsplit_once(')').unwrap().1.split_whitespace().nth(13).unwrap();
    assert!(ticks.parse::<u32>().unwrap() < 900, "it ran to its limit of 1,000 ticks: {ticks}");
}
