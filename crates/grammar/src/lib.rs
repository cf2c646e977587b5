//! Structured output: constraints checked for the gateway, and token masks for the engine.
//! Invariant: a mask depends only on the grammar and the tokens so far, and nothing is ever fetched.

mod compiler;
mod constraint;
mod error;
mod matcher;
mod schema;

pub use compiler::{Compiler, TokenTexts};
pub use constraint::{CONSTRAINT_BYTES_MAX, Constraint};
pub use error::GrammarError;
pub use matcher::Matcher;
pub use schema::{SCHEMA_DEPTH_MAX, SCHEMA_ITEMS_MAX, WHITESPACE_RUN_MAX, json_expression};
