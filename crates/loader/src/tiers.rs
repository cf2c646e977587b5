//! Fits the cache's tiers to the process.

use anyhow::{Result, ensure};
use baton_cpu::SystemMemory;
use baton_tiers::HostBudget;

use crate::{Device, EngineSettings};

const GIB: u64 = 1 << 30;
/// Even a host tier of a given size leaves this much memory available.
const GIVEN_MARGIN: u64 = GIB / 2;
/// One that nobody asked for leaves an eighth of the limit, and at least this.
const DEFAULT_MARGIN_MIN: u64 = 4 * GIB;
/// So that the first of a large machine's workers leaves memory to the others.
const DEFAULT_PER_GPU_MAX: u64 = 128 * GIB;

/// It is an error if the flags ask for what cannot be.
pub(crate) fn check(settings: &EngineSettings, memory: SystemMemory) -> Result<()> {
    let bytes = settings.tiers.host_bytes.unwrap_or(0);
    ensure!(
        settings.prefix_caching || (bytes == 0 && settings.tiers.folder.is_none()),
        "--kv-offloading-size and --kv-offloading-dir extend the prefix cache; drop them, or \
         --no-enable-prefix-caching"
    );
    let gib = |bytes: u64| bytes as f64 / GIB as f64;
    ensure!(
        bytes <= memory.available,
        "--kv-offloading-size is {:.1} GiB, but this process can have only {:.1} GiB more; lower \
         it, or raise the memory limit",
        gib(bytes),
        gib(memory.available),
    );
    Ok(())
}

/// What the host tiers of a process with this many `gpus` may have of `memory`.
pub(crate) fn host_budget(
    settings: &EngineSettings,
    device: Device,
    gpus: usize,
    memory: SystemMemory,
) -> HostBudget {
    let (bytes, margin) = match settings.tiers.host_bytes {
        Some(bytes) => (bytes, GIVEN_MARGIN),
        // The CPU's pool is in host memory already.
        None if device == Device::Cpu || !settings.prefix_caching => (0, 0),
        None => {
            let margin = (memory.limit / 8).max(DEFAULT_MARGIN_MIN);
            let share = (memory.limit / 2).min(gpus as u64 * DEFAULT_PER_GPU_MAX);
            (share.min(memory.available.saturating_sub(margin)), margin)
        }
    };
    HostBudget { bytes, margin, available: || SystemMemory::now().available }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(host_gib: Option<u64>, prefix_caching: bool) -> EngineSettings {
        let mut settings = EngineSettings { prefix_caching, ..EngineSettings::default() };
        settings.tiers.host_bytes = host_gib.map(|gib| gib * GIB);
        settings
    }

    fn size(settings: &EngineSettings, device: Device, ranks: usize, memory: [u64; 2]) -> u64 {
        let [limit, available] = memory.map(|gib| gib * GIB);
        host_budget(settings, device, ranks, SystemMemory { limit, available }).bytes / GIB
    }

    #[test]
    fn the_default_on_a_gpu_follows_the_limit_and_leaves_a_margin() {
        // Ranks, and then the limit and what is available, in GiB.
        let default = |ranks, memory| size(&settings(None, true), Device::Cuda(0), ranks, memory);
        assert_eq!(default(1, [128, 120]), 64);
        assert_eq!(default(1, [128, 40]), 24);
        assert_eq!(default(1, [8, 6]), 2);
        assert_eq!(default(1, [4, 3]), 0);
        assert_eq!(default(1, [2048, 2000]), 128);
        assert_eq!(default(4, [2048, 2000]), 512);
    }

    #[test]
    fn the_default_yields_to_the_flags_and_is_not_for_the_cpu() {
        let (gpu, memory) = (Device::Cuda(0), [128, 120]);
        assert_eq!(size(&settings(Some(0), true), gpu, 1, memory), 0);
        assert_eq!(size(&settings(Some(110), true), gpu, 1, memory), 110);
        assert_eq!(size(&settings(None, false), gpu, 1, memory), 0);
        assert_eq!(size(&settings(None, true), Device::Cpu, 1, memory), 0);
    }
}
