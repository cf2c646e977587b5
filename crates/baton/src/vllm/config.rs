//! `--config`: a YAML file whose keys are flags.

use std::ffi::OsString;
use std::path::Path;

use serde_json::{Map, Value};
use serde_saphyr::DuplicateKeyPolicy;

use super::UNSET;
use super::rules::Arity;
use super::spelling::{Names, Setting};

/// No error quotes the file's values, which may be secrets.
pub fn read(path: &Path, names: &Names) -> Result<Vec<Setting>, String> {
    let settings = || -> Result<_, String> {
        let text = baton_model::files::read_optional(path).map_err(|error| error.to_string())?;
        let options = serde_saphyr::options! {
            duplicate_keys: DuplicateKeyPolicy::LastWins,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
        };
        let text = text.ok_or("there is no such file")?;
        let keys: Option<Map<String, Value>> = serde_saphyr::from_str_with_options(&text, options)
            .map_err(|error| format!("expected YAML with lines like `port: 8000`: {error}"))?;
        keys.into_iter().flatten().map(|(key, value)| setting(&key, value, names)).collect()
    };
    settings().map_err(|why| format!("--config {}: {why}", path.display()))
}

fn setting(key: &str, value: Value, names: &Names) -> Result<Setting, String> {
    let command = names.0.get_name();
    let setting = names.setting(&format!("--{key}")).filter(|it| it.name != "config");
    let setting = setting.ok_or(format!("{key:?} is not a setting of `baton {command}`"))?;
    let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    let values = match value {
        Value::Array(_) | Value::Null if setting.path.is_some() => vec![word(value)],
        Value::Array(_) if setting.name == "allowed-origins" => vec![word(value)],
        _ if is_empty && setting.arity == Arity::Switch => vec!["false".into()],
        _ if is_empty && names.can_be_unset(&setting.name) => vec![UNSET.into()],
        _ if is_empty => return Err(format!("{key} is empty; give it a value or remove it")),
        // vLLM's way to ask for the saved token, which is used anyway.
        Value::Bool(true) if setting.name == "hf-token" => Vec::new(),
        Value::Bool(_) if setting.arity != Arity::Switch && setting.path.is_none() => {
            return Err(format!("{key} is not a switch; give it a value, in quotes"));
        }
        Value::Array(items) if setting.arity.adds_up() => items.into_iter().map(word).collect(),
        value => vec![word(value)],
    };
    setting.with(values)
}

fn word(value: Value) -> OsString {
    match value {
        Value::String(text) => text.into(),
        value => value.to_string().into(),
    }
}
