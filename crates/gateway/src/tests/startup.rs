//! A gateway that has yet to link to the registered workers.

use futures::StreamExt;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use crate::testing::{MODEL, ScriptedWorker, soon};
use crate::{Error, ErrorKind, Gateway};

#[tokio::test]
async fn it_is_unready_and_denies_no_model_until_it_has_tried_every_worker() {
    let gateway = Gateway::new(&mut Registry::default());
    let slow = TcpListener::bind("127.0.0.1:0").await.unwrap();
    gateway.set_models([("registered".to_owned(), Vec::new())]);
    gateway.set_workers([slow.local_addr().unwrap().to_string()]);
    let _quick = ScriptedWorker::join(&gateway).await;
    assert!(!gateway.is_ready());
    assert!(gateway.card(Some(MODEL)).is_ok());
    for name in [Some("registered"), Some("an alias"), None] {
        assert_eq!(gateway.card(name).unwrap_err(), Error::NoWorker);
    }

    // A worker that is registered but dead does not keep the others' models from being served.
    drop(slow);
    soon(gateway.readiness().any(async |ready| ready)).await;
    assert_eq!(gateway.card(Some("registered")).unwrap_err(), Error::NoWorker);
    assert_eq!(gateway.card(Some("an alias")).unwrap_err().kind(), ErrorKind::NotFound);
}
