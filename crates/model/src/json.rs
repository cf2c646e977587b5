//! Typed access to a JSON object, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{ModelError, family::Switch};

pub(crate) struct Fields {
    path: PathBuf,
    map: Map<String, Value>,
}

impl Fields {
    pub fn parse(path: &Path, text: &str) -> Result<Self, ModelError> {
        let map = serde_json::from_str(text).map_err(|error| {
            ModelError::invalid(path, format!("not a JSON object ({error}); fetch it again"))
        })?;
        Ok(Self { path: path.into(), map })
    }

    pub fn into_map(self) -> Map<String, Value> {
        self.map
    }

    /// The keys that are not null.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.map.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
    }

    /// `None` when the key is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        self.get_or_default(key, None)
    }

    /// `default` when the key is absent, but `None` when it is null, as in `transformers`.
    pub fn get_or_default<T: DeserializeOwned>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<Option<T>, ModelError> {
        let Some(value) = self.map.get(key) else { return Ok(default) };
        serde::Deserialize::deserialize(value)
            .map_err(|error| self.invalid(format!("`{key}` is wrong: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, ModelError> {
        self.get(key)?.ok_or_else(|| self.absent(key))
    }

    /// A number that `accepts` must pass; `range` says in words which do.
    pub fn number(
        &self,
        key: &str,
        range: &str,
        accepts: impl Fn(f64) -> bool,
    ) -> Result<Option<f64>, ModelError> {
        match self.get::<f64>(key)? {
            Some(x) if !accepts(x) || !(x as f32).is_finite() => {
                Err(self.invalid(format!("`{key}` is {x} but must be {range}")))
            }
            number => Ok(number),
        }
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>, ModelError> {
        self.number(key, "above 0", |x| x as f32 > 0.0)
    }

    /// A count that is above zero and fits 32 bits.
    pub fn size(&self, key: &str, default: Option<u32>) -> Result<Option<usize>, ModelError> {
        match self.get_or_default(key, default)? {
            Some(0) => Err(self.invalid(format!("`{key}` must be above 0"))),
            size => Ok(size.map(|size| size as usize)),
        }
    }

    pub fn required_size(&self, key: &str) -> Result<usize, ModelError> {
        self.size(key, None)?.ok_or_else(|| self.absent(key))
    }

    pub fn is_on(&self, switch: Switch) -> Result<bool, ModelError> {
        match switch {
            Switch::Never => Ok(false),
            Switch::Always => Ok(true),
            Switch::If(key) => Ok(self.get(key)?.unwrap_or(false)),
        }
    }

    /// The object under `key`, unless it is absent or empty.
    pub fn object(&self, key: &str) -> Result<Option<Self>, ModelError> {
        let map = self.get::<Map<_, _>>(key)?.filter(|map| !map.is_empty());
        Ok(map.map(|map| Self { path: self.path.clone(), map }))
    }

    pub fn absent(&self, key: &str) -> ModelError {
        self.invalid(format!("`{key}` is missing"))
    }

    pub fn invalid(&self, problem: impl Into<String>) -> ModelError {
        ModelError::invalid(&self.path, problem)
    }

    pub fn unsupported(&self, what: impl Into<String>, remedy: impl Into<String>) -> ModelError {
        ModelError::unsupported(&self.path, what, remedy)
    }
}
