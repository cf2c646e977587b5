//! What whoever runs a model changes in its files, without touching them.

use std::path::Path;

use serde_json::{Map, Value};

use crate::{ModelError, PoolingOverrides, config::Fields};

/// Two spellings of one setting, either of which may hold `rope_theta` too.
const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const ROPE_THETA: &str = "rope_theta";
const TEXT_CONFIG: &str = "text_config";
/// The keys of a multimodal model's config that do not describe its text model.
const WRAPPER_KEYS: [&str; 2] = ["model_type", "architectures"];

/// The model, and so its fingerprint, is that of a folder whose files say the same.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Keys of `config.json`. Each replaces the whole of the file's value, also within a
    /// `text_config`, which itself is changed key by key.
    pub config: Map<String, Value>,
    /// The same for `generation_config.json`.
    pub generation: Map<String, Value>,
    /// Replaces every template of the model.
    pub chat_template: Option<String>,
    /// The longest context that will be served. It changes no file, and so not the fingerprint,
    /// but LongRoPE chooses its frequencies by it.
    pub context_limit: Option<usize>,
    pub pooling: PoolingOverrides,
}

/// `json`, the text at `path`, with `changes` made. With none it is left as it is, to the byte.
pub(crate) fn patch(
    path: &Path,
    json: String,
    changes: &Map<String, Value>,
) -> Result<String, ModelError> {
    if changes.is_empty() {
        return Ok(json);
    }
    let mut object = Fields::parse(path, &json)?.into_map();
    // A multimodal model has its settings under `text_config`, where single keys can be changed.
    let mut changes = changes.clone();
    if let Some(Value::Object(text)) = object.get_mut(TEXT_CONFIG) {
        let nested = changes.shift_remove(TEXT_CONFIG);
        let for_text = |(key, _): &(String, Value)| !WRAPPER_KEYS.contains(&key.as_str());
        apply(text, changes.clone().into_iter().filter(for_text).collect());
        match nested {
            Some(Value::Object(nested)) => apply(text, nested),
            other => changes.extend(other.map(|value| (TEXT_CONFIG.into(), value))),
        }
    }
    apply(&mut object, changes);
    Ok(Value::Object(object).to_string())
}

fn apply(object: &mut Map<String, Value>, changes: Map<String, Value>) {
    // Whichever way the file spells its rotary settings, that must not hide a change to them.
    let changes_scaling = ROPE_KEYS.iter().any(|&key| changes.contains_key(key));
    for key in ROPE_KEYS.into_iter().rev() {
        let rope = object.get_mut(key).and_then(Value::as_object_mut);
        if let Some(theta) = rope.and_then(|rope| rope.shift_remove(ROPE_THETA)) {
            object.insert(ROPE_THETA.into(), theta);
        }
        // Parameters for each type of layer stay, and `rope_scaling` is laid over them.
        let by_type = object.get(key).is_some_and(|rope| rope.get("full_attention").is_some());
        if changes_scaling && (!by_type || changes.contains_key(key)) {
            object.shift_remove(key);
        }
    }
    object.extend(changes);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_wins_however_the_file_spells_its_rotary_settings() {
        let (old, new) = (json!({"factor": 2, "rope_theta": 5}), json!({"factor": 4}));
        for (file, changes, want) in [
            (json!({"a": {"b": 1}, "c": 2}), json!({"a": {}}), json!({"a": {}, "c": 2})),
            (
                json!({"rope_scaling": old}),
                json!({"rope_parameters": new}),
                json!({"rope_theta": 5, "rope_parameters": new}),
            ),
            (
                json!({"rope_parameters": old}),
                json!({"rope_theta": 9}),
                json!({"rope_theta": 9, "rope_parameters": {"factor": 2}}),
            ),
            (
                json!({"rope_parameters": {"full_attention": old}}),
                json!({"rope_scaling": new}),
                json!({"rope_parameters": {"full_attention": old}, "rope_scaling": new}),
            ),
            (
                json!({"text_config": {"a": 1, "b": 2, "rope_scaling": old}}),
                json!({"a": 3, "text_config": {"rope_parameters": new}}),
                json!({
                    "a": 3,
                    "text_config": {"a": 3, "b": 2, "rope_theta": 5, "rope_parameters": new},
                }),
            ),
        ] {
            let got = patch(Path::new(""), file.to_string(), changes.as_object().unwrap());
            assert_eq!(serde_json::from_str::<Value>(&got.unwrap()).unwrap(), want);
        }
    }
}
