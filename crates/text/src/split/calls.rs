//! Finds where calls begin and end, in any family's format.

use std::mem;

use super::json::{JsonCall, NamedCall};
use super::xml::{FUNCTION, XmlCall};
use super::{Draft, Part, SPACE_BYTES_MAX, Sink, Step, certain_len};
use crate::tools::is_name_character;
use crate::{ToolFormat, Tools};

/// What a format puts around its calls.
struct Markup {
    /// Each announces calls, anywhere in the text.
    openers: &'static [&'static str],
    /// May stand before a call, once calls are announced.
    joiners: &'static [&'static str],
    /// May follow a call.
    closers: &'static [&'static str],
    /// Whether a call that opens the answer needs no announcement.
    may_start_bare: bool,
}

impl Markup {
    fn of(format: ToolFormat) -> Self {
        let (openers, joiners, closers, may_start_bare): (&[_], &[_], &[_], _) = match format {
            ToolFormat::Hermes | ToolFormat::Qwen3Coder => {
                (&["<tool_call>"], &[], &["</tool_call>"], false)
            }
            ToolFormat::Llama3 => (&["<|python_tag|>"], &[], &[";"], true),
            ToolFormat::Mistral => (&["[TOOL_CALLS]"], &["[", ","], &["]"], false),
            ToolFormat::Granite => (&["<|tool_call|>", "<tool_call>"], &["[", ","], &["]"], true),
        };
        Self { openers, joiners, closers, may_start_bare }
    }
}

/// Holds text back until it proves to be a call of a known tool, and else gives it out unchanged.
pub(super) struct Calls {
    format: ToolFormat,
    markup: Markup,
    tools: Tools,
    state: State,
    held: String,
    begun: usize,
    completed: usize,
}

enum State {
    Text,
    /// A call may come next. This much of the held text is markup.
    Expecting(usize),
    Reading {
        reader: Reader,
        draft: Draft,
        has_begun: bool,
    },
}

enum Reader {
    Json(JsonCall),
    Named(NamedCall),
    Xml(XmlCall),
}

impl Calls {
    pub fn new(format: ToolFormat, tools: &Tools) -> Self {
        let markup = Markup::of(format);
        Self {
            format,
            state: if markup.may_start_bare { State::Expecting(0) } else { State::Text },
            markup,
            tools: tools.clone(),
            held: String::new(),
            begun: 0,
            completed: 0,
        }
    }

    pub fn markers(&self) -> impl Iterator<Item = &'static str> + use<> {
        let inner = if self.format == ToolFormat::Mistral { NamedCall::MARKERS } else { &[] };
        self.markup.openers.iter().chain(self.markup.closers).chain(inner).copied()
    }

    pub fn push(&mut self, text: &str, sink: Sink<'_>) {
        for character in text.chars() {
            self.held.push(character);
            match self.state {
                State::Text => self.scan(sink),
                State::Expecting(markup_len) => self.expect(markup_len, sink),
                State::Reading { .. } => self.read(character, sink),
            }
        }
    }

    /// Whether there were calls, all of them complete.
    pub fn finish(&mut self, sink: Sink<'_>) -> bool {
        if !self.follows_call(&self.held) {
            sink(Part::Text(self.held.drain(..).as_str()));
        }
        self.begun > 0 && self.completed == self.begun
    }

    /// Whether `text`, which is held, is only the space after a call.
    fn follows_call(&self, text: &str) -> bool {
        self.begun > 0 && !matches!(self.state, State::Text) && text.trim().is_empty()
    }

    fn scan(&mut self, sink: Sink<'_>) {
        if self.markup.openers.iter().any(|opener| self.held.ends_with(opener)) {
            self.state = State::Expecting(self.held.len());
        } else {
            let certain = certain_len(&self.held, self.markup.openers);
            sink(Part::Text(self.held.drain(..certain).as_str()));
        }
    }

    fn expect(&mut self, markup_len: usize, sink: Sink<'_>) {
        let Markup { openers, joiners, closers, .. } = self.markup;
        let rest = self.held[markup_len..].trim_start();
        let before = &self.held[..self.held.len() - rest.len()];
        let words = || openers.iter().chain(joiners).chain(closers).chain([&FUNCTION]);
        if before.len() - markup_len > SPACE_BYTES_MAX {
            self.give_up(sink);
        } else if words().any(|word| word.len() > rest.len() && word.starts_with(rest)) {
            self.state = State::Expecting(markup_len);
        } else if closers.contains(&rest) && self.follows_call(before) {
            self.held.clear();
            self.state = State::Expecting(0);
        } else if let Some(word) = openers.iter().chain(joiners).find(|it| rest.starts_with(**it)) {
            self.expect(before.len() + word.len(), sink);
        } else if let Some(reader) = self.reader(before, rest) {
            let first = rest.chars().next_back().expect("an empty rest may become any word");
            self.state = State::Reading { reader, draft: Draft::default(), has_begun: false };
            self.read(first, sink);
        } else {
            self.give_up(sink);
        }
    }

    /// The reader for a call that begins with `start`, which has to be given its last character.
    fn reader(&self, before: &str, start: &str) -> Option<Reader> {
        let follows_opener = self.markup.openers.iter().any(|it| before.trim_end().ends_with(it));
        match (self.format, start) {
            (_, "{") => Some(Reader::Json(JsonCall::default())),
            (ToolFormat::Qwen3Coder, FUNCTION) => Some(Reader::Xml(XmlCall::default())),
            (ToolFormat::Mistral, _) if follows_opener && start.chars().all(is_name_character) => {
                Some(Reader::Named(NamedCall::default()))
            }
            _ => None,
        }
    }

    fn read(&mut self, character: char, sink: Sink<'_>) {
        let State::Reading { reader, draft, has_begun } = &mut self.state else { return };
        let step = match reader {
            Reader::Json(reader) => reader.push(character, draft),
            Reader::Named(reader) => reader.push(character, draft),
            Reader::Xml(reader) => reader.push(character, draft, &self.tools),
        };
        match &draft.name {
            None if matches!(step, Step::More) => return,
            Some(name) if *has_begun || self.tools.parameters(name).is_some() => {
                let is_new = !mem::replace(has_begun, true);
                self.begun += usize::from(is_new);
                if self.tools.is_parallel() || self.begun == 1 {
                    if is_new {
                        sink(Part::Call(name));
                    }
                    sink(Part::Arguments(&draft.arguments));
                }
                draft.arguments.clear();
                self.held.clear();
            }
            _ => return self.give_up(sink),
        }
        let stray = match step {
            Step::More => return,
            Step::Complete => String::new(),
            Step::Stray(text) => text,
        };
        self.completed += 1;
        self.state = State::Expecting(0);
        self.push(&stray, sink);
    }

    /// What is held is text after all.
    fn give_up(&mut self, sink: Sink<'_>) {
        self.state = State::Text;
        self.scan(sink);
    }
}
