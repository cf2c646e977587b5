//! The prefix cache's blocks in host memory and on disk, and the threads that copy them.
//! Invariant: the scheduler decides what a tier keeps, and any doubt about a block is a miss.

mod copier;
mod disk;
mod folder;
mod host;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_core::{PageHash, Tier, TierConfig};
use baton_engine::{Engine, PageLayout};

use self::copier::Threads;
use self::disk::Disk;
use self::host::Host;

/// A save ends at about this size. The step loop starts one a step, so the host's must hold what a
/// step prefills. The disk's waits in memory until it is written.
const HOST_SAVE_BYTES: u64 = 4 << 30;
const DISK_SAVE_BYTES: u64 = 256 << 20;

/// The tiers of one process. The default is none.
#[derive(Clone, Debug, Default)]
pub struct TierSettings {
    pub host_bytes: u64,
    pub folder: Option<PathBuf>,
    /// Unset, half of the room that the folder has at the start.
    pub disk_bytes: Option<u64>,
}

impl TierSettings {
    pub fn is_off(&self) -> bool {
        self.host_bytes == 0 && self.folder.is_none()
    }
}

/// One tier's bytes.
trait BlockStore: Send + Sync {
    fn put(&self, name: PageHash, bytes: Vec<u8>) -> io::Result<()>;

    /// Fails unless the block is exactly as it was put, and of `len` bytes.
    fn get(&self, name: PageHash, len: usize) -> io::Result<Arc<Vec<u8>>>;

    fn delete(&self, name: PageHash);
}

/// `engine` with its part of the tiers, as one of the process's `ranks`.
pub fn attach(engine: Engine, settings: &TierSettings, ranks: usize) -> Result<Engine> {
    if settings.is_off() {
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
    let mut tiers: Vec<(_, Arc<dyn BlockStore>)> = Vec::new();
    if settings.host_bytes > 0 {
        let config = config(Tier::Host, settings.host_bytes, HOST_SAVE_BYTES, Vec::new());
        tiers.push((config, Arc::new(Host::default())));
    }
    if let Some(folder) = &settings.folder {
        let owner = owner(&info.numerics_class, pool.layout());
        let (disk, found) = Disk::open(folder, &owner, page_bytes)
            .with_context(|| format!("cannot use --kv-offloading-dir {}", folder.display()))?;
        let bytes = settings.disk_bytes.unwrap_or(found.room_bytes / 2);
        tiers.push((config(Tier::Disk, bytes, DISK_SAVE_BYTES, found.blocks), Arc::new(disk)));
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
    let stores = tiers.iter().map(|(config, store)| (config.tier, store.clone()));
    let threads = Threads::start(pool, stores)?;
    Ok(engine.with_tiers(tiers.into_iter().map(|(config, _)| config).collect(), Box::new(threads)))
}

/// Says whose blocks a folder has. Another release may lay a page out differently.
fn owner(numerics_class: &str, PageLayout { planes, plane_bytes }: PageLayout) -> String {
    format!("baton {}\n{numerics_class}\n{planes} x {plane_bytes}\n", env!("CARGO_PKG_VERSION"))
}
