//! Constraints over a vocabulary of single bytes and one special token.

use std::io::ErrorKind;
use std::net::TcpListener;

use baton_core::TokenId;
use baton_grammar::{
    CONSTRAINT_BYTES_MAX, Compiler, Constraint, GrammarError, Matcher, SCHEMA_DEPTH_MAX,
    SCHEMA_ITEMS_MAX, WHITESPACE_RUN_MAX, json_expression,
};
use serde_json::{Map, Value, json};

const STOP: TokenId = 256;

fn tokens(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

fn matcher(constraint: &Constraint, output: &str) -> Result<Matcher, GrammarError> {
    let bytes = || (0..=u8::MAX).map(|byte| vec![byte]);
    let compiler = Compiler::new(move || Ok(bytes().chain([Vec::new()]).collect()));
    compiler.matcher(&constraint.checked_grammar()?, &tokens(output))
}

fn allowed(mask: &[u32]) -> Vec<TokenId> {
    (0..mask.len() as u32 * 32).filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1).collect()
}

/// Whether the masks let a model write exactly each text, and then stop.
#[track_caller]
fn check(constraint: Constraint, fits: &[&str], does_not: &[&str]) {
    for text in fits.iter().chain(does_not) {
        let mut matcher = matcher(&constraint, "").unwrap();
        let answer = [tokens(text), vec![STOP]].concat();
        let can_write = (0..answer.len()).all(|at| {
            allowed(&matcher.mask(&answer[..at], &[STOP]).unwrap()).contains(&answer[at])
        });
        assert_eq!(can_write, fits.contains(text), "{text:?}");
    }
}

fn choice(texts: &[&str]) -> Constraint {
    Constraint::Choice(texts.iter().map(|&text| text.to_owned()).collect())
}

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
fn schemas_in_one_grammar_keep_their_own_definitions() {
    let of = |kind| json_expression(&json!({"$ref": "#/$defs/a", "$defs": {"a": {"type": kind}}}));
    let (one, other) = (of("boolean").unwrap(), of("null").unwrap());
    let grammar = format!("start: \"f(\" one \", \" other \")\"\none: {one}\nother: {other}");
    check(Constraint::Lark(grammar), &["f(true, null)"], &["f(null, null)", "f(true, true)"]);
}

#[test]
fn whitespace_is_capped_whatever_the_schema_says() {
    let schema = json!({"type": "array", "x-guidance": {"whitespace_pattern": " +"}});
    let spaced = |run| format!("[{}1]", " ".repeat(run));
    let (longest, too_long) = (spaced(WHITESPACE_RUN_MAX), spaced(WHITESPACE_RUN_MAX + 1));
    check(Constraint::JsonSchema(schema), &[&longest], &[&too_long, " []", "[] "]);
}

#[test]
fn a_matcher_rebuilt_from_the_tokens_gives_the_same_masks() {
    let text = r#"{"a": [10, "é"]}"#;
    let mut running = matcher(&Constraint::JsonObject, "").unwrap();
    for so_far in (0..=text.len()).filter_map(|at| text.get(..at)) {
        let mut rebuilt = matcher(&Constraint::JsonObject, so_far).unwrap();
        assert_eq!(rebuilt.mask(&tokens(so_far), &[STOP]), running.mask(&tokens(so_far), &[STOP]));
    }
    assert_eq!(allowed(&running.mask(&tokens(text), &[STOP]).unwrap()), [STOP]);
    assert_eq!(matcher(&Constraint::JsonObject, "{]").err(), Some(GrammarError::Mismatch));
}

#[test]
fn a_stop_token_that_is_text_never_ends_an_incomplete_answer() {
    let mask = |texts| matcher(&choice(texts), "").unwrap().mask(&[], &tokens(","));
    assert_eq!(allowed(&mask(&[",a", "b"]).unwrap()), tokens("b"));
    assert_eq!(mask(&[",a"]), Err(GrammarError::DeadEnd));
}

#[test]
fn refusals_name_their_cause_in_one_short_line() {
    let schema = Constraint::JsonSchema;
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
        (schema(json!({"maxItems": SCHEMA_ITEMS_MAX + 1})), "maxItems"),
        (schema(json!({"minItems": 1e30})), "minItems"),
        (schema(json!({"title": "x".repeat(CONSTRAINT_BYTES_MAX)})), "bytes"),
        (Constraint::Regex("(a".into()), "unclosed group"),
        (Constraint::Regex("a(?=b)".into()), "look-around"),
        (Constraint::Regex(String::new()), "empty"),
        (Constraint::Regex(r"a\\\".into()), "backslash"),
        (choice(&[]), "empty"),
    ] {
        let message = constraint.checked_grammar().expect_err(cause).to_string();
        assert!(message.contains(cause), "{cause:?} is not in: {message}");
        assert!(!message.contains('\n') && !message.contains("x-guidance"), "{message}");
    }
}

#[test]
fn a_reference_to_elsewhere_is_refused_and_not_fetched() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}/schema.json", listener.local_addr().unwrap());
    let error = Constraint::JsonSchema(json!({"$ref": url})).checked_grammar().unwrap_err();
    assert!(error.to_string().contains(&url), "{error}");
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_widest_and_the_most_recursive_schemas_do_not_overflow_the_stack() {
    let required: Vec<_> = (0..10_000).map(|n| n.to_string()).collect();
    let properties: Map<_, _> = required.iter().map(|name| (name.clone(), json!({}))).collect();
    let wide = json!({"properties": properties, "required": required,
        "additionalProperties": false});
    matcher(&Constraint::JsonSchema(wide), r#"{"0":1,"1""#).unwrap();

    let link = |n: u32| (n.to_string(), json!({"$ref": format!("#/$defs/{}", (n + 1) % 5000)}));
    let ring = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter((0..5000).map(link))});
    assert!(Constraint::JsonSchema(ring).checked_grammar().is_err());
}
