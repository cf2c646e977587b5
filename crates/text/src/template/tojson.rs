//! The `tojson` filter of transformers, which is Python's `json.dumps`.
//!
//! MiniJinja's own filter escapes for HTML and spaces its output differently, which would give a
//! model other tokens than it was trained on.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::json::Digits;
use super::python::{self, DEPTH_MAX};

/// Far above any real template's, and keeps a stray number from costing gigabytes.
const INDENT_MAX: usize = 64;

/// With no options.
pub(super) fn dumps(value: &Value) -> Result<String, Error> {
    tojson(value, None, std::iter::empty::<(String, Value)>().collect())
}

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(INDENT_MAX)),
        None => indent.to_string(),
    });
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let (item_separator, key_separator) = match separators.as_deref() {
        None if indent.is_some() => (",", ": "),
        None => (", ", ": "),
        Some([item, key]) => (item.as_str(), key.as_str()),
        Some(_) => return Err(invalid("tojson takes exactly two separators")),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?;
    options.assert_all_used()?;

    let mut writer = Writer {
        out: String::new(),
        indent: indent.as_deref(),
        item_separator,
        key_separator,
        ensure_ascii: ensure_ascii == Some(true),
        sort_keys: sort_keys == Some(true),
    };
    writer.value(value, 0)?;
    Ok(writer.out)
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}

struct Writer<'a> {
    out: String,
    indent: Option<&'a str>,
    item_separator: &'a str,
    key_separator: &'a str,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > DEPTH_MAX => return Err(invalid("tojson got a value that is too deep")),
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?.map(|it| (None, it)).collect(), depth)?;
            }
            ValueKind::Map => {
                let entry = |key| Ok((Some(python::string(&key)), value.get_item(&key)?));
                let mut entries =
                    value.try_iter()?.map(entry).collect::<Result<Vec<_>, Error>>()?;
                if self.sort_keys {
                    entries.sort_by(|a, b| a.0.cmp(&b.0));
                }
                self.list(['{', '}'], entries, depth)?;
            }
            ValueKind::None | ValueKind::Undefined => self.out += "null",
            ValueKind::Bool => self.out += if value.is_true() { "true" } else { "false" },
            _ if value.is_number() || value.downcast_object_ref::<Digits>().is_some() => {
                self.out += &python::string(value);
            }
            _ => self.string(&value.to_string()),
        }
        Ok(())
    }

    fn list(
        &mut self,
        [open, close]: [char; 2],
        entries: Vec<(Option<String>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        let has_entries = !entries.is_empty();
        self.out.push(open);
        for (index, (key, value)) in entries.iter().enumerate() {
            if index > 0 {
                self.out.push_str(self.item_separator);
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out.push_str(self.key_separator);
            }
            self.value(value, depth + 1)?;
        }
        if has_entries {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    self.out.push_str(&format!("\\u{unit:04x}"));
                }
            } else {
                self.out.push(character);
            }
        }
    }
}
