//! A budget of reasoning and a strict call, on workers that speculate and are killed.

use baton_proto::v1::chat::{ToolChoice, ToolMode};
use baton_proto::v1::generate_request::Input;
use baton_proto::v1::{Chat, ChatMessage, FinishReason, GenerateRequest, GenerateResponse, Tool};
use baton_tests::models::{Variant, fixture};
use baton_tests::speculation::{ACCEPTED, Letters, pinned};
use baton_tests::{Cluster, Port, Server};
use serde_json::{Value, json};

use super::tap::Tap;
use super::{Reader, SMALL_POOL, content, failovers, sampled};

const BUDGET: u32 = 40;
/// The tokens that the first worker sends.
const CUT: usize = 30;

fn model() -> Variant {
    let model = Variant::of(fixture("qwen3-moe"));
    model.write(
        "chat_template.jinja",
        "{# <think> <tool_call></tool_call> #}{{ messages[0].content }}",
    );
    model
}

async fn request(plain: &Server, prompt: &str, chat: Chat) -> GenerateRequest {
    let message = ChatMessage { role: "user".into(), content: prompt.into(), ..Default::default() };
    let input = Some(Input::Chat(Chat { messages: vec![message], ..chat }));
    let mut request = GenerateRequest { input, logprobs: Some(1), ..sampled("", 150, 1.5) };
    let bias = Letters::of(plain).await.0.map(|id| (id, 100.0));
    request.sampling.as_mut().unwrap().logit_bias = bias.into();
    request
}

/// The answer of `plain`, which a cluster gives too. Also counts the drafts that were accepted.
async fn check(
    model: &Variant,
    plain: &Server,
    request: GenerateRequest,
) -> (GenerateResponse, f64) {
    let want = content(plain.grpc.generate(request.clone()).await.unwrap());
    let drafter = pinned(&json!({"method": "ngram", "prompt_lookup_min": 1}));
    let (cluster, port, flags) =
        (Cluster::start().await, Port::reserve(), format!("{SMALL_POOL} {drafter}"));
    let (tap, port) = (Tap::to(port.address()), port.address().port());
    let tapped = format!("{flags} --grpc-port {port} --advertise-host {}", tap.address);
    let worker = cluster.worker(model, &tapped).await;
    let gateway = cluster.gateway(1, "").await;
    tap.cut_after(CUT);
    let mut reader = Reader::open(&gateway, request).await;
    reader.read((CUT - 10).saturating_sub(reader.answer.token_ids.len())).await;
    let successor = cluster.worker(model, &flags).await;
    gateway.wait_for_workers(2).await;
    worker.process.signal("KILL");
    assert_eq!((&reader.finish().await, failovers(&gateway).await), (&want, 1));
    (want, successor.http.metric(ACCEPTED).await)
}

#[tokio::test]
async fn reasoning_is_closed_at_the_same_token() {
    let model = model();
    let plain = Server::serve(&model, SMALL_POOL).await;
    let chat = Chat { thinking_token_budget: Some(BUDGET), ..Chat::default() };
    let (answer, accepted) = check(&model, &plain, request(&plain, "Hi<think>", chat).await).await;
    assert_eq!(
        (answer.reasoning.len() as u32, answer.usage.unwrap().reasoning_tokens),
        (BUDGET, BUDGET)
    );
    assert!(
        answer.text.len() > 50 && answer.text.chars().all(|it| "aeo".contains(it)),
        "{answer:?}"
    );
    assert!(accepted > 0.0);
}

#[tokio::test]
async fn a_required_call_follows_reasoning_that_its_budget_has_closed() {
    let model = model();
    let plain = Server::serve(&model, SMALL_POOL).await;
    let chat = Chat {
        thinking_token_budget: Some(BUDGET),
        tool_choice: Some(ToolChoice::ToolMode(ToolMode::Required.into())),
        ..with_strict_tool()
    };
    let request = GenerateRequest { max_tokens: None, ..request(&plain, "Hi<think>", chat).await };
    let (answer, accepted) = check(&model, &plain, request).await;
    assert_eq!((answer.reasoning.len() as u32, answer.tool_calls.len()), (BUDGET, 1));
    assert!(accepted > 0.0);
}

fn with_strict_tool() -> Chat {
    let word = json!({"type": "string", "pattern": "^[aeo]{40}$"});
    let parameters = json!({"properties": {"w": word}, "required": ["w"]}).to_string();
    let tools = vec![Tool { name: "f".into(), parameters, strict: true, ..Tool::default() }];
    Chat { tools, parallel_tool_calls: Some(false), ..Chat::default() }
}

#[tokio::test]
async fn a_strict_call_is_the_same_and_fits() {
    let model = model();
    let plain = Server::serve(&model, SMALL_POOL).await;
    // Random weights never open a call, so the resumed tokens do.
    let opening = json!({"prompt": "So: <tool_call>", "add_special_tokens": false});
    let opening = plain.http.call("/tokenize", &opening).await["tokens"].take();
    let mut request = request(&plain, "Hi", with_strict_tool()).await;
    (request.resume_token_ids, request.max_tokens) =
        (serde_json::from_value(opening).unwrap(), None);
    request.ignore_eos = false;
    let (answer, accepted) = check(&model, &plain, request).await;
    assert!(accepted > 0.0);
    assert_eq!(answer.finish_reason(), FinishReason::ToolCalls);
    let arguments: Value = serde_json::from_str(&answer.tool_calls[0].arguments).unwrap();
    assert_eq!(arguments["w"].as_str().unwrap().len(), 40);
}
