//! The types that a tool's schema gives its parameters, for formats whose values do not show theirs.

use std::collections::HashSet;

use serde_json::Value;

use super::transcoder::{Transcoder, scalar};

#[derive(Clone, Copy, PartialEq)]
enum Type {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

/// What one parameter may be. Empty if the schema does not say.
pub(super) struct Types(Vec<Type>);

/// The names that the schema of a tool's parameters lists.
pub(super) fn parameter_names(root: &Value) -> impl Iterator<Item = &String> {
    let schemas = with_parts(root, vec![root]).into_iter();
    schemas.filter_map(|it| it["properties"].as_object()).flat_map(|it| it.keys())
}

/// `schemas`, and all that they refer to or are made of, each reference once.
fn with_parts<'a>(root: &'a Value, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
    let (mut followed, mut next) = (HashSet::new(), 0);
    while let Some(&schema) = schemas.get(next) {
        let reference = schema["$ref"].as_str().filter(|&it| followed.insert(it));
        schemas.extend(reference.and_then(|it| root.pointer(it.strip_prefix('#')?)));
        let lists = ["allOf", "anyOf", "oneOf"].iter().filter_map(|key| schema[key].as_array());
        schemas.extend(lists.flatten());
        next += 1;
    }
    schemas
}

impl Types {
    pub fn of_parameter(root: &Value, name: &str) -> Self {
        let objects = with_parts(root, vec![root]);
        let mut own: Vec<_> = objects.iter().filter_map(|it| it["properties"].get(name)).collect();
        if own.is_empty() {
            own.extend(objects.iter().filter_map(|it| it.get("additionalProperties")));
        }
        Self(with_parts(root, own).into_iter().flat_map(Type::allowed_by).collect())
    }

    /// For a value that the model marks as a string. It stays one unless the schema forbids that.
    pub fn preferring_string(self) -> Self {
        if self.0.is_empty() || self.allow(Type::String) { Self(vec![Type::String]) } else { self }
    }

    pub fn are_only_string(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|&it| it == Type::String)
    }

    /// Whether what looks like a number or a truth value is meant as a string.
    pub fn are_string_or_null(&self) -> bool {
        self.allow(Type::String) && self.0.iter().all(|it| matches!(it, Type::String | Type::Null))
    }

    fn allow(&self, kind: Type) -> bool {
        self.0.contains(&kind) || (kind == Type::Integer && self.0.contains(&Type::Number))
    }

    /// `text` as JSON of one of these types, or else as a string. Templates print earlier calls as
    /// Python does, and models follow them.
    pub fn json(&self, text: &str) -> String {
        let (word, mut transcoder) = (text.trim(), Transcoder::default());
        let json = scalar(word).map(str::to_owned).or_else(|| transcoder.whole(word));
        let fits = |json: &String| {
            let (is_allowed, may_be_text) =
                (self.allow(Type::of_json(json)), self.allow(Type::String));
            // "[see below]" and "none" are taken for a list and a null only if they have to be.
            if transcoder.has_bare_string || word == "none" {
                is_allowed && !may_be_text
            } else {
                is_allowed || !may_be_text
            }
        };
        json.filter(fits).unwrap_or_else(|| Value::from(text).to_string())
    }
}

impl Type {
    /// By the schema's own keywords, without its parts.
    fn allowed_by(schema: &Value) -> Vec<Self> {
        let list = |key| schema[key].as_array().map(Vec::as_slice);
        let single = |key| schema.get(key).map(std::slice::from_ref);
        let mut types: Vec<_> = match (single("const").or(list("enum")), list("type")) {
            (Some(values), _) => values.iter().map(|it| Self::of_json(&it.to_string())).collect(),
            (None, names) => {
                let names = names.or(single("type")).unwrap_or_default();
                names.iter().filter_map(|name| Self::named(name.as_str()?)).collect()
            }
        };
        let string_keywords = ["pattern", "minLength", "maxLength"];
        if types.is_empty() && string_keywords.iter().any(|key| schema.get(key).is_some()) {
            types.push(Self::String);
        }
        // OpenAPI's way to allow a null.
        types.extend((schema["nullable"] == true).then_some(Self::Null));
        types
    }

    fn named(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "null" => Self::Null,
            "boolean" => Self::Boolean,
            "integer" => Self::Integer,
            "number" => Self::Number,
            "string" => Self::String,
            "array" => Self::Array,
            "object" => Self::Object,
            _ => return None,
        })
    }

    fn of_json(json: &str) -> Self {
        match json.chars().next() {
            Some('n') => Self::Null,
            Some('t' | 'f') => Self::Boolean,
            Some('"') => Self::String,
            Some('[') => Self::Array,
            Some('{') => Self::Object,
            _ if json.contains(['.', 'e', 'E']) => Self::Number,
            _ => Self::Integer,
        }
    }
}
