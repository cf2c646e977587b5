//! Reading records that carry a version.

use std::time::{Duration, SystemTime};

use prost::Message;

use crate::Error;
use crate::kv::{Entry, Revision};
use crate::stored::Versioned;

/// The newest stored format that this release understands, and the one that it writes.
pub const FORMAT_VERSION: u32 = 1;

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

/// The present, as records hold it.
pub fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

/// The time from `then_ms` to `now`. Zero if the writer's clock was ahead.
pub fn age(then_ms: u64, now: SystemTime) -> Duration {
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    now.saturating_sub(Duration::from_millis(then_ms))
}
