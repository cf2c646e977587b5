//! Shows one answer as it comes. Nothing that a model writes reaches the terminal as a command.

use std::io::{self, IsTerminal, Write};
use std::{env, mem};

use crate::client::printable_with;

/// The only control characters that are passed on.
const LAYOUT: &[char] = &['\n', '\t'];
const DIM: &str = "\x1b[2m";
const PLAIN: &str = "\x1b[0m";

/// Ends its last line when dropped, however the answer ended.
#[derive(Default)]
pub struct Screen {
    answer_is_mid_line: bool,
    reasoning_is_mid_line: bool,
}

impl Screen {
    pub fn answer(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.end_reasoning()?;
        self.answer_is_mid_line = !text.ends_with('\n');
        let mut out = io::stdout().lock();
        out.write_all(shown(text).as_bytes())?;
        out.flush()
    }

    /// Goes to standard error, so that a pipe gets the answer alone.
    pub fn reasoning(&mut self, text: &str) -> io::Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        self.reasoning_is_mid_line = !text.ends_with('\n');
        let (mut out, text) = (io::stderr().lock(), shown(text));
        match out.is_terminal() && env::var_os("NO_COLOR").is_none_or(|set| set.is_empty()) {
            true => write!(out, "{DIM}{text}{PLAIN}"),
            false => write!(out, "{text}"),
        }
    }

    fn end_reasoning(&mut self) -> io::Result<()> {
        if mem::take(&mut self.reasoning_is_mid_line) { writeln!(io::stderr()) } else { Ok(()) }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // An output that is closed has no line to end.
        self.end_reasoning().ok();
        if self.answer_is_mid_line {
            writeln!(io::stdout()).ok();
        }
    }
}

/// Whether the error says that nobody reads the output any more, as under `head`.
pub fn is_closed(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}

/// A carriage return could write over a line, and is noise before a line feed.
fn shown(text: &str) -> String {
    printable_with(&text.replace('\r', ""), LAYOUT)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_text_and_its_layout_reach_the_terminal() {
        for (text, want) in [
            ("é\t🙂\r\n", "é\t🙂\n"),
            ("\x1b[2J\x1b]0;title\x07", r"\u{1b}[2J\u{1b}]0;title\u{7}"),
            ("\u{9b}2J\x08\x7f\u{202e}", r"\u{9b}2J\u{8}\u{7f}\u{202e}"),
        ] {
            assert_eq!(super::shown(text), want);
        }
    }
}
