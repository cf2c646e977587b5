//! Structured output: constraints checked for the gateway, and token masks for the engine.
//! Invariant: a mask depends only on the grammar and the tokens so far, and nothing is ever fetched.

pub mod check;
mod compiler;
mod constraint;
mod error;
mod marker;
mod matcher;
mod memory;
mod pattern;
mod reasoning;
mod schema;
mod threads;

pub use compiler::{Compiler, TokenTexts};
pub use constraint::{CONSTRAINT_BYTES_MAX, Constraint};
pub use error::GrammarError;
pub use marker::{ANY_TEXT, Marker};
pub use matcher::{MaskJob, Matcher};
pub use reasoning::Reasoning;
pub use schema::{SCHEMA_DEPTH_MAX, Schemas, WHITESPACE_RUN_MAX};

type Outcome<T> = Result<T, GrammarError>;
