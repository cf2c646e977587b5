//! A streamed response whose worker is lost.

use baton_proto::v1::CancelRequestRequest;
use baton_tests::models::smol;
use baton_tests::{Cluster, Server};
use serde_json::{Value, json};

use super::exact::tapped_worker;
use super::{SMALL_POOL, failovers, requests, wait_for_tokens};
use crate::responses::{RESPONSES, events};

/// So many tokens before the end of the call is within the name of its city.
const CUT_FROM_END: u32 = 9;

/// The events of a forced call.
async fn stream(gateway: &Server) -> Vec<Value> {
    let parameters = json!({"properties": {"city": {"const": "Llanfairpwllgwyngyll"}},
        "required": ["city"]});
    let body = json!({"input": "Weather?", "stream": true, "temperature": 1, "seed": 7,
        "tools": [{"type": "function", "name": "weather", "parameters": parameters}],
        "tool_choice": {"type": "function", "name": "weather"}});
    events(&gateway.http.post(RESPONSES).json(&body).send().await.unwrap().text().await.unwrap())
}

/// The types of the events, their deltas joined, and the call that they end with.
fn content(events: &[Value]) -> (Vec<&Value>, String, [&Value; 3]) {
    let mut types: Vec<_> = events.iter().map(|event| &event["type"]).collect();
    types.dedup_by(|next, last| next == last && *last == "response.function_call_arguments.delta");
    let deltas = events.iter().filter_map(|event| event["delta"].as_str()).collect();
    let call = &events.last().unwrap()["response"]["output"][0];
    (types, deltas, ["call_id", "arguments", "status"].map(|key| &call[key]))
}

#[tokio::test]
async fn a_kill_within_a_call_does_not_show_and_a_cancel_does() {
    let cluster = Cluster::start().await;
    let (worker, tap) = tapped_worker(&cluster).await;
    let gateway = cluster.gateway(1, "").await;
    let want = stream(&gateway).await;
    assert_eq!(want.last().unwrap()["type"], "response.completed");

    let tokens = &want.last().unwrap()["response"]["usage"]["output_tokens"];
    let cut = tokens.as_u64().unwrap() as u32 - CUT_FROM_END;
    tap.cut_after(cut as usize);
    let (failed, ()) = tokio::join!(stream(&gateway), async {
        wait_for_tokens(&gateway, cut).await;
        let request_id = requests(&gateway).await.remove(0).request_id;
        gateway.grpc.debug().cancel_request(CancelRequestRequest { request_id }).await.unwrap();
    });
    let (types, sent, [_, arguments, status]) = content(&failed);
    assert_eq!(types[types.len() - 2..], ["error", "response.failed"]);
    assert_eq!((arguments, status), (&json!(sent), &json!("incomplete")));
    assert!(!sent.is_empty() && content(&want).1.starts_with(&sent), "{sent}");

    let (got, _successor) = tokio::join!(stream(&gateway), async {
        wait_for_tokens(&gateway, cut).await;
        let successor = cluster.worker(smol(), SMALL_POOL).await;
        gateway.wait_for_workers(2).await;
        worker.process.signal("KILL");
        successor
    });
    assert_eq!((content(&got), failovers(&gateway).await), (content(&want), 1));
    let response = &got.last().unwrap()["response"];
    let stored = gateway.http.get(&format!("{RESPONSES}/{}", response["id"].as_str().unwrap()));
    assert_eq!(stored.send().await.unwrap().json::<Value>().await.unwrap(), *response);
}
