//! The budget among tenants.

use std::sync::Arc;
use std::time::SystemTime;

use baton_sessions::kv::Op;
use baton_sessions::{Begun, Error, SessionKey, Settings, Store};
use futures::future::join_all;

use crate::rig::{PREFIX, Rig, turn};

on_every_store!(
    each_tenant_leaves_as_much_free_as_it_holds_however_its_forks_race,
    tenants_that_keep_asking_end_up_with_equal_shares,
    sessions_from_before_usage_was_kept_are_counted_and_stay_whole,
    closing_one_tenants_sessions_frees_its_share_and_touches_no_other,
);

const BUDGET: u64 = 200_000;
const TURN_BYTES: u64 = 4000;
/// A session of one turn is charged less.
const SESSION_BYTES: u64 = TURN_BYTES + 700;

fn shared(rig: &Rig) -> Arc<Store> {
    rig.store_with(Settings { budget: BUDGET, is_shared: true, ..Settings::default() })
}

fn first(tenant: &str) -> SessionKey {
    SessionKey::new(tenant, "first")
}

async fn start(store: &Arc<Store>, tenant: &str) {
    store.open(&first(tenant)).await.unwrap();
    let Ok(Begun::New(open)) = store.begin(&first(tenant), None).await else { panic!("no turn") };
    open.commit(turn("", TURN_BYTES as usize)).await.unwrap();
}

/// False once the tenant has its share.
async fn fork(store: &Store, tenant: &str) -> bool {
    match store.fork(&first(tenant), None, &SessionKey::random(tenant)).await {
        Err(Error::ShareSpent { .. }) => false,
        forked => forked.map(|_| true).unwrap(),
    }
}

async fn held(store: &Store, tenant: &str) -> u64 {
    store.tenants().await.unwrap()[tenant].bytes
}

async fn each_tenant_leaves_as_much_free_as_it_holds_however_its_forks_race(rig: Rig) {
    let (gateways, mut free) = ([(); 8].map(|()| shared(&rig)), BUDGET);
    for tenant in ["a", "b", "c"] {
        start(&gateways[0], tenant).await;
        join_all(gateways.iter().map(async |store| while fork(store, tenant).await {})).await;
        let held = held(&gateways[0], tenant).await;
        assert!((free / 2 - SESSION_BYTES..=free / 2).contains(&held), "{held} of {free}");
        free -= held;
    }
}

async fn tenants_that_keep_asking_end_up_with_equal_shares(rig: Rig) {
    let (store, tenants) = (shared(&rig), ["a", "b", "c"]);
    for tenant in tenants {
        start(&store, tenant).await;
    }
    for tenant in tenants.iter().cycle().take((BUDGET / TURN_BYTES) as usize) {
        fork(&store, tenant).await;
    }
    for tenant in tenants {
        assert!(held(&store, tenant).await.abs_diff(BUDGET / 4) < SESSION_BYTES);
    }
}

async fn sessions_from_before_usage_was_kept_are_counted_and_stay_whole(rig: Rig) {
    let (earlier, store) = (rig.store(), shared(&rig));
    start(&earlier, "a").await;
    while held(&earlier, "a").await < BUDGET * 2 / 3 {
        fork(&earlier, "a").await;
    }
    let before = store.tenants().await;
    rig.apply(Op::DeletePrefix(format!("{PREFIX}usage/"))).await;
    store.sweep(SystemTime::now()).await.unwrap();
    assert!(!fork(&store, "a").await);
    assert_eq!(store.tenants().await, before);
    start(&store, "b").await;
}

async fn closing_one_tenants_sessions_frees_its_share_and_touches_no_other(rig: Rig) {
    let (store, others) = (shared(&rig), ["a", "a%2F", "a/b"]);
    for tenant in others.into_iter().chain(["a/"]) {
        start(&store, tenant).await;
    }
    while fork(&store, "a/").await {}
    let mut tenants = store.tenants().await.unwrap();
    let count = tenants.remove("a/").unwrap().count;
    assert!(count > 10 && tenants.keys().eq(others), "{count}, {tenants:?}");

    assert_eq!(store.close_all_of("a/").await, Ok(count));
    assert_eq!(store.used_bytes().await, Ok(tenants.values().map(|it| it.bytes).sum()));
    assert_eq!(store.tenants().await, Ok(tenants));
    start(&store, "a/").await;
}
