//! Session records: turns come back as they were stored, and whatever becomes of one session's
//! records, each call on it ends and no other session changes.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arbitrary::{Result, Unstructured};
use baton_sessions::kv::{Entry, Kv, Memory, Txn, below};
use baton_sessions::stored::turn::Input;
use baton_sessions::stored::{self, Account, Answer, ChatInput, Draft, Head, TokenInput, Turn};
use baton_sessions::{Begun, Error, SessionKey, Settings, Store};
use prost::Message;

use crate::draw;

const WORDS: &[&str] = &["a", "/", "%2F", "..", "\0", "é", "{", "}", r#"{"name": "Ada"}"#];

pub fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(case(input))
}

async fn case(input: &mut Unstructured<'_>) -> Result<()> {
    let kv = Arc::new(Memory::default());
    let store = Store::new(kv.clone(), "/", Settings { ttl: Duration::MAX, ..Settings::default() });
    let key = SessionKey::new(draw::text(input, 2, WORDS)?, draw::text(input, 3, WORDS)?);
    let [copy, spare] = ["/", "//"].map(|end| SessionKey::new(&key.tenant, key.id.clone() + end));

    let turns = draw::list(input, 3, turn)?;
    store.open(&key).await.unwrap();
    for turn in &turns {
        add(&store, &key, turn.clone()).await.unwrap();
    }
    assert_eq!(store.get(&key).await.unwrap().turns, turns);
    let records = kv.range(below("/"), 1000).await.unwrap();
    let kept = input.int_in_range(0..=turns.len())?;
    store.fork(&key, Some(kept as u32), &copy).await.unwrap();

    let of_kind = |kind: &str| -> Vec<_> {
        records.iter().filter(|record| record.key.starts_with(kind)).collect()
    };
    for _ in 0..input.int_in_range(1..=3)? {
        let (name, value) = match input.int_in_range(0..=3)? {
            0 => odd_head(input, of_kind("/heads/")[0])?,
            1 => (input.choose(&of_kind("/accounts/"))?.key.clone(), odd_account(input)?),
            2 => ("/drafts/odd".to_owned(), odd_draft(input)?),
            _ => {
                let records = [of_kind("/heads/"), of_kind("/logs/")].concat();
                let Entry { key, mut value, .. } = (*input.choose(&records)?).clone();
                draw::damage(input, &mut value)?;
                (key, value)
            }
        };
        kv.txn(&Txn::default().put(name, value)).await.unwrap();
    }

    let read = store.get(&key).await.map(|session| session.turns);
    read.iter().flatten().cloned().for_each(restore);
    for error in [
        read.err(),
        add(&store, &key, turn(input)?).await.err(),
        store.fork(&key, None, &spare).await.err(),
        store.sweep(SystemTime::now()).await.err(),
        store.used_bytes().await.err(),
        store.reset(&key).await.err(),
        store.close(&key).await.err(),
    ] {
        // These would have the client try again for ever.
        assert!(!matches!(error, Some(Error::Busy | Error::Contended)), "{error:?}");
    }
    assert_eq!(store.get(&copy).await.unwrap().turns, turns[..kept]);
    Ok(())
}

async fn add(store: &Arc<Store>, key: &SessionKey, turn: Turn) -> Result<(), Error> {
    match store.begin(key, None).await? {
        Begun::New(open) => open.commit(turn).await,
        Begun::Committed { .. } => panic!("a turn without an id was replayed"),
    }
}

/// What a gateway does with a turn that the store has given it.
fn restore(turn: Turn) {
    let answer = turn.answer.expect("a stored turn has an answer");
    assert_eq!(baton_gateway::restore_answer(answer.clone()).1.tokens, answer.tokens);
    if let Input::Chat(chat) = turn.input.expect("a stored turn has an input") {
        for stored in &chat.messages {
            let restored = baton_gateway::restore_message(stored);
            assert!(restored.ok().is_none_or(|message| message.parts.text() == stored.content));
        }
    }
}

fn turn(input: &mut Unstructured<'_>) -> Result<Turn> {
    let text = |input: &mut Unstructured<'_>| draw::text(input, 2, WORDS);
    let ids = |input: &mut Unstructured<'_>| draw::list(input, 3, Unstructured::arbitrary);
    let message = |input: &mut Unstructured<'_>| {
        let (content, extra_json, reasoning) = (text(input)?, text(input)?, text(input)?);
        Ok(stored::Message { content, extra_json, reasoning, ..Default::default() })
    };
    let sent = match input.arbitrary()? {
        true => Input::Chat(ChatInput { messages: draw::list(input, 2, message)? }),
        false => Input::Tokens(TokenInput { ids: ids(input)?, ..Default::default() }),
    };
    // Now and then a turn spans chunks.
    let copies = if input.int_in_range(0..=15)? == 15 { 1 << 15 } else { 1 };
    let answer = Answer {
        text: text(input)?.repeat(copies),
        tokens: ids(input)?,
        finish: input.int_in_range(0..=4)?,
        seed: draw::edgy(input)?,
        ..Answer::default()
    };
    Ok(Turn { id: text(input)?, model: text(input)?, input: Some(sent), answer: Some(answer) })
}

fn odd_head(input: &mut Unstructured<'_>, record: &Entry) -> Result<(String, Vec<u8>)> {
    let (mut head, number) = (Head::decode(&record.value[..]).unwrap(), draw::edgy(input)?);
    match input.int_in_range(0..=6)? {
        0 => head.version = number as u32,
        1 => head.log = draw::text(input, 2, WORDS)?,
        2 => head.chunks = number as u32,
        3 => head.turns = number as u32,
        4 => head.bytes = number,
        5 => head.used_at_ms = number,
        _ => head.ttl_ms = number,
    }
    Ok((record.key.clone(), head.encode_to_vec()))
}

fn odd_account(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let (used, allowed, budget) = (draw::edgy(input)?, draw::edgy(input)?, draw::edgy(input)?);
    Ok(Account { version: 1, used, allowed, budget }.encode_to_vec())
}

fn odd_draft(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let (bytes, account) = (draw::edgy(input)?, draw::edgy(input)? as u32);
    let (started_at_ms, tenant) = (draw::edgy(input)?, draw::text(input, 2, WORDS)?);
    Ok(Draft { version: 1, bytes, account, started_at_ms, tenant }.encode_to_vec())
}
