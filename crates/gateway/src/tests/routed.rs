//! Routed experts where the gateway drops or adds tokens. Here a position's one expert is its number.

use std::ops::Range;

use baton_proto::v1;
use baton_text::{Chat, Message, Thinking};
use prometheus_client::registry::Registry;

use super::failover::read;
use super::{Started, ask, start};
use crate::testing::{ScriptedWorker, output, tokens};
use crate::{Error, Gateway, GenerateRequest, Prompt, RoutingOptions};

async fn with_routing() -> (Gateway, ScriptedWorker) {
    let gateway = Gateway::new(&mut Registry::default());
    let routing = Some(v1::LinkRouting { layers: 1, top_k: 1, experts: 256 });
    let worker = ScriptedWorker::join_as(&gateway, "only", |hello| hello.routing = routing).await;
    (gateway, worker)
}

fn routed(edit: impl FnOnce(&mut GenerateRequest)) -> GenerateRequest {
    GenerateRequest { routed_experts: Some(RoutingOptions::default()), ..ask(edit) }
}

fn step(id: u64, positions: Range<u32>, text: &str) -> Vec<v1::LinkOutput> {
    let routed_experts = positions.map(|position| position as u8).collect();
    vec![v1::LinkOutput { routed_experts, ..output(id, &tokens(text)) }]
}

#[tokio::test]
async fn those_of_tokens_after_a_stop_string_are_dropped() {
    let (gateway, mut worker) = with_routing().await;
    let asked = routed(|r| r.stop = vec!["b".into()]);
    let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
    worker.step(step(id, 0..1, "")).await;
    worker.step(step(id, 1..5, "abcd")).await;
    assert_eq!(generation.collect_all().await.unwrap().routed_experts.unwrap().ids, [0, 1, 2]);
}

#[tokio::test]
async fn an_answer_that_lacks_some_fails() {
    let (gateway, mut worker) = with_routing().await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, routed(|_| {})).await;
    worker.step(step(id, 0..1, "a")).await;
    assert!(matches!(generation.collect_all().await, Err(Error::Internal(_))));
}

#[tokio::test]
async fn each_token_that_closes_reasoning_is_routed_even_if_the_answer_ends_among_them() {
    const CLOSED: &str = "<think>a</t";
    let (gateway, mut worker) = with_routing().await;
    let thinking = Thinking { token_budget: Some(1), ..Thinking::default() };
    let chat = Chat { thinking, ..Chat::new(vec![Message::new("user", "Hi")]) };
    let asked =
        routed(|r| (r.prompt, r.max_tokens) = (Prompt::Chat(chat), Some(CLOSED.len() as u32)));
    let Started { generation, mut id, sent } = start(&gateway, &mut worker, asked).await;
    let (answer, prompt_len) = (read(generation), sent.prompt_len);
    worker.step(step(id, 0..prompt_len + 9, "<think>abc")).await;
    for known in ["<think>a<", "<think>a</"] {
        assert_eq!(worker.expect_cancel().await, id);
        let (next, sent) = worker.accept().await;
        let last = sent.tokens.len() as u32 - 1;
        assert_eq!((sent.output(), sent.routed_experts_from), (&tokens(known)[..], Some(last)));
        id = next;
        worker.step(step(id, last..last + 1, "x")).await;
    }
    let answer = answer.await.unwrap().unwrap();
    let fed = prompt_len as u8 + CLOSED.len() as u8 - 1;
    assert_eq!(answer.tokens, tokens(CLOSED));
    assert_eq!(answer.routed_experts.unwrap().ids, Vec::from_iter(0..fed));
}
