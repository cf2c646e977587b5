//! A tenant's cache key, priority ceiling and limit.

use std::sync::Arc;

use baton_core::{CacheKey, TenantId};
use futures::StreamExt;

use super::{ask, start};
use crate::testing::{ScriptedWorker, soon};
use crate::{Error, Tenant};

fn tenant(name: &str, max_concurrent_requests: u32) -> Arc<Tenant> {
    Arc::new(Tenant { name: name.into(), priority_ceiling: 5, max_concurrent_requests })
}

#[tokio::test]
async fn a_request_has_its_tenants_cache_and_no_more_urgency_than_the_ceiling() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let (own, mut running) = (gateway.for_tenant(tenant("a", 9)), Vec::new());
    for (gateway, name, asked, want) in
        [(&own, "a", -9, 5), (&own, "a", 0, 5), (&own, "a", 7, 7), (&gateway, "default", -9, -9)]
    {
        let started = start(gateway, &mut worker, ask(|r| r.priority = asked)).await;
        let sent = &started.sent;
        assert_eq!((sent.priority, sent.cache_key), (want, CacheKey::new(name, "")));
        assert_eq!(sent.tenant, TenantId::new(name));
        running.push(started);
    }
}

#[tokio::test]
async fn a_tenant_at_its_limit_is_refused_alone_until_an_answer_ends_or_is_dropped() {
    let (gateway, mut worker) = ScriptedWorker::with_gateway().await;
    let [a, a_too, b] = ["a", "a", "b"].map(|name| gateway.for_tenant(tenant(name, 1)));
    a.generate(ask(|r| r.sampling.top_p = Some(7.0))).await.unwrap_err();
    let mut first = start(&a, &mut worker, ask(|_| {})).await;
    assert_eq!(a_too.generate(ask(|_| {})).await.unwrap_err(), Error::TenantLimit(1));
    let _other = start(&b, &mut worker, ask(|_| {})).await;

    worker.say_last(first.id, "x").await;
    assert!(soon(first.generation.next()).await.unwrap().unwrap().finish.is_some());
    drop(start(&a, &mut worker, ask(|_| {})).await);
    worker.expect_cancel().await;
    start(&a, &mut worker, ask(|_| {})).await;
}
