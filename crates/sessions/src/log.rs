//! A session's turns as a run of chunks, and the one way in which a head changes.
//!
//! A chunk that a head covers never changes, and a log is deleted all at once. A turn adds chunks
//! and rewrites only the small head, so etcd keeps no old copies of a history. What does not fit in
//! one transaction is written as a new log under a draft, and the head is switched to it last.

use prost::Message;

use crate::budget::{Charge, account_of};
use crate::keys::random_name;
use crate::kv::{ABSENT, Op, REPLY_BYTES_MAX, Txn, revision_of};
use crate::record::{FIRST_FORMAT, Record, now_ms};
use crate::stored::{Draft, Head, Log, Turn};
use crate::writer::{Conflicts, Written};
use crate::{Error, Store};

/// The most that one session may be charged. A turn reads all of its session.
pub const SESSION_BYTES_MAX: u64 = 64 << 20;
const CHUNK_BYTES: usize = 64 << 10;
/// The chunks of one transaction. Leaves half a MiB of a request for keys and the other records.
pub const BATCH_BYTES: usize = 1 << 20;
/// Leaves a fifth of a reply for keys.
const CHUNKS_PER_READ: usize = REPLY_BYTES_MAX / 5 * 4 / CHUNK_BYTES;
/// Charged for each key beside its value: roughly the key itself and etcd's record of it.
const KEY_BYTES: u64 = 256;

pub fn encode(turns: Vec<Turn>) -> Vec<u8> {
    Log { turns }.encode_to_vec()
}

/// A long log would hold up the streams that share this thread.
async fn decode(bytes: Vec<u8>) -> Result<Log, prost::DecodeError> {
    if bytes.len() <= CHUNK_BYTES {
        return Log::decode(&bytes[..]);
    }
    let decoded = tokio::task::spawn_blocking(move || Log::decode(&bytes[..]));
    decoded.await.expect("decoding does not panic")
}

/// What chunks with this many bytes are charged.
fn cost(bytes: usize) -> u64 {
    bytes as u64 + bytes.div_ceil(CHUNK_BYTES) as u64 * KEY_BYTES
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
    /// The turns that `head` leads to. `None` if chunks are missing, as after a reset.
    pub(crate) async fn read_log(&self, head: &Head) -> Result<Option<Vec<Turn>>, Error> {
        let (mut bytes, mut next) = (Vec::new(), 0);
        while next < head.chunks {
            let end = head.chunks.min(next + CHUNKS_PER_READ as u32);
            let keys = self.keys.chunk(&head.log, next)..self.keys.chunk(&head.log, end);
            let chunks = self.kv.range(keys, CHUNKS_PER_READ).await?;
            if chunks.len() != (end - next) as usize {
                return Ok(None);
            }
            chunks.iter().for_each(|chunk| bytes.extend_from_slice(&chunk.value));
            next = end;
        }
        let key = self.keys.log(&head.log);
        let turns = decode(bytes).await.map_err(|error| Error::damaged(&key, error))?.turns;
        let is_whole = |turn: &Turn| turn.input.is_some() && turn.answer.is_some();
        if turns.len() != head.turns as usize || !turns.iter().all(is_whole) {
            return Err(Error::damaged(&key, "it does not hold the turns that its head counts"));
        }
        Ok(Some(turns))
    }

    /// Adds `bytes` to `txn`, as the chunks of `log` from `first` on.
    pub(crate) fn put_chunks(&self, txn: Txn, log: &str, first: u32, bytes: &[u8]) -> Txn {
        let chunks = (first..).zip(bytes.chunks(CHUNK_BYTES));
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
        }
        let bytes = |head: Option<&Head>| head.map_or(0, |head| head.bytes);
        let charge = Charge {
            account: account_of(path),
            old: bytes(old).saturating_add(prepaid),
            new: bytes(new),
        };
        Ok(self.write_charged(txn, charge).await?.is_some())
    }

    /// Like [`Store::switch`], to a head whose log is new and consists of `bytes`.
    pub(crate) async fn switch_to_log(
        &self,
        switch: Switch<'_>,
        bytes: &[u8],
    ) -> Result<bool, Error> {
        let head = switch.new.expect("a log has a head");
        if bytes.len() <= BATCH_BYTES {
            let also = self.put_chunks(switch.also, &head.log, 0, bytes);
            return self.switch(Switch { also, ..switch }, 0).await;
        }
        let draft = self.start_draft(account_of(switch.path), head).await?;
        let outcome = self.finish_draft(switch, &draft, bytes).await;
        if outcome != Ok(true) {
            // If this fails too, a sweep will do it.
            self.drop_draft(&head.log, &draft).await.ok();
        }
        outcome
    }

    /// Charges the whole log before any of it is written.
    async fn start_draft(&self, account: u32, head: &Head) -> Result<Record<Draft>, Error> {
        let (version, bytes) = (FIRST_FORMAT, head.bytes);
        let value = Draft { version, bytes, account, started_at_ms: now_ms() };
        let txn = Txn::default().put(self.keys.draft(&head.log), value.encode_to_vec());
        let written = self.write_charged(txn, Charge { account, old: 0, new: bytes }).await?;
        Ok(Record { value, revision: written.ok_or(Error::Contended)? })
    }

    /// Every step compares the draft, so a writer whose draft was swept leaves nothing behind.
    async fn finish_draft(
        &self,
        switch: Switch<'_>,
        draft: &Record<Draft>,
        bytes: &[u8],
    ) -> Result<bool, Error> {
        let log = &switch.new.expect("a log has a head").log;
        let key = self.keys.draft(log);
        for (first, batch) in
            (0..).step_by(BATCH_BYTES / CHUNK_BYTES).zip(bytes.chunks(BATCH_BYTES))
        {
            let txn = Txn::default().when(key.clone(), draft.revision);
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
        let charge = Charge { account: draft.value.account, old: draft.value.bytes, new: 0 };
        self.write_charged(txn, charge).await.map(drop)
    }

    /// Like [`Store::write`], but only a condition of `txn` itself makes it fail, not a rival for
    /// the same account.
    async fn write_charged(&self, txn: Txn, charge: Charge) -> Written {
        let (keys, revisions): (Vec<_>, Vec<_>) = txn.when.iter().cloned().unzip();
        let mut conflicts = Conflicts::default();
        loop {
            if let Some(revision) = self.write(self.charge(txn.clone(), charge).await?).await? {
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
