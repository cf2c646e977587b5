//! Turns against a scripted worker, with the store in memory.

use baton_core::Request;
use baton_sessions::stored::turn::Input;
use baton_sessions::{Begun, Settings, Store};
use baton_text::{Chat, Message};
use futures::{StreamExt, TryStreamExt};

use super::{Place, Reply, Sessions};
use crate::testing::{EOS, ScriptedWorker, soon, tokens};
use crate::{Chunk, Error, ErrorKind, GenerateRequest, Prompt};

const SESSION: &str = "s";

struct Rig {
    sessions: Sessions,
    worker: ScriptedWorker,
}

fn place(turn_id: Option<&str>) -> Place {
    Place { session_id: Some(SESSION.into()), turn_id: turn_id.map(Into::into) }
}

fn text(text: &str) -> GenerateRequest {
    GenerateRequest::new(Prompt::text(text))
}

fn chat(content: &str) -> GenerateRequest {
    GenerateRequest::new(Prompt::Chat(Chat::new(vec![Message::new("user", content)])))
}

async fn whole(reply: Reply) -> Result<Chunk, Error> {
    let append = async |mut whole: Chunk, chunk| {
        whole.append(chunk);
        Ok(whole)
    };
    soon(reply.chunks.try_fold(Chunk::default(), append)).await
}

impl Rig {
    async fn new() -> Self {
        Self::with(Settings::default()).await
    }

    async fn with(settings: Settings) -> Self {
        let (gateway, worker) = ScriptedWorker::with_gateway().await;
        let sessions = Sessions::new(gateway, Store::in_memory(settings));
        sessions.open(Some(SESSION.into())).await.unwrap();
        Self { sessions, worker }
    }

    async fn start(&mut self, id: Option<&str>, asked: GenerateRequest) -> (Reply, u64, Request) {
        let reply = async { soon(self.sessions.generate(place(id), asked)).await.unwrap() };
        let (reply, (id, sent)) = tokio::join!(reply, self.worker.accept());
        (reply, id, sent)
    }

    /// A whole turn: the prompt that the worker was sent, and what the client got.
    async fn turn(
        &mut self,
        id: Option<&str>,
        asked: GenerateRequest,
        says: &str,
    ) -> (Vec<u32>, Chunk) {
        let (reply, id, sent) = self.start(id, asked).await;
        self.worker.say_last(id, says).await;
        (sent.tokens, whole(reply).await.unwrap())
    }

    async fn replay(&self, id: &str, asked: GenerateRequest) -> Result<Chunk, Error> {
        whole(soon(self.sessions.generate(place(Some(id)), asked)).await?).await
    }

    /// The committed turns, and whether one is running.
    async fn state(&self) -> (usize, bool) {
        let session = self.sessions.get(SESSION).await.unwrap();
        (session.turns.len(), session.busy)
    }
}

#[tokio::test]
async fn a_token_history_ends_at_a_stop_string_and_keeps_a_stop_token() {
    let mut rig = Rig::new().await;
    rig.turn(None, text("a"), "b").await;
    let stopping = GenerateRequest { stop: vec!["!".into()], ..text("c") };
    assert_eq!(rig.turn(None, stopping, "d!e").await.1.parts.text(), "d");
    let (sent, _) = rig.turn(None, GenerateRequest::new(Prompt::Tokens(vec![7])), "").await;
    assert_eq!(sent, [tokens("ab"), vec![EOS], tokens("cd!"), vec![7]].concat());
}

#[tokio::test]
async fn a_chat_history_is_rendered_whole() {
    let mut rig = Rig::new().await;
    rig.turn(None, chat("Hi"), "Yo").await;
    let lines = ["user: Hi", "assistant: Yo", "user: Bye"].map(|line| [tokens(line), vec![EOS]]);
    assert_eq!(rig.turn(None, chat("Bye"), "").await.0, lines.concat().concat());
}

#[tokio::test]
async fn tokens_are_not_given_to_a_model_with_another_tokenizer() {
    let mut rig = Rig::new().await;
    rig.turn(None, text("a"), "b").await;
    let mut turn = rig.sessions.get(SESSION).await.unwrap().turns.remove(0);
    let Some(Input::Tokens(input)) = &mut turn.input else { panic!("{turn:?}") };
    input.tokenizer = "another".into();

    rig.sessions.reset(SESSION).await.unwrap();
    let key = rig.sessions.key("session_id", SESSION).unwrap();
    let Ok(Begun::New(open)) = rig.sessions.store.begin(&key, None).await else { panic!("busy") };
    open.commit(turn).await.unwrap();
    assert_eq!(rig.sessions.generate(place(None), text("c")).await.err(), Some(Error::VersionGone));
}

#[test]
fn a_message_keeps_its_further_keys() {
    let mut message = Message::new("user", "Hi");
    message.extra.insert("name".into(), "Ada".into());
    assert_eq!(super::record::restore_message(&super::record::message(&message)), Ok(message));
}

#[tokio::test]
async fn a_turn_is_committed_when_its_last_chunk_arrives_and_not_before() {
    let mut rig = Rig::new().await;
    let (mut reply, id, _) = rig.start(None, text("a")).await;
    rig.worker.say(id, "b").await;
    assert_eq!(soon(reply.chunks.next()).await.unwrap().unwrap().parts.text(), "b");
    assert_eq!(rig.state().await, (0, true));
    let rival = rig.sessions.generate(place(None), text("c")).await;
    assert_eq!(rival.err().unwrap().kind(), ErrorKind::Aborted);

    rig.worker.say_last(id, "").await;
    assert!(soon(reply.chunks.next()).await.unwrap().unwrap().finish.is_some());
    assert_eq!(rig.state().await, (1, false));
}

#[tokio::test]
async fn a_bad_request_leaves_the_session_as_it_was() {
    let mut rig = Rig::new().await;
    rig.turn(Some("one"), text("a"), "b").await;
    let long = Some("x".repeat(257));
    for (place, asked, field) in [
        (place(None), chat("Hi"), "input"),
        (place(None), GenerateRequest { max_tokens: Some(9000), ..text("c") }, "max_tokens"),
        (place(None), GenerateRequest::new(Prompt::Tokens(vec![9000])), "prompt"),
        (place(Some("one")), text("another"), "turn_id"),
        (place(long.as_deref()), text("c"), "turn_id"),
        (Place { session_id: None, ..place(Some("two")) }, text("c"), "turn_id"),
        (Place { session_id: long, turn_id: None }, text("c"), "session_id"),
    ] {
        let refusal = rig.sessions.generate(place, asked).await.err().unwrap();
        assert_eq!((refusal.kind(), refusal.field()), (ErrorKind::InvalidArgument, Some(field)));
        assert_eq!(rig.state().await, (1, false));
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_turn() {
    let mut rig = Rig::new().await;
    let (reply, id, _) = rig.start(None, text("a")).await;
    drop(reply);
    assert_eq!(rig.worker.expect_cancel().await, id);
    while soon(rig.state()).await != (0, false) {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
async fn a_reset_cancels_a_turn_whose_client_is_not_reading() {
    let mut rig = Rig::new().await;
    let (reply, id, _) = rig.start(None, text("a")).await;
    for _ in 0..3 {
        rig.worker.say(id, "b").await;
    }
    rig.sessions.reset(SESSION).await.unwrap();
    assert_eq!((rig.worker.expect_cancel().await, rig.state().await), (id, (0, false)));
    assert_eq!(whole(reply).await.unwrap_err().kind(), ErrorKind::Cancelled);
}

#[tokio::test]
async fn a_turn_id_replays_a_long_answer_without_a_worker() {
    let mut rig = Rig::new().await;
    let (_, first) = rig.turn(Some("one"), chat("Hi"), &"é".repeat(1500)).await;
    rig.turn(None, chat("More"), "").await;
    rig.worker.link.abort();
    assert_eq!(rig.replay("one", chat("Hi")).await, Ok(first));
    assert_eq!(rig.state().await, (2, false));
}

#[tokio::test]
async fn a_replay_has_the_stop_string_and_the_reasoning_tokens() {
    let mut rig = Rig::new().await;
    let asked = GenerateRequest { stop: vec!["!".into()], ..chat("Hi") };
    let (_, first) = rig.turn(Some("one"), asked.clone(), "<think>Hm</think>a!b").await;
    let finish = first.finish.as_ref().unwrap();
    assert_eq!(finish.stop, Some(crate::Stop::String("!".into())));
    assert_ne!(finish.usage.reasoning_tokens, 0);
    assert_eq!(rig.replay("one", asked).await, Ok(first));
}

#[tokio::test]
async fn a_resumed_turn_is_stored_whole_and_replayed_from_where_it_broke() {
    let mut rig = Rig::new().await;
    // The stream broke inside a character.
    let mut resumed = GenerateRequest { resume_token_ids: tokens("aé")[..2].into(), ..chat("Hi") };
    resumed.sampling.seed = Some(1);
    let (reply, id, _) = rig.start(Some("one"), resumed.clone()).await;
    rig.worker.end(id, &[tokens("é")[1], EOS], Ok(baton_core::FinishReason::Stop)).await;
    let rest = whole(reply).await.unwrap();
    assert_eq!(rest.parts.text(), "é");
    assert_eq!(rig.replay("one", resumed.clone()).await, Ok(rest));
    assert_eq!(rig.replay("one", chat("Hi")).await.unwrap().parts.text(), "aé");

    let other = GenerateRequest { resume_token_ids: tokens("b"), ..resumed };
    assert_eq!(rig.replay("one", other).await.unwrap_err().field(), Some("resume_token_ids"));
}

#[tokio::test]
async fn a_turn_that_does_not_fit_the_budget_gets_no_finish() {
    let mut rig = Rig::with(Settings { budget: 1000, ..Settings::default() }).await;
    let early = rig.sessions.generate(place(None), text(&"a".repeat(1000))).await;
    assert_eq!(early.err().unwrap().kind(), ErrorKind::ResourceExhausted);

    let (reply, id, _) = rig.start(None, text("a")).await;
    rig.worker.say_last(id, &"b".repeat(1000)).await;
    assert_eq!(whole(reply).await.unwrap_err().kind(), ErrorKind::ResourceExhausted);
    assert_eq!(rig.state().await, (0, false));
}
