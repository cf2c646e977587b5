//! What the source declares, for tests that must not miss the next route or service.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::root;

/// What follows `opening` and precedes `closing`, wherever it is in the files below `folder`.
pub fn declared(folder: impl AsRef<Path>, opening: &str, closing: char) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for path in fs::read_dir(root().join(folder)).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(declared(path, opening, closing));
            continue;
        }
        let text = fs::read_to_string(path).unwrap();
        let rests = text.split(opening).skip(1).map(|it| it.trim_start().trim_start_matches('"'));
        found.extend(rests.map(|rest| rest.split(closing).next().unwrap().to_owned()));
    }
    found
}

/// The paths of the HTTP routes, as the router has them.
pub fn http_routes() -> BTreeSet<String> {
    let mut routes = declared("crates/api/src/http", ".route(", '"');
    // Only a unit test has this one.
    routes.remove("/");
    assert!(routes.contains("/v1/completions") && routes.contains("/health"), "{routes:?}");
    routes
}
