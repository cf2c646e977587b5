//! Text as OpenAI's APIs take it: a string, or a list of parts.

use serde::Deserialize;

use super::error::{ApiError, required};

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or a list of parts that each have a type")]
pub(super) enum Texts {
    One(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
pub(super) struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

impl Texts {
    /// `param` is the field that holds them.
    pub fn read(self, param: &str) -> Result<Vec<String>, ApiError> {
        match self {
            Self::One(text) => Ok(vec![text]),
            Self::Parts(parts) => {
                let parts = parts.into_iter().enumerate();
                parts.map(|(index, part)| part.text(&format!("{param}[{index}]"))).collect()
            }
        }
    }
}

impl Part {
    fn text(self, param: &str) -> Result<String, ApiError> {
        match self.r#type.as_str() {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                required(self.text, param, "text")
            }
            "refusal" => required(self.refusal, param, "refusal"),
            kind => {
                let message = format!("{param} has the type {kind:?}, but only text is supported");
                Err(ApiError::unsupported(param, message))
            }
        }
    }
}
