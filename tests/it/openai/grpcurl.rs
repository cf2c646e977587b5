//! The native API, as grpcurl sees it.

use std::process::Command;

use baton_tests::{Process, Server, assert_contains, merged, run_client};
use serde_json::{Value, json};

use crate::{COUNT, COUNTED};

const GENERATE: &str = "Inference/Generate";

fn grpcurl(server: &Server, method: &str, request: &Value) -> Command {
    let mut command = Command::new("grpcurl");
    command.args(["-plaintext", "-emit-defaults", "-d", &request.to_string()]);
    command.args([server.grpc.address.to_string(), format!("baton.v1.{method}")]);
    command
}

async fn call(server: &Server, method: &str, request: Value) -> Vec<Value> {
    let output = run_client(&mut grpcurl(server, method, &request)).await;
    serde_json::Deserializer::from_str(&output).into_iter().map(Result::unwrap).collect()
}

/// The text at `pointer`, joined over the responses of one answer.
fn joined(responses: &[Value], index: usize, pointer: &str) -> String {
    let own = responses.iter().filter(|response| response["index"] == index);
    own.filter_map(|response| response.pointer(pointer)?.as_str()).collect()
}

pub async fn answers_several_prompts(server: &Server) {
    let ids = &call(server, "Inference/Tokenize", json!({"text": COUNT})).await[0]["tokenIds"];
    let items = json!([{"text": "Once upon a time"}, {"tokens": {"ids": ids}}]);
    let request = json!({"prompts": {"items": items}, "n": 2, "echo": true, "max_tokens": 6});
    let responses = call(server, GENERATE, merged(request, json!({"sampling": {"seed": 7}}))).await;
    let prompts = [0, 1, 2, 3].map(|index| joined(&responses, index, "/promptText"));
    assert_eq!(prompts, ["Once upon a time", "Once upon a time", COUNT, COUNT]);
    let (last, others) = responses.split_last().unwrap();
    assert_eq!(last["usage"]["promptTokens"], 4 + 14);
    assert_eq!(last["usage"]["completionTokens"], 4 * 6);
    assert!(others.iter().all(|response| response["usage"].is_null()));

    let sampling = json!({"seed": joined(&responses, 1, "/seed")});
    let alone = json!({"text": "Once upon a time", "max_tokens": 6, "sampling": sampling});
    let alone = call(server, GENERATE, alone).await;
    assert_eq!(joined(&alone, 0, "/text"), joined(&responses, 1, "/text"));

    let kept = json!({
        "text": COUNT, "stop": ["9,"], "include_stop_str_in_output": true,
        "sampling": {"temperature": 0},
    });
    assert_eq!(joined(&call(server, GENERATE, kept).await, 0, "/text"), COUNTED);
}

fn tools() -> Value {
    let city = json!({"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]});
    json!([{"name": "weather", "parameters": city.to_string()}])
}

pub async fn keeps_calls_in_a_session(server: &Server) {
    let id = json!({"session_id": "calls"});
    call(server, "Sessions/OpenSession", id.clone()).await;
    let turn = async |message: Value, more: Value| {
        let chat = merged(json!({"messages": [message], "tools": tools()}), more);
        let request = json!({"chat": chat, "max_tokens": 60, "sampling": {"temperature": 0}});
        call(server, GENERATE, merged(request, id.clone())).await
    };
    let question = json!({"role": "user", "content": "Weather in Paris?"});
    let first = turn(question.clone(), json!({"tool_name": "weather"})).await;
    let [call_id, name, arguments] =
        ["id", "name", "arguments"].map(|key| joined(&first, 0, &format!("/toolCalls/0/{key}")));
    assert_eq!(name, "weather");
    assert_eq!(serde_json::from_str::<Value>(&arguments).unwrap(), json!({"city": "Paris"}));
    assert_eq!(first.last().unwrap()["finishReason"], "FINISH_REASON_TOOL_CALLS");

    let result = json!({"role": "tool", "content": "Sunny", "tool_call_id": call_id});
    let kwargs = r#"{"enable_thinking": true}"#;
    let thinking = json!({"tool_mode": "TOOL_MODE_NONE", "chat_template_kwargs": kwargs});
    let second = turn(result.clone(), thinking.clone()).await;
    let reasoning = joined(&second, 0, "/reasoning");
    assert_ne!(reasoning, "");

    let calls = json!([{"index": 0, "id": call_id, "name": name, "arguments": arguments}]);
    let turns = &call(server, "Sessions/GetSession", id.clone()).await[0]["turns"];
    assert_eq!(turns[0]["answer"]["toolCalls"], calls);
    assert_eq!(turns[1]["chat"]["messages"][0]["toolCallId"], call_id);
    assert_eq!(turns[1]["answer"]["reasoning"], reasoning);

    let messages = json!([question, {"role": "assistant", "tool_calls": calls}, result]);
    let whole = json!({"chat": merged(json!({"messages": messages, "tools": tools()}), thinking)});
    let tokens = &call(server, "Inference/Tokenize", whole).await[0]["tokenIds"];
    assert_eq!(second.last().unwrap()["usage"]["promptTokens"], tokens.as_array().unwrap().len());
}

pub async fn is_told_what_is_wrong(server: &Server) {
    let messages = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let chat = |more| json!({"chat": merged(messages.clone(), more)});
    for (request, fragment) in [
        (json!({"text": "a", "n": 0}), "1 to 128"),
        (json!({"prompts": {}}), "prompts.items"),
        (json!({"prompts": {"items": [{"text": "a"}, {}]}}), "each of prompts.items"),
        (json!({"text": "a", "n": 2, "session_id": "calls"}), "one answer"),
        (json!({"text": "a", "n": 2, "resume_token_ids": [5]}), "one answer"),
        (chat(json!({"tools": [{"name": "f", "parameters": "{"}]})), "parameters of tools[0]"),
        (chat(json!({"tools": tools(), "tool_name": "other"})), "not among the tools"),
        (chat(json!({"tool_mode": "TOOL_MODE_REQUIRED"})), "no tools"),
        (chat(json!({"tool_mode": 9})), "tool_mode"),
        (chat(json!({"chat_template_kwargs": "[]"})), "chat_template_kwargs must be"),
    ] {
        let mut client = Process::spawn(&mut grpcurl(server, GENERATE, &request));
        assert!(!client.wait().await.success(), "{request}");
        assert_contains(&client.log(), "Code: InvalidArgument");
        assert_contains(&client.log(), fragment);
    }
}
