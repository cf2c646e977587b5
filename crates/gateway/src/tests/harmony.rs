//! A model that writes Harmony, as gpt-oss does.

use std::collections::HashMap;
use std::sync::LazyLock;

use baton_core::TokenId;
use baton_proto::v1;
use baton_text::{Chat, Ending, Message, Parts, Thinking, Tokenizer, ToolChoice, Tools};
use futures::TryStreamExt;
use prometheus_client::registry::Registry;
use serde_json::json;

use super::failover::read;
use super::{Started, can_write, start};
use crate::testing::{FINGERPRINT, ScriptedWorker, output, soon, text_files, tokens};
use crate::{Chunk, Constraint, FinishReason, Gateway, GenerateRequest, Prompt};

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm é<|end|><|start|>assistant";
const PREAMBLE: &str = "<|channel|>commentary<|message|>So:<|end|><|start|>assistant";
const CALL: &str = r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 7}"#;
const FINAL: &str = "<|channel|>final<|message|>";

static FILES: LazyLock<HashMap<String, Vec<u8>>> = LazyLock::new(|| {
    let names = ["start", "channel", "constrain", "message", "end", "call", "return"];
    let config = json!({"additional_special_tokens": names.map(|it| format!("<|{it}|>"))});
    let mut files = text_files();
    files.remove("chat_template.jinja");
    files.insert("tokenizer_config.json".into(), config.to_string().into());
    files.insert("config.json".into(), r#"{"model_type": "gpt_oss"}"#.into());
    files
});
static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::from_files(|name| FILES.get(name).map(Vec::as_slice)).unwrap());

fn encode(text: &str) -> Vec<TokenId> {
    TOKENIZER.encode(text, false).unwrap()
}

async fn join(gateway: &Gateway, name: &'static str) -> ScriptedWorker {
    let edit = |hello: &mut v1::LinkHello| hello.vocab_size = TOKENIZER.vocab_size() as u32;
    ScriptedWorker::join_with_files(gateway, name, edit, FILES.clone()).await
}

async fn cluster() -> (Gateway, ScriptedWorker) {
    let gateway = Gateway::new(&mut Registry::default());
    gateway.set_workers([]);
    let worker = join(&gateway, "first").await;
    (gateway, worker)
}

/// Offers `f`, which takes an integer `n`, and `f.free`.
fn chat(choice: ToolChoice, is_strict: bool) -> Chat {
    let parameters = json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]});
    let f = json!({"name": "f", "parameters": parameters, "strict": is_strict});
    let tools =
        [f, json!({"name": "f.free"})].map(|it| json!({"type": "function", "function": it}));
    let tools = Tools::new(tools.into(), choice, true).unwrap();
    Chat { tools, ..Chat::new(vec![Message::new("user", "Hi")]) }
}

fn ask(chat: Chat) -> GenerateRequest {
    let mut request = GenerateRequest::new(Prompt::Chat(chat));
    request.sampling.seed = Some(7);
    request
}

#[track_caller]
fn check_call(answer: Chunk, reasoning: &str, text: &str, reasoning_tokens: u32) {
    let calls: Vec<_> = answer.parts.calls().map(|it| (&*it.name, &*it.arguments)).collect();
    assert_eq!(calls, [("f", r#"{"n": 7}"#)]);
    assert_eq!((&*answer.parts.reasoning(), &*answer.parts.text()), (reasoning, text));
    let finish = answer.finish.unwrap();
    assert_eq!((finish.reason, finish.stop), (FinishReason::ToolCalls, None));
    assert_eq!(finish.usage.reasoning_tokens, reasoning_tokens);
}

#[tokio::test]
async fn a_call_survives_a_crash_after_any_token() {
    let script = encode(&format!("{THOUGHT}{PREAMBLE}{CALL}<|call|>"));
    for cut in 1..script.len() {
        let (gateway, mut first) = cluster().await;
        let asked = ask(chat(ToolChoice::Auto, false));
        let Started { mut generation, id, sent } = start(&gateway, &mut first, asked).await;
        assert_eq!((sent.grammar, sent.stop_tokens), (None, encode("<eos><|call|><|return|>")));
        let mut second = join(&gateway, "second").await;
        first.step(vec![output(id, &script[..cut])]).await;
        let mut answer = soon(generation.try_next()).await.unwrap().unwrap();
        let rest = read(generation);
        drop(first);
        let (id, again) = second.accept().await;
        assert_eq!(again.tokens, [&sent.tokens, &script[..cut]].concat());
        second.step(vec![output(id, &script[cut..])]).await;
        answer.append(rest.await.unwrap().unwrap());
        check_call(answer, "Hm é", "So:", 5);
    }
}

#[tokio::test]
async fn a_resumed_answer_keeps_the_date_of_its_prompt() {
    let (gateway, mut worker) = cluster().await;
    let fingerprint = Some(format!("{FINGERPRINT}@86400"));
    let asked = ask(chat(ToolChoice::Auto, false));
    let asked = GenerateRequest { fingerprint, resume_token_ids: encode(THOUGHT), ..asked };
    let Started { sent, .. } = start(&gateway, &mut worker, asked).await;
    assert!(TOKENIZER.decode(&sent.tokens, false).contains("\nCurrent date: 1970-01-02\n"));
}

#[tokio::test]
async fn stop_strings_match_in_content_alone() {
    let (gateway, mut worker) = cluster().await;
    let usual = format!("{THOUGHT}{FINAL}Yes, no<|return|>");
    for (script, stops, want) in [
        (&*usual, vec!["final", "assistant", "<|", "éY", "no!"], ("Hm é", "Yes, no")),
        (&usual, vec!["s"], ("Hm é", "Ye")),
        ("<|channel|>final Yes<|return|>", vec!["s"], ("", "Ye")),
    ] {
        let stop = stops.into_iter().map(String::from).collect();
        let asked = ask(chat(ToolChoice::Auto, false));
        let asked = GenerateRequest { stop, skip_special_tokens: false, ..asked };
        let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
        worker.step(vec![output(id, &encode(script))]).await;
        let parts = soon(generation.collect_all()).await.unwrap().parts;
        assert_eq!((&*parts.reasoning(), &*parts.text()), want);
        assert_eq!(worker.expect_cancel().await, id);
    }
}

#[tokio::test]
async fn a_spent_budget_leaves_the_model_free_to_call_but_not_to_reason() {
    let (gateway, mut worker) = cluster().await;
    let thinking = Thinking { token_budget: Some(2), ..Thinking::default() };
    let asked = ask(Chat { thinking, ..chat(ToolChoice::Auto, false) });
    let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
    let answer = read(generation);
    worker.step(vec![output(id, &encode(THOUGHT))]).await;
    assert_eq!(worker.expect_cancel().await, id);
    let ((id, sent), closed) = (worker.accept().await, THOUGHT.replace(" é", ""));
    assert_eq!(sent.output(), encode(&closed));
    for (next, fits) in
        [(CALL.into(), true), (FINAL.into(), true), (format!("{THOUGHT}{FINAL}"), false)]
    {
        assert_eq!(
            can_write(sent.grammar.as_ref().unwrap(), &encode(&format!("{closed}{next}"))),
            fits
        );
    }
    worker.step(vec![output(id, &encode(&format!("{CALL}<|call|>")))]).await;
    check_call(answer.await.unwrap().unwrap(), "Hm", "", 2);
}

/// Each answer has `T` for a thought, `P` for a preamble, `C` for a call and `F` for the final header.
async fn check_grammar(asked: GenerateRequest, fitting: &[&str], unfitting: &[&str]) {
    let (gateway, mut worker) = cluster().await;
    let grammar = start(&gateway, &mut worker, asked).await.sent.grammar.unwrap();
    for answer in fitting.iter().chain(unfitting) {
        let messages = [('T', THOUGHT), ('P', PREAMBLE), ('C', CALL), ('F', FINAL)];
        let text = messages.iter().fold(answer.to_string(), |all, it| all.replace(it.0, it.1));
        assert_eq!(can_write(&grammar, &encode(&text)), fitting.contains(answer), "{answer}");
    }
    let spelled_out = tokens(&format!("{FINAL}7"));
    assert!(!can_write(&grammar, &spelled_out), "text that spells a header is not one");
}

const UNFITTING_CALL: &str = " to=functions.f<|channel|>commentary json<|message|>{}";
const FREE_CALL: &str = " to=functions.f.free<|channel|>commentary<|message|>{}";

#[tokio::test]
async fn tool_choice_and_strict_bind_the_calls() {
    let with = |choice, is_strict| ask(chat(choice, is_strict));
    let others = ["", "T", "TF7", "PC", UNFITTING_CALL];
    check_grammar(with(ToolChoice::Required, false), &["C", "TC", FREE_CALL], &others).await;
    check_grammar(with(ToolChoice::Named("f".into()), false), &["TC"], &[FREE_CALL]).await;
    let free = ["F", "TFany text", "TPC", "C", FREE_CALL];
    check_grammar(with(ToolChoice::Auto, true), &free, &["T", UNFITTING_CALL]).await;
    check_grammar(with(ToolChoice::None, false), &["TFany text"], &["C", "TPC"]).await;
}

#[tokio::test]
async fn a_schema_binds_the_final_channel_alone() {
    let constraint = Some(Constraint::JsonSchema(json!({"type": "integer"})));
    let with = |chat| GenerateRequest { constraint: constraint.clone(), ..ask(chat) };
    let plain = Chat::new(vec![Message::new("user", "Hi")]);
    let typed = "T<|channel|>final <|constrain|>json<|message|>7";
    check_grammar(with(plain.clone()), &["F7", "TF7", typed], &["7", "TFa", "PF7", "C"]).await;
    check_grammar(with(chat(ToolChoice::Auto, false)), &["TF7", "TC"], &["TFa", "PC"]).await;

    for (parts, answer) in [
        (Parts::from_fields("So".into(), String::new(), []), " on<|end|><|start|>assistantF7"),
        (Parts::from_fields(String::new(), "It is ".into(), []), "7"),
    ] {
        let mut chat = Chat { ending: Ending::ContinueFinalMessage, ..plain.clone() };
        chat.messages.push(Message { parts, ..Message::new("assistant", "") });
        check_grammar(with(chat), &[answer], &["F7"]).await;
    }
}
