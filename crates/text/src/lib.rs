//! Turns text into tokens and back: tokenizer, chat template, streaming detokenizer, stop strings.
//!
//! Invariant: no file, socket or clock. A gateway has no model folder, so files arrive as bytes,
//! and the time that a template prints is an argument.

mod chat;
mod detokenizer;
mod files;
mod stop;
mod template;
mod tokenizer;
mod vocabulary;

pub use chat::{Chat, ChatError, Message};
pub use detokenizer::Detokenizer;
pub use files::{FILE_NAMES, LoadError};
pub use stop::{STOP_STRING_BYTES_MAX, STOP_STRINGS_MAX, StopError, StopStrings};
pub use tokenizer::{EncodeError, Tokenizer};
