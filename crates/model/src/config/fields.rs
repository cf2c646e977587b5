//! Typed access to a JSON object, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ModelError, Result};

/// As in `transformers`, an absent key has its default, and a null one is unset.
#[derive(Clone)]
pub(crate) struct Fields {
    path: PathBuf,
    map: Map<String, Value>,
    defaults: Value,
}

impl Fields {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let map = serde_json::from_str(text).map_err(|error| {
            let problem = format!("not a JSON object ({error}); correct it or fetch it again");
            ModelError::invalid(path, problem)
        })?;
        Ok(Self { path: path.into(), map, defaults: Value::Null })
    }

    pub fn with_defaults(self, defaults: Value) -> Self {
        Self { defaults, ..self }
    }

    /// An object of the same file that has no keys.
    pub fn empty(&self) -> Self {
        Self { path: self.path.clone(), map: Map::new(), defaults: Value::Null }
    }

    /// With the keys of `other` in place of its own.
    pub fn updated(mut self, other: Self) -> Self {
        self.map.extend(other.map);
        self
    }

    pub fn without(mut self, key: &str) -> Self {
        self.map.shift_remove(key);
        self
    }

    pub fn into_map(self) -> Map<String, Value> {
        self.map
    }

    /// The keys that the file gives a value other than null.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.map.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
    }

    pub fn has(&self, key: &str) -> bool {
        self.map.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.map.get(key).or(self.defaults.get(key)) else { return Ok(None) };
        serde::Deserialize::deserialize(value)
            .map_err(|error| self.invalid(format!("`{key}` is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.required(key, Self::get)
    }

    /// What `read` finds for a key that cannot be unset, so that null stands for its default too.
    fn required<T>(&self, key: &str, read: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        if let Some(value) = read(self, key)? {
            return Ok(value);
        }
        let default = read(&self.empty().with_defaults(self.defaults.clone()), key)?;
        default.ok_or_else(|| self.invalid(format!("`{key}` is missing")))
    }

    /// False when it is unset.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A number that `accepts` must pass; `range` says in words which do.
    pub fn number(
        &self,
        key: &str,
        range: &str,
        accepts: impl Fn(f64) -> bool,
    ) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(x) if !accepts(x) || !(x as f32).is_finite() => {
                Err(self.invalid(format!("`{key}` is {x} but must be {range}")))
            }
            number => Ok(number),
        }
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.number(key, "above 0", |x| x as f32 > 0.0)
    }

    pub fn required_positive(&self, key: &str) -> Result<f64> {
        self.required(key, Self::positive)
    }

    /// A count that is above zero and fits 32 bits.
    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        match self.get::<u32>(key)? {
            Some(0) => Err(self.invalid(format!("`{key}` must be above 0"))),
            size => Ok(size.map(|size| size as usize)),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize> {
        self.required(key, Self::size)
    }

    /// A count that fits 32 bits, and is zero when it is unset.
    pub fn count(&self, key: &str) -> Result<usize> {
        Ok(self.get::<u32>(key)?.unwrap_or(0) as usize)
    }

    /// The object under `key`, unless it is unset or empty.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let map = self.get::<Map<_, _>>(key)?.filter(|map| !map.is_empty());
        Ok(map.map(|map| Self { map, ..self.empty() }))
    }

    /// Refuses any value for `key` but null and `harmless`.
    pub fn refuse_unless(&self, key: &str, harmless: &[Value]) -> Result<()> {
        match self.get::<Value>(key)? {
            Some(value) if !harmless.contains(&value) => {
                Err(self.unsupported(format!("`{key}`"), "use a checkpoint without it"))
            }
            _ => Ok(()),
        }
    }

    pub fn invalid(&self, problem: impl Into<String>) -> ModelError {
        ModelError::invalid(&self.path, problem)
    }

    pub fn unsupported(&self, what: impl Into<String>, remedy: impl Into<String>) -> ModelError {
        ModelError::unsupported(&self.path, what, remedy)
    }
}
