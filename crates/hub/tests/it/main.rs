//! Fetching from a hub on the loopback interface.

mod hub;
mod mock_hub;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Each file's name and contents.
fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|x| (x.file_name().into_string().unwrap(), fs::read(x.path()).unwrap())).collect()
}
