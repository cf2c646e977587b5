//! The LoRA adapters that a worker holds in host memory.
//!
//! Requests name an adapter by its digest. One that has lost its name is *retired*: it stays for a
//! while, so that an answer which began with it can be sent here again, or fail over to here.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use baton_core::{Adapter, AdapterDigest, Request};
use baton_proto::v1;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tonic::Status;

/// Of one worker.
pub const ADAPTERS_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 256;
/// One more makes the oldest go early.
const RETIRED_MAX: usize = 4;
const RETIRED_TIME: Duration = Duration::from_secs(300);

pub trait AdapterReader: Debug + Send + Sync {
    /// `source` is a folder or a name on the hub. It blocks.
    fn read(&self, source: &str) -> Result<Adapter, String>;
}

/// For a worker that takes adapters.
#[derive(Clone, Debug)]
pub struct AdapterSettings {
    pub reader: Arc<dyn AdapterReader>,
    /// Those that it starts with, by name.
    pub initial: BTreeMap<String, Adapter>,
}

/// `taken` has the names of the model.
pub fn check_adapter_name<'a>(
    name: &str,
    mut taken: impl Iterator<Item = &'a str>,
) -> Result<(), String> {
    if !(1..=NAME_BYTES_MAX).contains(&name.len()) || name.chars().any(char::is_control) {
        return Err(format!(
            "an adapter's name must have 1 to {NAME_BYTES_MAX} bytes and no control character"
        ));
    }
    match taken.any(|it| it == name) {
        true => Err(format!("{name:?} is a name of the model; give the adapter another")),
        false => Ok(()),
    }
}

pub(crate) struct Adapters {
    reader: Option<Arc<dyn AdapterReader>>,
    pub loaded: watch::Sender<Loaded>,
    /// Loads take turns, so that only one adapter is on its way into memory.
    turn: Arc<Mutex<()>>,
}

#[derive(Default)]
pub(crate) struct Loaded {
    /// Goes up with each change.
    revision: u64,
    pub named: BTreeMap<String, Arc<Held>>,
    /// Oldest first, each with the revision that retired it.
    retired: VecDeque<(u64, String, Arc<Held>)>,
}

/// Names with the same digest share one.
pub(crate) struct Held {
    adapter: Adapter,
    /// The requests that wait, and those that have started.
    users: [AtomicU32; 2],
}

/// Counts a request among its adapter's users.
pub(crate) struct AdapterUse {
    held: Arc<Held>,
    has_started: bool,
}

impl Adapters {
    pub fn new(settings: Option<AdapterSettings>) -> Self {
        let (reader, initial) = settings.map(|it| (it.reader, it.initial)).unzip();
        let mut loaded = Loaded::default();
        initial.into_iter().flatten().for_each(|(name, adapter)| loaded.insert(name, adapter));
        Self { reader, loaded: watch::Sender::new(loaded), turn: Arc::default() }
    }

    /// Gives `request` the weights of its adapter, if it names one.
    pub fn attach(&self, request: &mut Request) -> Result<Option<AdapterUse>, Status> {
        let Some(adapter) = &mut request.adapter else { return Ok(None) };
        let held = self.loaded.borrow().find(adapter.digest).cloned();
        let held = held.ok_or_else(|| Status::unavailable("the adapter has been unloaded"))?;
        *adapter = held.adapter.clone();
        held.users[0].fetch_add(1, Ordering::Relaxed);
        Ok(Some(AdapterUse { held, has_started: false }))
    }

    /// Returns the revision that has the adapter. The name must have been checked.
    pub async fn load(self: &Arc<Self>, call: v1::LoadAdapterRequest) -> Result<u64, Status> {
        let v1::LoadAdapterRequest { name, source, replace } = call;
        let (reader, turn) = (self.reader()?, self.turn.clone().lock_owned().await);
        let read = spawn_blocking(move || (reader.read(&source), turn)).await;
        let (adapter, _turn) = read.map_err(|error| Status::internal(error.to_string()))?;
        let adapter = adapter.map_err(Status::invalid_argument)?;
        let digest = adapter.digest;
        let revision = self.change(|loaded| {
            match loaded.named.get(&name).map(|held| held.adapter.digest) {
                Some(known) if known == digest => return Ok(()),
                Some(_) if replace => loaded.retire(&name),
                Some(_) => {
                    return Err(Status::invalid_argument(format!(
                        "the adapter {name:?} has already been loaded with other weights; unload \
                         it first, or set load_inplace"
                    )));
                }
                None if loaded.named.len() >= ADAPTERS_MAX => {
                    let message = format!("it has {ADAPTERS_MAX} adapters already; unload one");
                    return Err(Status::failed_precondition(message));
                }
                None => {}
            }
            loaded.insert(name.clone(), adapter);
            Ok(())
        })?;
        tracing::info!(name, %digest, "an admin has loaded an adapter");
        Ok(revision)
    }

    /// Returns the first revision without the adapter, whether or not there was one.
    pub fn unload(self: &Arc<Self>, name: &str) -> Result<u64, Status> {
        self.change(|loaded| {
            if loaded.named.contains_key(name) {
                tracing::info!(name, "an admin has unloaded an adapter");
                loaded.retire(name);
            }
            Ok(())
        })
    }

    fn reader(&self) -> Result<Arc<dyn AdapterReader>, Status> {
        self.reader.clone().ok_or_else(|| {
            Status::failed_precondition("it takes no adapters; start it with --enable-lora")
        })
    }

    fn change(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Loaded) -> Result<(), Status>,
    ) -> Result<u64, Status> {
        let (mut outcome, mut has_retired) = (Ok(0), false);
        self.loaded.send_modify(|loaded| {
            loaded.revision += 1;
            outcome = change(loaded).map(|()| loaded.revision);
            has_retired = loaded.retired.back().is_some_and(|it| it.0 == loaded.revision);
        });
        if let (true, &Ok(revision)) = (has_retired, &outcome) {
            let adapters = Arc::downgrade(self);
            tokio::spawn(async move {
                sleep(RETIRED_TIME).await;
                let Some(adapters) = adapters.upgrade() else { return };
                adapters.loaded.send_modify(|loaded| {
                    loaded.revision += 1;
                    loaded.retired.retain(|it| it.0 != revision);
                });
            });
        }
        outcome
    }
}

impl Loaded {
    fn all(&self) -> impl Iterator<Item = (&String, &Arc<Held>, bool)> {
        let named = self.named.iter().map(|(name, held)| (name, held, false));
        named.chain(self.retired.iter().map(|(_, name, held)| (name, held, true)))
    }

    fn find(&self, digest: AdapterDigest) -> Option<&Arc<Held>> {
        self.all().map(|(_, held, _)| held).find(|held| held.adapter.digest == digest)
    }

    fn insert(&mut self, name: String, adapter: Adapter) {
        let held = self.find(adapter.digest).cloned();
        let held = held.unwrap_or_else(|| Arc::new(Held { adapter, users: Default::default() }));
        self.retired.retain(|(_, was, other)| *was != name || !Arc::ptr_eq(other, &held));
        self.named.insert(name, held);
    }

    fn retire(&mut self, name: &str) {
        let Some((name, held)) = self.named.remove_entry(name) else { return };
        if self.retired.len() == RETIRED_MAX {
            self.retired.pop_front();
        }
        self.retired.push_back((self.revision, name, held));
    }

    pub fn to_wire(&self) -> v1::LinkAdapters {
        let entry = |(name, held, is_retired): (&String, &Arc<Held>, bool)| v1::LinkAdapter {
            name: name.clone(),
            digest: held.adapter.digest.0.to_vec(),
            is_retired,
        };
        v1::LinkAdapters { revision: self.revision, adapters: self.all().map(entry).collect() }
    }
}

impl Held {
    /// Whether any of its requests has started, or if not `started`, whether any waits.
    pub fn has_users(&self, started: bool) -> bool {
        self.users[usize::from(started)].load(Ordering::Relaxed) > 0
    }
}

impl AdapterUse {
    pub fn start(&mut self) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.held.users[1].fetch_add(1, Ordering::Relaxed);
            self.held.users[0].fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl Drop for AdapterUse {
    fn drop(&mut self) {
        self.held.users[usize::from(self.has_started)].fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A source is a number, which stands for its weights.
    #[derive(Debug)]
    struct Numbers;

    impl AdapterReader for Numbers {
        fn read(&self, source: &str) -> Result<Adapter, String> {
            Ok(Adapter::named(AdapterDigest([source.parse().unwrap(); 32])))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_latest_replaced_adapters_stay_and_only_for_a_while() {
        let settings = AdapterSettings { reader: Arc::new(Numbers), initial: BTreeMap::new() };
        let adapters = Arc::new(Adapters::new(Some(settings)));
        let usable = || {
            Vec::from_iter((0..8).filter(|&number| {
                let adapter = Some(Adapter::named(AdapterDigest([number; 32])));
                adapters.attach(&mut Request { adapter, ..Request::new(vec![1]) }).is_ok()
            }))
        };
        for number in 0..7 {
            let (name, source) = ("a".into(), number.to_string());
            adapters.load(v1::LoadAdapterRequest { name, source, replace: true }).await.unwrap();
        }
        assert_eq!(usable(), [2, 3, 4, 5, 6]);
        sleep(RETIRED_TIME * 2).await;
        assert_eq!(usable(), [6]);
    }
}
