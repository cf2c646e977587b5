//! What a client asks of an answer's form, and the one kind of grammar that it all comes to.

use serde_json::{Value, json};

use crate::pattern::{self, PATTERN_COST_MAX};
use crate::{GrammarError, Outcome, Schemas};

/// The size of a constraint, a schema counting as compact JSON.
pub const CONSTRAINT_BYTES_MAX: usize = 256 << 10;
/// A grammar also has the rules that Baton puts around a constraint.
pub(crate) const GRAMMAR_BYTES_MAX: usize = 4 * CONSTRAINT_BYTES_MAX;

/// The form that a whole answer must have.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    JsonObject,
    /// Keywords that cannot be enforced are ignored.
    JsonSchema(Value),
    /// Keywords that cannot be enforced are refused.
    StrictJsonSchema(Value),
    Regex(String),
    /// Exactly one of these texts.
    Choice(Vec<String>),
}

impl Constraint {
    /// What to call it in an error.
    pub fn name(&self) -> &'static str {
        match self {
            Self::JsonObject => "json_object",
            Self::JsonSchema(_) | Self::StrictJsonSchema(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "choice",
        }
    }

    /// The client's JSON schema, if it has one.
    pub fn schema(&self) -> Option<&Value> {
        let (Self::JsonSchema(schema) | Self::StrictJsonSchema(schema)) = self else { return None };
        Some(schema)
    }

    /// Its Lark grammar, made in linear time. That has to pass a [`check`](crate::check) before a
    /// worker may see it.
    pub fn grammar(&self) -> Outcome<String> {
        self.grammar_with(Schemas::default())
    }

    /// The same, with JSON as `schemas` writes it.
    pub fn grammar_with(&self, mut schemas: Schemas) -> Outcome<String> {
        let mut of_schema = |schema, is_strict| schemas.expression(schema, is_strict);
        let start = match self {
            Self::JsonObject => of_schema(&json!({ "type": "object" }), true)?,
            Self::JsonSchema(schema) => of_schema(schema, false)?,
            Self::StrictJsonSchema(schema) => of_schema(schema, true)?,
            Self::Regex(regex) => of_regex(regex)?,
            Self::Choice(texts) => of_choice(texts)?,
        };
        Ok(format!("start: {start}"))
    }
}

fn of_regex(regex: &str) -> Outcome<String> {
    check_size(regex.len())?;
    // The library would drop it.
    if (regex.len() - regex.trim_end_matches('\\').len()) % 2 == 1 {
        return Err(GrammarError::LoneBackslash);
    }
    let regex = llguidance::regex_to_lark(regex, "");
    if pattern::cost(&regex) > PATTERN_COST_MAX {
        return Err(GrammarError::TooCostlyToMatch);
    }
    Ok(format!("/{regex}/"))
}

/// As one terminal, since the parser's limits allow a rule only so many branches.
fn of_choice(texts: &[String]) -> Outcome<String> {
    let literals = Vec::from_iter(texts.iter().map(|text| literal(text))).join(" | ");
    check_size(literals.len())?;
    Ok(format!("CHOICE\nCHOICE: {literals}"))
}

pub(crate) fn check_size(bytes: usize) -> Outcome<()> {
    match bytes {
        0 => Err(GrammarError::Empty),
        1..=CONSTRAINT_BYTES_MAX => Ok(()),
        _ => Err(GrammarError::TooLong(bytes)),
    }
}

/// Lark's strings are JSON's, except that they count DEL among the control characters.
pub(crate) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
