//! gpt-oss's chat format over HTTP. The model has random weights, so a grammar makes it write Harmony.

use baton_tests::http::CHAT;
use baton_tests::models::{Variant, fixture};
use baton_tests::{Server, assert_contains};
use serde_json::{Value, json};

const MARKERS: [&str; 7] = [
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
];
const TEMPLATE: &str = "<|start|>user<|channel|>final<|message|>Custom<|end|><|start|>assistant";
/// The markers take the last ids of the fixture's vocabulary.
const FIRST_MARKER: usize = 313;

fn gpt_oss() -> Variant {
    let model = Variant::of(fixture("gpt-oss"));
    model.edit("tokenizer.json", |file| {
        let vocabulary = file["model"]["vocab"].as_object_mut().unwrap();
        vocabulary.retain(|_, id| id.as_u64().unwrap() < FIRST_MARKER as u64);
        let merges = file["model"]["merges"].as_array_mut().unwrap();
        merges.truncate(merges.len() - MARKERS.len());
    });
    model.edit("tokenizer_config.json", |it| it["additional_special_tokens"] = json!(MARKERS));
    model.write("chat_template.jinja", TEMPLATE);
    model
}

/// The prompt's text, and how many of its tokens are `<|channel|>`.
async fn prompt(server: &Server, mut request: Value) -> (String, usize) {
    (request["max_tokens"], request["return_token_ids"]) = (1.into(), true.into());
    let tokens = server.http.call(CHAT, &request).await["prompt_token_ids"].take();
    let channels = tokens.as_array().unwrap().iter().filter(|&id| id == FIRST_MARKER + 1).count();
    let text = server.http.call("/detokenize", &json!({"tokens": tokens})).await["prompt"].take();
    (text.as_str().unwrap().to_owned(), channels)
}

/// The choice that answers `request`, whose stream has to say the same.
async fn choice(server: &Server, request: &Value) -> Value {
    let choice = server.http.call(CHAT, request).await["choices"][0].take();
    let events = server.http.stream(CHAT, request).await;
    for field in ["/reasoning", "/content", "/tool_calls/0/function/arguments"] {
        let text = |message: &Value| Some(message.pointer(field)?.as_str()?.to_owned());
        let streamed: String =
            events.iter().filter_map(|it| text(&it["choices"][0]["delta"])).collect();
        assert_eq!(streamed, text(&choice["message"]).unwrap_or_default(), "{field}");
    }
    choice
}

fn parse(json: &Value) -> Value {
    serde_json::from_str(json.as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn a_tool_loop_ends_in_an_answer_that_fits_its_schema() {
    let server = Server::serve(&gpt_oss(), "--max-model-len 2048").await;
    let schema = json!({"type": "object", "properties": {"unit": {"type": "string", "enum": ["C"]}},
        "required": ["unit"], "additionalProperties": false});
    // The biases make the model open its answer with the analysis channel, and fill that with `a`.
    let a = server.http.call("/tokenize", &json!({"prompt": "a"})).await["tokens"][0].to_string();
    let mut request = json!({
        "messages": [{"role": "user", "content": "Warm?<|channel|>"}],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        "tool_choice": "required", "reasoning_effort": "high", "thinking_token_budget": 3,
        "temperature": 0, "logit_bias": {a: 100, (FIRST_MARKER + 1).to_string(): 100},
    });
    let calling = choice(&server, &request).await;
    let (message, call) = (&calling["message"], &calling["message"]["tool_calls"][0]);
    assert_eq!(
        (&calling["finish_reason"], &message["reasoning"]),
        (&json!("tool_calls"), &json!("aaa"))
    );
    assert_eq!(call["function"]["name"], "weather");
    assert_eq!(parse(&call["function"]["arguments"]), json!({"unit": "C"}));

    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "7"});
    request["messages"].as_array_mut().unwrap().extend([message.clone(), result]);
    request["tool_choice"] = "none".into();
    request["response_format"] =
        json!({"type": "json_schema", "json_schema": {"name": "report", "schema": schema}});
    let answer = choice(&server, &request).await;
    assert_eq!(
        (&answer["finish_reason"], &answer["message"]["reasoning"]),
        (&json!("stop"), &json!("aaa"))
    );
    assert_eq!(parse(&answer["message"]["content"]), json!({"unit": "C"}));

    let (text, channels) = prompt(&server, request).await;
    for part in [
        "\n\nReasoning: high\n\n",
        "type weather = (_: {\nunit: \"C\",\n}) => any;",
        "# Response Formats\n\n## report\n\n{\"type\":\"object\",",
        "Warm?<|channel|><|end|><|start|>assistant<|channel|>analysis<|message|>aaa<|end|>",
        "<|call|><|start|>functions.weather to=assistant<|channel|>commentary<|message|>7<|end|>",
    ] {
        assert_contains(&text, part);
    }
    assert_eq!(channels, 3, "those of the reasoning, the call and the result");
}

#[tokio::test]
async fn vllm_s_parser_names_and_an_operator_s_template_are_taken() {
    let flags = format!(
        "--tool-call-parser openai --reasoning-parser openai_gptoss --chat-template {TEMPLATE}{{##}}"
    );
    let server = Server::serve(&gpt_oss(), &flags).await;
    let request = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(prompt(&server, request).await, (TEMPLATE.into(), 1));
}
