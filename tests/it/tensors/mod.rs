//! The models of a repository, through KServe's protocol.

mod cluster;
mod serve;

use baton_testkit::torch;
use baton_tests::Server;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

/// The flags that serve the test packages.
pub fn repository_flags() -> String {
    let (models, libtorch) = (torch::repository("models"), torch::libtorch());
    format!("--model-repository={} --libtorch={}", models.display(), libtorch.display())
}

/// A request that `affine` answers with `x`.
pub fn affine_body(x: f64) -> Value {
    let tensor = |name, data: &[f64]| json!({"name": name, "datatype": "FP32", "shape": [1, data.len()], "data": data});
    json!({"inputs": [tensor("ARGS[0]", &[0.0; 4]), tensor("KWARGS[bias]", &[x, 0.0, 0.0])]})
}

pub fn affine(server: &Server, x: f64) -> RequestBuilder {
    server.http.post("/v2/models/affine/infer").json(&affine_body(x))
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Start,
    Middle,
    End,
}

/// A request that adds `x` to a sequence, and is answered with the sum so far.
fn add(server: &Server, id: u32, step: Step, x: f64) -> RequestBuilder {
    let input =
        json!({"name": "INPUT__0", "datatype": "FP32", "shape": [1, 4], "data": [x, x, x, x]});
    let (start, end) = (step == Step::Start, step == Step::End);
    let parameters = json!({"sequence_id": id, "sequence_start": start, "sequence_end": end});
    let body = json!({"inputs": [input], "parameters": parameters});
    server.http.post("/v2/models/accumulator/infer").json(&body)
}

/// The first element of the first output, or else the status and the error's message.
pub async fn answer(request: RequestBuilder) -> Result<f64, (u16, String)> {
    let reply = request.send().await.unwrap();
    let (status, body) = (reply.status().as_u16(), reply.json::<Value>().await.unwrap());
    match status {
        200 => Ok(body["outputs"][0]["data"][0].as_f64().unwrap()),
        _ => Err((status, body["error"].as_str().unwrap().to_owned())),
    }
}

#[track_caller]
fn assert_refused(outcome: Result<f64, (u16, String)>, status: u16, fragment: &str) {
    let (got, message) = outcome.unwrap_err();
    assert!(got == status && message.contains(fragment), "{got}: {message}");
}
