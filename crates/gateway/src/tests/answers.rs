//! How a worker's tokens become text, log-probabilities and usage.

use baton_core::TokenId;
use baton_proto::v1;
use futures::{StreamExt, TryStreamExt};

use super::{Started, ask, start};
use crate::FinishReason::{self, Length, Stop};
use crate::testing::{EOS, ScriptedWorker, output, soon, tokens};
use crate::{GenerateRequest, TokenLogprobs, Usage};

/// The worker generates `generated`, where `$` is the end of sequence, in steps of every size.
async fn check(asked: GenerateRequest, generated: &str, want: (&str, usize, FinishReason)) {
    let generated: Vec<TokenId> =
        generated.bytes().map(|byte| if byte == b'$' { EOS } else { byte.into() }).collect();
    let (want_text, want_tokens, want_reason) = want;
    for step_len in 1..=generated.len() {
        let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
        let Started { mut generation, id, .. } = start(&gateway, &mut worker, asked.clone()).await;
        let (mut whole, mut steps) = (crate::Chunk::default(), generated.chunks(step_len));
        while whole.finish.is_none() {
            worker.step(vec![output(id, steps.next().expect("the answer has ended"))]).await;
            whole.append(soon(generation.try_next()).await.unwrap().unwrap());
        }
        assert!(generation.next().await.is_none());

        let finish = whole.finish.unwrap();
        assert_eq!((whole.parts.text().as_str(), finish.reason), (want_text, want_reason));
        assert_eq!(whole.tokens, generated[..want_tokens]);
        assert_eq!(finish.usage.completion_tokens as usize, want_tokens);
    }
}

#[tokio::test]
async fn a_stop_token_is_counted_but_not_shown() {
    check(ask(|_| {}), "ab$cd", ("ab", 3, Stop)).await;
    let mut comma = ask(|r| r.stop_token_ids = tokens(","));
    check(comma.clone(), "ab,cd", ("ab", 3, Stop)).await;
    comma.include_stop_str_in_output = true;
    check(comma, "ab,cd", ("ab,", 3, Stop)).await;
}

#[tokio::test]
async fn special_tokens_are_shown_only_on_request() {
    let mut asked = ask(|r| (r.ignore_eos, r.max_tokens) = (true, Some(3)));
    check(asked.clone(), "a$b", ("ab", 3, Length)).await;
    asked.skip_special_tokens = false;
    check(asked, "a$b", ("a<eos>b", 3, Length)).await;
}

#[tokio::test]
async fn text_tokens_and_usage_end_at_a_stop_string() {
    let stop = |edit: fn(&mut GenerateRequest)| GenerateRequest {
        stop: vec!["7, 8".into(), "🦀".into()],
        ..ask(edit)
    };
    check(stop(|_| {}), " 6, 7, 8, 9", (" 6, ", 8, Stop)).await;
    check(stop(|_| {}), "é🦀é", ("é", 6, Stop)).await;
    check(stop(|r| r.include_stop_str_in_output = true), "7, 8, 9", ("7, 8", 4, Stop)).await;
    // It outranks a length limit that is reached by the same token.
    check(stop(|r| r.max_tokens = Some(5)), " 7, 8", (" ", 5, Stop)).await;
    // The start of one is released when the answer ends otherwise.
    check(stop(|r| r.max_tokens = Some(3)), "7, 8", ("7, ", 3, Length)).await;
    check(stop(|_| {}), "7,$", ("7,", 3, Stop)).await;
    // It does not count within `min_tokens`.
    check(stop(|r| r.min_tokens = 4), "7, 8!7, 8", ("7, 8!", 9, Stop)).await;
}

#[tokio::test]
async fn a_stop_string_cancels_the_work_while_the_client_still_holds_the_stream() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let mut started = start(&gateway, &mut worker, ask(|r| r.stop = vec!["!".into()])).await;
    worker.say(started.id, "a!").await;
    assert!(soon(started.generation.try_next()).await.unwrap().unwrap().finish.is_some());
    assert_eq!(worker.expect_cancel().await, started.id);
}

/// Token `id` is second to `?` and before `!`.
fn scores(id: TokenId) -> v1::LinkLogprobs {
    let top = [(b'?'.into(), -1.0), (id, -2.0), (b'!'.into(), -3.0)];
    let top = top.map(|(token_id, value)| v1::LinkTokenValue { token_id, value });
    v1::LinkLogprobs { chosen: -2.0, top: top.into() }
}

/// For each position, the chosen token's text followed by the alternatives'.
fn spelled(positions: &[TokenLogprobs]) -> Vec<String> {
    let spell = |position: &TokenLogprobs| {
        let entries = [&position.chosen].into_iter().chain(&position.top);
        entries.map(|entry| str::from_utf8(&entry.bytes).unwrap()).collect()
    };
    positions.iter().map(spell).collect()
}

#[tokio::test]
async fn prompt_and_answer_each_get_the_alternatives_that_they_asked_for() {
    let rows: [(_, _, &[&str], &[&str]); 3] = [
        (Some(1), Some(3), &["b?", "c?"], &["d?d!"]),
        (Some(3), None, &["b?b!", "c?c!"], &[]),
        (None, Some(0), &[], &["d"]),
    ];
    for (prompt_logprobs, logprobs, want_prompt, want_answer) in rows {
        let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
        let prompt = crate::Prompt::text("abc");
        let asked = GenerateRequest {
            prompt,
            prompt_logprobs,
            logprobs,
            ..ask(|r| r.max_tokens = Some(1))
        };
        let Started { generation, id, sent } = start(&gateway, &mut worker, asked).await;
        assert_eq!(sent.sampling.logprobs, prompt_logprobs.max(logprobs));
        assert_eq!(sent.prompt_logprobs, prompt_logprobs.is_some());

        for token in tokens("bc") {
            let prompt_logprobs = vec![scores(token)];
            worker.step(vec![v1::LinkOutput { prompt_logprobs, ..output(id, &[]) }]).await;
        }
        let token = v1::LinkToken { id: b'd'.into(), logprobs: Some(scores(b'd'.into())) };
        worker.step(vec![v1::LinkOutput { tokens: vec![token], ..output(id, &[]) }]).await;

        let chunks: Vec<_> = soon(generation.try_collect()).await.unwrap();
        assert_eq!(chunks.len(), 1);
        assert_eq!(spelled(&chunks[0].prompt_logprobs), want_prompt);
        assert_eq!(spelled(&chunks[0].logprobs), want_answer);
    }
}

#[tokio::test]
async fn a_prompt_can_be_scored_without_generating() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let asked = ask(|r| (r.max_tokens, r.prompt_logprobs) = (Some(0), Some(0)));
    let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
    let prompt_logprobs = vec![scores(b'i'.into())];
    worker.step(vec![v1::LinkOutput { prompt_logprobs, ..output(id, &[]) }]).await;
    worker.end(id, &[], Ok(baton_core::FinishReason::Length)).await;

    let whole = soon(generation.collect_all()).await.unwrap();
    assert_eq!(spelled(&whole.prompt_logprobs), ["i"]);
    assert_eq!((whole.tokens.len(), whole.finish.unwrap().reason), (0, Length));
}

#[tokio::test]
async fn usage_and_metrics_count_what_the_worker_did() {
    let mut registry = prometheus_client::registry::Registry::default();
    let gateway = crate::Gateway::new(&mut registry);
    gateway.generate(ask(|_| {})).await.unwrap_err();
    let mut worker = ScriptedWorker::join(&gateway).await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, ask(|_| {})).await;
    let begun = Some(v1::LinkStart { cached_tokens: 1, queue_micros: 250_000 });
    worker.step(vec![v1::LinkOutput { start: begun, ..output(id, &tokens("a")) }]).await;
    worker.say_last(id, "b").await;

    let usage = soon(generation.collect_all()).await.unwrap().finish.unwrap().usage;
    assert_eq!(
        usage,
        Usage { prompt_tokens: 2, cached_tokens: 1, completion_tokens: 3, reasoning_tokens: 0 }
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).unwrap();
    for line in [
        r#"baton_workers{role="both"} 1"#,
        r#"baton_rejections_total{model_name=""} 1"#,
        r#"baton_requests_total{model="bytes",model_name="bytes",outcome="ok"} 1"#,
        r#"baton_queue_time_seconds_sum{model_name="bytes"} 0.25"#,
        r#"baton_time_to_first_token_seconds_count{model_name="bytes"} 1"#,
        r#"baton_time_between_tokens_seconds_count{model_name="bytes"} 2"#,
        // The last two tokens came in one step.
        r#"vllm:inter_token_latency_seconds_count{model_name="bytes",engine="0"} 1"#,
        r#"vllm:request_queue_time_seconds_sum{model_name="bytes",engine="0"} 0.25"#,
        r#"vllm:prefix_cache_queries_total{model_name="bytes",engine="0"} 2"#,
        r#"vllm:prefix_cache_hits_total{model_name="bytes",engine="0"} 1"#,
        r#"vllm:request_params_max_tokens_sum{model_name="bytes",engine="0"} 8190.0"#,
        r#"vllm:request_success_total{model_name="bytes",engine="0",finished_reason="stop"} 1"#,
    ] {
        assert!(text.lines().any(|got| got == line), "no {line:?} in {text}");
    }
}

#[tokio::test]
async fn a_worker_can_tell_a_client_that_left_from_a_stop_string() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let stopped = start(&gateway, &mut worker, ask(|r| r.stop = vec!["!".into()])).await;
    worker.say(stopped.id, "a!").await;
    soon(stopped.generation.collect_all()).await.unwrap();
    assert!(!worker.next_cancel_is_abandoned().await);

    drop(start(&gateway, &mut worker, ask(|_| {})).await);
    assert!(worker.next_cancel_is_abandoned().await);
}
