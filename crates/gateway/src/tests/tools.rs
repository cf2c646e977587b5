//! Tool calls and reasoning, across moves, resumptions and the turns of a session.

use baton_sessions::{Settings, Store};
use baton_text::{Chat, Message, Part, ToolChoice, Tools};
use futures::TryStreamExt;
use serde_json::json;

use super::failover::{cluster, join, read};
use super::{Started, can_write, start};
use crate::testing::{EOS, ScriptedWorker, output, soon, tokens};
use crate::{Choices, Chunk, FinishReason, GenerateRequest, Place, Prompt, Sessions, Stop};

const ARGUMENTS: &str = r#"{"n": 7, "o": {"s": "}"}}"#;

fn script() -> Vec<u32> {
    let call = format!(r#"<tool_call>{{"name": "f", "arguments": {ARGUMENTS}}}</tool_call>"#);
    [tokens(&format!("<think>Hm é</think>So:\n{call}")), vec![EOS]].concat()
}

/// From a client that has the first `had` tokens of the script.
fn ask(had: usize) -> GenerateRequest {
    let tool = json!({"type": "function", "function": {"name": "f"}});
    let tools = Tools::new(vec![tool], ToolChoice::Auto, true).unwrap();
    let chat = Chat { tools, ..Chat::new(vec![Message::new("user", "Hi")]) };
    let mut request = GenerateRequest::new(Prompt::Chat(chat));
    (request.sampling.seed, request.resume_token_ids) = (Some(7), script()[..had].to_vec());
    request
}

/// Joining hides neither a repeated id or name nor a missing one.
#[track_caller]
fn check(mut first: Chunk, second: Chunk) -> String {
    let deltas = first.parts.calls().chain(second.parts.calls());
    let (id, name): (String, String) = deltas.map(|it| (&*it.id, &*it.name)).unzip();
    assert_eq!((id.len(), &*name), (9, "f"));
    first.append(second);
    let [Part::Reasoning(reasoning), Part::Text(text), Part::Call(call)] = &first.parts[..] else {
        panic!("{first:?}")
    };
    assert_eq!((&**reasoning, &**text, &*call.arguments), ("Hm é", "So:", ARGUMENTS));
    assert_eq!((first.tokens, first.finish.unwrap().reason), (script(), FinishReason::ToolCalls));
    id
}

#[tokio::test]
async fn a_call_survives_a_crash_after_any_token() {
    let mut ids = Vec::new();
    for cut in 1..script().len() {
        let (gateway, mut first) = cluster().await;
        let Started { mut generation, id, .. } = start(&gateway, &mut first, ask(0)).await;
        let mut second = join(&gateway, "second").await;
        first.step(vec![output(id, &script()[..cut])]).await;
        let before = soon(generation.try_next()).await.unwrap().unwrap();
        let after = read(generation);
        drop(first);
        let (id, _) = second.accept().await;
        second.step(vec![output(id, &script()[cut..])]).await;
        ids.push(check(before, after.await.unwrap().unwrap()));
    }
    assert!(ids.iter().all(|id| *id == ids[0]));
}

#[tokio::test]
async fn a_call_that_is_cut_off_does_not_finish_as_one() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for (asked, want) in [
        (GenerateRequest { max_tokens: Some(70), ..ask(0) }, FinishReason::Length),
        (GenerateRequest { stop: vec!["7".into()], ..ask(0) }, FinishReason::Stop),
    ] {
        let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
        worker.step(vec![output(id, &script())]).await;
        let answer = soon(generation.collect_all()).await.unwrap();
        assert_eq!((answer.parts.calls().count(), answer.finish.unwrap().reason), (1, want));
        assert_eq!(worker.expect_cancel().await, id);
    }
}

#[tokio::test]
async fn a_strict_tool_leaves_the_length_to_the_client_unless_a_call_is_required() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let ask = |choice, min_tokens, ignore_eos| {
        let tool = json!({"type": "function", "function": {"name": "f", "strict": true}});
        let tools = Tools::new(vec![tool], choice, false).unwrap();
        let chat = Chat { tools, ..Chat::new(vec![Message::new("user", "Hi")]) };
        GenerateRequest { min_tokens, ignore_eos, ..GenerateRequest::new(Prompt::Chat(chat)) }
    };
    let padded = tokens("<tool_call>{\"name\": \"f\", \"arguments\": {}}</tool_call>\n\n");
    for (asked, want) in [
        (ask(ToolChoice::Auto, 0, false), (0, vec![EOS], false)),
        (ask(ToolChoice::Auto, 99, false), (99, vec![EOS], true)),
        (ask(ToolChoice::Auto, 0, true), (0, vec![], true)),
        (ask(ToolChoice::Required, 0, true), (0, vec![EOS], false)),
    ] {
        let Started { generation, id, sent } = start(&gateway, &mut worker, asked).await;
        let runs_on = can_write(&sent.grammar.unwrap(), &padded);
        assert_eq!((sent.min_tokens, sent.stop_tokens, runs_on), want);
        drop(generation);
        assert_eq!(worker.expect_cancel().await, id);
    }
    let refusal = gateway.generate(ask(ToolChoice::Required, 1, false)).await;
    assert_eq!(refusal.err().unwrap().field(), Some("min_tokens"));
}

#[tokio::test]
async fn a_session_keeps_a_resumed_call_and_replays_it_from_any_token() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let sessions = Sessions::new(gateway.clone(), Store::in_memory(Settings::default()));
    sessions.open(Some("s".into())).await.unwrap();
    let turn = async |id: &str, request| {
        let place = Place { session_id: Some("s".into()), turn_id: Some(id.into()) };
        let reply = soon(sessions.generate(place, request)).await.unwrap();
        soon(Choices::from(reply).collect_all(&mut Default::default())).await.unwrap().0.remove(0)
    };
    let mut work = async |had: usize| {
        let (id, sent) = worker.accept().await;
        let end = Ok(baton_core::FinishReason::Stop);
        worker.end(id, &script()[had..], end).await;
        sent.tokens
    };
    tokio::join!(turn("1", ask(70)), work(70));
    let id = check(Chunk::default(), turn("1", ask(0)).await);

    let model = gateway.model(None, None).unwrap();
    for had in 1..script().len() {
        let answer = crate::prepare::prepare(&model, ask(had), gateway.tenant()).await;
        let start = answer.unwrap().start().clone();
        assert_eq!(check(start, turn("1", ask(had)).await), id);
    }

    let (next, sent) = tokio::join!(turn("2", ask(0)), work(0));
    let history = format!("user: Hi<eos>assistant: Hm éSo:{id}{ARGUMENTS}<eos>user: Hi<eos>");
    assert_eq!(model.decode(sent).await.unwrap(), history);
    assert_ne!(check(Chunk::default(), next), id);
}

#[tokio::test]
async fn an_answer_keeps_the_order_of_its_parts_and_says_what_stopped_it() {
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    let script = tokens(&format!("<think>Hm</think>a{call}b{call}c!?"));
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let mark = u32::from(b'!');
    for (asked, want) in [
        (GenerateRequest { stop: vec!["!?".into()], ..ask(0) }, Stop::String("!?".into())),
        (GenerateRequest { stop_token_ids: vec![mark], ..ask(0) }, Stop::Token(mark)),
    ] {
        let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
        worker.step(vec![output(id, &script)]).await;
        let answer = soon(generation.collect_all()).await.unwrap();
        let parts = answer.parts.map_calls(|call| call.index);
        let text = |text: &str| Part::Text(text.into());
        let thought = Part::Reasoning("Hm".into());
        assert_eq!(
            *parts,
            [thought, text("a"), Part::Call(0), text("b"), Part::Call(1), text("c")]
        );
        assert_eq!(answer.finish.unwrap().stop, Some(want));
        assert_eq!(worker.expect_cancel().await, id);
    }
}
