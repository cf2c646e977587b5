//! Pauses and losses at the worst moments.

use std::time::Duration;

use baton_sessions::Error;
use baton_sessions::kv::{Op, Txn};
use baton_testkit::{EtcdServer, Flow, Proxy, eventually};

use crate::rig::{MIB, Point, Rig, add, begin, key, open_with, turn, turn_ids};

on_both_stores!(
    a_writer_that_lost_its_lock_cannot_commit,
    a_paused_writer_cannot_commit_after_a_reset,
    a_lost_reply_is_resolved_whatever_happened_since,
    a_lost_request_is_sent_again_unless_it_is_too_late,
    a_reset_during_a_fork_leaves_the_copy_whole_or_empty,
);

async fn a_writer_that_lost_its_lock_cannot_commit(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a"]).await;
    let stale = begin(&store, "s").await.unwrap();
    rig.apply(Op::Delete(rig.entries("locks").await.remove(0).key)).await;
    let fresh = begin(&store, "s").await.unwrap();
    assert_eq!(stale.commit(turn("stale", 10)).await, Err(Error::LockLost));
    fresh.commit(turn("fresh", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "fresh"]);
}

async fn a_paused_writer_cannot_commit_after_a_reset(rig: Rig) {
    let (store, (paused, gate)) = (rig.store(), rig.gated_store());
    open_with(&store, "s", &["a"]).await;
    let (stale, caught) = (begin(&paused, "s").await.unwrap(), gate.catch(Point::Switch));
    let meanwhile = async {
        let _hold = caught.await;
        store.reset(&key("s")).await.unwrap();
        add(&store, "s", turn("fresh", 10)).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(stale.commit(turn("stale", 2 * MIB)), meanwhile);
    assert_eq!(outcome, Err(Error::LockLost));
    assert_eq!(turn_ids(&store, "s").await, ["fresh"]);
    store.close(&key("s")).await.unwrap();
    rig.assert_empty().await;
}

async fn a_lost_reply_is_resolved_whatever_happened_since(rig: Rig) {
    let (store, (unlucky, gate)) = (rig.store(), rig.gated_store());
    open_with(&store, "s", &[]).await;
    let (running, caught) = (begin(&unlucky, "s").await.unwrap(), gate.catch(Point::LostReply));
    let meanwhile = async {
        let _hold = caught.await;
        assert_eq!(turn_ids(&store, "s").await, ["a"]);
        store.close(&key("s")).await.unwrap();
    };
    assert_eq!(tokio::join!(running.commit(turn("a", 10)), meanwhile).0, Ok(()));
    rig.assert_empty().await;
}

async fn a_lost_request_is_sent_again_unless_it_is_too_late(rig: Rig) {
    let (unlucky, gate) = rig.gated_store();
    open_with(&unlucky, "s", &[]).await;
    for (id, loses_lock, want) in [("a", false, Ok(())), ("b", true, Err(Error::LockLost))] {
        let running = begin(&unlucky, "s").await.unwrap();
        let caught = gate.catch(Point::LostRequest);
        let meanwhile = async {
            let _hold = caught.await;
            if loses_lock {
                rig.apply(Op::Delete(rig.entries("locks").await.remove(0).key)).await;
            }
        };
        assert_eq!(tokio::join!(running.commit(turn(id, 10)), meanwhile).0, want);
        assert_eq!(turn_ids(&unlucky, "s").await, ["a"]);
    }
}

async fn a_reset_during_a_fork_leaves_the_copy_whole_or_empty(rig: Rig) {
    let (store, (forker, gate), s) = (rig.store(), rig.gated_store(), &key("s"));
    for (point, copy, want) in
        [(Point::Read, "early", &[][..]), (Point::Switch, "late", &["a", "b"])]
    {
        open_with(&store, "s", &["a", "b"]).await;
        let caught = gate.catch(point);
        let meanwhile = async {
            let _hold = caught.await;
            store.reset(s).await.unwrap();
        };
        let target = key(copy);
        let (forked, ()) = tokio::join!(forker.fork(s, None, &target), meanwhile);
        assert_eq!(forked, Ok(want.len() as u32));
        assert_eq!(turn_ids(&store, copy).await, want);
    }
}

#[tokio::test]
async fn a_turn_outlives_a_restart_and_a_compaction_of_etcd() {
    let mut server = EtcdServer::start().await;
    let store = Rig::on(&server.url()).store();
    open_with(&store, "s", &["a"]).await;
    let running = begin(&store, "s").await.unwrap();
    server.stop();
    assert!(matches!(store.get(&key("s")).await, Err(Error::Unavailable(_))));
    server.restart().await;
    server.compact().await;
    running.commit(turn("b", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "b"]);
}

#[tokio::test]
async fn a_turn_keeps_its_lock_for_longer_than_a_lease_lasts() {
    let server = EtcdServer::start().await;
    let rig = Rig::on(&server.url());
    let store = rig.store();
    open_with(&store, "s", &[]).await;
    let running = begin(&store, "s").await.unwrap();
    let longer = rig.kv.grant(Duration::from_secs(9)).await.unwrap();
    let timer = rig.kv.txn(&Txn::default().mark("timer".into(), longer)).await.unwrap().unwrap();
    rig.kv.changed("timer", timer).await.unwrap();
    assert_eq!(running.commit(turn("a", 10)).await, Ok(()));
}

#[tokio::test]
async fn a_write_that_cannot_be_resolved_says_so() {
    let server = EtcdServer::start().await;
    let proxy = Proxy::to(server.address()).await;
    let (store, gate) = Rig::on(&proxy.url()).gated_store();
    open_with(&store, "s", &[]).await;
    let (running, caught) = (begin(&store, "s").await.unwrap(), gate.catch(Point::LostReply));
    let meanwhile = async {
        let _hold = caught.await;
        proxy.set(Flow::Cut);
    };
    let (outcome, ()) = tokio::join!(running.commit(turn("a", 10)), meanwhile);
    assert!(matches!(outcome, Err(Error::OutcomeUnknown(_))), "{outcome:?}");
    proxy.set(Flow::Open);
    eventually("etcd answers", async || store.get(&key("s")).await.ok()).await;
    assert_eq!(turn_ids(&store, "s").await, ["a"]);
}

#[tokio::test]
async fn a_full_etcd_refuses_turns_and_keeps_those_it_took() {
    let server = EtcdServer::start_with("--quota-backend-bytes 2000000").await;
    let store = Rig::on(&server.url()).store();
    open_with(&store, "s", &[]).await;
    let mut taken = 0;
    let refusal = loop {
        match add(&store, "s", turn("", MIB / 4)).await {
            Ok(()) => taken += 1,
            Err(error) => break error,
        }
    };
    assert_eq!((refusal, turn_ids(&store, "s").await.len()), (Error::NoSpace, taken));
}
