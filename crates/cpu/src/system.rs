//! How much memory the machine and the process's cgroups allow.

use std::fs;
use std::path::Path;

/// Assumed where the system does not say.
const FALLBACK_BYTES: u64 = 8 << 30;

/// One version of cgroups.
struct Hierarchy {
    /// As `/proc/self/cgroup` lists it.
    controller: &'static str,
    mount: &'static str,
    /// Files, each with the word that comes before the number, if any does.
    limits: [(&'static str, Option<&'static str>); 2],
    usage: &'static str,
    /// The fields of `memory.stat` for the page cache, which gives way.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limits: [("memory.max", None), ("memory.high", None)],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: [
            ("memory.limit_in_bytes", None),
            ("memory.stat", Some("hierarchical_memory_limit")),
        ],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// Each is the least of the machine's, and of each cgroup's around the process. In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SystemMemory {
    pub limit: u64,
    /// What the process could still take.
    pub available: u64,
}

impl SystemMemory {
    pub fn now() -> Self {
        Self::under(Path::new("/"))
    }

    fn under(root: &Path) -> Self {
        let [limit, available] = ["MemTotal:", "MemAvailable:"].map(|name| {
            read(&root.join("proc/meminfo"), Some(name)).map_or(FALLBACK_BYTES, |kib| kib << 10)
        });
        let mut least = Self { limit, available };
        let listed = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        for hierarchy in &HIERARCHIES {
            // A container may have its own cgroup at the mount, where the others are then missing.
            for cgroup in hierarchy.own_cgroup(&listed).ancestors() {
                let memory = hierarchy.memory(&root.join(hierarchy.mount).join(cgroup));
                let Self { limit, available } = memory.unwrap_or(least);
                least.limit = least.limit.min(limit);
                least.available = least.available.min(available);
            }
        }
        least
    }
}

impl Hierarchy {
    /// Relative to the mount.
    fn own_cgroup<'a>(&self, listed: &'a str) -> &'a Path {
        let mut entries =
            listed.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let own = entries.find(|(names, _)| names.split(',').any(|name| name == self.controller));
        Path::new(own.map_or("", |(_, path)| path))
    }

    /// `None` if the cgroup has no limit.
    fn memory(&self, folder: &Path) -> Option<SystemMemory> {
        let read = |(file, name)| read(&folder.join(file), name);
        let limit = self.limits.into_iter().filter_map(read).min()?;
        let cache = self.cache.into_iter().filter_map(|name| read(("memory.stat", Some(name))));
        let used = read((self.usage, None)).unwrap_or(0).saturating_sub(cache.sum());
        Some(SystemMemory { limit, available: limit.saturating_sub(used) })
    }
}

/// The number that follows the word `name` in a file, or else starts it.
fn read(path: &Path, name: Option<&str>) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let mut words = text.split_whitespace();
    if let Some(name) = name {
        words.find(|&word| word == name)?;
    }
    words.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The machine has 1,024,000 bytes, of which half are available. `files` are under `/sys/fs/cgroup`.
    #[track_caller]
    fn check(listed: &str, files: &[(&str, &str)], [limit, available]: [u64; 2]) {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        write("proc/meminfo", "MemTotal: 1000 kB\nMemFree: 1 kB\nMemAvailable: 500 kB\n");
        write("proc/self/cgroup", listed);
        files.iter().for_each(|(path, text)| write(&format!("sys/fs/cgroup/{path}"), text));
        assert_eq!(SystemMemory::under(root.path()), SystemMemory { limit, available });
    }

    #[test]
    fn the_tightest_of_the_machine_and_all_cgroups_counts() {
        check("0::/\n", &[("memory.max", "max\n")], [1_024_000, 512_000]);
        // Shared memory is counted as a file's, but does not give way.
        let stat = ("memory.stat", "anon 100\nfile 600\ninactive_file 300\nactive_file 100\n");
        check("0::/\n", &[("memory.max", "900\n"), ("memory.current", "700\n"), stat], [900, 600]);
        // A neighbour has taken most of what their parent allows.
        let own = [("a/b/memory.max", "max"), ("a/b/memory.high", "500")];
        let parent = [("a/memory.max", "900"), ("a/memory.current", "800")];
        check("0::/a/b\n", &[own, parent].concat(), [500, 100]);

        let listed = "5:cpu,cpuacct:/other\n4:memory:/a/b\n0::/\n";
        let limit = ("memory/a/b/memory.limit_in_bytes", "900");
        let stat = ("memory/a/b/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n");
        check(listed, &[limit, ("memory/a/b/memory.usage_in_bytes", "250"), stat], [900, 700]);
        // A container sees only its own.
        let unlimited = ("memory/memory.limit_in_bytes", "9223372036854771712");
        check(listed, &[unlimited], [1_024_000, 512_000]);
        let inherited = ("memory/memory.stat", "hierarchical_memory_limit 300");
        check(listed, &[unlimited, inherited], [300, 300]);
    }
}
