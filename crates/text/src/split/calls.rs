//! Finds where calls begin and end, in any family's format.

use std::mem;

use super::headed::HeadedCall;
use super::json::JsonCall;
use super::named::{GemmaCall, MistralCall};
use super::xml::XmlCall;
use super::{Draft, Piece, SPACE_BYTES_MAX, Sink, Step, certain_len};
use crate::markup::{
    DEEPSEEK, DEEPSEEK_V32, GEMMA_START, GLM, KIMI, MINIMAX, Markup, QWEN, call_markers,
};
use crate::tools::is_name_character;
use crate::{ToolFormat, Tools};

/// Holds text back until it proves to be a call of a known tool, and else gives it out unchanged.
pub(super) struct Calls {
    format: ToolFormat,
    markup: Markup,
    /// What may begin a call in the middle of text.
    signs: Vec<&'static str>,
    tools: Tools,
    state: State,
    held: String,
    begun: usize,
    completed: usize,
    /// Whether the answer is either calls or text.
    pub is_exclusive: bool,
}

enum State {
    Text,
    /// No call can follow.
    OnlyText,
    /// A call may come next. This much of the held text is markup.
    Expecting(usize),
    Reading {
        reader: Box<Reader>,
        draft: Draft,
        has_begun: bool,
    },
}

enum Reader {
    Json(JsonCall),
    Mistral(MistralCall),
    Gemma(GemmaCall),
    Headed(HeadedCall),
    Xml(XmlCall),
}

impl Reader {
    fn push(&mut self, character: char, draft: &mut Draft, tools: &Tools) -> Step {
        match self {
            Self::Json(reader) => reader.push(character, draft),
            Self::Mistral(reader) => reader.push(character, draft),
            Self::Gemma(reader) => reader.push(character, draft, tools),
            Self::Headed(reader) => reader.push(character, draft),
            Self::Xml(reader) => reader.push(character, draft, tools),
        }
    }

    fn finish(&mut self, draft: &mut Draft, tools: &Tools) -> Step {
        match self {
            Self::Json(reader) => reader.flush(draft),
            Self::Mistral(reader) => reader.flush(draft),
            Self::Gemma(reader) => reader.flush(draft),
            Self::Headed(reader) => reader.flush(draft),
            Self::Xml(reader) => return reader.finish(draft, tools),
        }
        Step::More
    }
}

impl Calls {
    pub fn new(format: ToolFormat, tools: &Tools) -> Self {
        let markup = Markup::of(format);
        let function = (format == ToolFormat::Qwen3Coder).then_some(QWEN.function);
        Self {
            format,
            signs: markup.openers.iter().copied().chain(function).collect(),
            state: if markup.may_start_bare { State::Expecting(0) } else { State::Text },
            markup,
            tools: tools.clone(),
            held: String::new(),
            begun: 0,
            completed: 0,
            is_exclusive: false,
        }
    }

    /// The same parser, with nothing read.
    pub fn restarted(&self) -> Self {
        Self::new(self.format, &self.tools)
    }

    pub fn markers(&self) -> impl Iterator<Item = &'static str> + use<> {
        call_markers(self.format)
    }

    /// How much of the end of the input may yet turn out to be text.
    pub fn held_len(&self) -> usize {
        self.held.len()
    }

    pub fn push(&mut self, text: &str, sink: Sink<'_>) {
        for character in text.chars() {
            self.held.push(character);
            match self.state {
                State::Text => self.scan(sink),
                State::OnlyText => sink(Piece::Text(self.held.drain(..).as_str())),
                State::Expecting(markup_len) => self.expect(markup_len, sink),
                State::Reading { .. } => self.read(character, sink),
            }
        }
    }

    /// Whether there were calls, all of them complete.
    pub fn finish(&mut self, sink: Sink<'_>) -> bool {
        self.advance(Reader::finish, sink);
        // After a call, what is held is the markup of one that was cut off, if no text can follow.
        let is_markup = self.is_exclusive && self.begun > 0;
        if !is_markup && !self.follows_call(&self.held) {
            sink(Piece::Text(self.held.drain(..).as_str()));
        }
        self.begun > 0 && self.completed == self.begun
    }

    /// Whether `text`, which is held, is only the space after a call.
    fn follows_call(&self, text: &str) -> bool {
        self.begun > 0
            && !matches!(self.state, State::Text | State::OnlyText)
            && text.trim().is_empty()
    }

    fn scan(&mut self, sink: Sink<'_>) {
        if self.markup.openers.iter().any(|opener| self.held.ends_with(opener)) {
            self.state = State::Expecting(self.held.len());
        } else if self.format == ToolFormat::Qwen3Coder && self.held.ends_with(QWEN.function) {
            self.begin(Reader::Xml(XmlCall::new(&QWEN, false)));
        } else {
            let mut certain = certain_len(&self.held, &self.signs);
            if self.is_exclusive && certain > 0 {
                (certain, self.state) = (self.held.len(), State::OnlyText);
            }
            sink(Piece::Text(self.held.drain(..certain).as_str()));
        }
    }

    fn expect(&mut self, markup_len: usize, sink: Sink<'_>) {
        let Markup { openers, joiners, start, closers, .. } = self.markup;
        let rest = self.held[markup_len..].trim_start();
        let before = &self.held[..self.held.len() - rest.len()];
        let words = || openers.iter().chain(joiners).chain(closers).chain(&start);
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
            let first = rest.chars().next_back().filter(|_| Some(rest) != start);
            self.begin(reader);
            first.into_iter().for_each(|first| self.read(first, sink));
        } else {
            self.give_up(sink);
        }
    }

    /// The reader for a call that begins with `start`, which is its format's word or else its first character.
    fn reader(&self, before: &str, start: &str) -> Option<Reader> {
        let follows_opener = self.markup.openers.iter().any(|it| before.trim_end().ends_with(it));
        let is_word = Some(start) == self.markup.start;
        let is_name = follows_opener && start.chars().all(is_name_character);
        let xml = |tags, is_announced| Some(Reader::Xml(XmlCall::new(tags, is_announced)));
        let headed = |section| Some(Reader::Headed(HeadedCall::new(section)));
        match (self.format, start) {
            (_, "{") => Some(Reader::Json(JsonCall::new())),
            (ToolFormat::Qwen3Coder, _) if is_word => xml(&QWEN, follows_opener),
            (ToolFormat::MiniMaxM2, _) if is_word => xml(&MINIMAX, true),
            (ToolFormat::DeepSeekV32, _) if is_word => xml(&DEEPSEEK_V32, true),
            (ToolFormat::Glm, _) if is_name => xml(&GLM, false),
            (ToolFormat::DeepSeekV3 | ToolFormat::DeepSeekV31, _) if is_word => headed(&DEEPSEEK),
            (ToolFormat::KimiK2, _) if is_word => headed(&KIMI),
            (ToolFormat::Gemma4, GEMMA_START) => Some(Reader::Gemma(GemmaCall::default())),
            (ToolFormat::Mistral, _) if is_name => Some(Reader::Mistral(MistralCall::default())),
            _ => None,
        }
    }

    fn begin(&mut self, reader: Reader) {
        let (reader, draft) = (Box::new(reader), Draft::default());
        self.state = State::Reading { reader, draft, has_begun: false };
    }

    fn read(&mut self, character: char, sink: Sink<'_>) {
        self.advance(|reader, draft, tools| reader.push(character, draft, tools), sink);
    }

    fn advance(
        &mut self,
        by: impl FnOnce(&mut Reader, &mut Draft, &Tools) -> Step,
        sink: Sink<'_>,
    ) {
        let State::Reading { reader, draft, has_begun } = &mut self.state else { return };
        let step = by(reader, draft, &self.tools);
        match &draft.name {
            None if matches!(step, Step::More) => return,
            Some(name) if *has_begun || self.tools.parameters(name).is_some() => {
                let is_new = !mem::replace(has_begun, true);
                self.begun += usize::from(is_new);
                if self.tools.is_parallel() || self.begun == 1 {
                    if is_new {
                        sink(Piece::Call(name));
                    }
                    sink(Piece::Arguments(&draft.arguments));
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
        self.completed += usize::from(!draft.is_doubtful);
        self.state = State::Expecting(0);
        self.push(&stray, sink);
    }

    /// What is held is text after all.
    fn give_up(&mut self, sink: Sink<'_>) {
        self.state = State::Text;
        self.scan(sink);
    }
}
