//! Turns a stream of tokens into text, in constant time for each token.

use std::sync::Arc;

use baton_core::TokenId;

use crate::Tokenizer;
use crate::vocabulary::{Piece, Vocabulary};

/// An unfinished UTF-8 character has at most this many bytes, and so spans at most as many tokens.
const UNFINISHED_BYTES_MAX: usize = 3;

/// The text of one answer as its tokens arrive.
///
/// Only whole characters come out: one that the answer leaves unfinished is never emitted, and
/// bytes that no later byte could complete become U+FFFD.
pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    progress: Progress,
}

impl Detokenizer {
    /// Continues the text of `prompt`: a first word keeps its leading space, and a character that
    /// the prompt began is completed. With an empty `prompt` the answer is a text of its own.
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[TokenId], skip_special_tokens: bool) -> Self {
        let vocabulary = &tokenizer.vocabulary;
        let mut progress = Progress::new(skip_special_tokens);
        let visible = prompt.iter().rev().filter(|&&id| progress.visible(vocabulary, id).is_some());
        let tail: Vec<_> = visible.take(UNFINISHED_BYTES_MAX).collect();
        for &id in tail.into_iter().rev() {
            progress.push(vocabulary, id, &mut String::new());
        }
        Self { tokenizer, progress }
    }

    /// Shows the tokens that are spelled as one of `markers`, even if they are special.
    pub fn showing<'a>(mut self, markers: impl Iterator<Item = &'a str>) -> Self {
        self.progress.shown.extend(markers.filter_map(|marker| self.tokenizer.token_id(marker)));
        self
    }

    /// Appends to `out` the characters that `id` completes.
    pub fn push(&mut self, id: TokenId, out: &mut String) {
        self.progress.push(&self.tokenizer.vocabulary, id, out);
    }

    pub fn is_inside_character(&self) -> bool {
        self.progress.is_inside_character()
    }

    /// Forgets a character that is begun and will not be finished.
    pub fn drop_unfinished(&mut self) {
        self.progress.unfinished.clear();
    }
}

/// All that the next token's text depends on.
pub(crate) struct Progress {
    skip_special_tokens: bool,
    /// Special tokens that are never skipped.
    shown: Vec<TokenId>,
    has_begun: bool,
    unfinished: Vec<u8>,
}

impl Progress {
    pub fn new(skip_special_tokens: bool) -> Self {
        Self { skip_special_tokens, shown: Vec::new(), has_begun: false, unfinished: Vec::new() }
    }

    pub fn is_inside_character(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn push(&mut self, vocabulary: &Vocabulary, id: TokenId, out: &mut String) {
        let Some(piece) = self.visible(vocabulary, id) else { return };
        let opening = piece.opening_bytes.as_ref().filter(|_| !self.has_begun);
        self.has_begun = true;
        self.unfinished.extend_from_slice(opening.unwrap_or(&piece.bytes));
        let taken = take_characters(&self.unfinished, out);
        self.unfinished.drain(..taken);
    }

    fn visible<'v>(&self, vocabulary: &'v Vocabulary, id: TokenId) -> Option<&'v Piece> {
        let shows_special = || !self.skip_special_tokens || self.shown.contains(&id);
        vocabulary.piece(id).filter(|piece| !piece.is_special || shows_special())
    }
}

/// Appends all of `bytes` but an unfinished last character, and returns how many that took.
fn take_characters(bytes: &[u8], out: &mut String) -> usize {
    let mut taken = 0;
    for chunk in bytes.utf8_chunks() {
        out.push_str(chunk.valid());
        taken += chunk.valid().len();
        let invalid = chunk.invalid();
        let may_go_on = taken + invalid.len() == bytes.len()
            && str::from_utf8(invalid).err().is_none_or(|error| error.error_len().is_none());
        if !may_go_on {
            out.push(char::REPLACEMENT_CHARACTER);
            taken += invalid.len();
        }
    }
    taken
}
