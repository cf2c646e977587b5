//! The log on standard error.

use std::io::{self, IsTerminal};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::{FilterExt, ParseError, filter_fn};
use tracing_subscriber::{EnvFilter, Layer, Registry, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    /// One object a line, with an event's fields at its top level.
    Json,
}

pub(crate) fn layer(
    filter: &str,
    format: LogFormat,
) -> Result<impl Layer<Registry> + use<>, ParseError> {
    let lines = fmt::layer().with_writer(io::stderr);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).with_target(false).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    Ok(lines.with_filter(filter_fn(may_be_logged).and(EnvFilter::try_new(filter)?)))
}

/// Below `info`, libraries print what passes through them: the tokenizer its text, and the HTTP
/// stack its headers.
fn may_be_logged(metadata: &Metadata<'_>) -> bool {
    let is_own = metadata.target().starts_with("baton");
    metadata.is_event() && (is_own || *metadata.level() <= Level::INFO)
}
