//! A streamed message of Anthropic's API whose worker is lost.

use baton_tests::http::MESSAGES;
use baton_tests::models::smol;
use baton_tests::{Cluster, Server};
use serde_json::{Value, json};

use super::exact::tapped_worker;
use super::{SMALL_POOL, failovers, wait_for_tokens};
use crate::ask;

/// So many tokens before the end of the call is within its input.
const CUT_FROM_END: u32 = 9;

/// The events of a forced call, but for its deltas, and then what those spell. A new `salt`
/// keeps the prefix cache out of the usage.
async fn stream(gateway: &Server, salt: &str) -> (Vec<Value>, String) {
    let schema = json!({"properties": {"city": {"enum": ["Ouagadougou", "Antananarivo"]}},
        "required": ["city"]});
    let body = json!({"stream": true, "max_tokens": 64, "temperature": 1, "seed": 7,
        "request_id": "same", "cache_salt": salt,
        "tools": [{"name": "weather", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "weather"}});
    let reply = gateway.http.post(MESSAGES).json(&ask("Weather?", body)).send().await.unwrap();
    let (mut events, mut input) = (Vec::new(), String::new());
    for data in reply.text().await.unwrap().lines().filter_map(|it| it.strip_prefix("data: ")) {
        let event: Value = serde_json::from_str(data).unwrap();
        match event["delta"]["partial_json"].as_str() {
            Some(json) => input += json,
            None => events.push(event),
        }
    }
    (events, input)
}

#[tokio::test]
async fn a_kill_within_a_call_changes_no_event() {
    let cluster = Cluster::start().await;
    let (worker, tap) = tapped_worker(&cluster).await;
    let gateway = cluster.gateway(1, "").await;
    let want = stream(&gateway, "first").await;
    let [_, _, _, end, _] = &want.0[..] else { panic!("not one block: {want:?}") };
    assert_eq!(end["delta"]["stop_reason"], "tool_use");

    let cut = end["usage"]["output_tokens"].as_u64().unwrap() as u32 - CUT_FROM_END;
    tap.cut_after(cut as usize);
    let (got, _successor) = tokio::join!(stream(&gateway, "second"), async {
        wait_for_tokens(&gateway, cut).await;
        let successor = cluster.worker(smol(), SMALL_POOL).await;
        gateway.wait_for_workers(2).await;
        worker.process.signal("KILL");
        successor
    });
    assert_eq!((got, failovers(&gateway).await), (want, 1));
}
