//! The budget of reasoning, and answers that continue a message.

use baton_core::FinishReason::Stop;
use baton_sessions::{Settings, Store};
use baton_text::{Chat, Ending, Message, Thinking};
use futures::TryStreamExt;

use super::failover::{cluster, join, read};
use super::{Started, start};
use crate::testing::{EOS, ScriptedWorker, output, soon, tokens};
use crate::{Chunk, Constraint, GenerateRequest, Place, Prompt, Sessions};

/// What the model writes if it is let, and what it answers once its reasoning is closed.
const RAMBLING: &str = "<think>abcdefgh";
const CLOSED: &str = "<think>abc</think>";

fn ask(token_budget: u32) -> GenerateRequest {
    let thinking = Thinking { token_budget: Some(token_budget), ..Thinking::default() };
    let chat = Chat { thinking, ..Chat::new(vec![Message::new("user", "Hi")]) };
    let mut request = GenerateRequest::new(Prompt::Chat(chat));
    request.sampling.seed = Some(7);
    request
}

/// Takes the request up again after `closed`, and ends the answer.
async fn answer_after(worker: &mut ScriptedWorker, closed: &str) {
    let (id, sent) = worker.accept().await;
    assert_eq!(sent.output(), tokens(closed));
    worker.end(id, &[u32::from(b'!'), EOS], Ok(Stop)).await;
}

#[track_caller]
fn check(answer: Chunk) {
    assert_eq!((&*answer.parts.reasoning(), &*answer.parts.text()), ("abc", "!"));
    assert_eq!(answer.tokens, [tokens(CLOSED), tokens("!"), vec![EOS]].concat());
    assert_eq!(answer.finish.unwrap().usage.reasoning_tokens, 3);
}

#[tokio::test]
async fn the_budget_ends_at_the_same_token_after_any_crash() {
    for cut in 1..="<think>abc".len() {
        let (gateway, mut first) = cluster().await;
        let Started { mut generation, id, .. } = start(&gateway, &mut first, ask(3)).await;
        let mut second = join(&gateway, "second").await;
        first.step(vec![output(id, &tokens(&RAMBLING[..cut]))]).await;
        let mut answer = soon(generation.try_next()).await.unwrap().unwrap();
        let rest = read(generation);
        drop(first);
        let (id, _) = second.accept().await;
        second.step(vec![output(id, &tokens(&RAMBLING[cut..]))]).await;
        assert_eq!(second.expect_cancel().await, id);
        answer_after(&mut second, CLOSED).await;
        answer.append(rest.await.unwrap().unwrap());
        check(answer);
    }
}

#[tokio::test]
async fn a_stream_is_resumed_before_and_inside_the_closing_marker() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for had in "<think>abc".len()..CLOSED.len() {
        let asked = GenerateRequest { resume_token_ids: tokens(&CLOSED[..had]), ..ask(3) };
        let Started { generation, id, .. } = start(&gateway, &mut worker, asked).await;
        let (mut answer, rest) = (generation.start_of_answer().clone(), read(generation));
        worker.step(vec![output(id, &tokens("xy"))]).await;
        assert_eq!(worker.expect_cancel().await, id);
        answer_after(&mut worker, CLOSED).await;
        answer.append(rest.await.unwrap().unwrap());
        check(answer);
    }
}

#[tokio::test]
async fn a_model_that_closes_in_time_is_not_submitted_again() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let Started { generation, id, .. } = start(&gateway, &mut worker, ask(3)).await;
    worker.step(vec![output(id, &[tokens(CLOSED), tokens("!"), vec![EOS]].concat())]).await;
    check(soon(generation.collect_all()).await.unwrap());
}

#[tokio::test]
async fn a_character_is_dropped_unless_a_grammar_needs_it_whole() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for (constraint, kept, want) in
        [(None, 9, "a"), (Some(Constraint::Regex("!".into())), 10, "aé")]
    {
        let Started { generation, id, .. } =
            start(&gateway, &mut worker, GenerateRequest { constraint, ..ask(2) }).await;
        let (answer, script) = (read(generation), tokens("<think>aébc"));
        worker.step(vec![output(id, &script)]).await;
        worker.expect_cancel().await;
        let (id, sent) = worker.accept().await;
        assert_eq!(sent.output(), [&script[..kept], &tokens("</think>")].concat());
        worker.end(id, &[EOS], Ok(Stop)).await;
        assert_eq!(answer.await.unwrap().unwrap().parts.reasoning(), want);
    }
}

#[tokio::test]
async fn a_continued_message_goes_on_in_its_text_or_its_reasoning() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    for (begun, want) in [("<think>So", (" a", "b")), ("So", ("", " a</think>b"))] {
        let messages = vec![Message::new("user", "Hi"), Message::new("assistant", begun)];
        let chat = Chat { ending: Ending::ContinueFinalMessage, ..Chat::new(messages) };
        let asked = GenerateRequest::new(Prompt::Chat(chat));
        let Started { generation, id, sent } = start(&gateway, &mut worker, asked).await;
        assert!(sent.tokens.ends_with(&tokens(&format!("assistant: {begun}"))));
        let script = [tokens(" a</think>b"), vec![EOS]].concat();
        worker.end(id, &script, Ok(Stop)).await;
        let parts = soon(generation.collect_all()).await.unwrap().parts;
        assert_eq!((&*parts.reasoning(), &*parts.text()), want);
    }
}

#[tokio::test]
async fn a_session_cannot_continue_a_message() {
    let (gateway, _worker) = ScriptedWorker::with_gateway().await;
    let sessions = Sessions::new(gateway, Store::in_memory(Settings::default()));
    let place = Place { session_id: Some("s".into()), turn_id: None };
    sessions.open(place.session_id.clone()).await.unwrap();
    let messages = vec![Message::new("assistant", "So")];
    let chat = Chat { ending: Ending::ContinueFinalMessage, ..Chat::new(messages) };
    let refusal = sessions.generate(place, GenerateRequest::new(Prompt::Chat(chat))).await;
    assert_eq!(refusal.err().unwrap().field(), Some("continue_final_message"));
}
