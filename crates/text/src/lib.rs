//! Turns text into tokens and back: tokenizer, chat template, streaming detokenizer, stop strings,
//! the parser of tool calls and reasoning, and Harmony.
//!
//! Invariant: no file, socket or clock. A gateway has no model folder, so files arrive as bytes,
//! and the time that a template prints is an argument.

mod chat;
mod clock;
mod control;
mod detokenizer;
mod encoder;
mod files;
mod formats;
mod harmony;
mod images;
mod markup;
mod parts;
mod pooling;
mod split;
mod stop;
mod template;
mod tokenizer;
mod tools;
mod vocabulary;

pub use chat::{
    Chat, ChatError, EncodedChat, Ending, Message, ReasoningEffort, ResponseFormat, Thinking,
};
pub use detokenizer::Detokenizer;
pub use files::{
    COMPACT_JSON_FILE, CUSTOM_TEMPLATE_FILE, LoadError, REASONING_FORMAT_FILE, TOOL_FORMAT_FILE,
    TRUST_FILE, VARIABLES_FILE,
};
pub use formats::{ReasoningFormat, ToolFormat, UnknownFormat};
pub use harmony::Harmony;
pub use images::{Image, Placeholders};
pub use parts::{Part, Parts};
pub use pooling::{Length, Side};
pub use split::{Piece, Splitter};
pub use stop::{STOP_STRING_BYTES_MAX, STOP_STRINGS_MAX, StopError, StopStrings};
pub use template::{NotAnObject, Variables};
pub use tokenizer::{EncodeError, TEXT_BYTES_MAX, Tokenizer};
pub use tools::{
    CallableTool, Function, TOOL_NAME_BYTES_MAX, TOOLS_MAX, ToolCall, ToolChoice, ToolError, Tools,
};
