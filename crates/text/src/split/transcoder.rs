//! Turns an object or a list, as models write them, into JSON while it arrives.
//!
//! Valid JSON passes unchanged. It also reads Python's literals, Gemma's notation, and JSON with
//! the usual slips: raw line breaks, stray quotes and backslashes in strings, a comma too many or
//! too few, and missing brackets before a closing tag.

use std::mem;

use serde::de::IgnoredAny;

use super::{SPACE_BYTES_MAX, Step};
use crate::markup::RAW_QUOTE;

/// Its first character has to be `{`, `[` or `(`.
#[derive(Default)]
pub(super) struct Transcoder {
    /// The outermost object is a call, and not its arguments. Text may follow a call that lacks
    /// its last brace, so its own keys and strings have to be quoted properly.
    is_envelope: bool,
    open: Vec<Container>,
    next: Next,
    token: Token,
    /// Whitespace and separators, held until it is known what follows them.
    gap: String,
    /// Something had to be made up, such as the value of a key that had none.
    pub has_guessed: bool,
    /// A value without quotes was taken for a string.
    pub has_bare_string: bool,
    /// The keys of the outermost object whose values are strings even if they look like numbers.
    string_keys: Vec<String>,
    is_string_next: bool,
}

#[derive(Clone, Copy)]
struct Container {
    is_object: bool,
    closer: char,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Next {
    #[default]
    FirstItem,
    LaterItem,
    ValueOfKey,
}

#[derive(Default)]
enum Token {
    #[default]
    None,
    /// A key, number or word without quotes.
    Bare(String),
    /// With an escape sequence that is not yet whole.
    Quoted { quote: char, escape: String },
    /// After a quote that ends its string only if punctuation follows.
    Closing { quote: char, space: String },
    /// With what may be the start of the closing [`RAW_QUOTE`].
    Raw(String),
}

/// `text` as JSON, with all that it leaves open closed.
pub(crate) fn complete_object(text: &str) -> Option<String> {
    let (mut transcoder, mut json) = (Transcoder::default(), String::new());
    let text = text.starts_with('{').then_some(text)?;
    if text.chars().all(|it| matches!(transcoder.push(it, &mut json), Step::More)) {
        transcoder.close_all(&mut json);
    }
    Some(json)
}

/// The inside of a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// `word` as JSON, if it is a number or a constant of JSON or Python.
pub(super) fn scalar(word: &str) -> Option<&str> {
    let constants = [("true", "true"), ("false", "false"), ("null", "null"), ("None", "null")];
    let constant = constants.iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
    let is_number = word.starts_with(|it: char| it == '-' || it.is_ascii_digit())
        && serde_json::from_str::<IgnoredAny>(word).is_ok();
    constant.map(|&(_, json)| json).or(is_number.then_some(word))
}

impl Transcoder {
    pub fn for_envelope() -> Self {
        Self { is_envelope: true, ..Self::default() }
    }

    /// For keyword arguments that end with `closer`, and whose opening bracket has been read.
    pub fn for_keywords(closer: char, string_keys: Vec<String>, json: &mut String) -> Self {
        json.push('{');
        Self { open: vec![Container { is_object: true, closer }], string_keys, ..Self::default() }
    }

    /// All of `text` as JSON, if it is one whole object or list.
    pub fn whole(&mut self, text: &str) -> Option<String> {
        let mut json = String::new();
        let mut characters = text.starts_with(['{', '[', '(']).then(|| text.chars())?;
        let mut steps = characters.by_ref().map(|it| self.push(it, &mut json));
        let is_complete = matches!(steps.find(|it| !matches!(it, Step::More))?, Step::Complete);
        (is_complete && characters.next().is_none() && !self.has_guessed).then_some(json)
    }

    pub fn push(&mut self, character: char, json: &mut String) -> Step {
        match mem::take(&mut self.token) {
            Token::None => return self.between(character, json),
            Token::Bare(word) => return self.bare(word, character, json),
            Token::Closing { quote, space } => return self.closing(quote, space, character, json),
            Token::Quoted { quote, escape } => self.quoted(quote, escape, character, json),
            Token::Raw(held) => self.raw(held, character, json),
        }
        Step::More
    }

    /// Releases what is held back, for a text that was cut off.
    pub fn flush(&mut self, json: &mut String) {
        json.push_str(&mem::take(&mut self.gap));
        match mem::take(&mut self.token) {
            Token::None => {}
            Token::Bare(held) | Token::Quoted { escape: held, .. } => json.push_str(&held),
            Token::Closing { space, .. } => json.extend(["\"", &space]),
            Token::Raw(held) => json.push_str(&escaped(&held)),
        }
    }

    fn between(&mut self, character: char, json: &mut String) -> Step {
        match character {
            ',' if self.next == Next::ValueOfKey => {
                self.guess_value(json);
                self.gap.push(',');
            }
            ',' | ':' if !self.gap.contains(character) => self.gap.push(character),
            '=' if self.next == Next::ValueOfKey => return self.between(':', json),
            ' ' | '\t' | '\n' | '\r' if self.gap.len() < SPACE_BYTES_MAX => {
                self.gap.push(character)
            }
            _ if character.is_whitespace() || matches!(character, ',' | ':') => {}
            _ if self.is_closer(character) => return self.close(character, json),
            '"' | '\'' => {
                self.begin_string(json);
                self.token = Token::Quoted { quote: character, escape: String::new() };
            }
            _ if self.is_in_envelope() && self.is_key_next() => {
                return self.stray(character.into(), json);
            }
            '{' => self.begin_container(true, '}', json),
            '[' => self.begin_container(false, ']', json),
            '(' => self.begin_container(false, ')', json),
            _ => self.token = Token::Bare(character.into()),
        }
        Step::More
    }

    fn bare(&mut self, mut word: String, character: char, json: &mut String) -> Step {
        let is_tag = word.starts_with('<');
        let ends_key = self.is_key_next() && matches!(character, ':' | '=');
        let ends_word = matches!(character, ',' | '\n' | '"' | '<') || self.is_closer(character);
        if !is_tag && (ends_key || ends_word) {
            self.end_word(&word, json);
            return self.between(character, json);
        }
        word.push(character);
        if word == RAW_QUOTE {
            self.begin_string(json);
            self.token = Token::Raw(String::new());
        } else if is_tag && !RAW_QUOTE.starts_with(&word) {
            return self.stray(word, json);
        } else {
            self.token = Token::Bare(word);
        }
        Step::More
    }

    fn end_word(&mut self, text: &str, json: &mut String) {
        let (word, is_key) = (text.trim_end(), self.is_key_next());
        let is_string = is_key || self.is_string_next;
        self.begin_item(json);
        match scalar(word).filter(|&it| !is_string || (it == "null" && !is_key)) {
            Some(scalar) => json.push_str(scalar),
            None => {
                self.has_bare_string |= !is_key;
                json.extend(["\"", &escaped(word), "\""]);
            }
        }
        self.is_string_next =
            is_key && self.open.len() == 1 && self.string_keys.iter().any(|key| key == word);
        self.end_item();
        self.gap.extend(text[word.len()..].chars().filter(|it| matches!(it, ' ' | '\t' | '\r')));
    }

    fn quoted(&mut self, quote: char, mut escape: String, character: char, json: &mut String) {
        if !escape.is_empty() {
            escape.push(character);
            match escape.as_bytes()[1..] {
                [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't'] => json.push_str(&escape),
                [b'\''] => json.push('\''),
                [b'u', _, _, _, last] if last.is_ascii_hexdigit() => json.push_str(&escape),
                [b'x', _, last] if quote == '\'' && last.is_ascii_hexdigit() => {
                    json.extend(["\\u00", &escape[2..]]);
                }
                [b'u'] => return self.token = Token::Quoted { quote, escape },
                [b'x'] if quote == '\'' => return self.token = Token::Quoted { quote, escape },
                [_, .., last] if last.is_ascii_hexdigit() => {
                    return self.token = Token::Quoted { quote, escape };
                }
                // No escape after all, as in a Windows path or a regular expression.
                _ => {
                    escape.pop();
                    json.push_str(&escaped(&escape));
                    return self.quoted(quote, String::new(), character, json);
                }
            }
            escape.clear();
        } else if character == quote && (self.is_key_next() || self.is_in_envelope()) {
            return self.end_string(json);
        } else if character == quote {
            return self.token = Token::Closing { quote, space: String::new() };
        } else if character == '\\' {
            escape.push(character);
        } else if character < ' ' || character == '"' {
            json.push_str(&escaped(character.encode_utf8(&mut [0; 4])));
        } else {
            json.push(character);
        }
        self.token = Token::Quoted { quote, escape };
    }

    fn closing(&mut self, quote: char, mut space: String, next: char, json: &mut String) -> Step {
        if next.is_ascii_whitespace() && space.len() < SPACE_BYTES_MAX {
            space.push(next);
            self.token = Token::Closing { quote, space };
            return Step::More;
        }
        let begins_more = !space.is_empty() && (next == quote || next == '<');
        if next == ',' || next.is_ascii_whitespace() || self.is_closer(next) || begins_more {
            self.end_string(json);
            self.gap = space.replace('\x0c', "");
            return self.between(next, json);
        }
        json.push_str(&escaped(&format!("{quote}{space}")));
        self.quoted(quote, String::new(), next, json);
        Step::More
    }

    fn raw(&mut self, mut held: String, character: char, json: &mut String) {
        held.push(character);
        while !RAW_QUOTE.starts_with(&held) {
            json.push_str(&escaped(held.remove(0).encode_utf8(&mut [0; 4])));
        }
        if held == RAW_QUOTE { self.end_string(json) } else { self.token = Token::Raw(held) }
    }

    fn is_key_next(&self) -> bool {
        self.open.last().is_some_and(|it| it.is_object) && self.next != Next::ValueOfKey
    }

    fn is_in_envelope(&self) -> bool {
        self.is_envelope && self.open.len() == 1
    }

    fn is_closer(&self, character: char) -> bool {
        matches!(character, '}' | ']') || self.open.last().is_some_and(|it| it.closer == character)
    }

    /// Writes the gap, with the one separator that belongs there.
    fn begin_item(&mut self, json: &mut String) {
        let separator = match self.next {
            Next::FirstItem => None,
            Next::LaterItem => Some(','),
            Next::ValueOfKey => Some(':'),
        };
        self.has_guessed |= self.gap.contains(':') != (separator == Some(':'));
        json.extend(separator.filter(|&it| !self.gap.contains(it)));
        json.extend(self.gap.drain(..).filter(|&it| it.is_whitespace() || Some(it) == separator));
        self.is_string_next = false;
    }

    fn end_item(&mut self) {
        self.next = if self.is_key_next() { Next::ValueOfKey } else { Next::LaterItem };
    }

    fn begin_string(&mut self, json: &mut String) {
        self.begin_item(json);
        json.push('"');
    }

    fn end_string(&mut self, json: &mut String) {
        json.push('"');
        self.end_item();
    }

    fn begin_container(&mut self, is_object: bool, closer: char, json: &mut String) {
        if self.is_key_next() {
            self.has_guessed = true;
            self.begin_string(json);
            self.end_string(json);
        }
        self.begin_item(json);
        json.push(if is_object { '{' } else { '[' });
        self.open.push(Container { is_object, closer });
        self.next = Next::FirstItem;
    }

    fn guess_value(&mut self, json: &mut String) {
        self.has_guessed = true;
        self.end_word("null", json);
    }

    /// Closes the innermost container, and gives the bracket that it was waiting for.
    fn close_one(&mut self, json: &mut String) -> Option<char> {
        if self.next == Next::ValueOfKey {
            self.guess_value(json);
        }
        let container = self.open.pop()?;
        json.extend(self.gap.drain(..).filter(|it| it.is_whitespace()));
        json.push(if container.is_object { '}' } else { ']' });
        self.next = Next::LaterItem;
        Some(container.closer)
    }

    /// Closes the container that `bracket` belongs to, and any that were left open inside it.
    fn close(&mut self, bracket: char, json: &mut String) -> Step {
        while let Some(closer) = self.close_one(json) {
            if closer == bracket {
                return if self.open.is_empty() { Step::Complete } else { Step::More };
            }
        }
        self.has_guessed = true;
        Step::Complete
    }

    fn stray(&mut self, text: String, json: &mut String) -> Step {
        self.gap.clear();
        self.close_all(json);
        Step::Stray(text)
    }

    fn close_all(&mut self, json: &mut String) {
        match mem::take(&mut self.token) {
            Token::None => {}
            Token::Bare(word) => self.end_word(&word, json),
            Token::Quoted { .. } | Token::Closing { .. } | Token::Raw(_) => self.end_string(json),
        }
        while self.close_one(json).is_some() {}
    }
}
