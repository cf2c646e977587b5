//! What whoever runs a model changes in its files, without touching them.

use std::path::Path;

use serde_json::{Map, Value};

use crate::{ModelError, json::Fields};

/// Two spellings of one setting, either of which may hold `rope_theta` too.
const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const ROPE_THETA: &str = "rope_theta";

/// The model, and so its fingerprint, is that of a folder whose files say the same.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// Keys of `config.json`. Each replaces the whole of the file's value.
    pub config: Map<String, Value>,
    /// The same for `generation_config.json`.
    pub generation: Map<String, Value>,
    /// Replaces every template of the model.
    pub chat_template: Option<String>,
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
    // Whichever way the file spells its rotary settings, that must not hide a change to them.
    let changes_scaling = ROPE_KEYS.iter().any(|&key| changes.contains_key(key));
    for key in ROPE_KEYS.into_iter().rev() {
        let rope = object.get_mut(key).and_then(Value::as_object_mut);
        if let Some(theta) = rope.and_then(|rope| rope.shift_remove(ROPE_THETA)) {
            object.insert(ROPE_THETA.into(), theta);
        }
        if changes_scaling {
            object.shift_remove(key);
        }
    }
    object.extend(changes.clone());
    Ok(Value::Object(object).to_string())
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
        ] {
            let got = patch(Path::new(""), file.to_string(), changes.as_object().unwrap());
            assert_eq!(serde_json::from_str::<Value>(&got.unwrap()).unwrap(), want);
        }
    }
}
