//! What each kind of constraint allows, and what is refused.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::Arc;

use baton_grammar::{
    CONSTRAINT_BYTES_MAX, Constraint, GrammarError, Matcher, SCHEMA_DEPTH_MAX, WHITESPACE_RUN_MAX,
};
use serde_json::json;

use crate::{STOP, advance, check, checked, choice, compiler, matcher, tokens};

#[test]
fn each_kind_allows_its_texts_and_no_others() {
    let schema = Constraint::JsonSchema;
    check(Constraint::JsonObject, &["{}", r#"{"a": [1, "é"]}"#], &["", "[]", "{", "{}x"]);
    check(schema(json!({})), &["1", "null", r#""a""#], &["a"]);
    check(schema(json!({"type": "integer", "maximum": 20})), &["2", "20", "-3"], &["21", "2.5"]);
    check(Constraint::Regex(r"\d{2}/[a-c]+".into()), &["12/a", "12/cab"], &["12/", "x12/a"]);
    check(Constraint::Regex(r"a\\".into()), &[r"a\"], &["a"]);
    check(Constraint::Regex("^a\n(é|\"b\")?$".into()), &["a\n", "a\né", "a\n\"b\""], &["a"]);
    let texts = ["a", "ab", "", "a.*", "\"\\\n\x7f", "/x/ | \"y\"", "🦀"];
    check(choice(&texts), &texts, &["b", "abc", "aa", "x", "y"]);
}

#[test]
fn whitespace_is_capped_whatever_the_schema_says() {
    let schema = json!({"type": "array", "x-guidance": {"whitespace_pattern": " +"}});
    let spaced = |run| format!("[{}1]", " ".repeat(run));
    let (longest, too_long) = (spaced(WHITESPACE_RUN_MAX), spaced(WHITESPACE_RUN_MAX + 1));
    check(Constraint::JsonSchema(schema), &[&longest], &[&too_long, " []", "[] "]);
}

#[test]
fn a_parser_rebuilt_from_the_tokens_gives_the_same_masks() {
    let (grammar, answer) =
        (Constraint::JsonObject.grammar().unwrap(), tokens(r#"{"a": [10, "é"]}"#));
    let mut running = matcher(&grammar);
    let without_memory = Arc::new(compiler().with_memory(0));
    let mut forgetful = Matcher::new(&without_memory, &grammar.as_str().into(), &[STOP]);
    for so_far in (0..=answer.len()).map(|at| &answer[..at]) {
        let (want, got);
        (running, want) = advance(running, so_far).unwrap();
        (forgetful, got) = advance(forgetful, so_far).unwrap();
        assert_eq!(got, want);
        assert_eq!(want == [STOP], so_far == answer);
    }
    assert_eq!(advance(matcher(&grammar), &tokens("{]")).err(), Some(GrammarError::Mismatch));
}

#[test]
fn a_stop_token_that_is_text_never_ends_an_incomplete_answer() {
    let first_tokens = |texts| {
        let grammar = choice(texts).grammar().unwrap().into();
        let matcher = Matcher::new(&Arc::new(compiler()), &grammar, &tokens(","));
        advance(matcher, &[]).map(|(_, allowed)| allowed)
    };
    assert_eq!(first_tokens(&[",a", "b"]), Ok(tokens("b")));
    assert_eq!(first_tokens(&[",a"]), Err(GrammarError::DeadEnd));
}

#[test]
fn refusals_name_their_cause_in_one_short_line() {
    let schema = Constraint::StrictJsonSchema;
    let deep = (0..SCHEMA_DEPTH_MAX).fold(json!({}), |items, _| json!({"items": items}));
    for (constraint, cause) in [
        (schema(json!([])), "must be a JSON object"),
        (schema(json!({"type": "text"})), "text"),
        (schema(json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
        (schema(json!({"not": {}, "x-guidance": {"lenient": true}})), "not"),
        (schema(json!({"type": "string", "format": "colour"})), "colour"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "Unsatisfiable"),
        (schema(json!({"$ref": "#/$defs/missing"})), "missing"),
        (schema(deep), "levels deep"),
        (schema(json!({"enum": [9_007_199_254_740_993_i64]})), "9007199254740993"),
        (schema(json!({"minItems": 1e30})), "minItems"),
        (schema(json!({"title": "x".repeat(CONSTRAINT_BYTES_MAX)})), "bytes"),
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::Regex("a(?=b)".into()), "look-around"),
        (Constraint::Regex(String::new()), "empty"),
        (Constraint::Regex(r"a\\\".into()), "backslash"),
        (choice(&[]), "empty"),
    ] {
        let message = checked(&constraint).expect_err(cause).to_string();
        assert!(message.contains(cause), "{cause:?} is not in: {message}");
        assert!(!message.contains('\n') && !message.contains("x-guidance"), "{message}");
    }
}

#[test]
fn a_reference_to_elsewhere_is_refused_and_not_fetched() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    let error = checked(&Constraint::JsonSchema(json!({"$ref": url}))).unwrap_err();
    assert!(error.to_string().contains(&url), "{error}");
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
