//! The grammar of calls and the parser of the text have to agree, in every format.

use std::sync::Arc;

use baton_core::TokenId;
use baton_grammar::{Constraint, Marker, Reasoning};
use baton_text::ToolFormat::{
    DeepSeekV3, DeepSeekV31, DeepSeekV32, Gemma4, Glm, Granite, Hermes, KimiK2, Llama3, MiniMaxM2,
    Mistral, Nemotron, Qwen3Coder,
};
use baton_text::{Piece, Splitter, ToolChoice, ToolFormat, Tools};
use serde_json::json;

use super::calls::{CallGrammar, Otherwise};
use super::open_ended;
use crate::testing::{EOS, tokens};
use crate::tests::can_write;

/// Stands for every marker in the tests that need a special token.
const SPECIAL: TokenId = EOS + 1;
const FITTING: &str = r#"{"n": 7}"#;

/// Each calls `f` with `$`, and what follows calls `free`.
const CALLS: [(ToolFormat, &str, &str); 22] = [
    (
        Hermes,
        "<tool_call>\n{\"name\": \"f\", \"arguments\": $}\n</tool_call>",
        "\n<tool_call>{\"name\":\"free\",\"arguments\":{\"x\": 1}}</tool_call>",
    ),
    (
        Qwen3Coder,
        "<tool_call>\n<function=f>\n$\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=free>\n{\"x\": 1}\n</function>\n</tool_call>",
    ),
    (Hermes, r#"<tool_call>[{"name": "f", "arguments": $}]</tool_call>"#, ""),
    (Qwen3Coder, "<function=f>$</function>", ""),
    (Nemotron, r#"<TOOLCALL>[{"name": "f", "arguments": $}]</TOOLCALL>"#, ""),
    (Llama3, r#"{"name": "f", "parameters": $}"#, r#"; {"name": "free", "parameters": {"x": 1}}"#),
    (Llama3, r#"<|python_tag|>{"name": "f", "parameters": $}"#, ""),
    (Mistral, r#"[TOOL_CALLS] [{"name": "f", "arguments": $}]"#, ""),
    (Mistral, "[TOOL_CALLS]f[ARGS]$", r#"[TOOL_CALLS]free[ARGS]{"x": 1}"#),
    (Granite, r#"<|tool_call|>[{"name": "f", "arguments": $}]"#, ""),
    (Granite, r#"<tool_call>[{"name": "f", "arguments": $}]"#, ""),
    (Granite, r#"[{"name": "f", "arguments": $}]"#, ""),
    (Gemma4, "<|tool_call>call:f$<tool_call|>", r#"<|tool_call>call:free{"x": 1}<tool_call|>"#),
    (Gemma4, "call:f$<tool_call|>", ""),
    (Gemma4, r#"{"name": "f", "arguments": $}"#, ""),
    (Glm, "<tool_call>f$</tool_call>", r#"<tool_call>free{"x": 1}</tool_call>"#),
    (Glm, "<tool_call>f\n$\n</tool_call>", ""),
    (
        DeepSeekV3,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n$\n```\
                  <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
    ),
    (
        DeepSeekV31,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>$<｜tool▁call▁end｜>\
                   <｜tool▁calls▁end｜>",
        "",
    ),
    (
        DeepSeekV32,
        "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"f\">\n$\n</｜DSML｜invoke>\n\
                   </｜DSML｜function_calls>",
        "",
    ),
    (
        KimiK2,
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0\
              <|tool_call_argument_begin|>$<|tool_call_end|><|tool_calls_section_end|>",
        "",
    ),
    (MiniMaxM2, "<minimax:tool_call>\n<invoke name=\"f\">\n$\n</invoke>\n</minimax:tool_call>", ""),
];

fn tools(choice: ToolChoice, is_parallel: bool) -> Tools {
    let parameters = json!({"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"],
        "$defs": {"n": {"type": "integer"}}});
    let functions =
        [json!({"name": "f", "parameters": parameters, "strict": true}), json!({"name": "free"})];
    let definitions = functions.map(|it| json!({"type": "function", "function": it}));
    Tools::new(definitions.into(), choice, is_parallel).unwrap()
}

fn grammar(format: ToolFormat, tools: &Tools, otherwise: Otherwise) -> String {
    let grammar = CallGrammar::new(format, tools, otherwise).unwrap().lark(Marker::plain);
    baton_grammar::check::in_process(&grammar).unwrap();
    grammar
}

#[track_caller]
fn check(grammar: &str, answer: &str, fits: bool) {
    assert_eq!(can_write(grammar, &tokens(answer)), fits, "{answer:?} in\n{grammar}");
}

/// The text, with each call as `‹name arguments`.
fn parsed(mut splitter: Splitter, answer: &str) -> String {
    let mut all = String::new();
    let mut sink = |piece: Piece<'_>| match piece {
        Piece::Call(name) => all += &format!("‹{name} "),
        Piece::Text(it) | Piece::Reasoning(it) | Piece::Arguments(it) => all += it,
    };
    splitter.push(answer, &mut sink);
    let has_whole_calls = splitter.finish(false, &mut sink);
    assert_eq!(has_whole_calls, all.contains('‹'), "{answer:?}");
    all
}

#[test]
fn a_strict_call_has_to_fit_from_the_moment_it_opens() {
    let (parallel, single) = (tools(ToolChoice::Auto, true), tools(ToolChoice::Auto, false));
    for (format, call, next) in CALLS {
        let of_parallel = grammar(format, &parallel, Otherwise::Text);
        let fitting = call.replace('$', FITTING);
        let both = fitting.clone() + next;
        for answer in ["", "a < b {c} [d]\n", &fitting, &both] {
            check(&of_parallel, answer, true);
        }
        check(&of_parallel, &call.replace('$', r#"{"n": "7"}"#), false);
        check(&of_parallel, &format!("\n{}", call.replace('$', "{}")), false);
        check(&grammar(format, &single, Otherwise::Text), &both, next.is_empty());

        let want =
            format!("‹f {FITTING}{}", if next.is_empty() { "" } else { r#"‹free {"x": 1}"# });
        assert_eq!(parsed(Splitter::default().with_calls(format, &parallel), &both), want);
    }
}

#[test]
fn only_whitespace_follows_the_calls_of_an_answer_that_may_not_end() {
    let tools = tools(ToolChoice::Auto, true);
    for (format, call, next) in CALLS {
        let grammar = open_ended(&grammar(format, &tools, Otherwise::Text));
        let calls = call.replace('$', FITTING) + next;
        let padded = format!("{calls}\n\n \n");
        for answer in ["", "Hi \n", &calls, &padded] {
            check(&grammar, answer, true);
        }
        check(&grammar, &format!("{padded}a"), false);
        check(&grammar, &call.replace('$', "{}"), false);
        assert!(
            parsed(Splitter::default().with_calls(format, &tools), &padded).starts_with("‹f {")
        );
    }
}

#[test]
fn text_and_reasoning_may_come_before_a_marker_that_is_a_special_token() {
    let calls = CallGrammar::new(Hermes, &tools(ToolChoice::Auto, true), Otherwise::Text).unwrap();
    let special = |text: &str| Marker { text: text.into(), special_tokens: Some(vec![SPECIAL]) };
    let reasoning = Reasoning { open: Some(Marker::plain("<t>")), close: Marker::plain("</t>") };
    let grammar = reasoning.before(&calls.lark(special));
    for before in ["", "So:\n", "<t>a <tool_call> b</t>\n\n", "<t></t>\nSo"] {
        for (arguments, fits) in [(FITTING, true), ("{}", false)] {
            let call = tokens(&format!(r#"{{"name": "f", "arguments": {arguments}}}"#));
            let answer = [tokens(before), vec![SPECIAL], call, vec![SPECIAL]].concat();
            assert_eq!(can_write(&grammar, &answer), fits, "{before:?} {arguments}");
        }
    }
}

#[test]
fn a_section_holds_several_calls_only_if_they_may_be_parallel() {
    for (format, section, _) in &CALLS[CALLS.len() - 5..] {
        let call = &section[section.find('>').unwrap() + 1..section.rfind('<').unwrap()];
        let both = section.replace(call, &[call, call.trim_start()].concat()).replace('$', FITTING);
        for is_parallel in [true, false] {
            let tools = tools(ToolChoice::Required, is_parallel);
            check(&grammar(*format, &tools, Otherwise::Nothing), &both, is_parallel);
        }
        let splitter = Splitter::default().with_calls(*format, &tools(ToolChoice::Auto, true));
        assert_eq!(parsed(splitter, &both), format!("‹f {FITTING}‹f {FITTING}"));
    }
}

#[test]
fn a_part_of_each_tag_may_be_a_special_token() {
    let special = |text: &str| Marker { text: text.into(), special_tokens: Some(vec![SPECIAL]) };
    let (_, call, _) = CALLS.iter().find(|(format, ..)| *format == DeepSeekV32).unwrap();
    for (otherwise, before) in [(Otherwise::Text, "So:\n\n"), (Otherwise::Nothing, "")] {
        let calls = CallGrammar::new(DeepSeekV32, &tools(ToolChoice::Auto, true), otherwise);
        let grammar = calls.unwrap().lark(special);
        for (arguments, fits) in [(FITTING, true), ("{}", false)] {
            let answer = before.to_owned() + &call.replace('$', arguments);
            let parts: Vec<_> = answer.split("｜DSML｜").map(tokens).collect();
            assert_eq!(can_write(&grammar, &parts.join(&SPECIAL)), fits, "{answer:?}");
        }
    }
}

#[test]
fn a_required_call_leaves_no_place_for_text() {
    for (format, call, _) in CALLS {
        let grammar = grammar(format, &tools(ToolChoice::Required, true), Otherwise::Nothing);
        let call = call.replace('$', FITTING);
        for (answer, fits) in [(&*call, true), ("", false), (&format!("So {call}"), false)] {
            check(&grammar, answer, fits);
        }
    }
}

#[test]
fn an_answer_is_calls_or_fits_the_response_format() {
    let tools = tools(ToolChoice::Auto, true);
    let person = json!({"properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "type": "object", "required": ["name", "age"], "additionalProperties": false});
    let person: Arc<str> = Constraint::JsonSchema(person).grammar().unwrap().into();
    let answer = r#"{"name": "<function=f> <tool_call>{'name': 'f'}", "age": 3}"#;
    for (format, call, next) in CALLS {
        let grammar = grammar(format, &tools, Otherwise::Grammar(person.clone()));
        let calls = call.replace('$', FITTING) + next;
        for (answer, fits) in [(answer, true), (&calls, true), ("Hi", false), ("{}", false)] {
            check(&grammar, answer, fits);
        }
        check(&grammar, &call.replace('$', "{}"), false);

        let splitter = || Splitter::default().with_calls(format, &tools).with_calls_or_text();
        assert_eq!(parsed(splitter(), answer), answer);
        assert!(parsed(splitter(), &calls).starts_with("‹f {"), "{calls}");
    }
}
