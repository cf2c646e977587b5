//! Translation in both directions. `tests/it/agents` has the real clients.

use axum::http::HeaderMap;
use baton_gateway::{
    Chunk, Error, Finish, FinishReason, GenerateRequest, Prompt, Stop, ToolCallDelta, Usage,
};
use baton_text::{Chat, Ending, Part, ReasoningEffort, Thinking};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::reply::Head;
use super::{events, request};
use crate::http::messages;
use crate::openai::error::ApiError;
use crate::openai::fields::Fields;

fn fields(body: &Value) -> Fields {
    Fields::parse(body.to_string().as_bytes()).unwrap()
}

/// A short request, with `more` fields.
fn read(more: Value) -> Result<GenerateRequest, ApiError> {
    let mut body = json!({"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request::read(&fields(&body), &HeaderMap::new())
}

fn chat(more: Value) -> Chat {
    let Prompt::Chat(chat) = read(more).unwrap().prompt else { panic!("it is a chat") };
    chat
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}})
}

#[test]
fn a_request_is_the_chat_that_openai_would_have() {
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    let call = |id| json!({"type": "tool_use", "id": id, "name": "f", "input": {"n": 1}});
    let source = json!({"type": "text", "media_type": "text/plain", "data": "Body"});
    let got = chat(json!({
        "system": [text("x-anthropic-billing-header: cc_version=1"), text("One"), text("Two")],
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "Title", "source": source}]},
            {"role": "user", "content": "Hi"},
            {"role": "system", "content": [text("Later")]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "any"},
                {"type": "redacted_thinking", "data": "any"},
                text("So"), call("a"), call("b"),
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("1"), text("2")]},
                {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": true},
                text("Go on"),
            ]},
        ],
        "tools": [{"name": "f", "description": "F", "input_schema": schema, "strict": true}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": true},
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
    }));
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": {"n": 1}}});
    let function = json!({"name": "f", "description": "F", "parameters": schema, "strict": true});
    let want = messages::prompt(&fields(&json!({
        "messages": [
            {"role": "system", "content": "One\nTwo"},
            {"role": "user", "content": "Title\nBody\nHi"},
            {"role": "developer", "content": "Later"},
            {"role": "assistant", "reasoning": "Hm", "content": "So", "tool_calls": [call("a"), call("b")]},
            {"role": "tool", "tool_call_id": "a", "content": "1\n2"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: no"},
            {"role": "user", "content": "Go on"},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    })));
    let Prompt::Chat(want) = want.unwrap() else { panic!("it is a chat") };
    assert_eq!(got, want);
    // Harmony prints the schema, so counting tokens needs it.
    assert_eq!(got.response_format.schema, Some(schema));
}

#[test]
fn the_answer_continues_a_last_message_of_the_assistant() {
    for (content, messages, ending) in
        [("It is", 2, Ending::ContinueFinalMessage), ("", 1, Ending::GenerationPrompt)]
    {
        let turns = [("user", "Hi"), ("assistant", content)];
        let got = chat(json!({"messages": turns.map(|it| json!({"role": it.0, "content": it.1}))}));
        assert_eq!((got.messages.len(), got.ending), (messages, ending));
    }
}

#[test]
fn a_deferred_tool_is_offered_once_it_is_loaded() {
    let tool = |name, defer| json!({"name": name, "input_schema": {}, "defer_loading": defer});
    let change =
        |kind, name| json!({"type": kind, "tool": {"type": "tool_reference", "name": name}});
    let found = json!([{"type": "tool_reference", "tool_name": "found"}]);
    let got = chat(json!({
        "tools": [
            tool("plain", false), tool("removed", false),
            tool("hidden", true), tool("found", true), tool("added", true),
        ],
        "messages": [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]},
            {"role": "system", "content": [change("tool_addition", "added"), change("tool_removal", "removed")]},
        ],
    }));
    let names: Vec<_> = got.tools.definitions().iter().map(|it| &it["function"]["name"]).collect();
    assert_eq!(names, ["plain", "found", "added"]);
}

#[test]
fn thinking_is_left_to_the_template_unless_it_is_set() {
    let high = Some(ReasoningEffort::High);
    for (thinking, enabled, token_budget) in [
        (Value::Null, None, None),
        (json!({"type": "disabled"}), Some(false), None),
        (json!({"type": "adaptive", "display": "omitted"}), Some(true), None),
        (json!({"type": "enabled", "budget_tokens": 7}), Some(true), Some(7)),
    ] {
        let got = chat(json!({"thinking": thinking, "output_config": {"effort": "high"}}));
        assert_eq!(got.thinking, Thinking { enabled, effort: high, token_budget });
    }
}

#[test]
fn a_refusal_names_what_is_wrong() {
    let saying = |role, content| json!({"messages": [{"role": role, "content": content}]});
    let image = json!([{"type": "image", "source": {"type": "file", "file_id": "f"}}]);
    let result = json!([{"type": "tool_result", "tool_use_id": "a", "content": image}]);
    let format = json!({"format": {"type": "json_schema", "schema": {}}});
    for (more, want) in [
        (json!({"max_tokens": null}), "max_tokens is required"),
        (json!({"system": "Be brief", "messages": []}), "at least one message"),
        (saying("tool", json!("Hi")), "messages[0].role: unknown variant `tool`"),
        (saying("user", Value::Null), "messages[0].content is required"),
        (saying("user", json!(7)), "messages[0].content: invalid type"),
        (saying("user", json!([{"type": "text"}])), "messages[0].content[0].text is required"),
        (saying("user", json!([{"type": "tool_use"}])), r#"has the type "tool_use""#),
        (saying("user", result), r#"messages[0].content[0].content[0].source has the type "file""#),
        (json!({"tools": [{"type": "web_search_20250305"}]}), r#""web_search_20250305""#),
        (json!({"tools": [{"name": "f"}]}), "tools[0] has no input_schema"),
        (json!({"tool_choice": {"type": "tool", "name": "f"}}), "not among the tools"),
        (json!({"mcp_servers": [{}]}), "mcp_servers"),
        (json!({"output_config": format, "structured_outputs": {"regex": "a"}}), "keep one"),
    ] {
        let error = read(more).unwrap_err();
        assert!(error.status == 400 && error.message.contains(want), "{error:?}");
    }
}

fn head() -> Head {
    Head {
        id: "msg_1".into(),
        model: "m".into(),
        prompt_tokens: 20,
        max_tokens: Some(9),
        stop_sequences: vec!["END".into()],
    }
}

fn finish(reason: FinishReason, stop: Option<&str>, completion_tokens: u32) -> Finish {
    let usage =
        Usage { prompt_tokens: 20, cached_tokens: 16, completion_tokens, reasoning_tokens: 2 };
    Finish { reason, stop: stop.map(|it| Stop::String(it.into())), usage }
}

fn call(index: u32, id: &str, arguments: &str) -> Part<ToolCallDelta> {
    let name = id.to_uppercase();
    Part::Call(ToolCallDelta { index, id: id.into(), name, arguments: arguments.into() })
}

#[test]
fn each_end_has_its_stop_reason() {
    use FinishReason::{Length, Stop, ToolCalls};
    for (finish, reason, sequence) in [
        (finish(Stop, None, 9), "end_turn", None),
        (finish(Stop, Some("END"), 9), "stop_sequence", Some("END")),
        (finish(Stop, Some("the model's own"), 3), "end_turn", None),
        (finish(ToolCalls, None, 3), "tool_use", None),
        (finish(Length, None, 9), "max_tokens", None),
        (finish(Length, None, 8), "model_context_window_exceeded", None),
    ] {
        let want = json!({"stop_reason": reason, "stop_sequence": sequence});
        assert_eq!(json!(head().ending(&finish)), want);
    }
}

#[test]
fn an_input_keeps_its_digits_and_is_empty_if_it_was_cut_off() {
    let long = r#"{"n": 12345678901234567890123}"#;
    let parts = [call(0, "a", long), call(1, "b", r#"{"path": "/ho"#)].into_iter().collect();
    let got = serde_json::to_string(&head().message(&Chunk { parts, ..Chunk::default() })).unwrap();
    assert!(got.contains(long) && got.contains(r#""name":"B","input":{}"#), "{got}");
}

async fn events_of(chunks: Vec<Result<Chunk, Error>>) -> Vec<Value> {
    events::of_answer(head(), stream::iter(chunks)).collect().await
}

#[tokio::test]
async fn a_stream_has_a_block_for_each_part_in_order() {
    let chunk = |parts: Vec<_>, finish| {
        Ok(Chunk { parts: parts.into_iter().collect(), finish, ..Chunk::default() })
    };
    let got = events_of(vec![
        chunk(vec![Part::Reasoning("H".into())], None),
        chunk(vec![], None),
        chunk(vec![Part::Reasoning("m".into()), call(0, "a", "{")], None),
        chunk(vec![call(0, "", "}"), call(1, "b", "{}"), Part::Text("So".into())], None),
        chunk(vec![], Some(finish(FinishReason::ToolCalls, None, 7))),
    ]);
    let got = got.await;
    let start =
        |i, block| json!({"type": "content_block_start", "index": i, "content_block": block});
    let delta = |i, delta| json!({"type": "content_block_delta", "index": i, "delta": delta});
    let input = |i, json| delta(i, json!({"type": "input_json_delta", "partial_json": json}));
    let stop = |i| json!({"type": "content_block_stop", "index": i});
    let want = [
        start(0, json!({"type": "thinking", "thinking": "", "signature": ""})),
        delta(0, json!({"type": "thinking_delta", "thinking": "H"})),
        delta(0, json!({"type": "thinking_delta", "thinking": "m"})),
        delta(0, json!({"type": "signature_delta", "signature": "unsigned"})),
        stop(0),
        start(1, json!({"type": "tool_use", "id": "a", "name": "A", "input": {}})),
        input(1, "{"),
        input(1, "}"),
        stop(1),
        start(2, json!({"type": "tool_use", "id": "b", "name": "B", "input": {}})),
        input(2, "{}"),
        stop(2),
        start(3, json!({"type": "text", "text": ""})),
        delta(3, json!({"type": "text_delta", "text": "So"})),
        stop(3),
        json!({
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use", "stop_sequence": null},
            "usage": {
                "input_tokens": 4, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 16,
                "output_tokens": 7, "output_tokens_details": {"thinking_tokens": 2},
            },
        }),
        json!({"type": "message_stop"}),
    ];
    assert_eq!(got[0]["message"]["usage"]["input_tokens"], 20);
    assert_eq!(got[1..], want);
}

#[tokio::test]
async fn a_stream_that_breaks_off_ends_with_its_error() {
    let error = json!({"type": "overloaded_error", "message": Error::NoWorker.to_string()});
    assert_eq!(
        events_of(vec![Err(Error::NoWorker)]).await[1..],
        [json!({"type": "error", "error": error})]
    );
}
