//! Large allocations, and how much room there is for them.

use std::fs;

use baton_engine::DeviceError;
use memmap2::{MmapMut, MmapOptions};

/// Assumed where the system does not say.
const FALLBACK_BYTES: u64 = 8 << 30;

/// The files that hold a container's limit and usage, under cgroup v2 and v1.
const CGROUP_FILES: [(&str, &str, &str); 2] = [
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
];

/// Zeroed and page-aligned. A page takes up memory only once it is touched.
pub(crate) fn allocate(bytes: usize, purpose: &str) -> Result<MmapMut, DeviceError> {
    MmapOptions::new().len(bytes).map_anon().map_err(|error| {
        DeviceError(format!("cannot reserve {} MiB for {purpose}: {error}", bytes >> 20))
    })
}

/// Memory that this process could still take, on the machine and in its container.
pub(crate) fn available_bytes() -> u64 {
    let machine =
        read_field("/proc/meminfo", "MemAvailable:").map_or(FALLBACK_BYTES, |kib| kib << 10);
    let container = CGROUP_FILES.iter().filter_map(|(limit, statistics, used)| {
        let limit: u64 = fs::read_to_string(limit).ok()?.trim().parse().ok()?;
        Some(limit.saturating_sub(read_field(statistics, used)?))
    });
    container.fold(machine, u64::min)
}

/// The number that follows the word `name` in a file.
fn read_field(path: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}
