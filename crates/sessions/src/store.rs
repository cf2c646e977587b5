//! Opening, reading, forking, resetting and closing sessions.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::budget::AccountQueues;
use crate::history::{History, HistoryCache};
use crate::keys::Keys;
use crate::kv::{ABSENT, Kv, Memory, Revision, Txn};
use crate::loaded::{LOADED_BYTES_MAX, LoadBudget};
use crate::log::{self, Switch};
use crate::record::{Record, age};
use crate::stored::{Head, Turn};
use crate::writer::{Conflicts, ReceiptLease};
use crate::{Error, SessionKey};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The bytes that all sessions together may be charged.
    pub budget: u64,
    /// Whether there may be several tenants, so that none gets the whole budget.
    pub is_shared: bool,
    /// How long a session is kept after it was opened, reset or last given a turn.
    pub ttl: Duration,
}

impl Default for Settings {
    /// The budget is a quarter of etcd's default quota; the rest is for members and old revisions.
    fn default() -> Self {
        Self { budget: 512 << 20, is_shared: false, ttl: Duration::from_secs(24 * 60 * 60) }
    }
}

/// A session at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    pub turns: Vec<Turn>,
    /// Whether a turn is running.
    pub busy: bool,
    /// What it counts against the budget.
    pub bytes: u64,
}

/// Any number of these, in any processes, may share a [`Kv`]. A call that is dropped half-way
/// leaves nothing that a sweep does not remove.
pub struct Store {
    pub(crate) kv: Arc<dyn Kv>,
    pub(crate) keys: Keys,
    pub(crate) settings: Settings,
    pub(crate) receipts: ReceiptLease,
    pub(crate) account_queues: AccountQueues,
    pub(crate) histories: HistoryCache,
    pub(crate) load_budget: LoadBudget,
}

/// A session's head and lock, read together.
pub struct State {
    pub head: Record<Head>,
    pub lock: Option<Revision>,
}

impl Store {
    /// Keeps sessions under the keys that begin with `prefix`.
    pub fn new(kv: Arc<dyn Kv>, prefix: &str, settings: Settings) -> Arc<Self> {
        let keys = Keys(prefix.to_owned());
        let (receipts, account_queues, histories) = Default::default();
        let load_budget = LoadBudget::new(LOADED_BYTES_MAX);
        Arc::new(Self { kv, keys, settings, receipts, account_queues, histories, load_budget })
    }

    /// Keeps sessions for as long as the process lives.
    pub fn in_memory(settings: Settings) -> Arc<Self> {
        Self::new(Arc::new(Memory::default()), "", settings)
    }

    pub fn budget(&self) -> u64 {
        self.settings.budget
    }

    /// Makes the session unless it exists, and returns how many turns it has.
    pub async fn open(&self, key: &SessionKey) -> Result<u32, Error> {
        let (path, mut conflicts) = (&key.to_string(), Conflicts::default());
        loop {
            if let Some(state) = self.state(path, SystemTime::now()).await? {
                return Ok(state.head.value.turns);
            }
            let new = Some(&Head::empty(path));
            if self.switch(Switch { path, old: None, new, also: Txn::default() }, 0).await? {
                return Ok(0);
            }
            conflicts.pause().await?;
        }
    }

    pub async fn get(&self, key: &SessionKey) -> Result<Session, Error> {
        let (state, turns) = self.read(key).await?;
        Ok(Session {
            turns: turns.to_vec(),
            busy: state.lock.is_some(),
            bytes: state.head.value.bytes,
        })
    }

    /// Makes `copy` from the first `turns` turns of `source`, or from all, and returns how many.
    pub async fn fork(
        &self,
        source: &SessionKey,
        turns: Option<u32>,
        copy: &SessionKey,
    ) -> Result<u32, Error> {
        let mut kept = self.get(source).await?.turns;
        let asked = turns.unwrap_or(kept.len() as u32);
        if asked as usize > kept.len() {
            return Err(Error::TooFewTurns { asked, turns: kept.len() as u32 });
        }
        kept.truncate(asked as usize);
        let format = kept.iter().map(Turn::format).max().unwrap_or_default();
        let (path, bytes) = (&copy.to_string(), log::encode(kept));
        let head = Head::empty(path).extended(asked as usize, bytes.len())?.in_format(format);
        let switch = Switch { path, old: None, new: Some(&head), also: Txn::default() };
        let is_free = self.state(path, SystemTime::now()).await?.is_none();
        if is_free && self.switch_to_log(switch, &[&bytes]).await? {
            return Ok(asked);
        }
        Err(Error::Exists(copy.id.clone()))
    }

    /// Empties the session, and returns once its running turn has ended.
    pub async fn reset(&self, key: &SessionKey) -> Result<(), Error> {
        let path = &key.to_string();
        let existed = self.interrupt(path, Some(&Head::empty(path))).await?;
        existed.then_some(()).ok_or_else(|| Error::NotFound(key.id.clone()))
    }

    /// Like [`Store::reset`], but makes the session if need be, and gives it a `ttl` of its own.
    pub async fn restart(&self, key: &SessionKey, ttl: Duration) -> Result<(), Error> {
        let (path, mut conflicts) = (&key.to_string(), Conflicts::default());
        let ttl_ms = ttl.as_millis().try_into().unwrap_or(u64::MAX).max(1);
        loop {
            let new = Some(&Head { ttl_ms, ..Head::empty(path) });
            let create = Switch { path, old: None, new, also: Txn::default() };
            if self.interrupt(path, new).await? || self.switch(create, 0).await? {
                return Ok(());
            }
            conflicts.pause().await?;
        }
    }

    /// Deletes the session if it exists, and returns once its running turn has ended.
    pub async fn close(&self, key: &SessionKey) -> Result<(), Error> {
        self.interrupt(&key.to_string(), None).await.map(drop)
    }

    /// Replaces the head, whatever it is, which a running turn takes as its signal to stop. False
    /// if there is none.
    pub(crate) async fn interrupt(&self, path: &str, new: Option<&Head>) -> Result<bool, Error> {
        let mut conflicts = Conflicts::default();
        while let Some(State { head, lock }) = self.state(path, SystemTime::now()).await? {
            let also = Txn::default().when(self.keys.lock(path), lock.unwrap_or(ABSENT));
            if self.switch(Switch { path, old: Some(&head), new, also }, 0).await? {
                if let Some(lock) = lock {
                    self.evict_holder(path, lock).await;
                }
                return Ok(true);
            }
            conflicts.pause().await?;
        }
        Ok(false)
    }

    /// `None` if the session does not exist. One that has expired by `now` is deleted first, so
    /// whether a sweep has come by makes no difference.
    pub(crate) async fn state(&self, path: &str, now: SystemTime) -> Result<Option<State>, Error> {
        let (keys, mut conflicts) =
            ([self.keys.head(path), self.keys.lock(path)], Conflicts::default());
        loop {
            let entries = self.kv.get(&keys).await?;
            let Some(head) = entries[0].as_ref().map(Record::decode).transpose()? else {
                return Ok(None);
            };
            let lock = entries[1].as_ref().map(|lock| lock.revision);
            if lock.is_some() || !self.has_expired(&head.value, now) {
                return Ok(Some(State { head, lock }));
            }
            let also = Txn::default().when(keys[1].clone(), ABSENT);
            if self.switch(Switch { path, old: Some(&head), new: None, also }, 0).await? {
                return Ok(None);
            }
            conflicts.pause().await?;
        }
    }

    pub(crate) fn has_expired(&self, head: &Head, now: SystemTime) -> bool {
        let idle = age(head.used_at_ms, now);
        idle >= self.settings.ttl || (head.ttl_ms > 0 && idle >= Duration::from_millis(head.ttl_ms))
    }

    /// A head and exactly the turns that it leads to.
    pub(crate) async fn read(&self, key: &SessionKey) -> Result<(State, History), Error> {
        let (path, mut conflicts) = (&key.to_string(), Conflicts::default());
        let mut incomplete = None;
        loop {
            let state = self.state(path, SystemTime::now()).await?;
            let state = state.ok_or_else(|| Error::NotFound(key.id.clone()))?;
            if incomplete.replace(state.head.revision) == Some(state.head.revision) {
                let log = self.keys.log(&state.head.value.log);
                return Err(Error::damaged(&log, "a chunk is missing; reset or close the session"));
            }
            if let Some(turns) = self.read_log(&state.head.value).await? {
                return Ok((state, turns));
            }
            conflicts.pause().await?;
        }
    }
}
