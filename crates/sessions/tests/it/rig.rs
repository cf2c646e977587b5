//! Stores to test, and turns to put in them.

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_cluster::etcd::{Etcd, EtcdConfig};
use baton_sessions::kv::{Entry, EtcdKv, FileKv, Kv, Lease, Memory, Op, Revision, Txn, below};
use baton_sessions::stored::turn::Input;
use baton_sessions::stored::{Answer, TokenInput, Turn};
use baton_sessions::{Begun, Error, OpenTurn, SessionKey, Settings, Store};
use tokio::sync::oneshot;

pub const PREFIX: &str = "/sessions/";
pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub kv: Arc<dyn Kv>,
}

impl Rig {
    pub fn in_memory() -> Self {
        Self { kv: Arc::new(Memory::default()) }
    }

    pub fn in_file(path: &Path) -> Self {
        Self { kv: Arc::new(FileKv::new(path.to_owned())) }
    }

    pub fn on(url: &str) -> Self {
        Self { kv: Arc::new(EtcdKv::new(etcd_at(url))) }
    }

    /// One more gateway's view.
    pub fn store(&self) -> Arc<Store> {
        self.store_with(Settings::default())
    }

    pub fn store_with(&self, settings: Settings) -> Arc<Store> {
        Store::new(self.kv.clone(), PREFIX, settings)
    }

    /// A view whose transactions can be held up.
    pub fn gated_store(&self) -> (Arc<Store>, Arc<Gate>) {
        let (trap, chunks_read, gets, txns) = Default::default();
        let gate = Arc::new(Gate { kv: self.kv.clone(), trap, chunks_read, gets, txns });
        (Store::new(gate.clone(), PREFIX, Settings::default()), gate)
    }

    /// The entries below `PREFIX/part/`.
    pub async fn entries(&self, part: &str) -> Vec<Entry> {
        self.kv.range(below(&format!("{PREFIX}{part}/")), 10_000).await.unwrap()
    }

    pub async fn apply(&self, op: Op) {
        self.kv.txn(&Txn::default().then(op)).await.unwrap().unwrap();
    }

    pub async fn put(&self, key: &str, value: Vec<u8>) {
        self.apply(Op::Put { key: format!("{PREFIX}{key}"), value, lease: None }).await;
    }

    pub async fn assert_empty(&self) {
        for part in ["heads", "logs", "drafts", "usage", "children"] {
            assert_eq!(self.entries(part).await.len(), 0, "{part}");
        }
        assert_eq!(self.store().used_bytes().await, Ok(0));
    }
}

pub fn etcd_at(url: &str) -> Etcd {
    Etcd::new(EtcdConfig::new([url], "test")).unwrap()
}

pub fn key(id: &str) -> SessionKey {
    SessionKey::new("tenant", id)
}

/// A turn with an answer of `bytes` bytes.
pub fn turn(id: &str, bytes: usize) -> Turn {
    let text = "abcdefg".repeat(bytes / 7 + 1)[..bytes].to_owned();
    let input = Some(Input::Tokens(TokenInput { ids: vec![1, 2], ..Default::default() }));
    let answer = Some(Answer { text, ..Default::default() });
    Turn { id: id.into(), model: "model".into(), input, answer }
}

pub async fn begin(store: &Arc<Store>, id: &str) -> Result<OpenTurn, Error> {
    match store.begin(&key(id), None).await? {
        Begun::New(open) => Ok(open),
        Begun::Committed { .. } => panic!("a turn without an id was replayed"),
    }
}

pub async fn add(store: &Arc<Store>, id: &str, turn: Turn) -> Result<(), Error> {
    begin(store, id).await?.commit(turn).await
}

/// Opens a session and gives it a small turn of each name.
pub async fn open_with(store: &Arc<Store>, id: &str, turns: &[&str]) {
    store.open(&key(id)).await.unwrap();
    for name in turns {
        add(store, id, turn(name, 10)).await.unwrap();
    }
}

pub async fn turn_ids(store: &Store, id: &str) -> Vec<String> {
    store.get(&key(id)).await.unwrap().turns.into_iter().map(|turn| turn.id).collect()
}

/// Passes every call on, but for one that it has been told to catch.
pub struct Gate {
    kv: Arc<dyn Kv>,
    trap: Mutex<Option<Trap>>,
    chunks_read: AtomicUsize,
    gets: AtomicUsize,
    txns: AtomicUsize,
}

struct Trap {
    at: Point,
    caught: oneshot::Sender<oneshot::Sender<()>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Point {
    /// Before chunks are read.
    Read,
    /// Before a transaction that puts a head is sent.
    Switch,
    /// In place of such a transaction, which is lost.
    LostRequest,
    /// After such a transaction, whose reply is lost.
    LostReply,
    /// Before a transaction that deletes a head is sent.
    Removal,
}

impl Gate {
    /// Resolves when a call has reached `at`. That call goes on when the result is dropped.
    pub fn catch(&self, at: Point) -> impl Future<Output = oneshot::Sender<()>> + use<> {
        let (caught, hold) = oneshot::channel();
        *self.trap.lock().unwrap() = Some(Trap { at, caught });
        async { hold.await.unwrap() }
    }

    /// Since this was last asked.
    pub fn chunks_read(&self) -> usize {
        self.chunks_read.swap(0, Ordering::Relaxed)
    }

    /// The reads of named keys that were sent since this was last asked.
    pub fn gets(&self) -> usize {
        self.gets.swap(0, Ordering::Relaxed)
    }

    /// The transactions that were sent since this was last asked.
    pub fn txns(&self) -> usize {
        self.txns.swap(0, Ordering::Relaxed)
    }

    async fn is_caught(&self, at: Point) -> bool {
        let Some(trap) = self.trap.lock().unwrap().take_if(|trap| trap.at == at) else {
            return false;
        };
        let (hold, released) = oneshot::channel();
        trap.caught.send(hold).unwrap();
        released.await.ok();
        true
    }
}

#[async_trait::async_trait]
impl Kv for Gate {
    async fn txn(&self, txn: &Txn) -> Result<Option<Revision>, Error> {
        self.txns.fetch_add(1, Ordering::Relaxed);
        if txn.then.iter().any(|op| matches!(op, Op::Delete(key) if key.contains("/heads/"))) {
            self.is_caught(Point::Removal).await;
        }
        if !txn.then.iter().any(|op| matches!(op, Op::Put { key, .. } if key.contains("/heads/"))) {
            return self.kv.txn(txn).await;
        }
        let lost = Err(Error::Unavailable("lost".into()));
        self.is_caught(Point::Switch).await;
        if self.is_caught(Point::LostRequest).await {
            return lost;
        }
        let outcome = self.kv.txn(txn).await;
        if self.is_caught(Point::LostReply).await { lost } else { outcome }
    }

    async fn range(&self, keys: Range<String>, limit: usize) -> Result<Vec<Entry>, Error> {
        self.is_caught(Point::Read).await;
        let entries = self.kv.range(keys, limit).await?;
        self.chunks_read.fetch_add(entries.len(), Ordering::Relaxed);
        Ok(entries)
    }

    async fn get(&self, keys: &[String]) -> Result<Vec<Option<Entry>>, Error> {
        self.gets.fetch_add(1, Ordering::Relaxed);
        self.kv.get(keys).await
    }

    async fn changed(&self, key: &str, revision: Revision) -> Result<(), Error> {
        self.kv.changed(key, revision).await
    }

    async fn grant(&self, lifetime: Duration) -> Result<Lease, Error> {
        self.kv.grant(lifetime).await
    }

    async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        self.kv.renew(lease).await
    }

    async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        self.kv.revoke(lease).await
    }
}
