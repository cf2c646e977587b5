//! The reasoning at the start of an answer.

use super::{Part, SPACE_BYTES_MAX, Sink, certain_len};
use crate::ReasoningFormat;

/// Drops the markers, and the whitespace on both sides of each.
pub(super) struct Reasoning {
    markers: [&'static str; 2],
    state: State,
    held: String,
}

#[derive(Clone, Copy)]
enum State {
    /// The answer may yet open with reasoning.
    Undecided,
    Opened,
    Inside,
    Closed,
    Answer,
}

impl Reasoning {
    pub fn new(format: ReasoningFormat, prompt_end: &str) -> Self {
        let markers = format.markers();
        let is_open = prompt_end.trim_end().ends_with(markers[0]);
        let state = if is_open { State::Opened } else { State::Undecided };
        Self { markers, state, held: String::new() }
    }

    pub fn markers(&self) -> [&'static str; 2] {
        self.markers
    }

    pub fn push(&mut self, character: char, sink: Sink<'_>) {
        if matches!(self.state, State::Opened | State::Closed) && character.is_whitespace() {
            return;
        }
        self.held.push(character);
        let [open, close] = self.markers;
        self.state = match self.state {
            State::Undecided if self.held.trim_start() == open => {
                self.held.clear();
                State::Opened
            }
            State::Undecided
                if self.held.len() <= SPACE_BYTES_MAX
                    && open.starts_with(self.held.trim_start()) =>
            {
                State::Undecided
            }
            State::Opened | State::Inside if self.held.ends_with(close) => {
                self.held.clear();
                State::Closed
            }
            State::Opened | State::Inside => {
                let certain = certain_len(&self.held, &[close]);
                sink(Part::Reasoning(self.held.drain(..certain).as_str()));
                State::Inside
            }
            State::Undecided | State::Closed | State::Answer => {
                sink(Part::Text(self.held.drain(..).as_str()));
                State::Answer
            }
        };
    }

    pub fn finish(&mut self, sink: Sink<'_>) {
        let held = self.held.drain(..);
        sink(match self.state {
            State::Inside => Part::Reasoning(held.as_str()),
            _ => Part::Text(held.as_str()),
        });
    }
}
