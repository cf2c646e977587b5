//! etcd's limits, which the other stores enforce too.

use super::{Entry, Op, Txn};
use crate::Error;

/// The most conditions, and the most operations, in a transaction: etcd's `--max-txn-ops`.
pub const OPS_MAX: usize = 128;
/// etcd's `--max-request-bytes`.
pub const REQUEST_BYTES_MAX: usize = 3 << 19;
/// The most that one read may return.
pub const REPLY_BYTES_MAX: usize = 20 << 20;

pub fn check_keys(keys: &[String]) -> Result<(), Error> {
    check("operations", keys.len(), OPS_MAX)
}

pub fn check_reply(entries: &[Entry]) -> Result<(), Error> {
    let bytes = entries.iter().map(|entry| entry.key.len() + entry.value.len());
    check("bytes in a reply", bytes.sum(), REPLY_BYTES_MAX)
}

pub fn check_txn(txn: &Txn) -> Result<(), Error> {
    check("operations", txn.when.len().max(txn.then.len()), OPS_MAX)?;
    check("bytes in a request", request_bytes(txn), REQUEST_BYTES_MAX)
}

pub fn request_bytes(txn: &Txn) -> usize {
    let operations = txn.then.iter().map(|op| match op {
        Op::Put { key, value, .. } => key.len() + value.len(),
        Op::Delete(key) | Op::DeletePrefix(key) => key.len(),
    });
    operations.chain(txn.when.iter().map(|(key, _)| key.len())).sum()
}

fn check(what: &str, count: usize, limit: usize) -> Result<(), Error> {
    if count > limit {
        return Err(Error::Refused(format!("{count} {what} are more than {limit}")));
    }
    Ok(())
}
