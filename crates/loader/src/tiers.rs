//! Fits the cache's tiers to the process.

use anyhow::{Result, ensure};
use baton_cpu::SystemMemory;
use baton_tiers::HostBudget;

use crate::EngineSettings;

/// Even a host tier of a given size leaves this much memory available.
const GIVEN_MARGIN: u64 = 512 << 20;

/// What the host tier may have of `memory`. It is an error if the flags ask for what cannot be.
pub(crate) fn host_budget(settings: &EngineSettings, memory: SystemMemory) -> Result<HostBudget> {
    let (bytes, margin) = (settings.tiers.host_bytes, GIVEN_MARGIN);
    ensure!(
        settings.prefix_caching || (bytes == 0 && settings.tiers.folder.is_none()),
        "--kv-offloading-size and --kv-offloading-dir extend the prefix cache; drop them, or \
         --no-enable-prefix-caching"
    );
    let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    ensure!(
        bytes <= memory.available,
        "--kv-offloading-size is {:.1} GiB, but this process can have only {:.1} GiB more; lower \
         it, or raise the memory limit",
        gib(bytes),
        gib(memory.available),
    );
    Ok(HostBudget { bytes, margin, available: || SystemMemory::now().available })
}
