//! Schemas as generators write them, for answers and for tools.

use baton_grammar::{Constraint, Schemas};
use serde_json::{Value, json};

use crate::{check, check_grammar, checked};

#[track_caller]
fn check_schema(schema: Value, fits: &[&str], does_not: &[&str]) {
    check(Constraint::StrictJsonSchema(schema), fits, does_not);
}

#[track_caller]
fn check_tool(parameters: Value, fits: &[&str], does_not: &[&str]) {
    let arguments = Schemas::default().arguments(&parameters, false).unwrap();
    check_grammar(&format!("start: {arguments}"), fits, does_not);
}

#[test]
fn unset_keywords_count_as_absent() {
    let a = json!({"type": "integer", "enum": null, "required": true});
    check_tool(json!({"properties": {"a": a}, "required": null}), &["{}", r#"{"a":1}"#], &["1"]);
    check_tool(json!({"type": "object", "properties": null}), &["{}"], &["[]"]);
    check_tool(json!({"type": null, "properties": []}), &["{}"], &[r#"{"a":1}"#]);
    check_tool(Value::Null, &["{}"], &[r#"{"a":1}"#]);
    check_schema(json!({"const": null}), &["null"], &["1"]);
    check_schema(json!({"const": {"a": null}}), &[r#"{"a":null}"#], &["{}"]);
    let named = json!({"properties": {"required": false}, "type": "object"});
    check_schema(named, &["{}"], &[r#"{"required":1}"#]);
}

#[test]
fn bounds_of_any_size_hold() {
    let range =
        |kind, min: Value, max: Value| json!({"type": kind, "minimum": min, "maximum": max});
    check_schema(
        range("integer", i64::MIN.into(), i64::MAX.into()),
        &["0", "-9223372036854774784", "9223372036854775807"],
        &["-9223372036854775809", "9223372036854775808", "0.5"],
    );
    check_schema(range("integer", 0.into(), u64::MAX.into()), &["9000000000000000000"], &["-1"]);
    let rounded_up = range("integer", Value::Null, 9_007_199_254_740_995_i64.into());
    check_schema(rounded_up, &["9007199254740994"], &["9007199254740996"]);
    let one_sided = json!({"type": "integer", "exclusiveMinimum": 1e18});
    check_schema(one_sided, &["2000000000000000000"], &["1000000000000000000"]);
    for max in [f64::MAX, f32::MAX.into()] {
        check_schema(range("number", (-max).into(), max.into()), &["0", "-2.5"], &["1e999"]);
    }
    check_schema(range("number", 5e-324.into(), f64::MAX.into()), &["0.001"], &["0", "-1"]);
    check_schema(range("number", (-1.5).into(), 2.into()), &["-1.5", "2"], &["-1.6", "2.1"]);
    let unlimited = json!({"type": "string", "minLength": 1.0, "maxLength": i64::MAX});
    check_schema(unlimited, &[r#""a""#], &[r#""""#]);
    check_schema(json!({"type": "array", "minItems": 1, "maxItems": 1e9}), &["[1,2]"], &["[]"]);
}

#[test]
fn a_tool_takes_the_parameters_of_all_its_parts_and_no_others() {
    let needs = |name: &str| json!({"properties": {name: {"type": "null"}}, "required": [name]});
    let with = |keyword: &str, parts: Value| {
        let mut schema = needs("a");
        (schema[keyword], schema["$defs"]) = (parts, json!({"c": needs("c")}));
        schema
    };
    let object =
        |names: &str| Value::from_iter(names.chars().map(|it| (it, Value::Null))).to_string();
    let [a, ab, ac, abc, abcx] = ["a", "ab", "ac", "abc", "abcx"].map(object);
    let parts = json!([needs("b"), {"$ref": "#/$defs/c"}]);
    check_tool(with("allOf", parts.clone()), &[&abc], &[&a, &ab, &abcx]);
    check_tool(with("oneOf", parts.clone()), &[&ab, &ac], &[&a, &abc]);
    check_tool(with("anyOf", parts), &[&ab, &ac], &[&a, &abcx]);
    check_tool(with("$ref", "#/$defs/c".into()), &[&ac], &[&a]);
    check_tool(with("required", json!(["a", "b"])), &[&ab], &[&a, &abc]);
    check_tool(with("allOf", json!([{"additionalProperties": true}])), &[&a, &abcx], &["{}"]);
}

#[test]
fn what_cannot_be_enforced_is_ignored_unless_the_schema_is_strict() {
    let keys = json!({"type": "object", "propertyNames": {"type": "string"}});
    let overlapping = json!({"oneOf": [{"type": "integer"}, {"type": "number"}]});
    for (schema, fits, named) in [
        (json!({"type": "array", "uniqueItems": true}), "[1,2]", "uniqueItems"),
        (keys, r#"{"a":1}"#, "propertyNames"),
        (json!({"type": "string", "format": "path"}), r#""a""#, "path"),
        (json!({"type": "string", "pattern": r"^(?!\.)\w+$"}), r#""a""#, "look-around"),
        (json!({"type": "string", "pattern": r"\ba"}), r#""a""#, "lookarounds"),
        (overlapping, "1.5", "oneOf"),
    ] {
        check(Constraint::JsonSchema(schema.clone()), &[fits], &["null"]);
        let refusal = checked(&Constraint::StrictJsonSchema(schema)).unwrap_err().to_string();
        assert!(refusal.contains(named), "{refusal}");
    }
}

#[test]
fn an_object_may_have_many_optional_properties() {
    let properties = Value::from_iter((0..600).map(|n| (format!("p{n}"), json!({"type": "null"}))));
    let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
    check_schema(schema, &[r#"{"p0":null,"p599":null}"#], &[r#"{"p600":null}"#]);
}

#[test]
fn schemas_in_one_grammar_keep_their_own_definitions() {
    let mut schemas = Schemas::default();
    let [one, other] = ["boolean", "null"].map(|kind| {
        let schema = json!({"$ref": "#/$defs/a", "$defs": {"a": {"type": kind}}});
        schemas.expression(&schema, true).unwrap()
    });
    let grammar = format!("start: \"f(\" one \", \" other \")\"\none: {one}\nother: {other}");
    check_grammar(&grammar, &["f(true, null)"], &["f(null, null)", "f(true, true)"]);
}
