//! One tenant cannot lock another out of a server.

use baton_net::Dialer;
use baton_tests::http::{COMPLETIONS, refusal};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Node, showing, write_keys};

#[tokio::test]
async fn a_tenant_that_holds_every_slot_and_fills_the_queue_does_not_hold_up_another() {
    let (folder, nobody) = (TempDir::new().unwrap(), Dialer::default());
    let keys = json!([{"name": "greedy", "priority_ceiling": -9}, {"name": "modest"}]);
    let limits = "--max-num-seqs 2 --max-queued-tokens 1280";
    let node = Node::serve(&format!("{} {limits}", write_keys(&folder, keys)), &nobody).await;
    let complete = |name, body: &Value| {
        node.request(&showing(&nobody, name), Method::POST, COMPLETIONS).json(body)
    };
    let small = json!({"prompt": vec![7; 30], "max_tokens": 8, "ignore_eos": true, "seed": 1});
    let small_answer = async || {
        let reply = complete("modest", &small).send().await.unwrap();
        assert_eq!(reply.status(), 200);
        reply.json::<Value>().await.unwrap()["choices"].take()
    };
    let alone = small_answer().await;

    let large = json!({
        "prompt": vec![8; 10], "n": 128, "max_tokens": 8000, "ignore_eos": true, "priority": -9,
        "stream": true,
    });
    let mut stream = complete("greedy", &large).send().await.unwrap();
    assert_eq!(stream.status(), 200);
    let is_served = async {
        assert_eq!(refusal(complete("greedy", &small)).await.0, 429);
        assert_eq!(small_answer().await, alone);
    };
    tokio::select! {
        () = is_served => {}
        () = async { while stream.chunk().await.unwrap().is_some() {} } => panic!("it had to wait"),
    }
}
