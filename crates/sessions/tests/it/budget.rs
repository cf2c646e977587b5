//! The byte budget.

use baton_sessions::{Error, Settings};
use futures::future::join_all;

use crate::rig::{Rig, add, begin, key, open_with, turn, turn_ids};

on_every_store!(
    racing_gateways_fill_the_budget_and_never_pass_it,
    a_spent_budget_refuses_what_adds_and_allows_what_frees,
    a_burst_on_one_gateway_takes_one_transaction_for_each_change,
);

fn with_budget(budget: u64) -> Settings {
    Settings { budget, ..Settings::default() }
}

async fn racing_gateways_fill_the_budget_and_never_pass_it(rig: Rig) {
    const BUDGET: u64 = 200_000;
    let fill = async |gateway: u32| {
        let (store, id) = (rig.store_with(with_budget(BUDGET)), &gateway.to_string());
        open_with(&store, id, &[]).await;
        loop {
            match add(&store, id, turn("", 2000)).await {
                Ok(()) => {}
                Err(Error::BudgetSpent { needed, .. }) => {
                    return (store.get(&key(id)).await.unwrap().bytes, needed);
                }
                Err(error) => panic!("{error}"),
            }
        }
    };
    let filled = join_all((0..6).map(fill)).await;
    let (total, one_turn) = (filled.iter().map(|(bytes, _)| bytes).sum(), filled[0].1);
    assert_eq!(rig.store().used_bytes().await, Ok(total));
    assert!(total <= BUDGET && total + one_turn > BUDGET, "{total}");
}

async fn a_spent_budget_refuses_what_adds_and_allows_what_frees(rig: Rig) {
    for id in ["s", "t"] {
        open_with(&rig.store(), id, &["a", "b"]).await;
    }
    // The operator has lowered the budget to less than is in use.
    let store = rig.store_with(with_budget(rig.store().used_bytes().await.unwrap() - 1));
    let running = begin(&store, "s").await.unwrap();
    for refused in [
        running.check_room(&turn("c", 0)).await,
        running.commit(turn("c", 10)).await,
        store.open(&key("new")).await.map(drop),
        store.fork(&key("s"), None, &key("new")).await.map(drop),
    ] {
        assert!(matches!(refused, Err(Error::BudgetSpent { .. })), "{refused:?}");
    }
    store.reset(&key("t")).await.unwrap();
    add(&store, "s", turn("c", 10)).await.unwrap();
    assert_eq!(turn_ids(&store, "s").await, ["a", "b", "c"]);
}

async fn a_burst_on_one_gateway_takes_one_transaction_for_each_change(rig: Rig) {
    let (store, gate) = rig.gated_store();
    // The first charge deals out the budget.
    open_with(&rig.store(), "first", &[]).await;
    join_all((0..100).map(async |id| open_with(&store, &id.to_string(), &[]).await)).await;
    assert_eq!(gate.txns(), 100);
}
