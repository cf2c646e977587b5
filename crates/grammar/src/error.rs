//! Why a constraint cannot be used.

use crate::check::{COMPILE_BYTES_MAX, COMPILE_SECONDS_MAX};
use crate::compiler::COMPILED_BYTES_MAX;
use crate::matcher::PARSER_BYTES_MAX;
use crate::pattern::PATTERN_COST_MAX;
use crate::threads::MASK_SECONDS_MAX;
use crate::{CONSTRAINT_BYTES_MAX, SCHEMA_DEPTH_MAX};

/// The parser's messages quote the grammar, which may be long.
const CAUSE_BYTES_MAX: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrammarError {
    #[error("it has {0} bytes, and at most {CONSTRAINT_BYTES_MAX} are allowed; shorten it")]
    TooLong(usize),
    #[error("it nests more than {SCHEMA_DEPTH_MAX} levels deep; move inner parts to $defs")]
    TooDeep,
    #[error(
        "it is too complex: matching one byte may take more than {PATTERN_COST_MAX} steps; write a \
         run of optional parts with a count, as in a{{0,1000}}, and repeat shorter groups"
    )]
    TooCostlyToMatch,
    #[error(
        "it is too complex: compiling it takes more than {COMPILE_SECONDS_MAX} s or {} MiB; \
         simplify it",
        COMPILE_BYTES_MAX >> 20
    )]
    TooCostlyToCompile,
    #[error("it is too complex: it compiles to more than {} MiB; simplify it", COMPILED_BYTES_MAX >> 20)]
    TooCostlyToKeep,
    #[error(
        "it is too complex: finding the next tokens takes more than {MASK_SECONDS_MAX} s or {} MiB; \
         simplify it",
        PARSER_BYTES_MAX >> 20
    )]
    TooCostlyToRun,
    #[error("its constant {0} has too many digits to be enforced; make it a string")]
    InexactConstant(i64),
    #[error("a schema must be a JSON object")]
    NotAnObject,
    #[error("it is empty")]
    Empty,
    #[error("it ends in a backslash that escapes nothing; remove or double it")]
    LoneBackslash,
    #[error("{0}")]
    Refused(String),
    #[error("the answer so far does not fit it; resume with the request as it was at first")]
    Mismatch,
    #[error("only a stop token could continue the answer; remove it from stop_token_ids")]
    DeadEnd,
    #[error("the model's vocabulary cannot be used for it: {0}")]
    Vocabulary(String),
}

impl GrammarError {
    /// Keeps the cause, without the position in a grammar that the client never saw, the listing of
    /// that grammar, or a backtrace.
    pub(crate) fn refused(error: impl ToString) -> Self {
        let text = error.to_string();
        let is_cause = |line: &&str| {
            let gutter = line.split_once('|').map(|(gutter, _)| gutter.trim());
            let is_listing = gutter.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_digit()));
            !is_listing && !line.starts_with('<') && !line.contains("backtrace")
        };
        let lines: Vec<_> = text.lines().take_while(is_cause).map(str::trim).collect();
        let whole = lines.join(" ");
        let placed = whole.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
        let cause = placed.map_or(&*whole, |(_, cause)| cause);
        Self::Refused(cause[..cause.floor_char_boundary(CAUSE_BYTES_MAX)].trim().to_owned())
    }
}
