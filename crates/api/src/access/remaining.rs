//! Which keys are still in a key file that cannot be parsed.

use std::collections::HashSet;

use baton_net::{Digest, Secret};
use serde_json::Deserializer;

/// The digest of every string in `text` that is not commented out. `None` unless `text` looks like
/// a whole list of keys: an empty or half-written file says nothing about what is to be revoked.
pub fn remaining_keys(text: &str) -> Option<HashSet<Digest>> {
    let (mut strings, mut list_has_ended, mut rest) = (Vec::new(), false, text);
    while let Some(start) = rest.find(['"', '/', '#', ']']) {
        let token = &rest[start..];
        let after = |end: &str| token.split_once(end).map_or("", |(_, after)| after);
        let mut values = Deserializer::from_str(token).into_iter::<String>();
        list_has_ended |= token.starts_with(']');
        rest = if token.starts_with("//") || token.starts_with('#') {
            after("\n")
        } else if token.starts_with("/*") {
            after("*/")
        } else if let Some(Ok(string)) = values.next() {
            strings.push(string);
            &token[values.byte_offset()..]
        } else {
            &token[1..]
        };
    }
    let is_list_of_keys = list_has_ended && strings.iter().any(|string| string == "key");
    let digests = strings.into_iter().filter_map(|string| Secret::from(string).digest().ok());
    is_list_of_keys.then(|| digests.collect())
}
