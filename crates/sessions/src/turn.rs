//! Beginning a turn, and committing it.

use std::sync::Arc;

use prost::Message;
use tokio::time::{Instant, sleep};

use crate::budget::Charge;
use crate::history::History;
use crate::kv::{Op, Txn};
use crate::lock::{Lock, Witness};
use crate::log::{self, BATCH_BYTES, Switch};
use crate::record::Record;
use crate::stored::{Head, Turn};
use crate::writer::{Conflicts, PATIENCE, RETRY_PAUSE};
use crate::{Error, SessionKey, Store};

pub enum Begun {
    /// The session is locked for the new turn.
    New(OpenTurn),
    /// A turn with that id is committed already.
    Committed { earlier: Vec<Turn>, turn: Box<Turn> },
}

/// The right to add one turn to a session. Dropping it leaves the session as it was.
pub struct OpenTurn {
    store: Arc<Store>,
    path: String,
    head: Record<Head>,
    history: History,
    lock: Lock,
}

impl Store {
    /// Locks the session, unless it has a turn called `turn_id`.
    pub async fn begin(
        self: &Arc<Self>,
        key: &SessionKey,
        turn_id: Option<&str>,
    ) -> Result<Begun, Error> {
        self.begin_witnessed(key, turn_id, &Witness::default()).await
    }

    /// Like [`Store::begin`], for a caller who may drop the turn and wants to know when it is over.
    pub async fn begin_witnessed(
        self: &Arc<Self>,
        key: &SessionKey,
        turn_id: Option<&str>,
        witness: &Witness,
    ) -> Result<Begun, Error> {
        let (path, mut conflicts) = (key.to_string(), Conflicts::default());
        loop {
            let (state, history) = self.read(key).await?;
            if let Some(index) = history.iter().position(|turn| Some(&*turn.id) == turn_id) {
                let turn = Box::new(history[index].clone());
                return Ok(Begun::Committed { earlier: history[..index].to_vec(), turn });
            }
            if state.lock.is_some() {
                return Err(Error::Busy);
            }
            if let Some(lock) =
                Lock::take(self, &path, state.head.revision, witness.clone()).await?
            {
                let (store, head) = (self.clone(), state.head);
                return Ok(Begun::New(OpenTurn { store, path, head, history, lock }));
            }
            conflicts.pause().await?;
        }
    }
}

impl OpenTurn {
    /// The turns before this one.
    pub fn history(&self) -> &[Turn] {
        &self.history
    }

    /// Refuses a turn that has no room even without its answer, so that none is computed in vain.
    pub async fn check_room(&self, turn: &Turn) -> Result<(), Error> {
        let old = &self.head.value;
        let new = old.extended(1, turn.encoded_len())?;
        let charge = Charge::of(&self.path, old.bytes, new.bytes);
        self.store.charge(Txn::default(), charge).await.map(drop)
    }

    /// Resolves, with the reason, when the turn can no longer be committed. Do not ask again then.
    pub async fn interrupted(&mut self) -> Error {
        self.lock.lost().await
    }

    /// Gives the turn up. The session is free when this returns, unless the store is away.
    pub async fn abandon(self) {
        self.lock.release().await;
    }

    /// Adds `turn` and unlocks the session, in a transaction that compares the lock and the head.
    pub async fn commit(self, turn: Turn) -> Result<(), Error> {
        let format = turn.format().max(self.head.value.version);
        let (bytes, give_up) = (log::encode(vec![turn]), Instant::now() + PATIENCE);
        let error = loop {
            match self.append(&bytes, format).await {
                Ok(true) => return Ok(()),
                Ok(false) => break self.store.why_lost(&self.path, self.lock.revision).await,
                // The answer has been computed, so it is worth waiting for the store.
                Err(Error::Unavailable(_)) if Instant::now() < give_up => sleep(RETRY_PAUSE).await,
                Err(error) => break error,
            }
        };
        self.abandon().await;
        Err(error)
    }

    async fn append(&self, bytes: &[u8], format: u32) -> Result<bool, Error> {
        let (store, path, old) = (&self.store, &*self.path, &self.head);
        let lock = store.keys.lock(path);
        let also = Txn::default().when(lock.clone(), self.lock.revision).then(Op::Delete(lock));
        if bytes.len() <= BATCH_BYTES {
            let new = Some(&old.value.extended(1, bytes.len())?.in_format(format));
            let also = store.put_chunks(also, &old.value.log, old.value.chunks, &[bytes]);
            return store.switch(Switch { path, old: Some(old), new, also }, 0).await;
        }
        let turns = self.history.len() + 1;
        let bytes = [&log::encode(self.history.to_vec()), bytes].concat();
        let empty = Head { ttl_ms: old.value.ttl_ms, ..Head::empty(path) };
        let new = Some(&empty.extended(turns, bytes.len())?.in_format(format));
        store.switch_to_log(Switch { path, old: Some(old), new, also }, &[&bytes]).await
    }
}
