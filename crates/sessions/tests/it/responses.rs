//! Stored responses, and what their parents' ends do to them.

use std::time::{Duration, SystemTime};

use baton_sessions::kv::Op;
use baton_sessions::{Chain, Error, NewResponse, ResponseId, Settings, Store};
use futures::future::try_join_all;

use crate::rig::{MIB, Point, Rig, key};

on_every_store!(
    children_share_their_parent_and_outlive_it,
    a_long_chain_is_read_in_few_steps,
    parts_of_any_size_come_back_apart,
    a_child_whose_parent_has_gone_meanwhile_keeps_the_history_itself,
    an_expired_parent_stays_while_it_has_a_child,
    a_child_that_comes_during_a_sweep_keeps_its_parent,
    responses_belong_to_their_tenant_and_count_in_its_share,
    a_chain_that_lacks_a_chunk_says_so,
);

const TENANT: &str = "tenant";

/// Stores a response whose output is `.` and whose body is `body`.
async fn put(store: &Store, follows: Option<&Chain>, input: &str) -> Result<ResponseId, Error> {
    let (id, input) = (ResponseId::random(), input.as_bytes());
    let new = NewResponse { id, follows, input, output: b".", body: b"body", has_images: false };
    store.responses(TENANT).put(new).await.map(|()| id)
}

async fn chain(store: &Store, id: ResponseId) -> Chain {
    store.responses(TENANT).chain(id).await.unwrap().unwrap()
}

async fn history(store: &Store, id: ResponseId) -> String {
    String::from_utf8(chain(store, id).await.items.to_vec()).unwrap()
}

async fn follow(store: &Store, parent: ResponseId, input: &str) -> ResponseId {
    put(store, Some(&chain(store, parent).await), input).await.unwrap()
}

async fn delete(store: &Store, id: ResponseId) {
    assert_eq!(store.responses(TENANT).delete(id).await, Ok(true));
    assert_eq!(store.responses(TENANT).delete(id).await, Ok(false));
    assert!(store.responses(TENANT).body(id).await.unwrap().is_none());
    assert!(store.responses(TENANT).chain(id).await.unwrap().is_none());
}

/// A time at which the responses stored so far have expired, and those stored later have not.
async fn expiry_of_those_so_far() -> SystemTime {
    let expiry = SystemTime::now() + Settings::default().ttl;
    tokio::time::sleep(Duration::from_millis(2)).await;
    expiry
}

async fn children_share_their_parent_and_outlive_it(rig: Rig) {
    let (stores, long) = ([rig.store(), rig.store()], "a".repeat(MIB / 4));
    let store = &stores[0];
    let root = put(store, None, &long).await.unwrap();
    let parent = follow(store, root, "b").await;
    let (before, read) = (store.used_bytes().await.unwrap(), chain(store, parent).await);
    let children = try_join_all((0..40).map(|at| put(&stores[at % 2], Some(&read), "c")));
    let children = children.await.unwrap();
    assert!(store.used_bytes().await.unwrap() - before < 40 * 2000);

    delete(store, parent).await;
    assert_eq!(history(store, root).await, format!("{long}."));
    delete(store, root).await;
    for child in children {
        assert_eq!(history(&stores[1], child).await, format!("{long}.b.c."));
        delete(store, child).await;
    }
    rig.assert_empty().await;
}

async fn a_long_chain_is_read_in_few_steps(rig: Rig) {
    let (store, gate) = rig.gated_store();
    let (mut last, mut want) = (put(&store, None, "0").await.unwrap(), "0.".to_owned());
    for index in 1..70 {
        last = follow(&store, last, &index.to_string()).await;
        want += &format!("{index}.");
    }
    gate.gets();
    assert_eq!(history(&store, last).await, want);
    // Four heads, and 140 chunks in three reads.
    assert_eq!(gate.gets(), 7);
    assert_eq!(store.close_all_of(TENANT).await, Ok(70));
    rig.assert_empty().await;
}

async fn parts_of_any_size_come_back_apart(rig: Rig) {
    let store = rig.store();
    let responses = store.responses(TENANT);
    let parent = put(&store, None, "a").await.unwrap();
    let follows = Some(&chain(&store, parent).await);
    for [input, output, body] in [[0, 1, 1], [MIB / 16, MIB / 16 + 1, 1], [4 * MIB + 1, 5, MIB]] {
        let (input, output, body) = (&vec![1; input], &vec![2; output], &vec![3; body]);
        let id = ResponseId::random();
        responses
            .put(NewResponse { id, follows, input, output, body, has_images: false })
            .await
            .unwrap();
        assert!(*responses.input(id).await.unwrap().unwrap() == [b"a.", &input[..]].concat());
        assert!(*responses.output(id).await.unwrap().unwrap() == *output);
        assert!(*responses.body(id).await.unwrap().unwrap() == *body);
        delete(&store, id).await;
    }
    delete(&store, parent).await;
    rig.assert_empty().await;
}

async fn a_child_whose_parent_has_gone_meanwhile_keeps_the_history_itself(rig: Rig) {
    let store = rig.store();
    let parent = put(&store, None, "a").await.unwrap();
    let read = chain(&store, parent).await;
    delete(&store, parent).await;
    let child = put(&store, Some(&read), "b").await.unwrap();
    assert_eq!(history(&store, child).await, "a.b.");
    delete(&store, child).await;
    rig.assert_empty().await;
}

async fn an_expired_parent_stays_while_it_has_a_child(rig: Rig) {
    let store = rig.store();
    let root = put(&store, None, "a").await.unwrap();
    let (parent, other) = (follow(&store, root, "b").await, follow(&store, root, "x").await);
    let expiry = expiry_of_those_so_far().await;
    let child = follow(&store, parent, "c").await;

    let hasty = rig.store_with(Settings { ttl: Duration::ZERO, ..Settings::default() });
    assert!(hasty.responses(TENANT).body(other).await.unwrap().is_none());
    store.sweep(expiry).await.unwrap();
    assert!(store.responses(TENANT).body(other).await.unwrap().is_none());
    assert_eq!(history(&store, child).await, "a.b.c.");
    store.sweep(expiry_of_those_so_far().await).await.unwrap();
    rig.assert_empty().await;
}

async fn a_child_that_comes_during_a_sweep_keeps_its_parent(rig: Rig) {
    let (store, (sweeper, gate)) = (rig.store(), rig.gated_store());
    let parent = put(&store, None, "a").await.unwrap();
    let (expiry, removal) = (expiry_of_those_so_far().await, gate.catch(Point::Removal));
    let (swept, child) = tokio::join!(sweeper.sweep(expiry), async {
        let _held = removal.await;
        follow(&store, parent, "b").await
    });
    assert_eq!((swept, &*history(&store, child).await), (Ok(()), "a.b."));
}

async fn responses_belong_to_their_tenant_and_count_in_its_share(rig: Rig) {
    let store = rig.store_with(Settings { budget: 20_000, is_shared: true, ..Settings::default() });
    let input = "a".repeat(5000);
    let id = put(&store, None, &input).await.unwrap();
    assert!(matches!(put(&store, None, &input).await, Err(Error::ShareSpent { .. })));
    assert!(store.responses("other").body(id).await.unwrap().is_none());
    assert_eq!(store.responses("other").delete(id).await, Ok(false));
    // No session's id names it.
    store.close(&key(&format!("responses/{id}"))).await.unwrap();

    store.sweep(SystemTime::now()).await.unwrap();
    assert_eq!(Ok(store.tenants().await.unwrap()[TENANT].bytes), store.used_bytes().await);
    delete(&store, id).await;
    put(&store, None, &input).await.unwrap();
}

async fn a_chain_that_lacks_a_chunk_says_so(rig: Rig) {
    let store = rig.store();
    let parent = put(&store, None, "a").await.unwrap();
    let chunk = rig.entries("logs").await.remove(0).key;
    let child = follow(&store, parent, "b").await;
    rig.apply(Op::Delete(chunk.clone())).await;
    let error = store.responses(TENANT).input(child).await.unwrap_err();
    assert!(matches!(error, Error::Damaged { key, .. } if key == chunk));
}
