//! What a worker says of itself, and how that is stored.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raised when a reader of the version before could misread a record. A new field does not.
const RECORD_VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// In a cluster this is the address, so that a restart replaces the record of the run before.
    pub id: String,
    pub role: Role,
    /// The `HOST:PORT` that gateways dial.
    pub address: String,
    /// Its language model. Empty for the role `Repository`, as are the fields about that model.
    pub model: String,
    /// Further names of the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    pub fingerprint: String,
    pub numerics_class: String,
    pub limits: Limits,
    /// Of the link between gateway and worker.
    pub protocol_version: u32,
    /// It takes no new request.
    pub draining: bool,
    /// The models of its repository.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repository: Vec<String>,
}

/// A model that has a worker, or has had one lately.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownModel {
    pub name: String,
    pub aliases: Vec<String>,
    /// Whether it is a repository's model, and no language model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_tensors: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Computes prompts and generates.
    #[default]
    Both,
    /// Computes prompts for generation workers.
    Prefill,
    /// Generates, and leaves long prompts to prefill workers.
    Generation,
    /// Has a model repository, and no language model.
    Repository,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub max_model_len: u32,
    pub max_num_seqs: u32,
    pub max_num_batched_tokens: u32,
    pub max_queued_tokens: u64,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RecordError {
    #[error("it has version {0}, and this release reads {RECORD_VERSION}")]
    Version(u32),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Both => "both",
            Self::Prefill => "prefill",
            Self::Generation => "generation",
            Self::Repository => "repository",
        }
    }
}

impl Member {
    pub fn has_language_model(&self) -> bool {
        self.role != Role::Repository
    }

    pub fn models(&self) -> impl Iterator<Item = KnownModel> + use<'_> {
        let language = self.has_language_model().then(|| KnownModel {
            name: self.model.clone(),
            aliases: self.aliases.clone(),
            takes_tensors: false,
        });
        let of_repository = |name: &String| KnownModel {
            name: name.clone(),
            aliases: Vec::new(),
            takes_tensors: true,
        };
        language.into_iter().chain(self.repository.iter().map(of_repository))
    }
}

impl Record for Member {}
impl Record for KnownModel {}

pub(crate) trait Record: Serialize + DeserializeOwned {
    /// JSON, which `etcdctl get` shows as it is.
    fn encode(&self) -> Vec<u8> {
        let record = Versioned { version: RECORD_VERSION, body: self };
        serde_json::to_vec(&record).expect("a record has only text, numbers and flags")
    }

    fn decode(bytes: &[u8]) -> Result<Self, RecordError> {
        match serde_json::from_slice::<Versioned<serde_json::Value>>(bytes)? {
            Versioned { version: RECORD_VERSION, body } => Ok(serde_json::from_value(body)?),
            Versioned { version, .. } => Err(RecordError::Version(version)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = concat!(
        r#"{"version":1,"id":"a:1","role":"both","address":"a:1","model":"m","fingerprint":"f","#,
        r#""numerics_class":"f/cpu","limits":{"max_model_len":8192,"max_num_seqs":32,"#,
        r#""max_num_batched_tokens":512,"max_queued_tokens":9},"protocol_version":1,"#,
        r#""draining":false}"#
    );

    #[test]
    fn the_stored_form_stays_as_it_is_and_may_gain_fields() {
        let member = Member::decode(STORED.as_bytes()).unwrap();
        assert_eq!((member.address.as_str(), member.limits.max_num_seqs), ("a:1", 32));
        assert_eq!(member.encode(), STORED.as_bytes());
        let extended = STORED.replace(r#""role""#, r#""zone":"x","role""#);
        assert_eq!(Member::decode(extended.as_bytes()).unwrap(), member);
    }

    #[test]
    fn a_record_that_could_be_misread_is_refused() {
        for (record, cause) in [
            (r#"{"version":2}"#, "version 2"),
            (&STORED.replace("both", "other"), "unknown variant"),
            (&STORED[..20], "EOF"),
        ] {
            let error = Member::decode(record.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
