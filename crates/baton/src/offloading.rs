//! The flags of the prefix cache's tiers.

use std::path::PathBuf;

use baton_loader::TierSettings;
use clap::Args;

const GIB: f64 = (1 << 30) as f64;

#[derive(Debug, Args)]
pub struct OffloadingArgs {
    /// Host memory that keeps cached prefixes after the KV pool has evicted them; 0 for none
    /// [default: on a GPU, up to half of the memory limit]
    #[arg(long, value_name = "GIB", value_parser = gibibytes, help_heading = "KV cache")]
    kv_offloading_size: Option<u64>,

    /// A folder that keeps cached prefixes, across restarts too
    #[arg(long, value_name = "PATH", help_heading = "KV cache")]
    kv_offloading_dir: Option<PathBuf>,

    /// The most that this process keeps in that folder [default: half of the room at the start]
    #[arg(long, value_name = "GIB", value_parser = gibibytes, requires = "kv_offloading_dir")]
    #[arg(help_heading = "KV cache")]
    kv_offloading_dir_size: Option<u64>,
}

impl OffloadingArgs {
    pub fn settings(&self) -> TierSettings {
        TierSettings {
            host_bytes: self.kv_offloading_size,
            folder: self.kv_offloading_dir.clone(),
            disk_bytes: self.kv_offloading_dir_size,
        }
    }
}

fn gibibytes(text: &str) -> Result<u64, &'static str> {
    let size = text.parse().ok().filter(|size: &f64| size.is_finite() && *size >= 0.0);
    size.map(|size| (size * GIB) as u64).ok_or("expected a number of GiB, such as 64 or 0.5")
}
