//! `--structured-outputs-config`.

use std::str::FromStr;

use baton_text::ReasoningFormat;
use serde_json::{Map, Value};

/// The keys that Baton obeys. The table of vLLM's flags has the others.
#[derive(Clone, Debug, Default)]
pub struct StructuredOutputsConfig {
    pub disable_any_whitespace: bool,
    pub reasoning_parser: Option<ReasoningFormat>,
}

impl FromStr for StructuredOutputsConfig {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let mut config = Self::default();
        let keys: Map<String, Value> =
            serde_json::from_str(json).map_err(|why| format!("expected a JSON object: {why}"))?;
        for (key, value) in keys {
            match (key.as_str(), value) {
                ("disable_any_whitespace", Value::Bool(is_on)) => {
                    config.disable_any_whitespace = is_on;
                }
                ("reasoning_parser", Value::String(name)) => {
                    let format = (!name.is_empty()).then(|| name.parse::<ReasoningFormat>());
                    config.reasoning_parser = format.transpose().map_err(|why| why.to_string())?;
                }
                (_, value) => {
                    return Err(format!(
                        "{key} cannot be {value}; set disable_any_whitespace to true or false, or \
                         reasoning_parser to a name"
                    ));
                }
            }
        }
        Ok(config)
    }
}
