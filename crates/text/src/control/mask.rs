//! Replaces the characters by which a caller's text could be part of a control token.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use minijinja::Value;
use minijinja::value::ValueKind;

use super::{ControlTokens, Occurrence};

/// Unicode's private planes. Trimming, splitting and changing case leave these as they are.
const STAND_INS: RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';
/// Longer text is no fragment of a token.
const FRAGMENT_BYTES_MAX: usize = 128;

/// Masks one chat, and takes the masks off what the template makes of it.
pub(crate) struct Masker<'a> {
    controls: &'a ControlTokens,
    /// Stand-ins that the chat has itself.
    taken: HashSet<char>,
    unused: RangeInclusive<char>,
    stand_ins: BTreeMap<char, char>,
}

impl<'a> Masker<'a> {
    /// `prompt` is what the template makes of the chat without masks.
    pub fn new(controls: &'a ControlTokens, prompt: &str) -> Self {
        let taken = prompt.chars().filter(|it| STAND_INS.contains(it)).collect();
        Self { controls, taken, unused: STAND_INS, stand_ins: BTreeMap::new() }
    }

    pub fn has_masked(&self) -> bool {
        !self.stand_ins.is_empty()
    }

    /// Like [`Self::value`], but an assistant's content keeps the markers that the model writes
    /// itself. Templates look for those, to leave out earlier reasoning.
    pub fn message(&mut self, message: &Value) -> Value {
        let is_answer = message.get_attr("role").is_ok_and(|it| it.as_str() == Some("assistant"));
        Value::from_pairs(entries(message).map(|(key, value)| match key.as_str() {
            Some("content") => (key, self.content(&value, is_answer)),
            _ => (self.value(&key), self.value(&value)),
        }))
    }

    /// `content` is text or a list of parts, of which only the texts are the caller's.
    fn content(&mut self, content: &Value, is_answer: bool) -> Value {
        if let Some(text) = content.as_str() {
            let masked = if is_answer { self.answer(text) } else { self.text(text) };
            return self.edges(masked).into();
        }
        let part = |part: Value| {
            Value::from_pairs(entries(&part).map(|(key, value)| match key.as_str() {
                Some("text") => (key, self.content(&value, is_answer)),
                _ => (key, value),
            }))
        };
        items(content).map(part).collect()
    }

    /// Masks a first or last character by which `text` and its neighbour could spell a token.
    fn edges(&mut self, mut text: String) -> String {
        let [joins_before, joins_after] = self.controls.may_join(text.trim());
        let visible = || text.char_indices().filter(|(_, it)| !it.is_whitespace());
        let last = visible().next_back().filter(|_| joins_after);
        let first = visible().next().filter(|&it| joins_before && Some(it) != last);
        for (at, character) in last.into_iter().chain(first) {
            let stand_in = self.stand_in(character).to_string();
            text.replace_range(at..at + character.len_utf8(), &stand_in);
        }
        text
    }

    /// `value` with every string and key in it masked.
    pub fn value(&mut self, value: &Value) -> Value {
        match (value.kind(), value.as_str()) {
            (_, Some(text)) => self.text(text).into(),
            (ValueKind::Map, _) => Value::from_pairs(
                entries(value).map(|(key, it)| (self.value(&key), self.value(&it))),
            ),
            (ValueKind::Seq, _) => items(value).map(|item| self.value(&item)).collect(),
            _ => value.clone(),
        }
    }

    fn answer(&mut self, text: &str) -> String {
        let (mut masked, mut done) = (String::new(), 0);
        for marker in self.controls.answer_markers.find_iter(text) {
            masked += &self.text(&text[done..marker.start()]);
            masked += &text[marker.range()];
            done = marker.end();
        }
        masked + &self.text(&text[done..])
    }

    /// Masks all delimiters, since the rest of a token may come from elsewhere. A token that has
    /// none, and a text that is nothing but the inside of one, lose their last character instead.
    fn text(&mut self, text: &str) -> String {
        let (controls, word) = (self.controls, text.trim());
        let is_fragment =
            word.len() <= FRAGMENT_BYTES_MAX && controls.fragments.contains(&word.to_lowercase());
        let fragment_end = is_fragment.then(|| text.trim_end().len());
        let token_ends = controls.find(text).map(|it| text[..it.range.end].trim_end().len());
        let ends: HashSet<_> = token_ends.chain(fragment_end).collect();
        let mask = |(at, character): (usize, char)| {
            let is_delimiter =
                !character.is_alphanumeric() && controls.delimiters.contains(&character);
            let is_end = !ends.is_empty() && ends.contains(&(at + character.len_utf8()));
            if is_delimiter || is_end { self.stand_in(character) } else { character }
        };
        text.char_indices().map(mask).collect()
    }

    /// A chat that has every stand-in itself is still kept from writing tokens, but loses the
    /// character.
    fn stand_in(&mut self, character: char) -> char {
        let Self { stand_ins, unused, taken, .. } = self;
        let free = || unused.rfind(|it| !taken.contains(it)).unwrap_or(char::REPLACEMENT_CHARACTER);
        *stand_ins.entry(character).or_insert_with(free)
    }

    /// The prompt that `masked` stands for, and the control tokens that the template wrote in it.
    pub fn unmask(&self, masked: &str) -> (String, Vec<Occurrence>) {
        let mut masked = masked.to_owned();
        // As `tojson` writes them with `ensure_ascii`.
        for (&original, &stand_in) in &self.stand_ins {
            let escape = |it: char| {
                it.encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}"))
                    .collect::<String>()
            };
            let text = if original.is_ascii() { stand_in.into() } else { escape(original) };
            masked = masked.replace(&escape(stand_in), &text);
        }
        let originals: HashMap<_, _> = self.stand_ins.iter().map(|(&it, &by)| (by, it)).collect();
        let original = |it| *originals.get(&it).unwrap_or(&it);
        let (mut prompt, mut written, mut done) = (String::new(), Vec::new(), 0);
        for Occurrence { id, range } in self.controls.find(&masked) {
            prompt.extend(masked[done..range.start].chars().map(original));
            written.push(Occurrence { id, range: prompt.len()..prompt.len() + range.len() });
            done = range.end;
            prompt += &masked[range];
        }
        prompt.extend(masked[done..].chars().map(original));
        (prompt, written)
    }
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

pub(crate) fn entries(map: &Value) -> impl Iterator<Item = (Value, Value)> {
    map.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten()
}
