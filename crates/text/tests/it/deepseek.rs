//! The prompts of DeepSeek and Kimi, whose folders leave a part of them to the server.

use std::time::SystemTime;

use baton_text::ToolFormat::{
    DeepSeekV3, DeepSeekV31, DeepSeekV32, Glm, Hermes, KimiK2, MiniMaxM2,
};
use baton_text::{
    Chat, Ending, Function, Message, Parts, ReasoningFormat, TOOL_FORMAT_FILE, Thinking, Tokenizer,
    ToolCall, ToolChoice, ToolFormat, Tools,
};
use serde_json::json;

use crate::reference::load;

const SEPARATOR: &str = "<｜tool▁sep｜>";

/// Like V3.1's, it ignores the tools, adds the arguments to a string, and has its own switch.
const V31: &str = "
{%- for m in messages %}{{ m.content }}
    {%- for call in m.tool_calls %}
        {{- '<｜tool▁calls▁begin｜>' + call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}
    {%- endfor %};
{%- endfor %}{{ '<think>' if thinking else '</think>' }}";

const KIMI: &str = "
{%- if tools %}tool_declare<|im_middle|>{{ tools | tojson(separators=(',', ':')) | length }}{% endif %}
{%- for m in messages %}
    {%- for call in m.get('tool_calls', []) %} call {{ call.id }}{% endfor %}
    {%- if m.role == 'tool' %} result {{ m.tool_call_id }}{% endif %}
{%- endfor %}";

fn tokenizer(model_type: &str, template: Option<&str>, parser: Option<&str>) -> Tokenizer {
    let config = json!({"chat_template": template, "additional_special_tokens": [SEPARATOR]});
    let mut files = vec![
        ("config.json", json!({"model_type": model_type}).to_string()),
        ("tokenizer_config.json", config.to_string()),
    ];
    files.extend(parser.map(|name| (TOOL_FORMAT_FILE, name.to_owned())));
    load("byte_level", &files).unwrap()
}

fn tools(description: &str) -> Tools {
    let parameters = Some(r#"{"type":"object"}"#);
    let function =
        Function { name: "f", description: Some(description), parameters, strict: false };
    Tools::from_functions([function], ToolChoice::Auto, true).unwrap()
}

/// The assistant reasons and calls `f` once for each id, and gets the results in reverse order.
fn exchange(ids: &[&str]) -> Vec<Message> {
    let arguments = r#"{"s": "é\"", "l": [1]}"#;
    let call =
        |id: &&str| ToolCall { id: (*id).into(), name: "f".into(), arguments: arguments.into() };
    let parts = Parts::from_fields("Hm".into(), String::new(), ids.iter().map(call));
    let result = |id: &&str| Message { tool_call_id: (*id).into(), ..Message::new("tool", *id) };
    let asked = [Message::new("user", "Hi"), Message { parts, ..Message::new("assistant", "") }];
    asked.into_iter().chain(ids.iter().rev().map(result)).collect()
}

fn thinking(chat: Chat) -> Chat {
    Chat { thinking: Thinking { enabled: Some(true), ..Thinking::default() }, ..chat }
}

#[track_caller]
fn render(tokenizer: &Tokenizer, chat: &Chat) -> String {
    tokenizer.render_chat(chat, SystemTime::UNIX_EPOCH).unwrap()
}

#[test]
fn each_format_is_detected_and_has_the_names_of_vllm() {
    for (template, format, name) in [
        ("<｜tool▁calls▁begin｜> ```json", DeepSeekV3, "deepseek_v3"),
        (V31, DeepSeekV31, "deepseek_v31"),
        ("'<' + '｜DSML｜' + 'function_calls>'", DeepSeekV32, "deepseek_v32"),
        (KIMI, KimiK2, "kimi_k2"),
        ("<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>", Glm, "glm47"),
        ("<minimax:tool_call><invoke name=", MiniMaxM2, "minimax_m2"),
    ] {
        assert_eq!((ToolFormat::detect(template), name.parse()), (Some(format), Ok(format)));
    }
    for name in ["deepseek_v3", "kimi_k2", "glm45", "minimax_m2", "minimax_m2_append_think"] {
        assert_eq!(name.parse(), Ok(ReasoningFormat::Think));
    }
}

#[test]
fn deepseek_gets_its_tools_described_and_its_arguments_as_text() {
    let deepseek = tokenizer("deepseek_v3", Some(V31), None);
    assert_eq!(deepseek.tool_format(), Some(DeepSeekV31));
    let plain = Chat::new(exchange(&["a"]));
    let turns = r#"Hi;<｜tool▁calls▁begin｜>f<｜tool▁sep｜>{"s": "é\"", "l": [1]};a;"#;
    assert_eq!(render(&deepseek, &plain), format!("{turns}</think>"));
    assert_eq!(render(&deepseek, &thinking(plain)), format!("{turns}<think>"));

    let messages = vec![Message::new("system", "Be brief."), Message::new("user", "Hi")];
    let chat = Chat { tools: tools(SEPARATOR), ..Chat::new(messages) };
    let prompt = render(&deepseek, &chat);
    let start = "Be brief.\n\n## Tools\nYou can call these tools:\n\n### f\n\
                 Description: <｜tool▁sep｜>\n\nParameters: {\"type\": \"object\"}\n\nWrite";
    assert!(prompt.starts_with(start) && prompt.ends_with("between them.;Hi;</think>"), "{prompt}");
    // The example's marker is a token, and the one in the tool's description is not.
    let tokens = deepseek.encode_chat(&chat, SystemTime::UNIX_EPOCH, 1000).unwrap().tokens;
    assert_eq!(tokens.iter().filter(|&&id| Some(id) == deepseek.token_id(SEPARATOR)).count(), 1);

    let older = tokenizer("deepseek_v3", Some(V31), Some("deepseek_v3"));
    assert!(render(&older, &chat).contains("function<｜tool▁sep｜>tool_call_name\n```json\n"));
}

#[test]
fn a_distilled_model_calls_in_the_standard_format_unless_it_is_told_otherwise() {
    let chat = Chat { tools: tools("d"), ..Chat::new(vec![Message::new("user", "Hi")]) };
    for (parser, format, words) in
        [(None, Hermes, "<tool_call>["), (Some("deepseek_v31"), DeepSeekV31, "## Tools")]
    {
        let distilled = tokenizer("qwen2", Some(V31), parser);
        assert_eq!(distilled.tool_format(), Some(format));
        assert!(render(&distilled, &chat).contains(words));
    }
}

#[test]
fn deepseek_v32_needs_no_template() {
    let deepseek = tokenizer("deepseek_v32", None, None);
    assert_eq!(deepseek.tool_format(), Some(DeepSeekV32));
    assert_eq!(deepseek.reasoning_format(), Some(ReasoningFormat::Think));
    let check = |chat: Chat, want: &str| {
        let call = "<｜DSML｜invoke name=\"f\">\n\
                    <｜DSML｜parameter name=\"s\" string=\"true\">é\"</｜DSML｜parameter>\n\
                    <｜DSML｜parameter name=\"l\" string=\"false\">[1]</｜DSML｜parameter>\n\
                    </｜DSML｜invoke>\n";
        let calls = format!(
            "\n\n<｜DSML｜function_calls>\n{call}{call}</｜DSML｜function_calls><｜end▁of▁sentence｜>\
             \n\n<function_results>\n<result>b</result>\n<result>a</result>\n</function_results>\n\n"
        );
        let want = format!("<｜begin▁of▁sentence｜><｜User｜>Hi{}", want.replace('$', &calls));
        assert_eq!(render(&deepseek, &chat), want);
    };
    let mut messages = exchange(&["a", "b"]);
    let chat = |messages: &[Message]| Chat::new(messages.into());
    check(chat(&messages), "<｜Assistant｜></think>$</think>");
    check(thinking(chat(&messages)), "<｜Assistant｜><think>Hm</think>$<think>");
    check(Chat { ending: Ending::Closed, ..chat(&messages[..1]) }, "");
    // A new question drops the reasoning before it.
    messages.extend([Message::new("assistant", "So."), Message::new("user", "And?")]);
    check(
        thinking(chat(&messages)),
        "<｜Assistant｜></think>$</think>So.<｜end▁of▁sentence｜><｜User｜>And?<｜Assistant｜><think>",
    );

    let messages = [Message::new("system", "Be brief."), Message::new("user", "Hi")];
    let prompt = render(&deepseek, &Chat { tools: tools("d"), ..chat(&messages) });
    let end = "<functions>\n{\"name\": \"f\", \"description\": \"d\", \"parameters\": \
               {\"type\": \"object\"}}\n</functions>\n<｜User｜>Hi<｜Assistant｜></think>";
    assert!(
        prompt.contains("｜>Be brief.\n\n## Tools\n\nYou") && prompt.ends_with(end),
        "{prompt}"
    );
}

#[test]
fn kimi_sees_earlier_calls_under_the_ids_that_it_writes() {
    let chat = Chat::new([exchange(&["a", "b"]), exchange(&["a"])].concat());
    let kimi = tokenizer("kimi_k2", Some(KIMI), None);
    let want =
        " call $0 call $1 result $1 result $0 call $2 result $2".replace('$', "functions.f:");
    assert_eq!(render(&kimi, &chat), want);
    assert!(render(&kimi, &Chat { tools: tools("d"), ..chat }).starts_with("tool_declare"));
}
