//! A copy of a fixture that a test may change.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use baton_model::{Attention, Decoder, Model, Overrides};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use tempfile::TempDir;

pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Each file's name and contents.
pub fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|x| (x.file_name().into_string().unwrap(), fs::read(x.path()).unwrap())).collect()
}

pub fn rename(tensors: &mut Tensors, from: &str, to: &str) {
    *tensors = tensors.iter().map(|(name, x)| (name.replace(from, to), x.clone())).collect();
}

pub fn attention(decoder: &Decoder, layer: usize) -> Attention {
    decoder.attentions().nth(layer).unwrap().clone()
}

/// Everything about a decoder but where in which file its tensors are.
pub fn describe(model: &Model) -> (String, Vec<Vec<u8>>) {
    let contents = model.tensors().iter().map(|tensor| tensor.bytes().to_vec()).collect();
    (format!("{:?}", model.decoder), contents)
}

pub struct Folder(TempDir);

impl Folder {
    pub fn of(name: &str) -> Self {
        let empty = Self(TempDir::with_prefix("a model é ").unwrap());
        files(&fixture(name)).iter().fold(empty, |folder, (name, bytes)| folder.write(name, bytes))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn write(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(file), contents).unwrap();
        self
    }

    pub fn remove(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn edit(self, file: &str, change: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path(file)).unwrap();
        change(&mut bytes);
        self.write(file, bytes)
    }

    /// Removes the keys `without` from `config.json`, and sets those of `with`.
    pub fn config(self, without: &[&str], with: Value) -> Self {
        self.edit("config.json", |bytes| {
            let mut config: serde_json::Map<_, _> = serde_json::from_slice(bytes).unwrap();
            config.retain(|key, _| !without.contains(&key.as_str()));
            config.extend(with.as_object().unwrap().clone());
            *bytes = serde_json::to_vec(&config).unwrap();
        })
    }

    /// The same for the keys under `text_config`.
    pub fn text_config(self, with: Value) -> Self {
        let mut text = self.read_config()["text_config"].take();
        text.as_object_mut().unwrap().extend(with.as_object().unwrap().clone());
        self.config(&[], json!({"text_config": text}))
    }

    /// With `value` at a JSON pointer within `quantization_config`.
    pub fn declaring(self, pointer: &str, value: Value) -> Self {
        let mut declared = self.read_config()["quantization_config"].take();
        *declared.pointer_mut(pointer).unwrap() = value;
        self.config(&[], json!({"quantization_config": declared}))
    }

    pub fn read_config(&self) -> Value {
        serde_json::from_slice(&fs::read(self.path("config.json")).unwrap()).unwrap()
    }

    pub fn tensors(self, change: impl FnOnce(&mut Tensors)) -> Self {
        self.shard("model.safetensors", change)
    }

    pub fn shard(self, file: &str, change: impl FnOnce(&mut Tensors)) -> Self {
        self.edit(file, |bytes| {
            let stored = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
            let mut tensors: Tensors = stored
                .map(|(name, x)| (name, (x.dtype(), x.shape().into(), x.data().into())))
                .collect();
            change(&mut tensors);
            let views = tensors.iter().map(|(name, (dtype, shape, data))| {
                (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
            });
            *bytes = safetensors::serialize(views, None).unwrap();
        })
    }

    #[track_caller]
    pub fn open(&self) -> Model {
        Model::open(self.0.path()).unwrap()
    }

    #[track_caller]
    pub fn open_with(&self, overrides: &Overrides) -> Model {
        Model::open_with(self.0.path(), overrides).unwrap()
    }

    /// Expects an error that has each of `words`.
    #[track_caller]
    pub fn refused(&self, words: &[&str]) {
        let Err(error) = Model::open(self.0.path()) else { panic!("it loads despite {words:?}") };
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
    }
}
