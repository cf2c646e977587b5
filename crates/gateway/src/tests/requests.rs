//! What reaches the worker, and what is refused before it does.

use baton_core::CacheKey;
use baton_text::{Chat, Message};

use super::{ask, start};
use crate::testing::{EOS, MAX_MODEL_LEN, MODEL, ScriptedWorker, TEMPERATURE, TOP_K, tokens};
use crate::{ErrorKind, GenerateRequest, Prompt};

#[tokio::test]
async fn unset_sampling_fields_take_the_models_defaults() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let plain = start(&gateway, &mut worker, ask(|_| {})).await;
    let sampling = &plain.sent.sampling;
    assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (TEMPERATURE, TOP_K, 1.0));

    let greedy = start(&gateway, &mut worker, ask(|r| r.sampling.temperature = Some(0.0))).await;
    assert_eq!((greedy.sent.sampling.temperature, greedy.sent.sampling.top_k), (0.0, TOP_K));
}

#[tokio::test]
async fn a_seed_is_drawn_and_reported_unless_the_client_gives_one() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let first = start(&gateway, &mut worker, ask(|_| {})).await;
    let second = start(&gateway, &mut worker, ask(|_| {})).await;
    assert_eq!(first.generation.seed(), first.sent.sampling.seed);
    assert_ne!(first.generation.seed(), second.generation.seed());
    assert_ne!(first.generation.request_id(), second.generation.request_id());

    let seeded = start(&gateway, &mut worker, ask(|r| r.sampling.seed = Some(u64::MAX))).await;
    assert_eq!(seeded.sent.sampling.seed, u64::MAX);
}

#[tokio::test]
async fn ignore_eos_keeps_only_the_clients_stop_tokens() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let mut asked = ask(|r| r.stop_token_ids = vec![7, 7]);
    let heeding = start(&gateway, &mut worker, asked.clone()).await;
    assert_eq!(heeding.sent.stop_tokens, [7, EOS]);

    asked.ignore_eos = true;
    assert_eq!(start(&gateway, &mut worker, asked).await.sent.stop_tokens, [7]);
}

#[tokio::test]
async fn priority_and_cache_salt_reach_the_worker() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let asked = ask(|r| (r.priority, r.cache_salt) = (-3, "pepper".into()));
    let sent = start(&gateway, &mut worker, asked).await.sent;
    assert_eq!((sent.priority, sent.cache_key), (-3, CacheKey::new("default", "pepper")));
}

#[tokio::test]
async fn short_and_long_chats_go_through_the_template() {
    let (gateway, _worker) = ScriptedWorker::with_gateway().await;
    for content in ["Hi".to_owned(), "é".repeat(10_000)] {
        let chat = Chat::new(vec![Message::new("user", &content)]);
        let got = gateway.tokenize(None, Prompt::Chat(chat)).await.unwrap().tokens;
        assert_eq!(got, [tokens(&format!("user: {content}")), vec![EOS]].concat());
        let text = gateway.detokenize(Some(MODEL), got).await.unwrap();
        assert_eq!(text, format!("user: {content}<eos>"));
    }
}

#[tokio::test]
async fn bad_input_is_refused_by_field_and_never_reaches_the_worker() {
    let too_long = "x".repeat(MAX_MODEL_LEN as usize);
    let rows: [(GenerateRequest, &str, &str); 11] = [
        (ask(|r| r.prompt = Prompt::text("")), "prompt", "is empty"),
        (ask(|r| r.prompt = Prompt::text(&too_long)), "prompt", "length is 8192"),
        (ask(|r| r.prompt = Prompt::Tokens(vec![EOS + 1])), "prompt", "token id 257"),
        (ask(|r| r.prompt = Prompt::Chat(Chat::new(Vec::new()))), "messages", "is empty"),
        (ask(|r| r.max_tokens = Some(u32::MAX)), "max_tokens", "(2 in the messages"),
        (ask(|r| r.sampling.temperature = Some(f32::NAN)), "temperature", "NaN"),
        (ask(|r| r.stop = vec![String::new()]), "stop", "is empty"),
        (ask(|r| r.stop_token_ids = vec![999]), "stop_token_ids", "token id 999"),
        (ask(|r| r.logprobs = Some(21)), "logprobs", "to 20"),
        (ask(|r| r.prompt_logprobs = Some(21)), "prompt_logprobs", "to 20"),
        (ask(|r| r.request_id = Some(too_long.clone())), "request_id", "at most 256"),
    ];
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for (asked, field, fragment) in rows {
        let error = gateway.generate(asked).await.unwrap_err();
        assert_eq!((error.kind(), error.field()), (ErrorKind::InvalidArgument, Some(field)));
        assert!(error.to_string().contains(fragment), "{error}");
    }
    let error = gateway.detokenize(None, vec![EOS + 1]).await.unwrap_err();
    assert_eq!(error.field(), Some("tokens"));

    assert_eq!(start(&gateway, &mut worker, ask(|_| {})).await.sent.tokens, tokens("Hi"));
}

#[tokio::test]
async fn an_unknown_model_or_worker_is_answered_with_the_known_ones() {
    let (gateway, _worker) = ScriptedWorker::with_gateway().await;
    let model = gateway.generate(ask(|r| r.model = Some("other".into()))).await.unwrap_err();
    let worker = gateway.describe_worker(Some("other")).await.unwrap_err();
    for (error, known) in [(model, MODEL), (worker, "scripted")] {
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains(known), "{error}");
    }
}
