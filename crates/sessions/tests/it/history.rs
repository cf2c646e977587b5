//! What a turn reads of the turns before it.

use baton_sessions::SESSION_BYTES_MAX;
use baton_sessions::kv::Op;

use crate::rig::{Rig, add, begin, key, open_with, turn, turn_ids};

on_every_store!(
    a_turn_reads_only_what_is_new_to_its_gateway,
    a_log_that_went_another_way_after_a_restore_is_read_anew,
);

async fn a_turn_reads_only_what_is_new_to_its_gateway(rig: Rig) {
    let (other, (store, gate)) = (rig.store(), rig.gated_store());
    open_with(&other, "s", &[]).await;
    let mut turns = Vec::new();
    for round in 0..10 {
        let running = begin(&store, "s").await.unwrap();
        assert_eq!(running.history(), turns);
        // The last chunk that it knew, its own turn, and the other gateway's two chunks.
        assert_eq!(gate.chunks_read(), [0, 3, 4][round.min(2)]);
        let added = [turn(&round.to_string(), 10), turn("", 70_000 + round)];
        running.commit(added[0].clone()).await.unwrap();
        add(&other, "s", added[1].clone()).await.unwrap();
        turns.extend(added);
    }
    other.reset(&key("s")).await.unwrap();
    add(&other, "s", turn("new", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["new"]);
}

async fn a_log_that_went_another_way_after_a_restore_is_read_anew(rig: Rig) {
    let store = rig.store();
    open_with(&store, "s", &["a"]).await;
    let backup = rig.entries("heads").await.remove(0);
    add(&store, "s", turn("lost", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "lost"]);
    rig.apply(Op::Put { key: backup.key, value: backup.value, lease: None }).await;
    add(&rig.store(), "s", turn("b", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "b"]);
}

#[tokio::test]
async fn the_history_that_was_used_least_recently_is_forgotten_first() {
    let (store, gate) = Rig::in_memory().gated_store();
    for id in ["a", "b", "c"] {
        open_with(&store, id, &[]).await;
        add(&store, id, turn("", SESSION_BYTES_MAX as usize * 2 / 5)).await.unwrap();
    }
    for (id, is_remembered) in
        [("a", false), ("b", false), ("a", true), ("c", false), ("a", true), ("b", false)]
    {
        begin(&store, id).await.unwrap().abandon().await;
        assert_eq!(gate.chunks_read() == 1, is_remembered, "{id}");
    }
}
