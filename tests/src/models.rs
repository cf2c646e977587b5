//! Models to serve.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::root;

pub const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const SMOL_VLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

/// The real checkpoint, downloaded on first use.
pub fn smol() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| download(SMOL));
    &FOLDER
}

/// A real checkpoint that takes images, with a processor that makes one tile of each in place of 17.
pub fn smol_vlm() -> Variant {
    let model = Variant::of(download(SMOL_VLM));
    model.edit("preprocessor_config.json", |config| config["size"]["longest_edge"] = 512.into());
    model
}

fn download(name: &'static str) -> PathBuf {
    // Downloading blocks on a runtime of its own, which cannot start inside a test's.
    std::thread::spawn(|| baton_hub::locate(name, None)).join().unwrap().unwrap()
}

/// A Llama with random weights, 320 tokens of which most are single bytes, a ChatML template and a
/// context of 8192.
pub fn tiny() -> PathBuf {
    fixture("llama")
}

/// A tiny model from `tests/fixtures`, or from the folder that `BATON_TEST_FIXTURES` names.
pub fn fixture(name: &str) -> PathBuf {
    let set = std::env::var_os("BATON_TEST_FIXTURES");
    set.map_or_else(|| root().join("tests/fixtures"), PathBuf::from).join(name)
}

/// A model's folder in which files can be changed while the original stays as it is.
pub struct Variant(TempDir);

impl Variant {
    pub fn of(model: impl AsRef<Path>) -> Self {
        let folder = TempDir::new().unwrap();
        for entry in fs::read_dir(model).unwrap().map(Result::unwrap) {
            symlink(entry.path(), folder.path().join(entry.file_name())).unwrap();
        }
        Self(folder)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        if path.is_symlink() {
            fs::remove_file(&path).unwrap();
        }
        fs::write(path, contents).unwrap();
    }

    /// Changes a JSON file, and returns what `change` does.
    pub fn edit<T>(&self, name: &str, change: impl FnOnce(&mut Value) -> T) -> T {
        let mut json =
            serde_json::from_slice(&fs::read(self.0.path().join(name)).unwrap()).unwrap();
        let result = change(&mut json);
        self.write(name, json.to_string());
        result
    }
}

impl AsRef<Path> for Variant {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}
