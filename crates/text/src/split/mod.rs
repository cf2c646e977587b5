//! Splits an answer's text into reasoning, text and tool calls as it arrives.
//!
//! Invariant: every stage reads one character at a time, so the parts do not depend on how the
//! text is divided into tokens.

mod calls;
mod json;
mod reasoning;
mod xml;

use self::calls::Calls;
use self::reasoning::Reasoning;
use crate::{ReasoningFormat, ToolFormat, Tools};

/// Whitespace that is held back in case a marker follows. Each character has it read again, and a
/// model can write whitespace for ever.
const SPACE_BYTES_MAX: usize = 128;

/// The next piece of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part<'a> {
    Text(&'a str),
    Reasoning(&'a str),
    /// Begins a call of the tool with this name.
    Call(&'a str),
    /// More of the JSON arguments of the latest call.
    Arguments(&'a str),
}

type Sink<'a> = &'a mut dyn FnMut(Part<'_>);

/// The parser of one answer. The default takes everything for text.
#[derive(Default)]
pub struct Splitter {
    reasoning: Option<Reasoning>,
    calls: Option<Calls>,
}

impl Splitter {
    /// Also finds the reasoning that opens the answer. Some templates open it themselves, which
    /// shows in the text that the prompt ends with.
    pub fn with_reasoning(self, format: ReasoningFormat, prompt_end: &str) -> Self {
        Self { reasoning: Some(Reasoning::new(format, prompt_end)), ..self }
    }

    /// Also finds calls of `tools`. What looks like a call of anything else stays text.
    pub fn with_calls(self, format: ToolFormat, tools: &Tools) -> Self {
        Self { calls: Some(Calls::new(format, tools)), ..self }
    }

    /// For an answer that follows [`Tools::grammar`], which is Granite's list without its marker.
    pub fn for_forced_calls(tools: &Tools) -> Self {
        Self::default().with_calls(ToolFormat::Granite, tools)
    }

    /// The strings that it has to see even where they are special tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let reasoning = self.reasoning.iter().flat_map(Reasoning::markers);
        reasoning.chain(self.calls.iter().flat_map(Calls::markers))
    }

    /// Takes more text, and gives `sink` all that is now certain.
    pub fn push(&mut self, text: &str, sink: Sink<'_>) {
        let sink = &mut through(&mut self.calls, sink);
        match &mut self.reasoning {
            Some(reasoning) => text.chars().for_each(|character| reasoning.push(character, sink)),
            None => sink(Part::Text(text)),
        }
    }

    /// Releases what was held back, and says whether the answer has calls, all of them complete.
    pub fn finish(&mut self, sink: Sink<'_>) -> bool {
        if let Some(reasoning) = &mut self.reasoning {
            reasoning.finish(&mut through(&mut self.calls, sink));
        }
        self.calls.as_mut().is_some_and(|calls| calls.finish(sink))
    }
}

/// Looks for calls in the text, but not in the reasoning.
fn through(calls: &mut Option<Calls>, sink: Sink<'_>) -> impl FnMut(Part<'_>) {
    move |part| match (part, &mut *calls) {
        (Part::Text(text), Some(calls)) => calls.push(text, sink),
        (part, _) => sink(part),
    }
}

/// The length of `held` without an ending that may become a marker, and the whitespace before it.
fn certain_len(held: &str, markers: &[&str]) -> usize {
    let longest = markers.iter().map(|it| it.len()).max().unwrap_or(0);
    let mut endings =
        (held.len().saturating_sub(longest)..held.len()).filter_map(|at| held.get(at..));
    let marker = endings.find(|ending| markers.iter().any(|it| it.starts_with(ending)));
    let text = &held[..held.len() - marker.map_or(0, str::len)];
    text.trim_end().len().max(text.ceil_char_boundary(text.len().saturating_sub(SPACE_BYTES_MAX)))
}

/// What has been read of one call.
#[derive(Default)]
struct Draft {
    name: Option<String>,
    /// Those not yet passed on.
    arguments: String,
}

/// What one more character of a call leads to.
enum Step {
    More,
    Complete,
    /// This text, which ends with the character, cannot go on the call.
    Stray(String),
}
