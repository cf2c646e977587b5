//! Splits an answer's text into reasoning, text and tool calls as it arrives.
//!
//! Invariant: every stage reads one character at a time, so the parts do not depend on how the
//! text is divided into tokens.

mod calls;
mod headed;
mod json;
mod named;
mod reasoning;
mod schema;
mod transcoder;
mod unclosed;
mod xml;

use baton_core::TokenId;

use self::calls::Calls;
use self::reasoning::Reasoning;
use self::transcoder::Transcoder;
pub(crate) use self::transcoder::complete_object;
use self::unclosed::Unclosed;
use crate::{ReasoningFormat, Tokenizer, ToolFormat, Tools, harmony};

/// Whitespace that is held back in case a marker follows. Each character has it read again, and a
/// model can write whitespace for ever.
const SPACE_BYTES_MAX: usize = 128;

/// The next piece of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Reasoning(&'a str),
    /// Begins a call of the tool with this name.
    Call(&'a str),
    /// More of the JSON arguments of the latest call.
    Arguments(&'a str),
}

pub(crate) type Sink<'a> = &'a mut dyn FnMut(Piece<'_>);

/// The parser of one answer. The default takes everything for text.
#[derive(Default)]
pub struct Splitter {
    reasoning: Option<Reasoning>,
    calls: Option<Calls>,
    /// While reasoning is open, if calls are looked for.
    unclosed: Option<Unclosed>,
    /// In place of the others.
    harmony: Option<harmony::Parser>,
}

impl Splitter {
    /// For the answer to `prompt`, if the model writes Harmony.
    pub fn for_harmony(tokenizer: &Tokenizer, tools: &Tools, prompt: &[TokenId]) -> Option<Self> {
        let harmony = harmony::Parser::new(tokenizer.harmony()?, tools, tokenizer, prompt);
        Some(Self { harmony: Some(harmony), ..Self::default() })
    }

    /// Also finds the reasoning that opens the answer. Some templates open it themselves, which
    /// shows in the text that the prompt ends with.
    pub fn with_reasoning(self, format: ReasoningFormat, prompt_end: &str) -> Self {
        Self { reasoning: Some(Reasoning::new(format, prompt_end)), ..self }
    }

    /// Also finds calls of `tools`. What looks like a call of anything else stays text.
    pub fn with_calls(self, format: ToolFormat, tools: &Tools) -> Self {
        Self { calls: Some(Calls::new(format, tools)), ..self }
    }

    /// For an answer that is either calls or text. Once text has begun, no call is looked for.
    pub fn with_calls_or_text(mut self) -> Self {
        self.calls.iter_mut().for_each(|calls| calls.is_exclusive = true);
        self
    }

    /// For an answer that goes on with `text`, which may have left reasoning open.
    pub fn continuing(mut self, text: &str) -> Self {
        self.reasoning.iter_mut().for_each(|reasoning| reasoning.continue_after(text));
        self
    }

    /// The strings that it has to see even where they are special tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let reasoning = self.reasoning.iter().flat_map(Reasoning::markers);
        let harmony = self.harmony.iter().flat_map(harmony::Parser::markers);
        reasoning.chain(self.calls.iter().flat_map(Calls::markers)).chain(harmony)
    }

    /// Whether the text so far ends inside reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(Reasoning::is_open)
            || self.harmony.as_ref().is_some_and(harmony::Parser::is_reasoning)
    }

    /// Whether the model is expected to open reasoning next, if it wants any.
    pub fn may_open_reasoning(&self) -> bool {
        self.reasoning.as_ref().is_some_and(Reasoning::may_open)
            || self.harmony.as_ref().is_some_and(harmony::Parser::is_in_header)
    }

    /// Takes out of `text`, which is that of `token`, what belongs to the header of a message, so
    /// that no stop string matches there. Says whether a message ends with the token, in which case
    /// all its text has to be pushed before the next one.
    pub fn remove_header(&mut self, token: TokenId, text: &mut String, sink: Sink<'_>) -> bool {
        self.harmony.as_mut().is_some_and(|harmony| harmony.remove_header(token, text, sink))
    }

    /// After the last token, adds to `text` what was held back in case it was a header.
    pub fn end_header(&mut self, is_cut_off: bool, text: &mut String, sink: Sink<'_>) {
        self.harmony.iter_mut().for_each(|harmony| harmony.end_header(is_cut_off, text, sink));
    }

    /// Takes more text, and gives `sink` all that is now certain.
    pub fn push(&mut self, text: &str, sink: Sink<'_>) {
        let Self { reasoning, calls, unclosed, harmony } = self;
        if let Some(harmony) = harmony {
            return harmony.push(text, sink);
        }
        let Some(reasoning) = reasoning else {
            return route(Piece::Text(text), calls, unclosed, sink);
        };
        for character in text.chars() {
            reasoning.push(character, &mut |piece| route(piece, calls, unclosed, sink));
            if let Some(mut closed) = unclosed.take_if(|_| !reasoning.is_open()) {
                closed.release(sink);
            }
        }
    }

    /// Releases what was held back, and says whether the answer has calls, all of them complete.
    /// `is_cut_off` if the answer ran out of tokens, and so might have gone on.
    pub fn finish(&mut self, is_cut_off: bool, sink: Sink<'_>) -> bool {
        let Self { reasoning, calls, unclosed, harmony } = self;
        if let Some(harmony) = harmony {
            return harmony.finish(sink);
        }
        if let Some(reasoning) = reasoning {
            reasoning.finish(&mut |piece| route(piece, calls, unclosed, sink));
        }
        let Some(calls) = calls else { return false };
        if let Some(unclosed) = unclosed {
            if !is_cut_off {
                unclosed.finish(calls, sink);
            }
            unclosed.release(sink);
        }
        calls.finish(sink)
    }
}

/// Looks for calls in the text, and for those in the reasoning that may turn out to end the answer.
fn route(
    piece: Piece<'_>,
    calls: &mut Option<Calls>,
    unclosed: &mut Option<Unclosed>,
    sink: Sink<'_>,
) {
    match (piece, calls) {
        (Piece::Text(text), Some(calls)) => calls.push(text, sink),
        (Piece::Reasoning(text), Some(calls)) => {
            unclosed.get_or_insert_with(|| Unclosed::new(calls.restarted())).push(text, sink);
        }
        _ => sink(piece),
    }
}

/// The length of `held` without an ending that may become a marker, and the whitespace before it.
fn certain_len(held: &str, markers: &[&str]) -> usize {
    let text = &held[..held.len() - marker_start_len(held, markers)];
    text.trim_end().len().max(text.ceil_char_boundary(text.len().saturating_sub(SPACE_BYTES_MAX)))
}

/// The length of the longest ending of `held` that may become a marker.
fn marker_start_len(held: &str, markers: &[&str]) -> usize {
    let longest = markers.iter().map(|it| it.len()).max().unwrap_or(0);
    let mut endings =
        (held.len().saturating_sub(longest)..held.len()).filter_map(|at| held.get(at..));
    endings.find(|ending| markers.iter().any(|it| it.starts_with(ending))).map_or(0, str::len)
}

/// What has been read of one call.
#[derive(Default)]
struct Draft {
    name: Option<String>,
    /// Those not yet passed on.
    arguments: String,
    /// The arguments may not be what the model meant, so the call does not count as complete.
    is_doubtful: bool,
}

impl Draft {
    fn transcode(&mut self, transcoder: &mut Transcoder, character: char) -> Step {
        let step = transcoder.push(character, &mut self.arguments);
        self.is_doubtful |= transcoder.has_guessed;
        step
    }
}

/// What one more character of a call leads to.
enum Step {
    More,
    Complete,
    /// This text, which ends with the character, cannot go on the call.
    Stray(String),
}
