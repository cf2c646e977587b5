//! Sorts the messages of an answer into reasoning, text and tool calls.
//!
//! It reads one token at a time, so the pieces do not depend on how tokens arrive. Each token passes
//! it twice: [`Parser::remove_header`] leaves only content, in which the caller looks for stop
//! strings, and [`Parser::push`] sends what remains where its header said.

use std::mem;

use baton_core::TokenId;
use serde_json::{Map, Value};

use super::header::Header;
use super::{ASSISTANT, Channel, Harmony, Marker, NAMESPACE};
use crate::split::Sink;
use crate::{Piece, Tokenizer, Tools};

pub(crate) struct Parser {
    harmony: Harmony,
    tools: Tools,
    /// `None` inside a message's content.
    header: Option<Header>,
    /// That of the latest message.
    destination: Destination,
    reasoning: Paragraphs,
    text: Paragraphs,
    calls: usize,
    has_broken_call: bool,
}

enum Destination {
    Reasoning,
    Text,
    /// With the arguments so far.
    Call(String),
}

/// Keeps a line end between the messages that go to one destination.
#[derive(Default, PartialEq)]
enum Paragraphs {
    #[default]
    None,
    Open,
    Closed,
}

impl Paragraphs {
    fn push(&mut self, text: &str, mut sink: impl FnMut(&str)) {
        if mem::replace(self, Self::Open) == Self::Closed {
            sink("\n");
        }
        sink(text);
    }

    fn close(&mut self) {
        if *self == Self::Open {
            *self = Self::Closed;
        }
    }
}

impl Parser {
    /// Takes up the message that `prompt` leaves open.
    pub fn new(harmony: Harmony, tools: &Tools, tokenizer: &Tokenizer, prompt: &[TokenId]) -> Self {
        let mut parser = Self {
            harmony,
            tools: tools.clone(),
            header: Some(Header::default()),
            destination: Destination::Text,
            reasoning: Paragraphs::None,
            text: Paragraphs::None,
            calls: 0,
            has_broken_call: false,
        };
        for &token in harmony.open_header(prompt) {
            parser.remove_header(token, &mut tokenizer.decode(&[token], true), &mut |_| {});
        }
        parser
    }

    pub fn markers(&self) -> [&'static str; Marker::ALL.len()] {
        Marker::ALL.map(Marker::spelling)
    }

    pub fn is_in_header(&self) -> bool {
        self.header.is_some()
    }

    pub fn is_reasoning(&self) -> bool {
        self.header.is_none() && matches!(self.destination, Destination::Reasoning)
    }

    /// Makes `text`, which is that of `token`, the content that is now certain. Says whether a
    /// message ends with it.
    pub fn remove_header(&mut self, token: TokenId, text: &mut String, sink: Sink<'_>) -> bool {
        let marker = self.harmony.marker(token);
        // Before a marker's spelling there may be the stand-in for half a character.
        if let Some(before) = marker.and_then(|it| text.strip_suffix(it.spelling())) {
            text.truncate(before.len());
        }
        if let Some(header) = &mut self.header {
            let is_header = header.push(&mem::take(text));
            match marker {
                Some(marker) if marker.is_boundary() => self.end_header(false, text, sink),
                Some(marker) => {
                    if header.mark(marker) && marker != Marker::Message {
                        return false;
                    }
                    self.open(text, sink);
                }
                None if is_header => {}
                None => self.open(text, sink),
            }
        }
        // A channel in the middle of content opens the next message, whose start was left out.
        let next = marker.filter(|&it| it.is_boundary() || it == Marker::Channel);
        next.map(|marker| self.header = Some(Header::after(marker))).is_some()
    }

    /// Adds to `text` the content of a message that ends before its header does. `is_cut_off` if
    /// the header might have gone on.
    pub fn end_header(&mut self, is_cut_off: bool, text: &mut String, sink: Sink<'_>) {
        let Some(header) = &mut self.header else { return };
        if is_cut_off && header.holds_start_of_field() {
            return;
        }
        header.end_field();
        if header.recipient.is_some() || !header.content().trim().is_empty() {
            self.open(text, sink);
        }
    }

    /// Begins the content of the message whose header has been read.
    fn open(&mut self, text: &mut String, sink: Sink<'_>) {
        let Some(header) = self.header.take() else { return };
        self.close(false, sink);
        let recipient = header.recipient.as_deref().filter(|&it| it != ASSISTANT);
        if let Some(name) = recipient.and_then(|it| self.tool_for(it)) {
            sink(Piece::Call(name));
            self.calls += 1;
            self.destination = Destination::Call(String::new());
        } else {
            let is_analysis = header.channel == Some(Channel::Analysis);
            self.destination = if is_analysis { Destination::Reasoning } else { Destination::Text };
            // A call that the client cannot make stays text, which says what the model wanted.
            text.extend(recipient.map(|it| format!("to={it} ")));
        }
        *text += header.content();
    }

    /// The model sometimes leaves the namespace out.
    fn tool_for<'a>(&self, recipient: &'a str) -> Option<&'a str> {
        let may_call = self.tools.may_be_called() && (self.calls == 0 || self.tools.is_parallel());
        let mut names = recipient.strip_prefix(NAMESPACE).into_iter().chain([recipient]);
        names.find(|name| may_call && self.tools.parameters(name).is_some())
    }

    fn close(&mut self, is_cut_off: bool, sink: Sink<'_>) {
        self.reasoning.close();
        self.text.close();
        match mem::replace(&mut self.destination, Destination::Text) {
            Destination::Call(json) if json.trim().is_empty() && !is_cut_off => {
                sink(Piece::Arguments("{}"));
            }
            Destination::Call(json) => {
                self.has_broken_call |= serde_json::from_str::<Map<String, Value>>(&json).is_err();
            }
            Destination::Reasoning | Destination::Text => {}
        }
    }

    /// Takes content of the latest message.
    pub fn push(&mut self, text: &str, sink: Sink<'_>) {
        match &mut self.destination {
            _ if text.is_empty() => {}
            Destination::Reasoning => self.reasoning.push(text, |it| sink(Piece::Reasoning(it))),
            Destination::Text => self.text.push(text, |it| sink(Piece::Text(it))),
            Destination::Call(json) => {
                *json += text;
                sink(Piece::Arguments(text));
            }
        }
    }

    /// Says whether the answer has calls, all of them complete.
    pub fn finish(&mut self, sink: Sink<'_>) -> bool {
        // Without a marker after it, a call was ended by a limit or by a stop string.
        self.close(self.header.is_none(), sink);
        self.calls > 0 && !self.has_broken_call
    }
}
