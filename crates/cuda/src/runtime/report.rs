//! Says what this machine has of what a GPU needs. The libraries load without a GPU too.

use std::fs;

use super::{
    CAPABILITY_MIN, Probe, Source,
    kernels::gather,
    libraries::{CublasLt, Nccl, Nvrtc},
    probe,
};
use crate::error::Result;

/// Each part, with what was found or why nothing was.
pub fn report() -> [(&'static str, String); 4] {
    let gpus = match probe() {
        Probe::Present { devices } => format!("{devices} visible"),
        Probe::Absent(why) => format!("none, since {why}"),
        Probe::Unusable(why) => format!("cannot be used: {why}"),
    };
    let shown = |found: Result<String>| found.unwrap_or_else(|error| error.to_string());
    let cublas = CublasLt::get().map(|it| format!("{} at {}", it.version(), path("libcublasLt")));
    let nccl = Nccl::get().map(|_| format!("at {}", path("libnccl")));
    [("GPUs", gpus), ("NVRTC", shown(nvrtc())), ("cuBLASLt", shown(cublas)), ("NCCL", shown(nccl))]
}

/// NVRTC loads a second library when it first compiles, so only a compile shows that it is whole.
fn nvrtc() -> Result<String> {
    let version = Nvrtc::get()?.version();
    Source::new(gather::FILE).compile(CAPABILITY_MIN)?;
    Ok(format!("{version} at {}, compiles kernels", path("libnvrtc")))
}

/// The file that a loaded library came from.
fn path(library: &str) -> String {
    let (maps, name) = (fs::read("/proc/self/maps").unwrap_or_default(), format!("/{library}.so"));
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.contains(&name)).unwrap_or("an unknown path").to_owned()
}
