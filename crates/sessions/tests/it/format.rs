//! What one release stores, every later one opens.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_sessions::kv::Op;
use baton_sessions::stored::answer::Stop;
use baton_sessions::stored::turn::Input;
use baton_sessions::stored::{
    Answer, ChatInput, Finish, Image, Logprob, Message, Position, TokenInput, ToolCall, Turn,
    Usage, Versioned,
};
use baton_sessions::{
    Begun, Error, FORMAT_VERSION, NewResponse, ResponseId, SessionKey, Settings, Store,
};
use prost::Message as _;

use crate::rig::{Rig, add, begin, key, open_with, turn, turn_ids};

on_every_store!(
    the_sample_of_format_1_opens_grows_and_closes,
    the_sample_of_format_2_opens_grows_and_closes,
    the_sample_of_format_3_opens_grows_and_closes,
    the_sample_of_format_4_opens_grows_and_closes,
    a_session_has_the_oldest_format_that_holds_it,
    a_newer_format_is_refused_and_left_as_it_is,
    a_session_that_lacks_a_chunk_says_so_and_can_be_reset,
);

// Keys and hexadecimal values as each format has them. These files never change.
const FORMAT_1: &str = include_str!("../format-1.txt");
const FORMAT_2: &str = include_str!("../format-2.txt");
const FORMAT_3: &str = include_str!("../format-3.txt");
const FORMAT_4: &str = include_str!("../format-4.txt");

fn sample_sessions() -> [(SessionKey, Vec<Turn>); 2] {
    let logprob = |token, logprob, text: &str| Logprob { token, logprob, bytes: text.into() };
    let position =
        Position { chosen: Some(logprob(7, -0.5, "!")), top: vec![logprob(8, -0.25, "?")] };
    let answer = Some(Answer {
        text: "Grüß dich!".into(),
        tokens: vec![300, 70_000, 7],
        finish: Finish::Stop.into(),
        prompt_tokens: 40,
        cached_tokens: 32,
        request_id: "request".into(),
        seed: u64::MAX,
        fingerprint: "f00d".into(),
        logprobs: vec![position.clone()],
        prompt_logprobs: vec![position],
        ..Answer::default()
    });
    let turn = |id: &str, input| Turn {
        id: id.into(),
        model: "model".into(),
        input: Some(input),
        answer: answer.clone(),
    };
    let tokens = |text: Option<&str>| {
        let (text, tokenizer) = (text.map(Into::into), "beef".into());
        Input::Tokens(TokenInput { ids: vec![1, 2], text, tokenizer })
    };
    let extra_json = r#"{"name":"Ada"}"#.into();
    let messages = vec![Message {
        role: "user".into(),
        content: "Hi".into(),
        extra_json,
        ..Message::default()
    }];
    [
        (
            SessionKey::new("default", "42"),
            vec![turn("a", tokens(Some("Hi"))), turn("", tokens(None))],
        ),
        (SessionKey::new("a/b", "é 1"), vec![turn("b", Input::Chat(ChatInput { messages }))]),
    ]
}

fn session_with_calls() -> (SessionKey, Vec<Turn>) {
    let call = ToolCall { id: "a1b2c3d4e".into(), name: "now".into(), arguments: "{}".into() };
    let asked = Message {
        role: "assistant".into(),
        reasoning: "Ask.".into(),
        tool_calls: vec![call.clone()],
        ..Message::default()
    };
    let result = Message {
        role: "tool".into(),
        content: "Noon".into(),
        tool_call_id: call.id.clone(),
        ..Message::default()
    };
    let answer = Answer {
        reasoning: "Again.".into(),
        tool_calls: vec![call],
        finish: Finish::ToolCalls.into(),
        ..Answer::default()
    };
    let input = Some(Input::Chat(ChatInput { messages: vec![asked, result] }));
    let turn = Turn { id: "a".into(), model: "model".into(), input, answer: Some(answer) };
    (SessionKey::new("default", "calls"), vec![turn])
}

fn session_with_images() -> (SessionKey, Vec<Turn>) {
    let images = vec![
        Image { content_offset: 0, file: b"sent".into(), url: None },
        Image {
            content_offset: 4,
            file: b"fetched".into(),
            url: Some("https://example.com/a".into()),
        },
    ];
    let message =
        Message { role: "user".into(), content: "and ?".into(), images, ..Message::default() };
    let input = Some(Input::Chat(ChatInput { messages: vec![message] }));
    (SessionKey::new("default", "images"), vec![Turn { input, ..turn("", 0) }])
}

fn session_with_stops() -> (SessionKey, Vec<Turn>) {
    let stopped = |stop| {
        let answer = Answer { reasoning_tokens: 5, stop: Some(stop), ..Answer::default() };
        Turn { answer: Some(answer), ..turn("", 0) }
    };
    let turns = [Stop::StopString("END".into()), Stop::StopToken(0)].map(stopped);
    (SessionKey::new("default", "stops"), turns.into())
}

async fn the_sample_of_format_1_opens_grows_and_closes(rig: Rig) {
    check_sample(rig, FORMAT_1, &sample_sessions()).await;
}

async fn the_sample_of_format_2_opens_grows_and_closes(rig: Rig) {
    check_sample(rig, FORMAT_2, &[session_with_calls()]).await;
}

/// Its responses are a chain of three, of which the first was deleted.
async fn the_sample_of_format_3_opens_grows_and_closes(rig: Rig) {
    let store = load(&rig, FORMAT_3, 4).await;
    let responses = store.responses("a/b");
    let [first, second, third, id] =
        ["1", "2", "3", "4"].map(|digit| ResponseId::parse(&digit.repeat(32)).unwrap());
    assert!(responses.body(first).await.unwrap().is_none());
    assert_eq!(&*responses.body(second).await.unwrap().unwrap(), b"body 2");
    assert_eq!(&*responses.output(third).await.unwrap().unwrap(), b"out 3\n");
    let follows = Some(&responses.chain(third).await.unwrap().unwrap());
    responses
        .put(NewResponse {
            id,
            follows,
            input: b"in 4\n",
            output: b"",
            body: b"",
            has_images: false,
        })
        .await
        .unwrap();
    let input = responses.input(id).await.unwrap().unwrap();
    assert_eq!(&*input, b"in 1\nout 1\nin 2\nout 2\nin 3\nout 3\nin 4\n");
    for id in [second, id, third] {
        assert_eq!(responses.delete(id).await, Ok(true));
    }
    grow_and_close(&rig, &store, &[session_with_stops()]).await;
}

async fn the_sample_of_format_4_opens_grows_and_closes(rig: Rig) {
    check_sample(rig, FORMAT_4, &[session_with_images()]).await;
}

async fn check_sample(rig: Rig, sample: &str, sessions: &[(SessionKey, Vec<Turn>)]) {
    grow_and_close(&rig, &load(&rig, sample, sessions.len()).await, sessions).await;
}

/// The sample's heads are in so many `accounts`.
async fn load(rig: &Rig, sample: &str, accounts: usize) -> Arc<Store> {
    for (key, hex) in sample.lines().map(|line| line.split_once(' ').unwrap_or((line, ""))) {
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        rig.put(key, (0..hex.len()).step_by(2).map(byte).collect()).await;
    }
    let store = rig.store_with(Settings { ttl: Duration::MAX, ..Settings::default() });
    // The sample has accounts, but does not say what each tenant holds in them.
    store.sweep(SystemTime::now()).await.unwrap();
    let usage = rig.entries("usage").await;
    let held = usage.iter().map(|entry| Usage::decode(&entry.value[..]).unwrap().used);
    assert_eq!((usage.len(), Ok(held.sum())), (accounts, store.used_bytes().await));
    store
}

async fn grow_and_close(rig: &Rig, store: &Arc<Store>, sessions: &[(SessionKey, Vec<Turn>)]) {
    for (key, mut turns) in sessions.iter().cloned() {
        let Begun::New(open) = store.begin(&key, None).await.unwrap() else {
            panic!("a turn without an id was replayed");
        };
        open.commit(turns[0].clone()).await.unwrap();
        turns.push(turns[0].clone());
        assert_eq!(store.get(&key).await.unwrap().turns, turns);
        store.close(&key).await.unwrap();
    }
    rig.assert_empty().await;
}

async fn a_session_has_the_oldest_format_that_holds_it(rig: Rig) {
    let store = rig.store();
    let format = async |id: &str| {
        let heads = rig.entries("heads").await;
        let head = heads.iter().find(|head| head.key.ends_with(&format!("/{id}"))).unwrap();
        Versioned::decode(&head.value[..]).unwrap().version
    };
    let answer = |answer| Turn { answer: Some(answer), ..turn("b", 10) };
    let result = Message { tool_call_id: "1".into(), ..Message::default() };
    let input = Some(Input::Chat(ChatInput { messages: vec![result] }));
    for (new, want) in [
        (answer(Answer { reasoning: "Hm".into(), ..Answer::default() }), 2),
        (answer(Answer { tool_calls: vec![ToolCall::default()], ..Answer::default() }), 2),
        (Turn { input, ..turn("b", 10) }, 2),
        (session_with_images().1.remove(0), 4),
        (answer(Answer { stop: Some(Stop::StopToken(0)), ..Answer::default() }), 1),
    ] {
        open_with(&store, "s", &["a"]).await;
        assert_eq!(format("s").await, 1);
        add(&store, "s", new).await.unwrap();
        add(&store, "s", turn("c", 10)).await.unwrap();
        store.fork(&key("s"), Some(1), &key("before")).await.unwrap();
        store.fork(&key("s"), None, &key("after")).await.unwrap();
        assert_eq!(
            [format("s").await, format("before").await, format("after").await],
            [want, 1, want]
        );
        for id in ["s", "before", "after"] {
            store.close(&key(id)).await.unwrap();
        }
    }
}

async fn a_newer_format_is_refused_and_left_as_it_is(rig: Rig) {
    let (store, s, version) = (rig.store(), &key("s"), FORMAT_VERSION + 1);
    // Its second field has a type that no record of today has there.
    let newer = [Versioned { version }.encode_to_vec(), vec![0x15, 1, 2, 3, 4]].concat();
    for key in ["heads/tenant/s", "drafts/log", "logs/log/00000000"] {
        rig.put(key, newer.clone()).await;
    }
    let all = async || {
        [rig.entries("heads").await, rig.entries("drafts").await, rig.entries("logs").await]
    };
    let before = all().await;
    open_with(&store, "t", &[]).await;
    for error in [
        store.open(s).await.err(),
        store.get(s).await.err(),
        store.fork(s, None, &key("copy")).await.err(),
        store.fork(&key("t"), None, s).await.err(),
        store.reset(s).await.err(),
        store.close(s).await.err(),
        begin(&store, "s").await.err(),
    ] {
        let key = "/sessions/heads/tenant/s".into();
        assert_eq!(error, Some(Error::NewerFormat { key, version }));
    }
    store.sweep(SystemTime::now() + Settings::default().ttl).await.unwrap();
    assert_eq!(all().await, before);
}

async fn a_session_that_lacks_a_chunk_says_so_and_can_be_reset(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a", "b"]).await;
    rig.apply(Op::Delete(rig.entries("logs").await.remove(0).key)).await;
    assert!(matches!(store.get(&key("s")).await, Err(Error::Damaged { .. })));
    store.reset(&key("s")).await.unwrap();
    add(&store, "s", turn("c", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["c"]);
}
