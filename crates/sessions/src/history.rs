//! Reading a session's turns, of which a store remembers the most recently used.
//!
//! A chunk that a head covers never changes, so a log that was read before is read only from where
//! that read ended, whichever gateway has added to it since.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;
use prost::Message;

use crate::kv::{Entry, REPLY_BYTES_MAX, Revision};
use crate::log::CHUNK_BYTES;
use crate::stored::{Head, Log, Turn};
use crate::{Error, SESSION_BYTES_MAX, Store};

/// Leaves a fifth of a reply for keys.
const CHUNKS_PER_READ: u32 = (REPLY_BYTES_MAX / 5 * 4 / CHUNK_BYTES) as u32;
/// What the remembered sessions may be charged together. The largest one fits.
const CACHE_BYTES_MAX: u64 = SESSION_BYTES_MAX;

pub type History = Arc<Vec<Turn>>;

/// The start of a log.
struct Prefix {
    turns: History,
    chunks: u32,
    /// The last chunk is read again and compared, since a store that was restored from a backup may
    /// have continued the log in another way.
    last: ChunkStamp,
    /// What its session was charged.
    bytes: u64,
}

type ChunkStamp = (Revision, blake3::Hash);

fn stamp(chunk: &Entry) -> ChunkStamp {
    (chunk.revision, blake3::hash(&chunk.value))
}

pub struct HistoryCache(Mutex<Prefixes>);

struct Prefixes {
    by_log: LruCache<String, Prefix>,
    bytes: u64,
}

impl Default for HistoryCache {
    fn default() -> Self {
        Self(Mutex::new(Prefixes { by_log: LruCache::unbounded(), bytes: 0 }))
    }
}

impl HistoryCache {
    pub fn forget(&self, log: &str) {
        self.take(log);
    }

    /// Takes it out, so that its turns can be added to without being copied.
    fn take(&self, log: &str) -> Option<Prefix> {
        let mut all = self.prefixes();
        all.by_log.pop(log).inspect(|prefix| all.bytes -= prefix.bytes)
    }

    fn put(&self, log: &str, prefix: Prefix) {
        let mut all = self.prefixes();
        all.bytes += prefix.bytes;
        all.bytes -= all.by_log.put(log.to_owned(), prefix).map_or(0, |replaced| replaced.bytes);
        while all.bytes > CACHE_BYTES_MAX {
            all.bytes -= all.by_log.pop_lru().expect("the bytes are those of prefixes").1.bytes;
        }
    }

    fn prefixes(&self) -> MutexGuard<'_, Prefixes> {
        self.0.lock().expect("no holder panics")
    }
}

impl Store {
    /// The turns that `head` leads to. `None` if chunks are missing, as after a reset.
    pub(crate) async fn read_log(&self, head: &Head) -> Result<Option<History>, Error> {
        if let Some(known) = self.histories.take(&head.log).filter(|it| it.chunks <= head.chunks)
            && let Some(chunks) = self.read_chunks(&head.log, known.chunks - 1..head.chunks).await?
            && stamp(&chunks[0]) == known.last
        {
            return self.extend_history(head, known.turns, chunks, 1).await.map(Some);
        }
        let Some(chunks) = self.read_chunks(&head.log, 0..head.chunks).await? else {
            return Ok(None);
        };
        self.extend_history(head, History::default(), chunks, 0).await.map(Some)
    }

    async fn read_chunks(&self, log: &str, all: Range<u32>) -> Result<Option<Vec<Entry>>, Error> {
        let mut chunks = Vec::new();
        for first in all.clone().step_by(CHUNKS_PER_READ as usize) {
            let end = all.end.min(first.saturating_add(CHUNKS_PER_READ));
            let keys = self.keys.chunk(log, first)..self.keys.chunk(log, end);
            chunks.extend(self.kv.range(keys, CHUNKS_PER_READ as usize).await?);
            if chunks.len() != (end - all.start) as usize {
                return Ok(None);
            }
        }
        Ok(Some(chunks))
    }

    /// Adds the turns in `chunks`, of which `turns` has the first `overlap` already, and remembers
    /// the whole.
    async fn extend_history(
        &self,
        head: &Head,
        mut turns: History,
        chunks: Vec<Entry>,
        overlap: usize,
    ) -> Result<History, Error> {
        let (key, last) = (self.keys.log(&head.log), chunks.last().map(stamp));
        let bytes = Vec::from_iter(chunks.into_iter().skip(overlap).map(|it| it.value)).concat();
        let added = decode(bytes).await.map_err(|error| Error::damaged(&key, error))?.turns;
        let is_whole = |turn: &Turn| turn.input.is_some() && turn.answer.is_some();
        if turns.len() + added.len() != head.turns as usize || !added.iter().all(is_whole) {
            return Err(Error::damaged(&key, "it does not hold the turns that its head counts"));
        }
        if !added.is_empty() {
            Arc::make_mut(&mut turns).extend(added);
        }
        if let Some(last) = last.filter(|_| head.bytes <= CACHE_BYTES_MAX) {
            let (turns, chunks, bytes) = (turns.clone(), head.chunks, head.bytes);
            self.histories.put(&head.log, Prefix { turns, chunks, last, bytes });
        }
        Ok(turns)
    }
}

/// A long log would hold up the streams that share this thread.
async fn decode(bytes: Vec<u8>) -> Result<Log, prost::DecodeError> {
    if bytes.len() <= CHUNK_BYTES {
        return Log::decode(&bytes[..]);
    }
    let decoded = tokio::task::spawn_blocking(move || Log::decode(&bytes[..]));
    decoded.await.expect("decoding does not panic")
}
