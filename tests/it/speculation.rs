//! Speculation changes no answer, and gains on text that repeats.

use baton_tests::groups::{Device, Group};
use baton_tests::http::{CHAT, COMPLETIONS};
use baton_tests::models::{fixture, smol, tiny};
use baton_tests::speculation::{ACCEPTED, Letters, answer, check_same_answers, drafters, pinned};
use baton_tests::{Server, assert_contains, merged};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{ask, count};

const PASSAGE: &str = "The lighthouse stood on a narrow ridge of granite, two miles from the \
    nearest village. Its keeper climbed the stairs each evening to trim the wick, polish the lens \
    and write the weather in a book. In winter the supply boat came only once a month, and he \
    learned to bake his own bread.";

#[tokio::test]
async fn no_drafter_changes_an_answer() {
    for drafter in drafters() {
        check_same_answers(&fixture(drafter.target), &drafter.config, "--threads 1").await;
    }
}

#[tokio::test]
async fn ranks_that_speculate_at_different_times_give_one_workers_answers() {
    for drafter in drafters() {
        let config = merged(drafter.config, json!({"disable_by_batch_size": 2}));
        let mut group = Group::new(Device::Cpu, drafter.target, 2, &pinned(&config)).await;
        group.expert_parallel = drafter.target == "mixtral";
        let (ranks, plain) =
            tokio::join!(group.form(), Server::serve(fixture(drafter.target), "--threads 1"));
        let (gateway, letters) = (group.cluster.gateway(2, "").await, Letters::of(&plain).await);
        for requests in [1, 5, 2] {
            let check = async |seed: usize| {
                let body =
                    letters.request(seed, 20 + 30 * seed, json!({"max_tokens": 90 - 15 * seed}));
                assert_eq!(answer(&gateway, &body).await, answer(&plain, &body).await, "{config}");
            };
            join_all((0..requests).map(check)).await;
        }
        let accepted = join_all(ranks.iter().map(|rank| rank.http.metric(ACCEPTED))).await;
        assert!(accepted.iter().sum::<f64>() > 0.0, "{config}");
    }
}

/// The answer, and its tokens for each step after the prompt's.
async fn tokens_a_step(server: &Server, path: &str, body: &Value) -> (Value, f64) {
    let before = server.wait_until_idle().await.steps;
    let mut reply = server.http.call(path, body).await;
    let steps = server.wait_until_idle().await.steps - before;
    let tokens = reply["usage"]["completion_tokens"].as_f64().unwrap();
    (reply["choices"].take(), (tokens - 1.0) / (steps - 1) as f64)
}

#[tokio::test]
async fn quoting_and_editing_a_passage_gains_half_a_token_a_step() {
    let quote = format!("Text: {PASSAGE}\n\nThe same text again: The lighthouse");
    let edit = format!("Fix the spelling of this text: {}", PASSAGE.replace("narrow", "narow"));
    let limit = json!({"max_tokens": 48, "temperature": 0});
    let tasks =
        [(COMPLETIONS, merged(json!({"prompt": quote}), limit.clone())), (CHAT, ask(edit, limit))];
    let plain = Server::serve(smol(), "--kv-cache-tokens 1024").await;
    let want = join_all(tasks.iter().map(|(path, body)| plain.http.call(path, body))).await;
    for method in ["ngram", "lookahead"] {
        let flags = format!("--kv-cache-tokens 1024 {}", pinned(&json!({"method": method})));
        let server = Server::serve(smol(), &flags).await;
        for ((path, body), want) in tasks.iter().zip(&want) {
            let (got, gain) = tokens_a_step(&server, path, body).await;
            println!("{method} on {path}: {gain:.2} tokens a step");
            assert_eq!(got, want["choices"]);
            assert!(gain >= 1.5, "{method} gave {gain} tokens a step: {got}");
        }
    }
}

#[tokio::test]
async fn lookahead_gets_drafts_accepted_from_its_window_alone() {
    let config = json!({"method": "lookahead", "pool_from_text": false});
    let server =
        Server::serve(smol(), &format!("--kv-cache-tokens 1024 {}", pinned(&config))).await;
    let (got, gain) = tokens_a_step(&server, COMPLETIONS, &count(json!({"max_tokens": 40}))).await;
    println!("{gain:.2} tokens a step");
    assert_contains(got[0]["text"].as_str().unwrap(), " 6, 7, 8, 9, 10, 11, 12, 13,");
    assert!(gain > 1.0 && server.http.metric(ACCEPTED).await > 0.0);
}

/// The prompt shows how the answer goes on, so that every draft holds.
#[tokio::test]
async fn an_accepted_run_is_cut_at_the_end_token_and_at_max_tokens() {
    let flags = pinned(&json!({"method": "ngram", "num_speculative_tokens": 5}));
    let server = Server::serve(smol(), &format!("--kv-cache-tokens 1024 {flags}")).await;
    let turn = "<|im_start|>user\nWhich colours?<|im_end|>\n<|im_start|>assistant\n";
    let shown = format!("{turn}Red and blue<|im_end|>\n").repeat(3) + turn;
    let repeated = "one two three four five six seven eight ".repeat(3) + "one";
    let rows = [
        (shown, "Red and blue", "stop", 4),
        (repeated, " two three four five six seven", "length", 6),
    ];
    for (prompt, text, finish, tokens) in rows {
        let body = json!({"prompt": prompt, "max_tokens": 6, "temperature": 0});
        let (got, gain) = tokens_a_step(&server, COMPLETIONS, &body).await;
        assert_eq!((&got[0]["text"], &got[0]["finish_reason"]), (&json!(text), &json!(finish)));
        assert_eq!(gain, f64::from(tokens - 1), "all but the first token come from one step");
    }
}

#[tokio::test]
async fn a_drafter_that_fails_is_switched_off_and_tried_again() {
    let server =
        Server::serve(tiny(), r#"--speculative-config {"method":"ngram","prompt_lookup_min":1}"#)
            .await;
    let drafts_in = async |max_tokens: u32| {
        let body = json!({"prompt": Vec::from_iter(0..320), "max_tokens": max_tokens, "ignore_eos": true, "temperature": 100, "seed": 1});
        server.http.call(COMPLETIONS, &body).await;
        server.wait_until_idle().await;
        server.http.metric("baton_speculative_drafts_total").await
    };
    let first = drafts_in(100).await;
    assert_eq!(server.http.metric("baton_speculative_draft_length").await, 0.0);
    let second = drafts_in(900).await;
    assert!(0.0 < first && first < second && second < 60.0, "{first}, then {second}");
}

#[tokio::test]
async fn trees_too_large_to_pay_on_the_cpu_get_a_warning() {
    let server = Server::serve(tiny(), r#"--speculative-config {"method":"lookahead"}"#).await;
    assert_contains(&server.process.log(), "speculation stays off");
}

#[tokio::test]
async fn a_wrong_configuration_is_refused_at_start() {
    let mut process = Server::spawn(tiny(), r#"--speculative-config {"method":"medusa"}"#);
    assert!(!process.wait().await.success());
    assert_contains(&process.log(), "use ngram, lookahead, draft_model, eagle3 or mtp");
}
