//! Pauses and losses at the worst moments.

use std::time::Duration;

use baton_cluster::members::{Member, Registration};
use baton_sessions::Error;
use baton_sessions::kv::{Op, Txn};
use baton_testkit::{EtcdServer, Flow, Proxy, eventually};
use futures::future::join_all;

use crate::rig::{MIB, Point, Rig, add, begin, etcd_at, key, open_with, turn, turn_ids};

on_every_store!(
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
async fn in_an_etcd_that_others_have_filled_sessions_can_only_be_read() {
    let server = EtcdServer::start_with("--quota-backend-bytes 1000000").await;
    let store = Rig::on(&server.url()).store();
    open_with(&store, "s", &["a"]).await;
    let put = async |mut client: etcd_client::Client| client.put("other", vec![0; MIB], None).await;
    etcd_at(&server.url()).call(put).await.unwrap_err();
    assert_eq!(add(&store, "s", turn("b", 10)).await, Err(Error::NoSpace));
    assert_eq!(turn_ids(&store, "s").await, ["a"]);
}

#[tokio::test]
async fn an_etcd_that_nobody_compacts_refuses_sessions_while_workers_can_still_register() {
    let server = EtcdServer::start_with(&format!("--quota-backend-bytes {}", 16 * MIB)).await;
    let gateways = [(); 3].map(|()| Rig::on(&server.url()).store());
    open_with(&gateways[0], "s", &[]).await;
    add(&gateways[0], "s", turn("a", MIB / 2)).await.unwrap();
    let fork_and_close = async |client: usize| {
        let (store, copy, mut forks) = (&gateways[client % 3], &key(&client.to_string()), 0);
        while let Ok(1) = store.fork(&key("s"), None, copy).await {
            store.close(copy).await.unwrap();
            forks += 1;
        }
        forks
    };
    let forks: usize = join_all((0..6).map(fork_and_close)).await.iter().sum();
    assert!(forks >= 16, "{forks}");
    assert_eq!(server.ctl("alarm list").await, "");
    let member = Member { id: "worker".into(), ..Member::default() };
    Registration::new(etcd_at(&server.url())).publish(&member).await;

    let fork = async || gateways[0].fork(&key("s"), None, &key("copy")).await;
    assert_eq!(fork().await, Err(Error::NoSpace));
    server.compact().await;
    server.ctl("defrag").await;
    eventually("there is room again", async || fork().await.ok()).await;
}
