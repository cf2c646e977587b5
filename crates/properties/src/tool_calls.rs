//! The parser of tool calls and reasoning: a sound call comes out as it went in, and anything else
//! loses no text and does not depend on how it is divided.

use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use baton_text::ToolFormat::{
    self, DeepSeekV3, DeepSeekV31, DeepSeekV32, Gemma4, Glm, Granite, Hermes, KimiK2, Llama3,
    MiniMaxM2, Mistral, Nemotron, Qwen3Coder,
};
use baton_text::{Piece, ReasoningFormat, Splitter, ToolChoice, Tools};
use serde::de::IgnoredAny;
use serde_json::{Value, from_str, json};

use crate::draw;

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]",
    "[CALL_ID]", "<function=", "<function=f>", "</function>", "<parameter=", "<parameter=s>",
    "</parameter>", "<think>", "</think>", r#"{"name": "f""#, r#""arguments": "#, "name",
    "arguments", "f", "s", "<", ">", "[", "]", "{", "}", ",", ":", ";", "\"", "\\", " ", "\n", "é",
    "<|tool_call>", "<tool_call|>", "call:f{", GEMMA_QUOTE, "'", "(", ")", "\\u", "7",
    "<TOOLCALL>", "</TOOLCALL>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "```",
    "<minimax:tool_call>", "<invoke name=", "</invoke>", "<parameter name=", "｜DSML｜",
    "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
    "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>",
];
#[rustfmt::skip]
const FORMATS: &[ToolFormat] = &[
    Hermes, Qwen3Coder, Nemotron, Llama3, Mistral, Granite, Gemma4, DeepSeekV3, DeepSeekV31,
    DeepSeekV32, KimiK2, Glm, MiniMaxM2,
];
const GEMMA_QUOTE: &str = "<|\"|>";
const NAMES: [&str; 2] = ["f", "get.time"];

static TOOLS: LazyLock<Tools> = LazyLock::new(|| {
    let properties = json!({"s": {"type": "string"}, "o": {"type": "object"}});
    let tool = |name| {
        let function = json!({"name": name, "parameters": {"properties": properties}});
        json!({"type": "function", "function": function})
    };
    Tools::new(NAMES.map(tool).into(), ToolChoice::Auto, true).unwrap()
});

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    reasoning: String,
    text: String,
    /// Name and arguments.
    calls: Vec<(String, String)>,
    ends_in_calls: bool,
}

pub fn check(input: &mut Unstructured<'_>) -> Result<()> {
    let format = *input.choose(FORMATS)?;
    let reasons = input.arbitrary()?;
    let parse = |pieces: &mut dyn Iterator<Item = &str>| parse(format, reasons, pieces);

    let (mut answer, mut sent) = (String::new(), Vec::new());
    for _ in 0..input.int_in_range(0..=2)? {
        let name = *input.choose(&NAMES)?;
        let (string, object) = (draw::text(input, 4, WORDS)?, draw::object(input, 2, WORDS)?);
        let arguments = json!({"s": string, "o": object});
        // These formats have no way to escape their own tags.
        let tags = match format {
            Qwen3Coder => &["</parameter>", "<function="][..],
            Gemma4 => &["<|"],
            Glm => &["</arg_value>", "<tool_call>"],
            MiniMaxM2 => &["</parameter>", "<invoke name=", "<parameter name="],
            DeepSeekV32 => &["｜DSML｜"],
            _ => &[],
        };
        if !tags.iter().any(|tag| arguments.to_string().contains(tag)) {
            answer += &written(format, name, &arguments, input.arbitrary()?);
            sent.push((name.to_owned(), arguments));
        }
    }
    let parsed = parse(&mut [&*answer].into_iter());
    let read = |(name, json): &(String, String)| Some((name.clone(), json.parse().ok()?));
    assert_eq!(parsed.calls.iter().map(read).collect::<Option<Vec<_>>>(), Some(sent), "{answer:?}");
    assert_eq!((&*parsed.text, parsed.ends_in_calls), ("", !answer.is_empty()), "{answer:?}");

    for _ in 0..input.int_in_range(1..=3)? {
        let mut offset = || input.int_in_range(0..=answer.len());
        let [start, end] = [offset()?, offset()?].map(|at| answer.floor_char_boundary(at));
        answer.replace_range(start..end.max(start), &draw::text(input, 12, WORDS)?);
    }
    let parsed = parse(&mut [&*answer].into_iter());
    assert_eq!(parse(&mut answer.split_inclusive(|_| true)), parsed, "{answer:?}");
    assert!(parsed.calls.iter().all(|(name, _)| NAMES.contains(&name.as_str())), "{answer:?}");
    let is_object = |json: &str| json.starts_with('{') && from_str::<IgnoredAny>(json).is_ok();
    assert!(!parsed.ends_in_calls || parsed.calls.iter().all(|it| is_object(&it.1)), "{answer:?}");
    if parsed.calls.is_empty() && !(reasons && answer.trim_start().starts_with("<think>")) {
        assert_eq!(parsed, Parsed { text: answer, ..Parsed::default() });
    }
    Ok(())
}

/// A call as a model writes it, in one of the two ways that most formats have.
fn written(format: ToolFormat, name: &str, arguments: &Value, is_other_way: bool) -> String {
    let call = match is_other_way {
        true => json!({"arguments": arguments, "name": name}).to_string(),
        false => format!("{:#}", json!({"name": name, "arguments": arguments})),
    };
    let (string, object) = (arguments["s"].as_str().unwrap(), &arguments["o"]);
    let line = if is_other_way { "\n" } else { "" };
    match format {
        Hermes => format!("<tool_call>\n{call}\n</tool_call>\n"),
        Nemotron => format!("<TOOLCALL>[{call}]</TOOLCALL>"),
        Llama3 => format!("<|python_tag|>{call};"),
        Mistral if is_other_way => format!("[TOOL_CALLS]{name}[ARGS]{arguments}"),
        Mistral => format!("[TOOL_CALLS] [{call}]"),
        Granite => format!("<|tool_call|>[{call}]"),
        Gemma4 => format!("<|tool_call>call:{name}{}<tool_call|>", as_gemma(arguments)),
        Qwen3Coder => format!(
            "<tool_call>\n<function={name}>\n<parameter=s>\n{string}\n</parameter>\n<parameter=o>\n\
             {object}\n</parameter>\n</function>\n</tool_call>"
        ),
        Glm => format!(
            "<tool_call>{name}{line}<arg_key>s</arg_key>{line}<arg_value>{string}</arg_value>{line}\
             <arg_key>o</arg_key><arg_value>{object}</arg_value>{line}</tool_call>"
        ),
        MiniMaxM2 => format!(
            "<minimax:tool_call>{line}<invoke name=\"{name}\">{line}<parameter name=\"s\">{string}\
             </parameter>{line}<parameter name=\"o\">{object}</parameter></invoke>{line}\
             </minimax:tool_call>"
        ),
        DeepSeekV32 => format!(
            "<｜DSML｜function_calls>{line}<｜DSML｜invoke name=\"{name}\">{line}\
             <｜DSML｜parameter name=\"s\" string=\"true\">{string}</｜DSML｜parameter>{line}\
             <｜DSML｜parameter name=\"o\" string=\"false\">{object}</｜DSML｜parameter>\
             </｜DSML｜invoke>{line}</｜DSML｜function_calls>"
        ),
        DeepSeekV3 => format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n\
             {arguments}\n```<｜tool▁call▁end｜>{line}<｜tool▁calls▁end｜>"
        ),
        DeepSeekV31 => format!(
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}\
             <｜tool▁call▁end｜>{line}<｜tool▁calls▁end｜>"
        ),
        KimiK2 => format!(
            "<|tool_calls_section_begin|>{line}<|tool_call_begin|>functions.{name}:7\
             <|tool_call_argument_begin|>{arguments}<|tool_call_end|><|tool_calls_section_end|>"
        ),
        ToolFormat::Harmony => {
            unreachable!("its calls are tokens, and not among the formats drawn")
        }
    }
}

fn as_gemma(value: &Value) -> String {
    let quoted = |text: &str| format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}");
    let list = |items: &mut dyn Iterator<Item = String>| items.collect::<Vec<_>>().join(",");
    let entry = |(key, value): (&String, _)| format!("{}:{}", quoted(key), as_gemma(value));
    match value {
        Value::String(text) => quoted(text),
        Value::Array(items) => format!("[{}]", list(&mut items.iter().map(as_gemma))),
        Value::Object(map) => format!("{{{}}}", list(&mut map.iter().map(entry))),
        scalar => scalar.to_string(),
    }
}

fn parse(format: ToolFormat, reasons: bool, pieces: &mut dyn Iterator<Item = &str>) -> Parsed {
    let mut splitter = Splitter::default().with_calls(format, &TOOLS);
    if reasons {
        splitter = splitter.with_reasoning(ReasoningFormat::Think, "");
    }
    let mut all = Parsed::default();
    let mut sink = |piece: Piece<'_>| match piece {
        Piece::Text(text) => all.text += text,
        Piece::Reasoning(text) => all.reasoning += text,
        Piece::Call(name) => all.calls.push((name.into(), String::new())),
        Piece::Arguments(json) => all.calls.last_mut().expect("a call has begun").1 += json,
    };
    pieces.for_each(|piece| splitter.push(piece, &mut sink));
    let ends_in_calls = splitter.finish(false, &mut sink);
    Parsed { ends_in_calls, ..all }
}
