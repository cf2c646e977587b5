//! API keys, and the file that names them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use baton_gateway::Tenant;
use baton_net::{Digest, FileError, Secret, Watched};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A name is part of each of its sessions' keys in the store.
const NAME_BYTES_MAX: usize = 64;

/// The keys that are valid. It holds no key itself.
pub struct Keys(HashMap<Digest, Grant>);

/// What a key is good for.
#[derive(Debug, PartialEq)]
pub(super) struct Grant {
    pub tenant: Arc<Tenant>,
    pub is_admin: bool,
}

impl Keys {
    /// The keys in `file` as it changes, and the `unnamed` ones, which are the default tenant's and
    /// may do anything.
    pub fn watch(unnamed: Vec<Digest>, file: Option<PathBuf>) -> Result<Watched<Self>, FileError> {
        let Some(file) = file else { return Ok(Watched::fixed(Self::unnamed(&unnamed))) };
        Watched::files("the API keys", vec![file.clone()], move |contents| {
            Self::unnamed(&unnamed).with(&contents[0]).map_err(|it| FileError::new(&file, it))
        })
    }

    pub(super) fn find(&self, key: Digest) -> Option<&Grant> {
        self.0.get(&key)
    }

    fn unnamed(keys: &[Digest]) -> Self {
        let grant = |&key| (key, Grant { tenant: Arc::default(), is_admin: true });
        Self(keys.iter().map(grant).collect())
    }

    /// A key may stand anywhere in a faulty file, so no error quotes it, as serde's would.
    fn with(mut self, json: &[u8]) -> Result<Self, String> {
        let mut file: Value =
            serde_json::from_slice(json).map_err(|error| format!("it is not JSON: {error}"))?;
        let fields = file.as_object_mut().filter(|fields| fields.len() == 1);
        let Some(Value::Array(entries)) = fields.and_then(|fields| fields.remove("keys")) else {
            return Err(r#"expected {"keys": [{"name": "NAME", "key": "KEY"}]}"#.into());
        };
        for (index, entry) in entries.into_iter().enumerate() {
            let (key, grant) = parse(entry).map_err(|fault| format!("keys[{index}]: {fault}"))?;
            if self.0.insert(key, grant).is_some() {
                return Err(format!("keys[{index}]: its key is given twice"));
            }
        }
        Ok(self)
    }
}

fn parse(entry: Value) -> Result<(Digest, Grant), String> {
    let Value::Object(mut fields) = entry else { return Err("expected an object".into()) };
    let name: String = take(&mut fields, "name", "a string")?.ok_or("name is missing")?;
    let key: String = take(&mut fields, "key", "a string")?.ok_or("key is missing")?;
    let is_admin = take(&mut fields, "admin", "true or false")?.unwrap_or(false);
    let priority_ceiling = take(&mut fields, "priority_ceiling", "a whole number")?.unwrap_or(0);
    let limit = take(&mut fields, "max_concurrent_requests", "a whole number from 0")?;
    if !fields.is_empty() {
        return Err("it has a field other than name, key, admin, priority_ceiling and \
                    max_concurrent_requests"
            .into());
    }
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
        return Err(format!("name must have 1 to {NAME_BYTES_MAX} bytes"));
    }
    let key = Secret::from(key).digest().map_err(|error| format!("key is unusable: {error}"))?;
    let max_concurrent_requests = limit.unwrap_or(u32::MAX);
    let tenant = Arc::new(Tenant { name, priority_ceiling, max_concurrent_requests });
    Ok((key, Grant { tenant, is_admin }))
}

fn take<T: DeserializeOwned>(
    fields: &mut Map<String, Value>,
    name: &str,
    expected: &str,
) -> Result<Option<T>, String> {
    let value = fields.remove(name).unwrap_or_default();
    serde_json::from_value(value).map_err(|_| format!("{name} must be {expected}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(key: &str) -> Digest {
        Secret::from(key.to_owned()).digest().unwrap()
    }

    fn read(json: &str) -> Result<Keys, String> {
        Keys::unnamed(&[digest("s3cret-flag")]).with(json.as_bytes())
    }

    #[test]
    fn a_named_key_has_only_the_rights_that_it_is_given() {
        let keys = read(
            r#"{"keys": [{"name": "a", "key": "1"}, {"name": "a", "key": "2", "admin": true,
                "priority_ceiling": -3, "max_concurrent_requests": 4}]}"#,
        );
        let keys = keys.unwrap();
        for (key, name, is_admin, priority_ceiling, max_concurrent_requests) in [
            ("1", "a", false, 0, u32::MAX),
            ("2", "a", true, -3, 4),
            ("s3cret-flag", "default", true, i32::MIN, u32::MAX),
        ] {
            let tenant = Tenant { name: name.into(), priority_ceiling, max_concurrent_requests };
            assert_eq!(keys.find(digest(key)), Some(&Grant { tenant: tenant.into(), is_admin }));
        }
        assert_eq!(keys.find(digest("a")), None);
        assert_eq!(read(r#"{"keys": []}"#).unwrap().0.len(), 1);
    }

    #[test]
    fn a_bad_file_is_refused_and_never_quoted() {
        let entries = |entries: &str| format!(r#"{{"keys": [{entries}]}}"#);
        let with = |field: &str| entries(&format!(r#"{{"name": "a", "key": "s3cret", {field}}}"#));
        for (json, want) in [
            (String::new(), "not JSON"),
            ("a s3cret".into(), "line 1 column 1"),
            (r#"{"keys": [{"name": "a", "key": "s3cret"#.into(), "not JSON"),
            (r#"{"a": "s3cret"}"#.into(), "expected {"),
            (r#"{"keys": [], "s3cret": 1}"#.into(), "expected {"),
            (entries(r#""s3cret""#), "keys[0]: expected an object"),
            (entries(r#"{"key": "s3cret"}"#), "name is missing"),
            (entries(r#"{"name": "s3cret"}"#), "key is missing"),
            (entries(r#"{"name": "", "key": "s3cret"}"#), "1 to 64 bytes"),
            (entries(r#"{"name": "a", "key": ""}"#), "not be empty"),
            (entries(r#"{"name": "a", "key": "s3cret word"}"#), "no space"),
            (entries(r#"{"name": "a", "key": "s3cret-flag"}"#), "given twice"),
            (entries(r#"{"name": "a", "key": "1"}, {"name": "b", "key": "1"}"#), "keys[1]"),
            (with(r#""admin": "s3cret""#), "true or false"),
            (with(r#""max_concurrent_requests": -1"#), "from 0"),
            (with(r#""s3cret": 1"#), "a field other than"),
        ] {
            let error = read(&json).err().unwrap();
            assert!(error.contains(want) && !error.contains("s3cret"), "{json}: {error}");
        }
    }
}
