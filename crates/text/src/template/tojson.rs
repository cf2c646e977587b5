//! The `tojson` filter of transformers, which is Python's `json.dumps`.
//!
//! MiniJinja's own filter escapes for HTML and spaces its output differently, which would give a
//! model other tokens than it was trained on.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

/// Far above any real template's, and keeps a stray number from costing gigabytes.
const INDENT_MAX: usize = 64;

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

    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if sort_keys == Some(true) {
        json.sort_all_objects();
    }
    let mut writer = Writer {
        out: String::new(),
        indent: indent.as_deref(),
        item_separator,
        key_separator,
        ensure_ascii: ensure_ascii == Some(true),
    };
    writer.value(&json, 0);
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
}

impl Writer<'_> {
    fn value(&mut self, value: &Json, depth: usize) {
        match value {
            Json::Array(items) => self.list(['[', ']'], items.iter().map(|v| (None, v)), depth),
            Json::Object(map) => {
                self.list(['{', '}'], map.iter().map(|(k, v)| (Some(k), v)), depth)
            }
            Json::String(text) => self.string(text),
            scalar => match scalar.as_f64().filter(|_| scalar.is_f64()) {
                Some(float) => self.out.push_str(&python_float(float)),
                None => self.out.push_str(&scalar.to_string()),
            },
        }
    }

    fn list<'v>(
        &mut self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'v String>, &'v Json)>,
        depth: usize,
    ) {
        let has_entries = entries.len() > 0;
        self.out.push(open);
        for (index, (key, value)) in entries.enumerate() {
            if index > 0 {
                self.out.push_str(self.item_separator);
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.out.push_str(self.key_separator);
            }
            self.value(value, depth + 1);
        }
        if has_entries {
            self.new_line(depth);
        }
        self.out.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in Json::from(text).to_string().chars() {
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

/// Rust and Python turn to an exponent at the same sizes, but Python signs it and pads it to two
/// digits.
pub(super) fn python_float(float: f64) -> String {
    let text = format!("{float:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
