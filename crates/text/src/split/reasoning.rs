//! The reasoning at the start of an answer.

use super::{Piece, SPACE_BYTES_MAX, Sink, certain_len, marker_start_len};
use crate::ReasoningFormat;

/// Drops the markers, and the whitespace on both sides of each.
pub(super) struct Reasoning {
    format: ReasoningFormat,
    state: State,
    held: String,
    /// Templates switch reasoning off by ending the prompt with its closing marker.
    is_switched_off: bool,
}

#[derive(Clone, Copy)]
enum State {
    /// The answer may yet open with reasoning.
    Undecided,
    /// The format's label may follow, or the opening marker once more.
    Opened,
    Inside,
    Closed,
    Answer,
}

impl Reasoning {
    pub fn new(format: ReasoningFormat, prompt_end: &str) -> Self {
        let state = if format.is_opened_by(prompt_end) { State::Opened } else { State::Undecided };
        let is_switched_off = prompt_end.trim_end().ends_with(format.markers()[1]);
        Self { format, state, held: String::new(), is_switched_off }
    }

    pub fn continue_after(&mut self, text: &str) {
        let ([open, close], text) = (self.markers(), text.trim_start());
        if matches!(self.state, State::Undecided) && !text.is_empty() {
            let is_open = text.starts_with(open) && !text.contains(close);
            self.state = if is_open { State::Inside } else { State::Answer };
        }
    }

    pub fn may_open(&self) -> bool {
        matches!(self.state, State::Undecided) && !self.is_switched_off
    }

    pub fn markers(&self) -> [&'static str; 2] {
        self.format.markers()
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Opened | State::Inside)
    }

    pub fn push(&mut self, character: char, sink: Sink<'_>) {
        let is_after_marker = matches!(self.state, State::Opened | State::Closed);
        if is_after_marker && self.held.is_empty() && character.is_whitespace() {
            return;
        }
        self.held.push(character);
        let ([open, close], label) = (self.markers(), self.format.label());
        self.state = match self.state {
            State::Undecided | State::Opened if self.held.trim_start() == open => {
                self.held.clear();
                State::Opened
            }
            State::Undecided
                if self.held.len() <= SPACE_BYTES_MAX
                    && open.starts_with(self.held.trim_start()) =>
            {
                State::Undecided
            }
            State::Opened if self.held == label => {
                self.held.clear();
                State::Opened
            }
            State::Opened if [open, label].iter().any(|it| it.starts_with(&self.held)) => {
                State::Opened
            }
            State::Opened | State::Inside if self.held.ends_with(close) => {
                self.held.clear();
                State::Closed
            }
            State::Opened | State::Inside => {
                let certain = certain_len(&self.held, &[close]);
                sink(Piece::Reasoning(self.held.drain(..certain).as_str()));
                State::Inside
            }
            State::Undecided | State::Closed | State::Answer => self.answer(sink),
        };
    }

    fn answer(&mut self, sink: Sink<'_>) -> State {
        let markers = self.markers();
        let markers = if self.format.may_recur() { &markers[..] } else { &[] };
        let found = markers.iter().find(|marker| self.held.ends_with(**marker));
        let certain = match found {
            Some(marker) => self.held.len() - marker.len(),
            None => self.held.len() - marker_start_len(&self.held, markers),
        };
        sink(Piece::Text(self.held.drain(..certain).as_str()));
        if found.is_some() {
            self.held.clear();
        }
        if found.is_some() && found == markers.first() { State::Opened } else { State::Answer }
    }

    pub fn finish(&mut self, sink: Sink<'_>) {
        let piece = if self.is_open() { Piece::Reasoning } else { Piece::Text };
        sink(piece(self.held.drain(..).as_str()));
    }
}
