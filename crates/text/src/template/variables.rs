//! Variables that a caller or the operator gives a template.

use std::collections::BTreeMap;
use std::str::FromStr;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::json;
use crate::control::entries;

/// Read from a JSON object, whose integers keep all their digits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variables {
    values: BTreeMap<String, Value>,
    json_len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("chat_template_kwargs must be a JSON object")]
pub struct NotAnObject;

impl Variables {
    /// The size of the JSON that they were read from.
    pub fn json_len(&self) -> usize {
        self.json_len
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (String, Value)> {
        self.values.clone().into_iter()
    }
}

impl FromStr for Variables {
    type Err = NotAnObject;

    fn from_str(json: &str) -> Result<Self, NotAnObject> {
        let object = json::parse(json).filter(|it| it.kind() == ValueKind::Map);
        let object = object.ok_or(NotAnObject)?;
        let values = entries(&object).map(|(name, value)| (name.to_string(), value)).collect();
        Ok(Self { values, json_len: json.len() })
    }
}
