//! The little of etcd that sessions need, so that their logic is written once.

mod etcd;
mod file;
mod leases;
mod limits;
mod memory;
mod quota;
mod tables;

use std::ops::Range;
use std::time::Duration;

pub use etcd::EtcdKv;
pub use file::FileKv;
pub use limits::{OPS_MAX, REPLY_BYTES_MAX, REQUEST_BYTES_MAX};
pub use memory::Memory;

use crate::Error;

/// When a key was last written. It never returns to an earlier value, except to [`ABSENT`].
pub type Revision = i64;
/// The revision of a key that does not exist.
pub const ABSENT: Revision = 0;

/// Keys that are put under a lease are deleted when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lease(i64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    pub revision: Revision,
}

#[derive(Clone, Debug)]
pub enum Op {
    Put { key: String, value: Vec<u8>, lease: Option<Lease> },
    Delete(String),
    DeletePrefix(String),
}

/// Operations that take effect together, if every key in `when` has the revision given.
#[derive(Clone, Debug, Default)]
pub struct Txn {
    pub when: Vec<(String, Revision)>,
    pub then: Vec<Op>,
    /// A store that is running out of space refuses such transactions first.
    pub adds_bytes: bool,
}

impl Txn {
    pub fn adding_bytes() -> Self {
        Self { adds_bytes: true, ..Self::default() }
    }

    /// With the conditions and operations of `other` too.
    pub fn and(mut self, other: Self) -> Self {
        self.when.extend(other.when);
        self.then.extend(other.then);
        self
    }

    pub fn when(self, key: String, revision: Revision) -> Self {
        Self { when: [self.when, vec![(key, revision)]].concat(), ..self }
    }

    pub fn then(mut self, op: Op) -> Self {
        self.then.push(op);
        self
    }

    pub fn put(self, key: String, value: Vec<u8>) -> Self {
        self.then(Op::Put { key, value, lease: None })
    }

    /// Puts a key whose only meaning is that it exists, for as long as `lease` does.
    pub fn mark(self, key: String, lease: Lease) -> Self {
        self.then(Op::Put { key, value: Vec::new(), lease: Some(lease) })
    }
}

/// A linearizable key-value store with transactions and leases.
///
/// Every call but [`Kv::changed`] ends within a few seconds. After [`Error::Unavailable`], a write
/// may have taken effect, or may yet. A request beyond etcd's limits is [`Error::Refused`].
#[async_trait::async_trait]
pub trait Kv: Send + Sync {
    /// The entries of `keys` at one moment.
    async fn get(&self, keys: &[String]) -> Result<Vec<Option<Entry>>, Error>;

    /// The first `limit` entries in `keys`, in order.
    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error>;

    /// The revision of what was written, or `None` if a condition failed or a lease had ended.
    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error>;

    /// Resolves once `key`, which existed at `revision`, has changed. An error says nothing about the key.
    async fn changed(&self, key: &str, revision: Revision) -> Result<(), Error>;

    async fn grant(&self, lifetime: Duration) -> Result<Lease, Error>;

    /// Starts the lease's lifetime anew. False if it has ended.
    async fn renew(&self, lease: Lease) -> Result<bool, Error>;

    /// Ends the lease, if it has not ended.
    async fn revoke(&self, lease: Lease) -> Result<(), Error>;
}

/// The keys that begin with `prefix`, which ends with a slash.
pub fn below(prefix: &str) -> Range<String> {
    let stem = prefix.strip_suffix('/').expect("a prefix ends with a slash");
    // `0` is the character after `/`.
    prefix.to_owned()..format!("{stem}0")
}

pub(crate) fn revision_of(entry: Option<&Entry>) -> Revision {
    entry.map_or(ABSENT, |entry| entry.revision)
}
