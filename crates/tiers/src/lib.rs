//! The prefix cache's blocks in host memory and on disk, and the threads that copy them.
//! Invariant: the scheduler decides what a tier keeps, and any doubt about a block is a miss.

mod copier;
mod disk;
mod folder;
mod host;
mod loads;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use anyhow::{Context, Result};
use baton_core::{BlockPages, PageHash, Tier, TierConfig};
use baton_engine::{Engine, PageLayout, PageStore};

use self::copier::{Threads, TierThreads};
use self::disk::{Disk, DiskTier};
pub use self::host::HostBudget;
use self::host::{Growth, Host};

/// A save ends at about this size. The step loop starts one a step, so the host's must hold what a
/// step prefills. The disk's waits in memory until it is written.
const HOST_SAVE_BYTES: u64 = 4 << 30;
const DISK_SAVE_BYTES: u64 = 256 << 20;
/// Raise it when a page's values change places, which neither its size nor the numerics class shows.
const PAGE_FORMAT: u32 = 2;

/// What an operator has said of the tiers of one process.
#[derive(Clone, Debug, Default)]
pub struct TierSettings {
    /// Unset, it follows from the device and the memory. [`HostBudget`] has the outcome.
    pub host_bytes: Option<u64>,
    pub folder: Option<PathBuf>,
    /// Unset, half of the room that the folder has at the start.
    pub disk_bytes: Option<u64>,
}

/// Writes blocks that have been found into their pages of the pool.
type Import<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;

/// One tier's bytes, and their way to and from the pool.
trait BlockStore: Send + Sync {
    fn load_threads(&self) -> usize;

    /// Blocks are loaded together until they have this many pages.
    fn piece_pages(&self) -> usize;

    /// Does a [`CopyJob::Save`](baton_core::CopyJob::Save), and calls `exported` once it reads the
    /// pool no more. Returns how many of `blocks` are stored, and why the next is not.
    fn save(
        &self,
        evicted: Vec<PageHash>,
        blocks: &[BlockPages],
        exported: &dyn Fn(),
    ) -> (usize, Result<()>);

    /// The part of a load that may hang. It leaves the pool alone.
    fn find<'a>(&'a self, blocks: &'a [BlockPages]) -> Result<Import<'a>>;
}

/// `engine` with its part of the tiers, as one of the process's `ranks`.
pub fn attach(
    engine: Engine,
    settings: &TierSettings,
    budget: HostBudget,
    ranks: usize,
) -> Result<Engine> {
    if budget.bytes == 0 && settings.folder.is_none() {
        return Ok(engine);
    }
    let info = engine.info();
    let pool = engine.page_store().context("this device cannot offload its KV cache")?;
    let page_bytes = pool.layout().page_bytes() as u64;
    let config = |tier, bytes: u64, save_bytes: u64, blocks| TierConfig {
        tier,
        capacity: bytes / ranks as u64 / page_bytes,
        batch_pages: save_bytes / page_bytes,
        blocks,
    };
    let (mut tiers, mut growth, (sender, events)) = (Vec::new(), None, mpsc::channel());
    if budget.bytes > 0 {
        let config = config(Tier::Host, budget.bytes, HOST_SAVE_BYTES, Vec::new());
        let host = Arc::new(Host::new(pool.clone()));
        let ahead = config.batch_pages.min(info.executor.kv_pages.into()) as usize;
        let limit = config.capacity as usize;
        growth = Some(Growth::new(host.clone(), budget, sender.clone(), limit, ahead).start()?);
        tiers.push((config, TierThreads::start(Tier::Host, host, sender.clone())?));
    }
    if let Some(folder) = &settings.folder {
        let owner = owner(&info.numerics_class(), pool.layout());
        let (disk, found) = Disk::open(folder, &owner, page_bytes)
            .with_context(|| format!("cannot use --kv-offloading-dir {}", folder.display()))?;
        let bytes = settings.disk_bytes.unwrap_or(found.room_bytes / 2);
        let threads = TierThreads::start(Tier::Disk, Arc::new(DiskTier::new(disk, pool)?), sender)?;
        tiers.push((config(Tier::Disk, bytes, DISK_SAVE_BYTES, found.blocks), threads));
    }
    for (TierConfig { tier, capacity, blocks, .. }, _) in &tiers {
        let tokens = info.groups.tokens_in(u32::try_from(*capacity).unwrap_or(u32::MAX));
        tracing::info!(
            tier = tier.name(),
            tokens,
            blocks = blocks.len(),
            "offloading the KV cache"
        );
    }
    let (configs, threads) = tiers.into_iter().unzip();
    Ok(engine.with_tiers(configs, Box::new(Threads::new(threads, events, growth))))
}

/// Says whose blocks a folder has. Another release may lay a page out differently, and so may a build
/// with another [`PAGE_FORMAT`].
fn owner(numerics_class: &str, PageLayout { planes, plane_bytes }: PageLayout) -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!("baton {version}\n{numerics_class}\n{planes} x {plane_bytes}, format {PAGE_FORMAT}\n")
}

/// At least one.
fn pages_in(bytes: usize, pool: &dyn PageStore) -> usize {
    (bytes / pool.layout().page_bytes()).max(1)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
