//! Reading records that carry a version.

use std::time::{Duration, SystemTime};

use prost::Message;

use crate::kv::{Entry, Revision};
use crate::stored::turn::Input;
use crate::stored::{Turn, Versioned};
use crate::{Error, Store};

/// The newest stored format that this release understands.
pub const FORMAT_VERSION: u32 = 4;
/// What a record is written in unless it needs more, so that older releases can use it.
pub const FIRST_FORMAT: u32 = 1;
/// Adds tool calls and reasoning.
const TOOLS_FORMAT: u32 = 2;
/// Adds stored responses.
pub const RESPONSES_FORMAT: u32 = 3;
/// Adds images, to sessions and to responses.
pub const IMAGES_FORMAT: u32 = 4;

impl Turn {
    /// The oldest format that can continue from the turn.
    pub(crate) fn format(&self) -> u32 {
        let messages = match &self.input {
            Some(Input::Chat(chat)) => &chat.messages[..],
            _ => &[],
        };
        if messages.iter().any(|it| !it.images.is_empty()) {
            return IMAGES_FORMAT;
        }
        let is_plain =
            messages.iter().all(|it| {
                it.reasoning.is_empty() && it.tool_calls.is_empty() && it.tool_call_id.is_empty()
            }) && self.answer.iter().all(|it| it.reasoning.is_empty() && it.tool_calls.is_empty());
        if is_plain { FIRST_FORMAT } else { TOOLS_FORMAT }
    }
}

/// A record as it was read.
#[derive(Clone, Debug, Default)]
pub struct Record<T> {
    pub value: T,
    pub revision: Revision,
}

impl<T: Message + Default> Record<T> {
    /// Every change to a record starts here, so one of a newer format is never changed.
    pub fn decode(entry: &Entry) -> Result<Self, Error> {
        let damaged = |error| Error::damaged(&entry.key, error);
        match Versioned::decode(&entry.value[..]).map_err(damaged)?.version {
            0 => Err(Error::damaged(&entry.key, "it has no version")),
            1..=FORMAT_VERSION => {
                let value = T::decode(&entry.value[..]).map_err(damaged)?;
                Ok(Self { value, revision: entry.revision })
            }
            version => Err(Error::NewerFormat { key: entry.key.clone(), version }),
        }
    }
}

impl Store {
    /// The records under `keys` at one moment, with the default for one that does not exist.
    pub(crate) async fn records<T: Message + Default>(
        &self,
        keys: &[String],
    ) -> Result<Vec<Record<T>>, Error> {
        let decode =
            |entry: &Option<_>| entry.as_ref().map_or(Ok(Record::default()), Record::decode);
        self.kv.get(keys).await?.iter().map(decode).collect()
    }
}

/// The present, as records hold it.
pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// The time from `then_ms` to `now`. Zero if the writer's clock was ahead.
pub fn age(then_ms: u64, now: SystemTime) -> Duration {
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    now.saturating_sub(Duration::from_millis(then_ms))
}
