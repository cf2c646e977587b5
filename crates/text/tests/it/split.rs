//! Tool calls and reasoning, however the text is divided.

use baton_text::ToolFormat::{
    DeepSeekV3, DeepSeekV31, DeepSeekV32, Gemma4, Glm, Granite, Hermes, KimiK2, Llama3, MiniMaxM2,
    Mistral, Nemotron, Qwen3Coder,
};
use baton_text::{Detokenizer, Piece, ReasoningFormat, Splitter, ToolChoice, ToolFormat, Tools};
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
        "r": {"$ref": "#/$defs/text"}, "e": {"enum": ["true", "1"]}, "l": {"type": "array"},
        "a": {"allOf": [{"$ref": "#/$defs/loop"}]}, "m": {"type": ["string", "integer", "array"]},
    });
    let definitions = json!({
        "text": {"type": "string"},
        "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"const": "7"}]},
        "more": {"properties": {"x": {"type": "string"}}},
    });
    let parameters = json!({"properties": properties, "$defs": definitions, "allOf": [{"$ref": "#/$defs/more"}]});
    let tool = |name| {
        let function = json!({"name": name, "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    Tools::new(vec![tool("f"), tool("g")], ToolChoice::Auto, is_parallel).unwrap()
}

fn calls_in(format: ToolFormat) -> Splitter {
    Splitter::default().with_calls(format, &tools(true))
}

fn run<'a>(mut splitter: Splitter, pieces: impl IntoIterator<Item = &'a str>) -> Parsed {
    let mut all = Parsed::default();
    let mut sink = |piece: Piece<'_>| match piece {
        Piece::Text(text) => all.text += text,
        Piece::Reasoning(text) => all.reasoning += text,
        Piece::Call(name) => all.calls.push((name.into(), String::new())),
        Piece::Arguments(json) => all.calls.last_mut().unwrap().1 += json,
    };
    pieces.into_iter().for_each(|piece| splitter.push(piece, &mut sink));
    let ends_in_calls = splitter.finish(false, &mut sink);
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

/// Spells the markers of a section `«»`, of a call `‹›` and of its separator `|`.
fn section(markers: [&str; 5], text: &str) -> String {
    let marker = |it| "«»‹›|".chars().position(|own| own == it).map(|at| markers[at]);
    text.chars().map(|it| marker(it).map_or(it.into(), String::from)).collect()
}

fn deepseek(text: &str) -> String {
    let names = ["calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep"];
    section(names.map(|name| format!("<｜tool▁{name}｜>")).each_ref().map(|it| &**it), text)
}

fn kimi(text: &str) -> String {
    let names = ["s_section_begin", "s_section_end", "_begin", "_end", "_argument_begin"];
    section(names.map(|name| format!("<|tool_call{name}|>")).each_ref().map(|it| &**it), text)
}

#[test]
fn a_header_needs_a_known_tool_and_no_arguments() {
    check(|| calls_in(DeepSeekV31), &deepseek("«‹f|›»"), &parsed("", &[("f", "{}")]));
    for text in ["«‹h|{}›»", "«‹f{}›»", "«‹g|f{}›»", "«‹f", &format!("«‹{}|{{}}", " ".repeat(600))]
    {
        check(|| calls_in(DeepSeekV31), &deepseek(text), &parsed(&deepseek(text), &[]));
    }
    let unknown = kimi("«‹functions.f:x|{}›»");
    check(|| calls_in(KimiK2), &unknown, &parsed(&unknown, &[]));
}

#[test]
fn values_in_elements_keep_their_lines_and_take_the_types_of_the_schema() {
    let glm = |key: &str, value: &str, _| {
        format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n")
    };
    let minimax =
        |key: &str, value: &str, _| format!("<parameter name=\"{key}\">{value}</parameter>\n");
    let dsml = |key: &str, value: &str, is_string: bool| {
        format!(
            "<｜DSML｜parameter name=\"{key}\" string=\"{is_string}\">{value}</｜DSML｜parameter>\n"
        )
    };
    type Element = fn(&str, &str, bool) -> String;
    let formats: [(_, Element, _); 3] = [
        (Glm, glm, "<tool_call>f\n%</tool_call>"),
        (
            MiniMaxM2,
            minimax,
            "<minimax:tool_call>\n<invoke name=\"f\">\n%</invoke>\n</minimax:tool_call>",
        ),
        (
            DeepSeekV32,
            dsml,
            "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n%</｜DSML｜invoke>\n\
             </｜DSML｜function_calls>",
        ),
    ];
    for (format, element, call) in formats {
        for (parameters, want) in [
            (&[("n", "7", false), ("o", r#"{"s": "}"}"#, false)][..], ARGUMENTS),
            (&[("s", "\n7 <b>\n", true), ("n", "7", true)], r#"{"s": "\n7 <b>\n", "n": 7}"#),
            (&[], "{}"),
        ] {
            let elements: String = parameters.iter().map(|it| element(it.0, it.1, it.2)).collect();
            let call = call.replace('%', &elements);
            let answer = format!("So.\n\n{call}\n{call}");
            check(|| calls_in(format), &answer, &parsed("So.", &[("f", want), ("f", want)]));
        }
        let unknown = call.replace('%', "").replace("\"f", "\"h").replace(">f", ">h");
        check(|| calls_in(format), &unknown, &parsed(&unknown, &[]));
    }
    // Where the schema allows both, DeepSeek's mark decides.
    for (is_string, want) in [(true, r#"{"m": "7"}"#), (false, r#"{"m": 7}"#)] {
        let call = formats[2].2.replace('%', &dsml("m", "7", is_string));
        check(|| calls_in(DeepSeekV32), &call, &parsed("", &[("f", want)]));
    }
    let mention = "Write <tool_call>f and then its keys.";
    check(|| calls_in(Glm), mention, &parsed(mention, &[]));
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
        (Hermes, "", format!("<tool_call>[{f}, {g}]</tool_call>")),
        (Nemotron, "So.", format!("So.\n\n<TOOLCALL>[{f}, {g}]</TOOLCALL>\n")),
        (Llama3, "", format!("{}; {}", llama(f), llama(g))),
        (Llama3, "So", format!("So <|python_tag|>{}\n{g}", llama(f))),
        (Mistral, "", format!("[TOOL_CALLS] [{with_id}, {g}]")),
        (Mistral, "[1]", "[1][TOOL_CALLS]f[ARGS]$A[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]$T".into()),
        (Granite, "", format!("<|tool_call|>[{f}, {g}]")),
        (Granite, "", format!(" [\n  {f},\n  {g}\n]\n")),
        (Granite, "Wait.", format!("Wait.<tool_call>[{f},{g}]")),
        (
            DeepSeekV3,
            "So.",
            deepseek("So.\n«‹function|f\n```json\n$A\n```›\n‹function|g\n```\n$T›»"),
        ),
        (DeepSeekV31, "So.", deepseek("So.«‹f|$A›‹g|$T›»")),
        (KimiK2, "So.", kimi("So.«\n‹ functions.f:0 | $A ›\n‹g:12|$T›\n»")),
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
        (&[("r", "2"), ("e", "true")], r#"{"r": "2", "e": "true"}"#),
        (&[("a", "7"), ("x", "7"), ("m", "1.10")], r#"{"a": "7", "x": "7", "m": "1.10"}"#),
        (&[("l", "['red', \"it's\", 'a\\'b']")], r#"{"l": ["red", "it's", "a'b"]}"#),
        (&[("o", "{'a': (1, None), 'b': True,}")], r#"{"o": {"a": [1, null], "b": true}}"#),
        (&[("l", "[red, 2]"), ("m", "[see below]")], r#"{"l": ["red", 2], "m": "[see below]"}"#),
        (&[("l", "[1] or [2]"), ("u", "none")], r#"{"l": "[1] or [2]", "u": "none"}"#),
        (&[("s", "</function>\n</tool_call>")], r#"{"s": "</function>\n</tool_call>"}"#),
        (
            &[("s", "a\n<parameter=s>\n<parameter=z>")],
            r#"{"s": "a\n<parameter=s>\n<parameter=z>"}"#,
        ),
    ] {
        let element = |(key, value): &(_, _)| format!("<parameter={key}>\n{value}\n</parameter>\n");
        let elements: String = parameters.iter().map(element).collect();
        let call = |end| format!("<tool_call>\n<function=f>\n{elements}{end}</tool_call>");
        let answer = format!("Sure.\n\n{}\n{}", call("</function>\n"), call(""));
        check(|| calls_in(Qwen3Coder), &answer, &parsed("Sure.", &[("f", want), ("f", want)]));
    }
}

#[test]
fn qwen3_coder_calls_may_lack_tags() {
    let want = r#"{"s": "a.txt", "n": 7}"#;
    let (s, n) = ("<parameter=s>\na.txt\n", "<parameter=n>\n7\n");
    for call in [
        format!("<tool_call>\n<function=f>\n{s}</parameter>\n{n}</function>\n</tool_call>"),
        format!("<tool_call>\n<function=f>\n{s}{n}</function>\n</tool_call>"),
        format!("<tool_call>\n<function=f>\n{s}{n}</tool_call>"),
        format!("<function=f>\n{s}</parameter>\n{n}</parameter>\n</function>"),
        format!("<function=f>\n{s}{n}</function>\n</tool_call>"),
    ] {
        let answer = format!("So:\n{call}\n{call}\nDone.");
        check(|| calls_in(Qwen3Coder), &answer, &parsed("So:\nDone.", &[("f", want); 2]));
    }
    let answer = format!("<tool_call>\n<function=f>\n{s}</function>\n</tool_call>");
    check(|| calls_in(Qwen3Coder), &answer, &parsed("", &[("f", r#"{"s": "a.txt"}"#)]));
}

#[test]
fn slips_in_json_are_mended_in_every_format() {
    for (written, want) in [
        ("{\"s\": \"a\nb\tc\"}", r#"{"s": "a\nb\tc"}"#),
        (r#"{"s": "C:\users\d+\u00e9"}"#, r#"{"s": "C:\\users\\d+\u00e9"}"#),
        (r#"{"s": "say "hi" now"}"#, r#"{"s": "say \"hi\" now"}"#),
        (r#"{'s': 'a"\x41', b: True, "l": [1,],}"#, r#"{"s": "a\"\u0041", "b": true, "l": [1]}"#),
        ("{\"n\": 1\n\"l\": [2}", "{\"n\": 1,\n\"l\": [2]}"),
        (r#"{ "n" : 12345678901234567890123 }"#, r#"{ "n" : 12345678901234567890123 }"#),
    ] {
        let call = format!(r#"{{"name": "f", "arguments": {written}}}"#);
        for (format, answer) in [
            (Hermes, format!("<tool_call>{call}</tool_call>")),
            (Llama3, call.clone()),
            (Granite, format!("[{call}]")),
            (Mistral, format!("[TOOL_CALLS]f[ARGS]{written}")),
        ] {
            check(|| calls_in(format), &answer, &parsed("", &[("f", want)]));
        }
    }
}

#[test]
fn arguments_that_cannot_be_made_out_do_not_finish_as_a_call() {
    for (written, sent) in [(r#"{"n": }"#, r#"{"n": null}"#), ("[1]", "{}"), (r#""n""#, "n")] {
        let answer = format!(r#"<tool_call>{{"name": "f", "arguments": {written}}}</tool_call>"#);
        let want = Parsed { ends_in_calls: false, ..parsed("", &[("f", sent)]) };
        check(|| calls_in(Hermes), &answer, &want);
    }
}

#[test]
fn gemma4_calls_become_json() {
    for (written, want) in [
        ("{}", "{}"),
        ("", "{}"),
        ("{n:-7,b:true,u:null}", r#"{"n":-7,"b":true,"u":null}"#),
        ("{s:~a \"b\",}\\n\n<|<tool_call|>~}", r#"{"s":"a \"b\",}\\n\n<|<tool_call|>"}"#),
        ("{o:{~a:b~:[1.5,~~,{my key:None}]}}", r#"{"o":{"a:b":[1.5,"",{"my key":null}]}}"#),
        ("{s:90210,r:12:30,o:{s:1}}", r#"{"s":"90210","r":"12:30","o":{"s":1}}"#),
        ("(n=7, s=~a~)", r#"{"n":7, "s":"a"}"#),
        ("{n:7", r#"{"n":7}"#),
    ] {
        let call = format!("<|tool_call>call:f{}<tool_call|>", written.replace('~', "<|\"|>"));
        check(|| calls_in(Gemma4), &format!("So:{call}{call}"), &parsed("So:", &[("f", want); 2]));
    }
    assert!(calls_in(Gemma4).markers().eq(["<|tool_call>", "<|\"|>", "<tool_call|>"]));
}

#[test]
fn calls_that_end_unclosed_reasoning_are_calls() {
    let json = r#"{"name": "f", "arguments": {}}"#;
    for (format, call) in [
        (Hermes, format!("<tool_call>\n{json}\n</tool_call>")),
        (Qwen3Coder, "<tool_call>\n<function=f>\n</function>\n</tool_call>".into()),
        (Qwen3Coder, "<function=f></function>".into()),
        (Mistral, "[TOOL_CALLS]f[ARGS]{}".into()),
        (Gemma4, "<|tool_call>call:f{}<tool_call|>".into()),
    ] {
        let splitter = || calls_in(format).with_reasoning(ReasoningFormat::Think, "<think>");
        let mused = format!("Hm {call} or\n{call}");
        let only = |text: &str| Parsed { reasoning: text.into(), ..Parsed::default() };
        let want = Parsed { reasoning: format!("Hm {call} or"), ..parsed("", &[("f", "{}"); 2]) };
        check(splitter, &format!("{mused}\n{call}\n"), &want);
        check(splitter, &format!("{mused}\n</think>"), &only(&mused));
        let begun = format!("Hm {}", &call[..call.len() / 2]);
        check(splitter, &begun, &only(&begun));

        let (mut cut_off, mut reasoning) = (splitter(), String::new());
        let mut sink = |piece: Piece<'_>| match piece {
            Piece::Reasoning(text) => reasoning += text,
            other => assert_eq!(other, Piece::Text("")),
        };
        cut_off.push(&mused, &mut sink);
        assert!(!cut_off.finish(true, &mut sink));
        assert_eq!(reasoning, mused);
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
        ("{'name': 'f', 'arguments': {'n': 7", r#"{"n": 7}"#),
        (r#"{"name": "f", "arguments": {}, "parameters": {}}"#, "{}"),
    ] {
        let answer = format!("<tool_call>{call}\n</tool_call>");
        check(|| calls_in(Hermes), &answer, &parsed("", &[("f", arguments)]));
    }
}

#[test]
fn what_is_no_call_stays_text() {
    for format in [Hermes, Qwen3Coder, Llama3, Mistral, Granite, Gemma4] {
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
            "Write <function=f> and then <function=other></function>",
            "call: me <|tool_call>call:other{}<tool_call|>",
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
                if let Piece::Text(text) | Piece::Reasoning(text) = part {
                    released += text.len();
                }
            });
            assert!(released >= space.len() - 256, "{format} after {start:?}: {released}");
        }
    }
}

#[test]
fn reasoning_is_split_from_the_answer() {
    use ReasoningFormat::{Gemma4, Granite, Mistral, Think};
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
        (Gemma4, "", "<|channel>thought\na\n<channel|>b", "a", parsed("b", &[])),
        (Gemma4, "<|channel>thought\n", "though<channel|>b", "though", parsed("b", &[])),
        (Gemma4, "<|channel>thought\n<channel|>", "thought\n<", "", parsed("thought\n<", &[])),
        (Gemma4, "", "b<|channel>thought\na<channel|>c<channel|>", "a", parsed("bc", &[])),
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
        ("<|im_start|>{{ tools }}", None, None),
        ("<tool_call></tool_call> </think>", Some(Hermes), think),
        ("<tool_call><function=<parameter=</tool_call>", Some(Qwen3Coder), None),
        ("<|start_header_id|>{{ tools }}", None, None),
        ("<|start_header_id|>ipython", Some(Llama3), None),
        ("[TOOL_CALLS] [THINK]", Some(Mistral), Some(ReasoningFormat::Mistral)),
        ("respond with <|tool_call|>", Some(Granite), None),
        ("<|channel> <|tool_call><tool_call|>", Some(Gemma4), Some(ReasoningFormat::Gemma4)),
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

#[test]
fn an_answer_of_calls_that_is_cut_off_has_no_text() {
    let splitter = || calls_in(Hermes).with_calls_or_text();
    let answer = r#"<tool_call>[{"name": "f", "arguments": {}}, {"na"#;
    check(splitter, answer, &parsed("", &[("f", "{}")]));
}
