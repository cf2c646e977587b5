//! Endpoints, passwords and errors.

use baton_cluster::etcd::{Credentials, Etcd, EtcdConfig, EtcdError};
use baton_testkit::{EtcdServer, Flow, Port, Proxy, eventually};
use etcd_client::{GetOptions, PutOptions};
use futures::FutureExt;

use crate::connect;

async fn put(etcd: &Etcd, value: Vec<u8>, options: PutOptions) -> Result<(), EtcdError> {
    let key = etcd.key(&["key"]);
    etcd.call(|mut etcd| async move { etcd.put(key, value, Some(options)).await }).await.map(drop)
}

async fn until_it_answers(etcd: &Etcd) {
    eventually("etcd answers", async || etcd.check().await.ok()).await;
}

#[tokio::test]
async fn calls_avoid_dead_and_silent_endpoints_and_leave_one_that_falls_silent() {
    let server = EtcdServer::start().await;
    let dead = Port::reserve();
    let (first, second) = (Proxy::to(server.address()).await, Proxy::to(server.address()).await);
    second.set(Flow::Stalled);
    let etcd = connect(&[&dead.address().to_string(), &second.url(), &first.url()]);
    until_it_answers(&etcd).await;
    for _ in 0..20 {
        assert_eq!(etcd.check().await, Ok(()));
    }

    first.set(Flow::Stalled);
    second.set(Flow::Open);
    assert_eq!(etcd.check().await, Err(EtcdError::Unavailable("no answer in 3s".into())));
    until_it_answers(&etcd).await;
}

/// After a silence, each caller in the queue gets its turn to connect just before its time is up.
#[tokio::test]
async fn callers_that_each_give_up_too_soon_still_get_a_connection() {
    let server = EtcdServer::start().await;
    let etcd = connect(&[&server.url()]);
    let give_up_at_once = async || etcd.call(async |_| Ok(())).now_or_never()?.ok();
    eventually("a call finds a connection", give_up_at_once).await;
    assert_eq!(etcd.check().await, Ok(()));
}

#[tokio::test]
async fn a_dead_endpoint_is_named_with_the_cause() {
    let dead = Port::reserve();
    let address = dead.address().to_string();
    let error = connect(&[&address]).check().await.unwrap_err().to_string();
    assert!(error.contains(&address) && error.contains("refused"), "{error}");
}

#[tokio::test]
async fn a_password_lets_in_also_after_the_token_is_lost() {
    let mut server = EtcdServer::start_with("--bcrypt-cost 4").await;
    let user = |user: &str, password: &str| {
        let credentials = Some(Credentials { user: user.into(), password: password.into() });
        Etcd::new(EtcdConfig { credentials, ..EtcdConfig::new([server.url()], "test") }).unwrap()
    };
    let (etcd, wrong, roleless) = (user("baton", "b"), user("baton", "x"), user("guest", "g"));
    server.ctl("user add guest:g").await;
    server.require_password("baton", "b", "/baton/test/").await;
    for stranger in [wrong, roleless, connect(&[&server.url()])] {
        assert!(matches!(stranger.check().await, Err(EtcdError::Denied(_))));
    }
    until_it_answers(&etcd).await;

    // Changing a password, even to what it was, drops the user's tokens.
    let root = etcd_client::ConnectOptions::new().with_user("root", "root");
    let mut root = etcd_client::Client::connect([server.url()], Some(root)).await.unwrap();
    root.user_change_password("baton", "b").await.unwrap();
    assert_eq!(put(&etcd, vec![1], PutOptions::new()).await, Ok(()));

    server.restart().await;
    until_it_answers(&etcd).await;
}

#[tokio::test]
async fn refusals_are_told_apart() {
    let server = EtcdServer::start_with("--quota-backend-bytes 500000").await;
    let etcd = connect(&[&server.url()]);
    let plain = PutOptions::new;
    until_it_answers(&etcd).await;
    put(&etcd, vec![1], plain()).await.unwrap();
    server.ctl("compact 2").await;

    let (key, old) = (etcd.key(&["key"]), Some(GetOptions::new().with_revision(1)));
    let read = etcd.call(|mut etcd| async move { etcd.get(key, old).await }).await;
    assert_eq!(read.err(), Some(EtcdError::Compacted));
    assert_eq!(put(&etcd, vec![1], plain().with_lease(7)).await, Err(EtcdError::LeaseLost));
    assert!(matches!(put(&etcd, vec![1; 3 << 20], plain()).await, Err(EtcdError::Refused(_))));
    assert_eq!(put(&etcd, vec![1; 1 << 20], plain()).await, Err(EtcdError::Full));
}
