//! API keys, and the file that names them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use baton_gateway::Tenant;
use baton_net::{Digest, FileError, Secret, Watched};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::Refusal;
use super::remaining::remaining_keys;

/// A name is part of each of its sessions' keys in the store.
const NAME_BYTES_MAX: usize = 64;

/// The keys that flags give. They are the default tenant's, and have no limits.
#[derive(Clone, Default)]
pub struct FlagKeys {
    pub api: Vec<Digest>,
    pub admin: Vec<Digest>,
}

/// The keys that are valid. It holds no key itself.
#[derive(Clone)]
pub struct Keys {
    grants: HashMap<Digest, Grant>,
    /// For every other caller, where only admins have keys.
    anonymous: Option<Grant>,
}

/// What a key is good for.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Grant {
    pub tenant: Arc<Tenant>,
    pub role: Role,
}

/// Each may do all that the ones before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    /// Makes requests, and uses its tenant's sessions.
    Client,
    /// Sees the workers and their load.
    Observer,
    /// Acts on other callers and on the server.
    Admin,
}

impl Keys {
    /// The keys of `flags`, and those in `file` as it changes. With neither a file nor an API key,
    /// only admins need a key.
    pub fn watch(flags: FlagKeys, file: Option<PathBuf>) -> Result<Watched<Self>, FileError> {
        let fixed = Self::of_flags(&flags);
        let Some(file) = file else {
            let anyone = Grant { tenant: Arc::default(), role: Role::Observer };
            let anonymous = flags.api.is_empty().then_some(anyone);
            return Ok(Watched::fixed(Self { anonymous, ..fixed }));
        };
        let (paths, always) = (vec![file.clone()], fixed.clone());
        Watched::files_or_else(
            "the API keys",
            paths,
            move |texts| fixed.clone().with(&texts[0]).map_err(|it| FileError::new(&file, it)),
            move |before, texts| before.without_removed(&always, &texts[0]),
        )
    }

    pub(super) fn are_required(&self) -> bool {
        self.anonymous.is_none()
    }

    pub(super) fn contains(&self, key: &Digest) -> bool {
        self.grants.contains_key(key)
    }

    pub(super) fn find(&self, shown: Option<Digest>) -> Result<&Grant, Refusal> {
        let grant = shown.and_then(|key| self.grants.get(&key)).or(self.anonymous.as_ref());
        grant.ok_or(if shown.is_some() { Refusal::WrongKey } else { Refusal::NoKey })
    }

    fn of_flags(flags: &FlagKeys) -> Self {
        let grant = |role| move |&key| (key, Grant { tenant: Arc::default(), role });
        let api = flags.api.iter().map(grant(Role::Observer));
        let grants = api.chain(flags.admin.iter().map(grant(Role::Admin))).collect();
        Self { grants, anonymous: None }
    }

    /// Revokes the named keys that a faulty file no longer has, so that a slip in the edit that
    /// removes a key does not leave it working. `None` if that changes nothing.
    fn without_removed(&self, fixed: &Self, text: &str) -> Option<Self> {
        let (remaining, mut keys) = (remaining_keys(text)?, self.clone());
        keys.grants.retain(|key, _| fixed.contains(key) || remaining.contains(key));
        let count = self.grants.len() - keys.grants.len();
        (count > 0).then(|| {
            tracing::warn!(count, "revoked the API keys that the faulty file no longer has");
            keys
        })
    }

    /// A key may stand anywhere in a faulty file, so no error quotes it, as serde's would.
    fn with(mut self, json: &str) -> Result<Self, String> {
        let mut file: Value =
            serde_json::from_str(json).map_err(|error| format!("it is not JSON: {error}"))?;
        let fields = file.as_object_mut().filter(|fields| fields.len() == 1);
        let Some(Value::Array(entries)) = fields.and_then(|fields| fields.remove("keys")) else {
            return Err(r#"expected {"keys": [{"name": "NAME", "key": "KEY"}]}"#.into());
        };
        for (index, entry) in entries.into_iter().enumerate() {
            let (key, grant) = parse(entry).map_err(|fault| format!("keys[{index}]: {fault}"))?;
            if self.grants.insert(key, grant).is_some() {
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
    // Two names that lost different letters would be one tenant.
    if name.contains(char::REPLACEMENT_CHARACTER) {
        return Err("name is not UTF-8; save the file as UTF-8".into());
    }
    let key = Secret::from(key).digest().map_err(|error| format!("key is unusable: {error}"))?;
    let max_concurrent_requests = limit.unwrap_or(u32::MAX);
    let tenant = Arc::new(Tenant { name, priority_ceiling, max_concurrent_requests });
    Ok((key, Grant { tenant, role: if is_admin { Role::Admin } else { Role::Client } }))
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

    fn of_flags() -> Keys {
        let (api, admin) = (["s3cret-flag", "both"].map(digest), ["admin", "both"].map(digest));
        Keys::of_flags(&FlagKeys { api: api.into(), admin: admin.into() })
    }

    fn read(json: &str) -> Result<Keys, String> {
        of_flags().with(json)
    }

    #[test]
    fn a_key_has_only_the_rights_that_it_is_given() {
        let keys = read(
            r#"{"keys": [{"name": "a", "key": "1"}, {"name": "a", "key": "2", "admin": true,
                "priority_ceiling": -3, "max_concurrent_requests": 4}]}"#,
        );
        let keys = keys.unwrap();
        for (key, name, role, priority_ceiling, max_concurrent_requests) in [
            ("1", "a", Role::Client, 0, u32::MAX),
            ("2", "a", Role::Admin, -3, 4),
            ("s3cret-flag", "default", Role::Observer, i32::MIN, u32::MAX),
            ("admin", "default", Role::Admin, i32::MIN, u32::MAX),
            ("both", "default", Role::Admin, i32::MIN, u32::MAX),
        ] {
            let tenant = Tenant { name: name.into(), priority_ceiling, max_concurrent_requests };
            assert_eq!(keys.find(Some(digest(key))), Ok(&Grant { tenant: tenant.into(), role }));
        }
        assert_eq!(keys.find(Some(digest("a"))), Err(Refusal::WrongKey));
        assert_eq!(keys.find(None), Err(Refusal::NoKey));
        assert!(read(r#"{"keys": []}"#).unwrap().grants == of_flags().grants);
    }

    #[test]
    fn a_faulty_file_revokes_the_keys_that_it_has_lost_unless_it_is_no_list_of_keys() {
        let (a, b) = (r#"{"name": "a", "key": "1\/#"}"#, r#"{"name": "b", "key": "2"}"#);
        let before = read(&format!(r#"{{"keys": [{a}, {b}]}}"#)).unwrap();
        for (list, want) in [
            (format!("{a},]}}"), [true, false, false]),
            (format!("{a}\n// {b}\n]}}"), [true, false, false]),
            (format!("\n# {a},\n{b}]}}"), [false, true, false]),
            (format!("/* {a},\n*/ {b}]}}"), [false, true, false]),
            (format!(r#"{b} {{"name": "c", "key": "3"}}]}}"#), [false, true, false]),
            (format!("{a} {b}]}}"), [true, true, false]),
            // Half written.
            (format!("{a}, {{"), [true, true, false]),
            (r#""3"]}"#.to_owned(), [true, true, false]),
        ] {
            let text = format!(r#"{{"keys": [{list}"#);
            assert!(read(&text).is_err(), "{text}");
            let after = before.without_removed(&of_flags(), &text).unwrap_or(before.clone());
            let works = |key| after.find(Some(digest(key))).is_ok();
            assert_eq!(["1/#", "2", "3"].map(works), want, "{text}");
            assert!(works("s3cret-flag") && works("admin"));
        }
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
            (entries(r#"{"name": "M\ufffdller", "key": "s3cret"}"#), "save the file as UTF-8"),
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
