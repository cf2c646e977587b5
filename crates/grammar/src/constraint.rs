//! What a client asks of an answer's form, and the one kind of grammar that it all comes to.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{GrammarError, compiler, json_expression};

/// The size of a constraint as a grammar, which for a schema is about that of its compact JSON.
pub const CONSTRAINT_BYTES_MAX: usize = 256 << 10;

/// The form that a whole answer must have.
#[derive(Clone, Debug, PartialEq)]
pub enum Constraint {
    JsonObject,
    JsonSchema(Value),
    Regex(String),
    /// Exactly one of these texts.
    Choice(Vec<String>),
    /// In llguidance's dialect, over text alone. It is for grammars that Baton writes, with
    /// [`json_expression`] for a client's schemas: nothing bounds the depth of its rules.
    Lark(String),
}

impl Constraint {
    /// What to call it in an error.
    pub fn name(&self) -> &'static str {
        match self {
            Self::JsonObject => "json_object",
            Self::JsonSchema(_) => "json_schema",
            Self::Regex(_) => "regex",
            Self::Choice(_) => "choice",
            Self::Lark(_) => "grammar",
        }
    }

    /// The Lark grammar for a worker, once it is known to compile. It blocks while it compiles.
    pub fn checked_grammar(&self) -> Result<Arc<str>, GrammarError> {
        let grammar = self.grammar()?;
        compiler::check(&grammar)?;
        Ok(grammar.into())
    }

    fn grammar(&self) -> Result<String, GrammarError> {
        Ok(match self {
            Self::JsonObject => Self::JsonSchema(json!({ "type": "object" })).grammar()?,
            Self::JsonSchema(schema) => format!("start: {}", json_expression(schema)?),
            Self::Regex(regex) if regex.is_empty() => return Err(GrammarError::Empty),
            // The library would drop it.
            Self::Regex(regex) if (regex.len() - regex.trim_end_matches('\\').len()) % 2 == 1 => {
                return Err(GrammarError::LoneBackslash);
            }
            Self::Regex(regex) => format!("start: /{}/", llguidance::regex_to_lark(regex, "")),
            Self::Choice(texts) if texts.is_empty() => return Err(GrammarError::Empty),
            Self::Choice(texts) => {
                // As one terminal, since the parser's limits allow a rule only so many branches.
                let literals: Vec<_> = texts.iter().map(|text| literal(text)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Self::Lark(grammar) => grammar.clone(),
        })
    }
}

/// Lark's strings are JSON's, except that they count DEL among the control characters.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}
