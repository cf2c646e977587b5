//! Reasoning ahead of a constrained answer.

use baton_core::TokenId;
use baton_grammar::{Constraint, Marker, Reasoning};

use crate::{can_write, check_grammar, choice, matcher, tokens};

fn marker(text: &str, special_token: Option<TokenId>) -> Marker {
    Marker { text: text.into(), special_tokens: special_token.map(|id| vec![id]) }
}

#[test]
fn a_model_may_reason_once_and_then_has_to_fit() {
    let (open, close) = (Some(marker("<t>", None)), marker("</t>", None));
    let optional = Reasoning { open, close: close.clone() };
    check_grammar(
        &optional.before(&Constraint::JsonObject.grammar().unwrap()),
        &["{}", "<t></t>{}", "<t>\n{ é </\n</t>\n\n{\"a\": \"</t>\"}"],
        &["a", "<t>{}", "<t>a</t>", "<t>a</t>b</t>{}", "a</t>{}"],
    );
    let anything = Constraint::Regex("(?s).+".into()).grammar().unwrap();
    check_grammar(&optional.before(&anything), &["<t", "<t>a</t>b"], &["<t>a"]);
    let opened = Reasoning { open: None, close }.before(&choice(&["yes"]).grammar().unwrap());
    check_grammar(&opened, &["hm</t>\nyes", "</t>yes"], &["yes", "hm</t>no"]);
}

#[test]
fn markers_may_be_special_tokens() {
    let (open, close) = (257, 258);
    let reasoning =
        Reasoning { open: Some(marker("<t>", Some(open))), close: marker("</t>", Some(close)) };
    let grammar = reasoning.before(&Constraint::JsonObject.grammar().unwrap());
    for (parts, fits) in [
        (vec![vec![open], tokens("hm"), vec![close], tokens("\n{}")], true),
        (vec![vec![open, close], tokens("{}")], true),
        (vec![vec![open], tokens("hm</t>{}")], true),
        (vec![vec![open], tokens("hm</t>a"), vec![close], tokens("{}")], false),
        (vec![tokens("{\"a\":\""), vec![close], tokens("\"}")], false),
    ] {
        let answer = parts.concat();
        assert_eq!(can_write(matcher(&grammar), &answer), fits, "{answer:?}");
        assert_eq!(crate::advance(matcher(&grammar), &answer).is_ok(), fits, "{answer:?} replayed");
    }
}
