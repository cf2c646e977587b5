//! Counts the values in a request's JSON before any is parsed, since each takes some fifty times
//! its two bytes then.

use baton_gateway::Error;
use baton_proto::inbound::VALUES_MAX;
use baton_text::Message;

/// The values of one request that have been counted so far. A key counts as one.
#[derive(Default)]
pub struct Values(usize);

impl Values {
    pub fn add(&mut self, json: impl AsRef<[u8]>) -> Result<(), Error> {
        let (others, scalars) = count(json.as_ref());
        self.take(others + scalars)
    }

    /// Leaves out numbers, and with them `true`, `false` and `null`.
    pub fn add_all_but_scalars(&mut self, json: &[u8]) -> Result<(), Error> {
        self.take(count(json).0)
    }

    pub fn add_scalars(&mut self, json: &str) -> Result<(), Error> {
        self.take(count(json.as_bytes()).1)
    }

    /// The arguments of earlier calls are text to a front, but a template gets them parsed.
    pub fn add_arguments(&mut self, messages: &[Message]) -> Result<(), Error> {
        let mut calls = messages.iter().flat_map(|message| message.parts.calls());
        calls.try_for_each(|call| self.add(&call.arguments))
    }

    fn take(&mut self, values: usize) -> Result<(), Error> {
        self.0 += values;
        if self.0 <= VALUES_MAX {
            return Ok(());
        }
        let message =
            format!("the request has more than {VALUES_MAX} values besides token ids; split it");
        Err(Error::Invalid { field: None, message })
    }
}

/// The strings, objects and arrays, and then the other values. Exact up to the first fault.
fn count(json: &[u8]) -> (usize, usize) {
    let (mut others, mut scalars) = (0, 0);
    let (mut in_string, mut is_escaped, mut in_scalar) = (false, false, false);
    for &byte in json {
        let follows_scalar = in_scalar;
        in_scalar = false;
        match (in_string, byte) {
            _ if is_escaped => is_escaped = false,
            (true, b'\\') => is_escaped = true,
            (true, _) => in_string = byte != b'"',
            (_, b'"' | b'{' | b'[') => (others, in_string) = (others + 1, byte == b'"'),
            (_, b'}' | b']' | b',' | b':' | ..=b' ') => {}
            _ => (scalars, in_scalar) = (scalars + usize::from(!follows_scalar), true),
        }
    }
    (others, scalars)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_counted_outside_strings() {
        for (json, want) in [
            (r#"{"a": [10, -2.5e3, null], "b": {}}"#, (5, 3)),
            (r#"["[1, \"{", "\\", true]"#, (3, 1)),
            ("", (0, 0)),
        ] {
            assert_eq!(count(json.as_bytes()), want, "{json}");
        }
    }
}
