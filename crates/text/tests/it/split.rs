//! Tool calls and reasoning, however the text is divided.

use baton_text::ToolFormat::{Granite, Hermes, Llama3, Mistral, Qwen3Coder};
use baton_text::{Detokenizer, Part, ReasoningFormat, Splitter, ToolChoice, ToolFormat, Tools};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::reference::{BOS, EOS, load, with_template};

const ARGUMENTS: &str = r#"{"n": 7, "o": {"s": "}"}}"#;
const TRICKY: &str = r#"{"s": "\"</tool_call>\\", "l": ["]", {"name": "é🦀"}]}"#;

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    /// Name and arguments.
    calls: Vec<(String, String)>,
    ends_in_calls: bool,
}

fn parsed(text: &str, calls: &[(&str, &str)]) -> Parsed {
    let calls: Vec<_> = calls.iter().map(|&(name, json)| (name.into(), json.into())).collect();
    Parsed { text: text.into(), ends_in_calls: !calls.is_empty(), calls, ..Parsed::default() }
}

fn tools(is_parallel: bool) -> Tools {
    let properties = json!({
        "n": {"type": "integer"}, "o": {"type": "object"}, "s": {"type": "string"},
        "b": {"type": "boolean"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let tool = |name| {
        let function = json!({"name": name, "parameters": {"properties": properties}});
        json!({"type": "function", "function": function})
    };
    Tools::new(vec![tool("f"), tool("g")], ToolChoice::Auto, is_parallel).unwrap()
}

fn calls_in(format: ToolFormat) -> Splitter {
    Splitter::default().with_calls(format, &tools(true))
}

fn run<'a>(mut splitter: Splitter, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let mut all = Parsed::default();
    let mut sink = |part: Part<'_>| match part {
        Part::Text(text) => all.text += text,
        Part::Reasoning(text) => all.reasoning += text,
        Part::Call(name) => all.calls.push((name.into(), String::new())),
        Part::Arguments(json) => all.calls.last_mut().unwrap().1 += json,
    };
    pieces.into_iter().for_each(|piece| splitter.push(piece, &mut sink));
    let ends_in_calls = splitter.finish(&mut sink);
    Parsed { ends_in_calls, ..all }
}

/// In one piece, split at every offset, and a character at a time.
#[track_caller]
fn check(splitter: impl Fn() -> Splitter, answer: &str, want: &Parsed) {
    let answer = answer.replace("$A", ARGUMENTS).replace("$T", TRICKY);
    for (at, _) in answer.char_indices() {
        assert_eq!(run(splitter(), [&answer[..at], &answer[at..]]), *want, "{answer:?} at {at}");
    }
    assert_eq!(run(splitter(), answer.split_inclusive(|_| true)), *want, "{answer:?}");
}

#[test]
fn every_format_gives_the_same_calls_at_every_split() {
    let (f, g) = (r#"{"name": "f", "arguments": $A}"#, r#"{"arguments": $T, "name": "g"}"#);
    let llama = |call: &str| call.replace("arguments", "parameters");
    let with_id = f.replace("$A", r#"$A, "id": "a1b2c3d4e", "n": 1"#);
    for (format, text, answer) in [
        (Hermes, "", format!("<tool_call>\n{f}\n</tool_call>\n<tool_call>\n{g}\n</tool_call>\n")),
        (
            Hermes,
            "a <b>\nc",
            format!("a <b>\n<tool_call>{f}</tool_call><tool_call>{g}</tool_call>\nc"),
        ),
        (Hermes, "", format!("<tool_call>{f}<tool_call>{g}")),
        (Llama3, "", format!("{}; {}", llama(f), llama(g))),
        (Llama3, "So", format!("So <|python_tag|>{}\n{g}", llama(f))),
        (Mistral, "", format!("[TOOL_CALLS] [{with_id}, {g}]")),
        (Mistral, "[1]", "[1][TOOL_CALLS]f[ARGS]$A[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]$T".into()),
        (Granite, "", format!("<|tool_call|>[{f}, {g}]")),
        (Granite, "", format!(" [\n  {f},\n  {g}\n]\n")),
        (Granite, "Wait.", format!("Wait.<tool_call>[{f},{g}]")),
    ] {
        check(|| calls_in(format), &answer, &parsed(text, &[("f", ARGUMENTS), ("g", TRICKY)]));
        let single = || Splitter::default().with_calls(format, &tools(false));
        check(single, &answer, &parsed(text, &[("f", ARGUMENTS)]));
    }
}

#[test]
fn qwen3_coder_parameters_take_the_types_of_the_schema() {
    for (parameters, want) in [
        (&[("n", "7"), ("o", r#"{"s": "}"}"#)][..], ARGUMENTS),
        (&[("s", "7"), ("b", "True"), ("u", "7")], r#"{"s": "7", "b": true, "u": "7"}"#),
        (&[("s", "\n a \"<b>\" \n"), ("u", "None")], r#"{"s": "\n a \"<b>\" \n", "u": null}"#),
        (&[("s", ""), ("n", "many"), ("new", "[1]")], r#"{"s": "", "n": "many", "new": [1]}"#),
        (&[], "{}"),
    ] {
        let element = |(key, value): &(_, _)| format!("<parameter={key}>\n{value}\n</parameter>\n");
        let elements: String = parameters.iter().map(element).collect();
        let call = |end| format!("<tool_call>\n<function=f>\n{elements}{end}</tool_call>");
        let answer = format!("Sure.\n\n{}\n{}", call("</function>\n"), call(""));
        check(|| calls_in(Qwen3Coder), &answer, &parsed("Sure.", &[("f", want), ("f", want)]));
    }
}

#[test]
fn loose_calls_are_understood() {
    for (call, arguments) in [
        (r#"{"name": "f"}"#, "{}"),
        (r#"{"name":"f","arguments":null}"#, "{}"),
        (r#"{"name": "f", "arguments": "{\"n\": 7}"}"#, r#"{"n": 7}"#),
        (r#"{"type": "function", "name": "\u0066", "arguments": {}}"#, "{}"),
        (r#"{"name": "f", "arguments": $A"#, ARGUMENTS),
    ] {
        let answer = format!("<tool_call>{call}\n</tool_call>");
        check(|| calls_in(Hermes), &answer, &parsed("", &[("f", arguments)]));
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for format in [Hermes, Qwen3Coder, Llama3, Mistral, Granite] {
        for answer in [
            " Plain text, with space around it \n",
            r#"{"name": "Ada", "parameters": {}}"#,
            r#"[{"age": 3}, 2]"#,
            "{a; b}",
            "]",
            "<tool_call>\n{\"name\": \"other\", \"arguments\": {}}\n</tool_call>",
            "<tool_call><function=other></function></tool_call>",
            "Write <tool_call> or [TOOL_CALLS] or <|tool_call|> or <|python_tag|>print(1)",
            "Cut off: <tool_call>{\"na",
            "Cut off: <tool_",
        ] {
            check(|| calls_in(format), answer, &parsed(answer, &[]));
        }
    }
}

#[test]
fn arguments_stream_and_a_call_that_is_cut_off_is_not_complete() {
    for (format, answer) in [
        (Hermes, r#"<tool_call>{"name": "f", "arguments": {"s": "ab"#),
        (Qwen3Coder, "<tool_call><function=f><parameter=s>ab"),
    ] {
        let want = Parsed { ends_in_calls: false, ..parsed("", &[("f", r#"{"s": "ab"#)]) };
        check(|| calls_in(format), answer, &want);
    }
}

#[test]
fn endless_whitespace_is_not_held_back() {
    let space = " \n\u{2003}".repeat(1000);
    for format in [Hermes, Qwen3Coder, Llama3, Mistral, Granite] {
        for start in ["", "a", "<think>a", "<tool_call>", "<tool_call><function=f>"] {
            let mut splitter = calls_in(format).with_reasoning(ReasoningFormat::Think, "");
            let mut released = 0;
            splitter.push(&format!("{start}{space}"), &mut |part| {
                if let Part::Text(text) | Part::Reasoning(text) = part {
                    released += text.len();
                }
            });
            assert!(released >= space.len() - 128, "{format} after {start:?}: {released}");
        }
    }
}

#[test]
fn reasoning_is_split_from_the_answer() {
    use ReasoningFormat::{Granite, Mistral, Think};
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    let musing = format!("<think>{call}</think>\n{call}");
    for (format, prompt_end, answer, reasoning, want) in [
        (Think, "", "\n<think>\na </b>\n</think>\n\nYes.", "a </b>", parsed("Yes.", &[])),
        (Think, "bot<think>\n", "a\n</think>\nYes.", "a", parsed("Yes.", &[])),
        (Think, "<think>\n\n</think>\n\n", " Yes.", "", parsed(" Yes.", &[])),
        (Think, "", "Use <think>a</think>", "", parsed("Use <think>a</think>", &[])),
        (Think, "", "<think>cut </thi", "cut </thi", parsed("", &[])),
        (Think, "", "<thi", "", parsed("<thi", &[])),
        (Think, "", &musing, call, parsed("", &[("f", "{}")])),
        (Mistral, "", "[THINK]a[/THINK]b", "a", parsed("b", &[])),
        (
            Granite,
            "",
            "Here is my thought process: a\nHere is my response: b",
            "a",
            parsed("b", &[]),
        ),
    ] {
        let want = Parsed { reasoning: reasoning.into(), ..want };
        check(|| calls_in(Hermes).with_reasoning(format, prompt_end), answer, &want);
    }
}

#[test]
fn a_marker_is_shown_although_it_is_a_special_token() {
    let tokenizer = load("byte_level", &[]).unwrap().into();
    let mut detokenizer =
        Detokenizer::new(tokenizer, &[], true).showing(["<s>", "<x>"].into_iter());
    let mut text = String::new();
    [EOS, BOS, EOS].into_iter().for_each(|id| detokenizer.push(id, &mut text));
    assert_eq!(text, "<s>");
}

#[test]
fn formats_come_from_the_template_unless_they_are_named() {
    let think = Some(ReasoningFormat::Think);
    for (template, tools, reasoning) in [
        ("<|im_start|>", None, None),
        ("<tool_call></tool_call> </think>", Some(Hermes), think),
        ("<tool_call><function=<parameter=</tool_call>", Some(Qwen3Coder), None),
        ("<|start_header_id|>", None, None),
        ("<|start_header_id|>ipython", Some(Llama3), None),
        ("[TOOL_CALLS] [THINK]", Some(Mistral), Some(ReasoningFormat::Mistral)),
        ("respond with <|tool_call|>", Some(Granite), None),
    ] {
        let tokenizer = with_template("word_level", template);
        assert_eq!((tokenizer.tool_format(), tokenizer.reasoning_format()), (tools, reasoning));
    }
    let files = [
        ("chat_template.jinja", "[TOOL_CALLS]".into()),
        (baton_text::TOOL_FORMAT_FILE, Llama3.to_string()),
        (baton_text::REASONING_FORMAT_FILE, "qwen3".into()),
    ];
    let tokenizer = load("word_level", &files).unwrap();
    assert_eq!((tokenizer.tool_format(), tokenizer.reasoning_format()), (Some(Llama3), think));
    assert!("xml".parse::<ToolFormat>().unwrap_err().to_string().contains("hermes, qwen3_coder"));
}

proptest! {
    #[test]
    fn markup_in_any_order_without_a_known_name_loses_nothing(
        format in prop::sample::select(vec![Hermes, Qwen3Coder, Llama3, Mistral, Granite]),
        pieces in prop::collection::vec(prop::sample::select(vec![
            "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", "<",
            "<function=", ">", "[", "]", "{", "}", ",", ":", ";", "\"", "\"name\"", " ", "é", "\\",
        ]), 0..24),
    ) {
        prop_assert_eq!(run(calls_in(format), pieces.clone()), parsed(&pieces.concat(), &[]));
    }

    #[test]
    fn any_string_survives_as_an_argument(text in any::<String>()) {
        let want = json!({"s": text});
        for (format, answer) in [
            (Hermes, format!(r#"<tool_call>{{"name": "f", "arguments": {want}}}"#)),
            (Qwen3Coder, format!("<tool_call><function=f><parameter=s>\n{text}\n</parameter></function>")),
        ] {
            let calls = run(calls_in(format), [&*answer]).calls;
            prop_assert_eq!(&serde_json::from_str::<Value>(&calls[0].1).unwrap(), &want);
        }
    }
}
