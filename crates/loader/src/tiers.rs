//! Fits the cache's tiers to the process.

use anyhow::{Result, ensure};

use crate::EngineSettings;

/// The system grants more memory than it has, and kills the process once the tier has filled it.
pub(crate) fn check(settings: &EngineSettings) -> Result<()> {
    ensure!(
        settings.prefix_caching || settings.tiers.is_off(),
        "--kv-offloading-size and --kv-offloading-dir extend the prefix cache; drop them, or \
         --no-enable-prefix-caching"
    );
    let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    let (wanted, free) = (settings.tiers.host_bytes, baton_cpu::available_bytes());
    ensure!(
        wanted <= free,
        "--kv-offloading-size is {:.1} GiB, but this process can have only {:.1} GiB more; lower \
         it, or raise the memory limit",
        gib(wanted),
        gib(free),
    );
    Ok(())
}
