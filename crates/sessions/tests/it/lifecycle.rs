//! From opening a session to its end.

use std::time::{Duration, SystemTime};

use baton_sessions::{Begun, Error, SessionKey, Settings};
use baton_testkit::eventually;
use futures::future::join_all;

use crate::rig::{Rig, add, begin, key, open_with, turn, turn_ids};

on_every_store!(
    open_and_close_can_be_repeated_and_reset_keeps_the_session,
    no_id_reaches_another_session_or_tenant,
    one_of_many_racing_turns_runs,
    a_turn_that_is_given_up_leaves_no_trace,
    a_committed_turn_is_found_by_its_id_while_another_runs,
    a_fork_takes_committed_turns_and_goes_its_own_way,
    reset_and_close_return_after_the_running_turn_has_ended,
    an_idle_session_expires_but_a_busy_one_does_not,
);

async fn open_and_close_can_be_repeated_and_reset_keeps_the_session(rig: Rig) {
    let (store, s) = (rig.store(), &key("s"));
    open_with(&store, "s", &["a", "b"]).await;
    assert_eq!(rig.store().open(s).await, Ok(2));
    store.reset(s).await.unwrap();
    add(&store, "s", turn("c", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["c"]);

    assert_eq!((store.close(s).await, store.close(s).await), (Ok(()), Ok(())));
    let errors = [
        store.get(s).await.err(),
        store.reset(s).await.err(),
        store.fork(s, None, &key("copy")).await.err(),
        begin(&store, "s").await.err(),
    ];
    errors.into_iter().for_each(|error| assert_eq!(error, Some(Error::NotFound("s".into()))));
    rig.assert_empty().await;
}

async fn no_id_reaches_another_session_or_tenant(rig: Rig) {
    let store = rig.store();
    let names = [("a", "b/c"), ("a/b", "c"), ("a", "b%2Fc"), ("a", "b"), ("b", "b"), ("a", "é\0 ")];
    let keys = names.map(|(tenant, id)| SessionKey::new(tenant, id));
    for key in &keys {
        assert_eq!(store.get(key).await, Err(Error::NotFound(key.id.clone())));
        store.open(key).await.unwrap();
    }
    for key in &keys {
        assert_eq!(store.get(key).await.unwrap().turns, []);
        store.close(key).await.unwrap();
    }
    rig.assert_empty().await;
}

async fn one_of_many_racing_turns_runs(rig: Rig) {
    let stores = [(); 8].map(|()| rig.store());
    open_with(&stores[0], "s", &[]).await;
    let outcomes = join_all(stores.iter().map(|store| begin(store, "s"))).await;
    let errors: Vec<_> = outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
    assert_eq!(errors, [&Error::Busy; 7]);
    assert!(stores[0].get(&key("s")).await.unwrap().busy);
}

async fn a_turn_that_is_given_up_leaves_no_trace(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a"]).await;
    let before = store.get(&key("s")).await;
    begin(&store, "s").await.unwrap().abandon().await;
    assert_eq!(store.get(&key("s")).await, before);

    drop(begin(&store, "s").await.unwrap());
    let is_as_before = async || (store.get(&key("s")).await == before).then_some(());
    eventually("the session is free", is_as_before).await;
}

async fn a_committed_turn_is_found_by_its_id_while_another_runs(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a", "b", "c"]).await;
    let _running = begin(&store, "s").await.unwrap();
    let Ok(Begun::Committed { earlier, turn: found }) = store.begin(&key("s"), Some("b")).await
    else {
        panic!("the turn was not found");
    };
    assert_eq!((earlier, *found), (vec![turn("a", 10)], turn("b", 10)));
    assert_eq!(store.begin(&key("s"), Some("d")).await.err(), Some(Error::Busy));
}

async fn a_fork_takes_committed_turns_and_goes_its_own_way(rig: Rig) {
    let (store, s) = (rig.store(), &key("s"));
    open_with(&store, "s", &["a", "b"]).await;
    let running = begin(&store, "s").await.unwrap();
    for (turns, copy, want) in [
        (None, "all", Ok(2)),
        (Some(1), "one", Ok(1)),
        (Some(0), "none", Ok(0)),
        (Some(3), "more", Err(Error::TooFewTurns { asked: 3, turns: 2 })),
        (None, "one", Err(Error::Exists("one".into()))),
        (None, "s", Err(Error::Exists("s".into()))),
    ] {
        assert_eq!(store.fork(s, turns, &key(copy)).await, want);
    }
    running.commit(turn("c", 10)).await.unwrap();
    add(&store, "one", turn("d", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "b", "c"]);
    store.close(s).await.unwrap();
    assert_eq!(turn_ids(&store, "all").await, ["a", "b"]);
    assert_eq!(turn_ids(&store, "one").await, ["a", "d"]);
}

async fn reset_and_close_return_after_the_running_turn_has_ended(rig: Rig) {
    let (here, there, s) = (rig.store(), rig.store(), &key("s"));
    for closes in [false, true] {
        open_with(&here, "s", &["a"]).await;
        let mut running = begin(&here, "s").await.unwrap();
        let interrupt = async {
            if closes { there.close(s).await } else { there.reset(s).await }.unwrap();
            assert_eq!(rig.entries("locks").await, []);
        };
        let turn = async {
            assert_eq!(running.interrupted().await, Error::Cancelled);
            assert_eq!(running.commit(turn("late", 10)).await, Err(Error::Cancelled));
        };
        tokio::join!(interrupt, turn);
        assert_eq!(here.open(s).await, Ok(0));
    }
}

async fn an_idle_session_expires_but_a_busy_one_does_not(rig: Rig) {
    let (store, ttl) = (rig.store(), Settings::default().ttl);
    for id in ["idle", "busy"] {
        open_with(&store, id, &["a"]).await;
    }
    let running = begin(&store, "busy").await.unwrap();
    store.sweep(SystemTime::now() + ttl / 2).await.unwrap();
    assert_eq!(rig.entries("heads").await.len(), 2);
    store.sweep(SystemTime::now() + ttl).await.unwrap();
    assert_eq!(store.get(&key("idle")).await, Err(Error::NotFound("idle".into())));
    running.commit(turn("b", 10)).await.unwrap();

    // No sweep is needed for a session to be gone.
    let impatient = rig.store_with(Settings { ttl: Duration::ZERO, ..Settings::default() });
    assert_eq!(impatient.get(&key("busy")).await, Err(Error::NotFound("busy".into())));
    rig.assert_empty().await;
}
