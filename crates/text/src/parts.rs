//! What a message or an answer consists of.

use std::ops::Deref;

use crate::ToolCall;

/// One stretch of a message or an answer. A stream has deltas in place of whole calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part<Call = ToolCall> {
    Text(String),
    /// What the assistant thought.
    Reasoning(String),
    Call(Call),
}

/// Parts in the order in which they were written. No text or reasoning is empty, or follows a part
/// of its own kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parts<Call = ToolCall>(Vec<Part<Call>>);

impl<Call> Parts<Call> {
    /// From a format that has a field for each kind, in the order that models write them.
    pub fn from_fields(
        reasoning: String,
        text: String,
        calls: impl IntoIterator<Item = Call>,
    ) -> Self {
        let calls = calls.into_iter().map(Part::Call);
        [Part::Reasoning(reasoning), Part::Text(text)].into_iter().chain(calls).collect()
    }

    /// Text or reasoning continues a last part of its kind.
    pub fn push(&mut self, part: Part<Call>) {
        self.push_after("", part);
    }

    /// Like [`Self::push`], but continues on a new line. For the blocks of a client's message.
    pub fn push_block(&mut self, part: Part<Call>) {
        self.push_after("\n", part);
    }

    fn push_after(&mut self, separator: &str, part: Part<Call>) {
        match (self.0.last_mut(), part) {
            (_, Part::Text(text) | Part::Reasoning(text)) if text.is_empty() => {}
            (Some(Part::Text(last)), Part::Text(text))
            | (Some(Part::Reasoning(last)), Part::Reasoning(text)) => {
                last.extend([separator, &text]);
            }
            (_, part) => self.0.push(part),
        }
    }

    /// The call that the parts end with, if they do.
    pub fn last_call_mut(&mut self) -> Option<&mut Call> {
        if let Part::Call(call) = self.0.last_mut()? { Some(call) } else { None }
    }

    /// All the text, joined.
    pub fn text(&self) -> String {
        self.iter()
            .filter_map(|it| if let Part::Text(it) = it { Some(&**it) } else { None })
            .collect()
    }

    /// The length of [`Self::text`].
    pub fn text_len(&self) -> usize {
        self.iter().map(|it| if let Part::Text(it) = it { it.len() } else { 0 }).sum()
    }

    /// All the reasoning, joined.
    pub fn reasoning(&self) -> String {
        self.iter()
            .filter_map(|it| if let Part::Reasoning(it) = it { Some(&**it) } else { None })
            .collect()
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.iter().filter_map(|it| if let Part::Call(call) = it { Some(call) } else { None })
    }

    pub fn map_calls<Other>(self, mut convert: impl FnMut(Call) -> Other) -> Parts<Other> {
        let part = |part| match part {
            Part::Text(text) => Part::Text(text),
            Part::Reasoning(text) => Part::Reasoning(text),
            Part::Call(call) => Part::Call(convert(call)),
        };
        self.into_iter().map(part).collect()
    }
}

impl<Call> Default for Parts<Call> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Call> Deref for Parts<Call> {
    type Target = [Part<Call>];

    fn deref(&self) -> &[Part<Call>] {
        &self.0
    }
}

impl<Call> From<Part<Call>> for Parts<Call> {
    fn from(part: Part<Call>) -> Self {
        Self::from_iter([part])
    }
}

impl<Call> Extend<Part<Call>> for Parts<Call> {
    fn extend<I: IntoIterator<Item = Part<Call>>>(&mut self, parts: I) {
        parts.into_iter().for_each(|part| self.push(part));
    }
}

impl<Call> FromIterator<Part<Call>> for Parts<Call> {
    fn from_iter<I: IntoIterator<Item = Part<Call>>>(parts: I) -> Self {
        let mut all = Self::default();
        all.extend(parts);
        all
    }
}

impl<Call> IntoIterator for Parts<Call> {
    type Item = Part<Call>;
    type IntoIter = std::vec::IntoIter<Part<Call>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
