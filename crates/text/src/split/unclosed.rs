//! Calls at the end of reasoning that the model never closes.

use super::calls::Calls;
use super::{Piece, Sink};

/// Holds reasoning back for as long as it reads as calls, since only its end tells what they are.
pub(super) struct Unclosed {
    /// Reads the reasoning, but only to tell where it is plain text.
    trial: Calls,
    held: String,
}

impl Unclosed {
    pub fn new(trial: Calls) -> Self {
        Self { trial, held: String::new() }
    }

    pub fn push(&mut self, reasoning: &str, sink: Sink<'_>) {
        for character in reasoning.chars() {
            self.held.push(character);
            let mut has_text = false;
            self.trial
                .push(character.encode_utf8(&mut [0; 4]), &mut |piece| has_text |= is_text(piece));
            if has_text {
                let certain = self.held.len().saturating_sub(self.trial.held_len());
                sink(Piece::Reasoning(self.held.drain(..certain).as_str()));
            }
        }
    }

    /// What is held is reasoning after all.
    pub fn release(&mut self, sink: Sink<'_>) {
        if !self.held.is_empty() {
            sink(Piece::Reasoning(self.held.drain(..).as_str()));
        }
    }

    /// At the end of the answer: gives what is held to `calls` if it is nothing but whole calls.
    pub fn finish(&mut self, calls: &mut Calls, sink: Sink<'_>) {
        let (mut trial, mut has_text) = (calls.restarted(), false);
        let mut note = |piece: Piece<'_>| has_text |= is_text(piece);
        trial.push(&self.held, &mut note);
        if trial.finish(&mut note) && !has_text {
            calls.push(self.held.drain(..).as_str(), sink);
        }
    }
}

fn is_text(piece: Piece<'_>) -> bool {
    matches!(piece, Piece::Text(text) if !text.is_empty())
}
