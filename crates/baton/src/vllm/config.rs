//! `--config`: a YAML file whose keys are flags.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use baton_net::Secret;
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
        let keys: Option<Map<String, Value>> =
            serde_saphyr::from_str_with_options(&text, options).map_err(explain)?;
        keys.into_iter().flatten().map(|(key, value)| setting(&key, value, names)).collect()
    };
    settings().map_err(|why| format!("--config {}: {why}", path.display()))
}

fn explain(error: serde_saphyr::Error) -> String {
    match error {
        // The library would quote it.
        serde_saphyr::Error::NonFiniteFloat { location, .. } => {
            format!(
                "the value on line {} reads as no finite number; put it in quotes",
                location.line()
            )
        }
        error => format!("expected YAML with lines like `port: 8000`: {error}"),
    }
}

fn setting(key: &str, value: Value, names: &Names) -> Result<Setting, String> {
    let command = names.0.get_name();
    let setting = names.setting(&format!("--{key}")).filter(|it| it.name != "config");
    let setting = setting.ok_or(format!("{key:?} is not a setting of `baton {command}`"))?;
    let is_empty = value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    let checked = |value| match check_type(&value, &setting.name, names) {
        Ok(()) => Ok(word(value)),
        Err(why) => Err(format!("{key} {why}")),
    };
    let values = match value {
        Value::Array(_) | Value::Null if setting.path.is_some() => vec![word(value)],
        Value::Array(_) if setting.name == "allowed-origins" => vec![word(value)],
        _ if is_empty && setting.arity == Arity::Switch => vec!["false".into()],
        _ if is_empty && names.can_be_unset(&setting.name) => vec![UNSET.into()],
        _ if is_empty => return Err(format!("{key} is empty; give it a value or remove it")),
        // vLLM's way to ask for the saved token, which is used anyway.
        Value::Bool(true) if setting.name == "hf-token" => Vec::new(),
        value if setting.arity == Arity::Switch || setting.path.is_some() => vec![word(value)],
        Value::Array(items) if setting.arity.adds_up() => {
            items.into_iter().map(checked).collect::<Result<_, _>>()?
        }
        value => vec![checked(value)?],
    };
    setting.with(values)
}

/// Refuses what YAML has taken for something that `flag` cannot mean. It would become a key of
/// `null` or `true`, or a name of `3.1` where the file says `3.10`.
fn check_type(value: &Value, flag: &str, names: &Names) -> Result<(), &'static str> {
    let is_secret = names.takes::<Secret>(flag);
    let is_text = is_secret || names.takes::<String>(flag) || names.takes::<PathBuf>(flag);
    match value {
        Value::Null => Err("has an empty item; give it a value or remove it"),
        Value::Bool(_) => Err("is not a switch; give it a value, in quotes"),
        Value::Number(number) if is_text && number.is_f64() => Err("is text; put it in quotes"),
        Value::Array(_) | Value::Object(_) if is_secret => Err("is text; put it in quotes"),
        _ => Ok(()),
    }
}

fn word(value: Value) -> OsString {
    match value {
        Value::String(text) => text.into(),
        value => value.to_string().into(),
    }
}
