//! How a request becomes a suspect, and how it stops being one.

use super::failover::{cluster, drain, join, read};
use super::{ask, start};
use crate::Error;
use crate::testing::soon;

#[tokio::test]
async fn crashes_before_the_request_is_accepted_count_too() {
    let (gateway, first) = cluster().await;
    let mut workers = vec![first];
    for name in ["second", "third", "spared"] {
        workers.push(join(&gateway, name).await);
    }
    let crash_on_reading = async {
        for _ in 0..3 {
            let reads = workers.iter_mut().map(|worker| Box::pin(worker.expect_request()));
            let (_, asked, _) = futures::future::select_all(reads).await;
            workers.remove(asked);
        }
    };
    let (refused, ()) = tokio::join!(soon(gateway.generate(ask(|_| {}))), crash_on_reading);
    assert_eq!(refused.unwrap_err(), Error::Poisonous);
    assert_eq!(gateway.generate(ask(|_| {})).await.unwrap_err(), Error::Poisonous);
}

#[tokio::test]
async fn a_cleared_suspect_is_handed_over_with_a_clean_record() {
    let (gateway, mut first) = cluster().await;
    let answer = read(start(&gateway, &mut first, ask(|_| {})).await.generation);
    drop(first);
    join(&gateway, "second").await.accept().await;
    let mut third = join(&gateway, "third").await;
    let (old, _) = third.accept().await;
    let said = "a".repeat(64);
    third.say(old, &said).await;

    let mut successor = join(&gateway, "successor").await;
    drain(&gateway, &third).await;
    assert_eq!(successor.accept().await.1.output().len(), said.len());
    assert_eq!(third.expect_cancel().await, old);

    drop(successor);
    let mut last = join(&gateway, "last").await;
    let (id, _) = last.accept().await;
    last.say_last(id, "b").await;
    assert_eq!(answer.await.unwrap().unwrap().parts.text(), said + "b");
}
