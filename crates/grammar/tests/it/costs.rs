//! Constraints that are small to write and dear to match, and large ones that are not.

use baton_grammar::{Constraint, GrammarError};
use serde_json::{Map, json};

use crate::{advance, matcher, tokens};

/// A pattern as a regex, and in each place of a schema that takes one.
fn uses_of(pattern: &str) -> [Constraint; 4] {
    [
        Constraint::Regex(pattern.into()),
        Constraint::JsonSchema(json!({"properties": {"a": {"pattern": pattern}}})),
        Constraint::JsonSchema(json!({"patternProperties": {pattern: true}})),
        Constraint::JsonSchema(json!({"$ref": "#/default", "default": {"pattern": pattern}})),
    ]
}

#[test]
fn a_pattern_with_a_dear_derivative_is_refused_before_it_is_compiled() {
    for pattern in [
        "a?".repeat(100_000),
        format!("hidden[ab]{}", "a*".repeat(2000)),
        "(a|)".repeat(2000),
        "(a{0,2}b?){1}".repeat(1000),
        format!("({})", "a?".repeat(100)).repeat(100),
        vec!["a?".repeat(300); 100].join("x|"),
        format!("{}{}{}", "(".repeat(60), ".".repeat(40_000), ")+x".repeat(60)),
        format!("(a|a{}){{1,1000}}", ".".repeat(5000)),
    ] {
        for constraint in uses_of(&pattern) {
            let got = constraint.grammar().err();
            assert_eq!(got, Some(GrammarError::TooCostlyToMatch), "{}", &pattern[..40]);
        }
    }
}

#[test]
fn ordinary_large_patterns_pass() {
    let words = Vec::from_iter((0..20_000).map(|n| format!("word{n}"))).join("|");
    for pattern in [
        format!("(({words}),? ?){{1,1000}}"),
        "a".repeat(200_000),
        "(a field of some length: [0-9]+\n)?".repeat(300),
        r"([^\n]{1,2000}\n){1,2000}".into(),
        "(a?){100000}".into(),
    ] {
        for constraint in uses_of(&pattern) {
            assert_eq!(constraint.grammar().err(), None, "{pattern:.40}");
        }
    }
}

#[test]
fn a_wide_schema_does_not_overflow_the_stack() {
    let required: Vec<_> = (0..3000).map(|n| n.to_string()).collect();
    let properties: Map<_, _> = required.iter().map(|name| (name.clone(), json!({}))).collect();
    let wide = json!({"properties": properties, "required": required,
        "additionalProperties": false});
    let grammar = Constraint::JsonSchema(wide).grammar().unwrap();
    assert_eq!(advance(matcher(&grammar), &tokens(r#"{"0":1,"1"#)).unwrap().1, tokens("\""));
}
