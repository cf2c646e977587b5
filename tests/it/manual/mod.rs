//! The README and the pages under docs/.

mod commands;
mod links;

use std::fs;
use std::path::PathBuf;

use baton_tests::root;

/// `path` is from the root of the repository.
fn read(path: &str) -> String {
    fs::read_to_string(root().join(path)).unwrap()
}

/// The pages of one part of the manual.
fn pages(part: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let files = fs::read_dir(root().join("docs").join(part)).unwrap();
    let files = files.map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|it| it == "md"))
}
