//! Chat requests become the prompts that `make_prompts.py` recorded from transformers.

use std::{env, fs};

use baton_hub::Hub;
use baton_tests::http::Http;
use baton_tests::models::{Variant, smol, tiny};
use baton_tests::{Server, assert_contains};
use serde_json::{Value, json};

use super::{folder, template};

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
const GRANITE_COMMIT: &str = "0da7a48b0276d500ce5922fd2b33944091fc6c09";

/// Fetched by itself, since the weights are large.
async fn granite_config() -> Value {
    let hub = Hub::from_vars(|name| env::var(name).ok()).endpoint;
    let url = format!("{hub}/{GRANITE}/resolve/{GRANITE_COMMIT}/tokenizer_config.json");
    let mut curl = std::process::Command::new("curl");
    curl.args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", &url]);
    serde_json::from_str(&baton_tests::run_client(&mut curl).await).unwrap()
}

pub async fn render(http: &Http, request: &Value) -> String {
    let tokens = http.call("/tokenize", request).await["tokens"].take();
    let text = http.call("/detokenize", &json!({"tokens": tokens})).await;
    text["prompt"].as_str().unwrap().to_owned()
}

/// `prompt` with the date that Granite's template prints as it is in the record.
fn undated(prompt: &str) -> String {
    const LABEL: &str = "Today's Date: ";
    let parts =
        prompt.split_once(LABEL).and_then(|(head, rest)| Some((head, rest.split_once('.')?.1)));
    parts.map_or(prompt.to_owned(), |(head, tail)| format!("{head}{LABEL}$DATE.{tail}"))
}

#[tokio::test]
async fn prompts_equal_those_of_transformers() {
    let read = |path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let record = read(folder().join("prompts.json"));
    let prompts = record["prompts"].as_object().unwrap();
    assert_eq!(prompts.len(), 6);
    for (name, prompts) in prompts {
        // The tiny model's tokenizer gives any text back exactly.
        let model = Variant::of(tiny());
        let config = match name.as_str() {
            "granite" => granite_config().await,
            _ => read(smol().join("tokenizer_config.json")),
        };
        model.write("tokenizer_config.json", config.to_string());
        let own = || config["chat_template"].as_str().unwrap().to_owned();
        model.write("chat_template.jinja", if name.contains('.') { template(name) } else { own() });

        let server = Server::serve(&model, "--max-model-len 256").await;
        for (index, request) in record["requests"].as_array().unwrap().iter().enumerate() {
            let prompt = undated(&render(&server.http, request).await);
            if name == "smol" && request["tools"].is_array() {
                // With this template, transformers drops the tools.
                assert_contains(&prompt, "<tools>\n{\"name\": \"look_up\"");
            } else {
                assert_eq!(prompt, prompts[index].as_str().unwrap(), "{name}, request {index}");
            }
        }
    }
}
