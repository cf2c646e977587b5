//! Flags whose value is a JSON object, which vLLM also takes key by key.

use serde_json::{Map, Value};

use super::rules::{Arity, Rule};
use super::spelling::Setting;
use crate::quantities::tokens;

/// Puts each dotted key into its flag's object.
pub fn assemble(settings: Vec<Setting>) -> Result<Vec<Setting>, String> {
    let (dotted, mut whole): (Vec<_>, Vec<_>) =
        settings.into_iter().partition(|it| it.path.is_some());
    for key in dotted {
        let (name, path) = (&key.name, key.path.as_deref().unwrap_or_default());
        if key.values.is_empty() {
            return Err(format!("--{name}.{path} needs a value"));
        }
        let earlier = whole.extract_if(.., |it| it.name == *name).last();
        let mut object = match earlier {
            Some(earlier) => object(&earlier).ok_or(format!("--{name} is not a JSON object"))?,
            None => Map::new(),
        };
        insert(&mut object, path, &key.text());
        whole.push(setting(name, object));
    }
    Ok(whole)
}

/// A path that ends in `+` adds to a list.
fn insert(object: &mut Map<String, Value>, path: &str, text: &str) {
    if let Some((key, rest)) = path.split_once('.') {
        let mut inner = object.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        insert(&mut inner, rest, text);
        object.insert(key.into(), inner.into());
    } else if let Some(key) = path.strip_suffix('+') {
        let mut list = object.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
        list.extend(text.split(',').map(Value::from));
        object.insert(key.into(), list.into());
    } else {
        let value = match text {
            "True" | "False" => Some((text == "True").into()),
            _ => serde_json::from_str(text).ok().or(tokens::<u64>(text).ok().map(Value::from)),
        };
        object.insert(path.into(), value.unwrap_or(text.into()));
    }
}

/// Removes the keys that the table has a rule for, and gives their values.
pub fn take_keys(flag: &mut Setting) -> Vec<(Rule, String)> {
    let Some(mut object) = object(flag) else { return Vec::new() };
    let take = |rule: Rule| {
        let key = rule.name.strip_prefix(&flag.name)?.strip_prefix('.')?;
        let value = object.shift_remove(key)?;
        Some((rule, value.as_str().map_or(value.to_string(), String::from)))
    };
    let taken: Vec<_> = Rule::all().filter_map(take).collect();
    if !taken.is_empty() {
        *flag = setting(&flag.name, object);
    }
    taken
}

fn object(flag: &Setting) -> Option<Map<String, Value>> {
    serde_json::from_str(&flag.text()).ok()
}

fn setting(name: &str, object: Map<String, Value>) -> Setting {
    let mut setting = Setting::new(name, Arity::One);
    setting.values.push(Value::Object(object).to_string().into());
    setting
}
