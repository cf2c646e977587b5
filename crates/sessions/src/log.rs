//! A session's turns as a run of chunks, and the one way in which a head changes.
//!
//! A chunk that a head covers never changes, and a log is deleted all at once. A turn adds chunks
//! and rewrites only the small head, so etcd keeps no old copies of a history. What does not fit in
//! one transaction is written as a new log under a draft, and the head is switched to it last.

use prost::Message;

use crate::budget::Charge;
use crate::keys::random_name;
use crate::kv::{ABSENT, Op, Txn, revision_of};
use crate::record::{FIRST_FORMAT, Record, now_ms};
use crate::stored::{Draft, Head, Log, Turn};
use crate::writer::{Conflicts, Written};
use crate::{Error, Store};

/// The most that one session may be charged. A turn holds all of its session in memory.
pub const SESSION_BYTES_MAX: u64 = 64 << 20;
pub const CHUNK_BYTES: usize = 64 << 10;
/// The chunks of one transaction. Leaves half a MiB of a request for keys and the other records.
pub const BATCH_BYTES: usize = 1 << 20;
/// Charged for each key beside its value: roughly the key itself and etcd's record of it.
pub const KEY_BYTES: u64 = 256;

pub fn encode(turns: Vec<Turn>) -> Vec<u8> {
    Log { turns }.encode_to_vec()
}

/// What chunks with this many bytes are charged.
fn cost(bytes: usize) -> u64 {
    bytes as u64 + bytes.div_ceil(CHUNK_BYTES) as u64 * KEY_BYTES
}

/// Each part begins a chunk.
fn chunks_of<'a>(parts: &[&'a [u8]]) -> impl Iterator<Item = &'a [u8]> {
    parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES))
}

impl Head {
    /// A session without turns.
    pub(crate) fn empty(path: &str) -> Self {
        let (log, bytes) = (random_name(), KEY_BYTES + path.len() as u64);
        Self { version: FIRST_FORMAT, log, bytes, used_at_ms: now_ms(), ..Self::default() }
    }

    /// This head in `format` at least.
    pub(crate) fn in_format(self, format: u32) -> Self {
        Self { version: self.version.max(format), ..self }
    }

    /// This session after `turns` more turns, which encode to `bytes`.
    pub(crate) fn extended(&self, turns: usize, bytes: usize) -> Result<Self, Error> {
        let head = Self {
            chunks: self.chunks + bytes.div_ceil(CHUNK_BYTES) as u32,
            turns: self.turns + turns as u32,
            bytes: self.bytes.saturating_add(cost(bytes)),
            used_at_ms: now_ms(),
            ..self.clone()
        };
        if head.bytes > SESSION_BYTES_MAX { Err(Error::TooLarge) } else { Ok(head) }
    }
}

/// A change of one session's head, from `old` to `new`; either may be none.
pub struct Switch<'a> {
    pub path: &'a str,
    pub old: Option<&'a Record<Head>>,
    pub new: Option<&'a Head>,
    /// Further conditions and operations.
    pub also: Txn,
}

impl Store {
    /// Adds `parts` to `txn`, as the chunks of `log` from `first` on.
    pub(crate) fn put_chunks(&self, txn: Txn, log: &str, first: u32, parts: &[&[u8]]) -> Txn {
        let chunks = (first..).zip(chunks_of(parts));
        chunks.fold(txn, |txn, (index, chunk)| txn.put(self.keys.chunk(log, index), chunk.to_vec()))
    }

    /// Makes the change, and deletes a log that it leaves without a head. False if a condition
    /// failed. `prepaid` bytes, which a draft was charged, are given back.
    pub(crate) async fn switch(&self, switch: Switch<'_>, prepaid: u64) -> Result<bool, Error> {
        let Switch { path, old, new, also } = switch;
        let key = self.keys.head(path);
        let mut txn = also.when(key.clone(), old.map_or(ABSENT, |old| old.revision));
        txn = match new {
            Some(new) => txn.put(key, new.encode_to_vec()),
            None => txn.then(Op::Delete(key)),
        };
        let old = old.map(|old| &old.value);
        if let Some(old) = old.filter(|old| new.is_none_or(|new| new.log != old.log)) {
            txn = txn.then(Op::DeletePrefix(self.keys.log(&old.log)));
            self.histories.forget(&old.log);
        }
        let bytes = |head: Option<&Head>| head.map_or(0, |head| head.bytes);
        let charge = Charge::of(path, bytes(old).saturating_add(prepaid), bytes(new));
        Ok(self.write_charged(txn, charge).await?.is_some())
    }

    /// Like [`Store::switch`], to a head whose log is new and consists of `parts`.
    pub(crate) async fn switch_to_log(
        &self,
        switch: Switch<'_>,
        parts: &[&[u8]],
    ) -> Result<bool, Error> {
        let head = switch.new.expect("a log has a head");
        if parts.iter().map(|part| part.len()).sum::<usize>() <= BATCH_BYTES {
            let also = self.put_chunks(switch.also, &head.log, 0, parts);
            return self.switch(Switch { also, ..switch }, 0).await;
        }
        let draft = self.start_draft(switch.path, head).await?;
        let outcome = self.finish_draft(switch, &draft, parts).await;
        if outcome != Ok(true) {
            // If this fails too, a sweep will do it.
            self.drop_draft(&head.log, &draft).await.ok();
        }
        outcome
    }

    /// Charges the whole log before any of it is written.
    async fn start_draft(&self, path: &str, head: &Head) -> Result<Record<Draft>, Error> {
        let charge = Charge::of(path, 0, head.bytes);
        let value = Draft {
            version: FIRST_FORMAT,
            bytes: head.bytes,
            account: charge.account,
            started_at_ms: now_ms(),
            tenant: charge.tenant.to_owned(),
        };
        let txn = Txn::default().put(self.keys.draft(&head.log), value.encode_to_vec());
        let written = self.write_charged(txn, charge).await?;
        Ok(Record { value, revision: written.ok_or(Error::Contended)? })
    }

    /// Every step compares the draft, so a writer whose draft was swept leaves nothing behind.
    async fn finish_draft(
        &self,
        switch: Switch<'_>,
        draft: &Record<Draft>,
        parts: &[&[u8]],
    ) -> Result<bool, Error> {
        let log = &switch.new.expect("a log has a head").log;
        let key = self.keys.draft(log);
        let (chunks, per_batch) = (Vec::from_iter(chunks_of(parts)), BATCH_BYTES / CHUNK_BYTES);
        for (first, batch) in (0..).step_by(per_batch).zip(chunks.chunks(per_batch)) {
            let txn = Txn::adding_bytes().when(key.clone(), draft.revision);
            let written = self.write(self.put_chunks(txn, log, first, batch)).await?;
            written.ok_or(Error::Contended)?;
        }
        let also = switch.also.when(key.clone(), draft.revision).then(Op::Delete(key));
        self.switch(Switch { also, ..switch }, draft.value.bytes).await
    }

    pub(crate) async fn drop_draft(&self, log: &str, draft: &Record<Draft>) -> Result<(), Error> {
        let key = self.keys.draft(log);
        let txn = Txn::default().when(key.clone(), draft.revision).then(Op::Delete(key));
        let txn = txn.then(Op::DeletePrefix(self.keys.log(log)));
        let Draft { ref tenant, account, bytes, .. } = draft.value;
        let charge = Charge { tenant, account, old: bytes, new: 0 };
        self.write_charged(txn, charge).await.map(drop)
    }

    /// Like [`Store::write`], but only a condition of `txn` itself makes it fail, not a rival for
    /// the same account.
    async fn write_charged(&self, txn: Txn, charge: Charge<'_>) -> Written {
        let (keys, revisions): (Vec<_>, Vec<_>) = txn.when.iter().cloned().unzip();
        let mut conflicts = Conflicts::default();
        loop {
            let write = async { self.write(self.charge(txn.clone(), charge).await?).await };
            if let Some(revision) = self.account_queues.run(charge.account, write).await? {
                return Ok(Some(revision));
            }
            let entries = self.kv.get(&keys).await?;
            let found = entries.iter().map(|entry| revision_of(entry.as_ref()));
            if !found.eq(revisions.iter().copied()) {
                return Ok(None);
            }
            conflicts.pause().await?;
        }
    }
}
