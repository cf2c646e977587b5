//! LoRA adapters, through real processes.

mod cluster;
mod loading;
mod serve;
mod together;

use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_tests::Server;
use baton_tests::grpc::greedy;
use baton_tests::handoff::seeded;
use baton_tests::models::fixture;
use serde_json::{Value, json};

use crate::admin::{SECRETS, try_post};

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";
/// Two adapters of the tiny Llama.
const ONE: &str = "llama";
const TWO: &str = "llama-attention";
/// It fills several pages.
const PROMPT: &str =
    "A prompt that is long enough to fill some pages of the cache, and a few more.";

fn folder(adapter: &str) -> String {
    fixture(&format!("adapters/{adapter}")).display().to_string()
}

/// For the model `base` with these adapters, each under a name.
fn flags(modules: &[(&str, &str)]) -> String {
    let module =
        |(name, adapter): &(&str, &str)| format!(" --lora-modules {name}={}", folder(adapter));
    let modules = String::from_iter(modules.iter().map(module));
    format!("{SECRETS} --served-model-name base --enable-lora{modules}")
}

fn ask(model: &str, max_tokens: u32) -> GenerateRequest {
    GenerateRequest { model: model.into(), logprobs: Some(0), ..seeded(greedy(PROMPT, max_tokens)) }
}

async fn answer(server: &Server, model: &str, max_tokens: u32) -> GenerateResponse {
    baton_tests::handoff::answer(server, &ask(model, max_tokens)).await
}

/// In place of what the name has.
async fn load(server: &Server, name: &str, adapter: &str) {
    let body = json!({"lora_name": name, "lora_path": folder(adapter), "load_inplace": true});
    let (status, body) = try_post(server, LOAD, body).await;
    assert_eq!(status, 200, "{body}");
}

async fn unload(server: &Server, name: &str) {
    let (status, body) = try_post(server, UNLOAD, json!({"lora_name": name})).await;
    assert_eq!(status, 200, "{body}");
}

/// Each model's name and parent.
async fn listed(server: &Server) -> Value {
    let list: Value = server.http.get("/v1/models").send().await.unwrap().json().await.unwrap();
    list["data"].as_array().unwrap().iter().map(|it| json!([it["id"], it["parent"]])).collect()
}
