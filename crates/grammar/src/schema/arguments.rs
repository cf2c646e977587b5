//! The schema of a tool's arguments.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value, json};

use super::Schema;

const ALTERNATIVES: [&str; 2] = ["anyOf", "oneOf"];
/// Branches times names, beyond which a branch may use the names of the others.
const EXCLUSIONS_MAX: usize = 10_000;

type Names = BTreeSet<String>;

/// A function takes the parameters that it lists and no others, unless its schema says otherwise.
pub(super) fn closed(mut schema: Schema) -> Schema {
    let lists_parameters = schema.is_empty() || schema.contains_key("properties");
    if lists_parameters && !schema.contains_key("additionalProperties") {
        close(&mut schema);
    }
    schema.insert("type".into(), "object".into());
    schema
}

/// `additionalProperties` sees only the `properties` beside it, so those get the names that the
/// schema lists elsewhere.
fn close(schema: &mut Schema) {
    let root = Value::Object(schema.clone());
    let Some(all) = names(&root, &root) else { return };
    let mut without_alternatives = root.clone();
    ALTERNATIVES.iter().for_each(|keyword| without_alternatives[keyword] = Value::Null);
    let common = names(&root, &without_alternatives).unwrap_or_default();

    // An alternative does not take the parameters that only the others list.
    for keyword in ALTERNATIVES {
        let Some(Value::Array(branches)) = schema.get_mut(keyword) else { continue };
        if branches.len() * all.len() > EXCLUSIONS_MAX {
            continue;
        }
        let of_any = names(&root, &json!({ keyword: branches })).unwrap_or_default();
        for branch in branches {
            let own = &names(&root, branch).unwrap_or_default() | &common;
            branch.as_object_mut().into_iter().for_each(|it| add(it, &of_any - &own, false));
        }
    }
    add(schema, all, true);
    schema.insert("additionalProperties".into(), false.into());
}

fn add(schema: &mut Schema, names: Names, is_allowed: bool) {
    for name in names {
        if let Value::Object(properties) = schema.entry("properties").or_insert(json!({})) {
            properties.entry(name).or_insert(is_allowed.into());
        }
    }
}

/// The properties that `schema` or any of its parts names. `None` if a part admits others, or
/// cannot be found.
fn names(root: &Value, schema: &Value) -> Option<Names> {
    let (mut names, mut seen, mut parts) = (Names::new(), HashSet::new(), vec![schema]);
    while let Some(part) = parts.pop() {
        let admits_others = |keyword| part.get(keyword).is_some_and(|others| others != false);
        if !std::ptr::eq(part, root)
            && (admits_others("additionalProperties") || admits_others("patternProperties"))
        {
            return None;
        }
        let list = |keyword| part[keyword].as_array().into_iter().flatten();
        names.extend(part["properties"].as_object().into_iter().flat_map(|it| it.keys().cloned()));
        names.extend(list("required").filter_map(Value::as_str).map(str::to_owned));
        parts.extend(["allOf", "anyOf", "oneOf"].into_iter().flat_map(list));
        parts.extend(["then", "else"].into_iter().filter_map(|keyword| part.get(keyword)));
        if let Some(reference) = part["$ref"].as_str().filter(|&it| seen.insert(it)) {
            parts.push(root.pointer(reference.strip_prefix('#')?)?);
        }
    }
    Some(names)
}
