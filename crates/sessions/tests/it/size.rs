//! Histories that are larger than etcd's requests and replies.

use std::time::{Duration, SystemTime};

use baton_sessions::kv::{OPS_MAX, REQUEST_BYTES_MAX, Txn};
use baton_sessions::{Error, SESSION_BYTES_MAX};

use crate::rig::{MIB, Point, Rig, add, begin, key, open_with, turn, turn_ids};

on_every_store!(
    requests_have_the_limits_of_etcd,
    large_turns_and_forks_are_stored_whole,
    a_turn_rewrites_no_earlier_chunk,
    a_draft_is_invisible_and_is_swept_with_its_charge,
);

async fn requests_have_the_limits_of_etcd(rig: Rig) {
    for (puts, bytes, fits) in [
        (OPS_MAX, 1, true),
        (OPS_MAX + 1, 1, false),
        (1, REQUEST_BYTES_MAX - 1000, true),
        (1, REQUEST_BYTES_MAX + 1, false),
    ] {
        let txn = (0..puts).fold(Txn::default(), |txn, n| txn.put(n.to_string(), vec![0; bytes]));
        match rig.kv.txn(&txn).await {
            Ok(Some(_)) if fits => {}
            Err(Error::Refused(_)) if !fits => {}
            other => panic!("{puts} puts of {bytes} bytes: {other:?}"),
        }
    }
}

async fn large_turns_and_forks_are_stored_whole(rig: Rig) {
    // With the longest keys that there can be.
    let (store, id) = (rig.store(), &"é".repeat(128));
    open_with(&store, id, &[]).await;
    let turns = [10, MIB - 100, 20 * MIB, 10].map(|bytes| turn("", bytes));
    for turn in &turns {
        add(&store, id, turn.clone()).await.unwrap();
    }
    let too_large = add(&store, id, turn("", SESSION_BYTES_MAX as usize - 20 * MIB)).await;
    assert_eq!(too_large, Err(Error::TooLarge));
    assert_eq!(store.fork(&key(id), None, &key("copy")).await, Ok(4));
    for id in [id, "copy"] {
        assert!(store.get(&key(id)).await.unwrap().turns == turns);
        store.close(&key(id)).await.unwrap();
    }
    rig.assert_empty().await;
}

async fn a_turn_rewrites_no_earlier_chunk(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a", "b"]).await;
    let before = rig.entries("logs").await;
    add(&store, "s", turn("c", 10)).await.unwrap();
    assert_eq!(rig.entries("logs").await[..2], before);
    assert!(rig.entries("heads").await[0].value.len() < 64);
}

async fn a_draft_is_invisible_and_is_swept_with_its_charge(rig: Rig) {
    let (store, (paused, gate)) = (rig.store(), rig.gated_store());
    open_with(&store, "s", &["a"]).await;
    let before = (rig.entries("logs").await, store.used_bytes().await.unwrap());
    let (running, caught) = (begin(&paused, "s").await.unwrap(), gate.catch(Point::Switch));
    let meanwhile = async {
        let _hold = caught.await;
        assert_eq!(turn_ids(&store, "s").await, ["a"]);
        store.sweep(SystemTime::now()).await.unwrap();
        assert!(store.used_bytes().await.unwrap() > 3 * MIB as u64);
        store.sweep(SystemTime::now() + Duration::from_secs(3600)).await.unwrap();
        assert_eq!((rig.entries("logs").await, store.used_bytes().await.unwrap()), before);
    };
    // The writer wakes to find its draft gone, and must not point the head at nothing.
    let (outcome, ()) = tokio::join!(running.commit(turn("b", 3 * MIB)), meanwhile);
    assert!(outcome.is_err());
    assert_eq!(turn_ids(&store, "s").await, ["a"]);
    assert_eq!(rig.entries("drafts").await, []);
}
