//! Where a package runs, and whether it was compiled for what is there.

use std::{env, fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::result::{self as driver, device};
use cudarc::driver::sys::{self, CUdevice_attribute};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

impl DeviceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "the CPU",
            Self::Cuda => "CUDA",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

/// As torch spells it.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

/// What a package's `_metadata.json` says of the machine that compiled it. Older versions of torch
/// record only the device.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Target {
    #[serde(rename = "AOTI_DEVICE_KEY")]
    device: String,
    #[serde(rename = "AOTI_PLATFORM")]
    system: Option<String>,
    #[serde(rename = "AOTI_MACHINE")]
    architecture: Option<String>,
    #[serde(rename = "AOTI_CPU_ISA")]
    instruction_sets: String,
    #[serde(rename = "AOTI_COMPUTE_CAPABILITY")]
    compute_capability: Option<String>,
}

impl Target {
    pub fn kind(&self) -> Result<DeviceKind> {
        match self.device.as_str() {
            "cpu" => Ok(DeviceKind::Cpu),
            "cuda" => Ok(DeviceKind::Cuda),
            other => bail!("it was compiled for the device {other:?}, and not for cpu or cuda"),
        }
    }

    pub fn check_processor(&self) -> Result<()> {
        let here = [env::consts::OS, env::consts::ARCH];
        for (wanted, here) in [&self.system, &self.architecture].into_iter().zip(here) {
            if let Some(wanted) = wanted.as_ref().filter(|wanted| *wanted != here) {
                bail!("it was compiled for {wanted}, and this machine is {here}; export it here");
            }
        }
        let processor = fs::read_to_string("/proc/cpuinfo")?;
        let has = |flag: &str| processor.split_whitespace().any(|word| word == flag);
        // The host's part of a package for a GPU is compiled for the processor too.
        for set in self.instruction_sets.to_lowercase().split_whitespace() {
            let flag = match set {
                "invalid_vec_isa" => continue,
                "avx512" => "avx512f",
                set if set.starts_with("sve") => "sve",
                set => set,
            };
            ensure!(
                has(flag),
                "it was compiled for a processor with {set}, which this one lacks; export it here"
            );
        }
        Ok(())
    }

    pub fn check_gpu(&self, index: usize) -> Result<()> {
        let count = gpu_count()?;
        ensure!(index < count, "there is no GPU {index}; this machine has {count}");
        let here = compute_capability(index)?;
        if let Some(wanted) = self.compute_capability.as_ref().filter(|wanted| **wanted != here) {
            bail!("it was compiled for sm_{wanted}, and GPU {index} is sm_{here}; export it here");
        }
        Ok(())
    }
}

/// Fails if there is no GPU. It takes none of their memory.
pub fn gpu_count() -> Result<usize> {
    const NO_GPU: &str = "it was compiled for CUDA, and this machine has no GPU that works";
    // SAFETY: this only loads the driver's library.
    ensure!(unsafe { sys::is_culib_present() }, NO_GPU);
    Ok(driver::init().and_then(|()| device::get_count()).context(NO_GPU)? as usize)
}

/// Such as `90`.
fn compute_capability(index: usize) -> Result<String> {
    let gpu = device::get(index as i32)?;
    // SAFETY: the driver has just handed out `gpu`.
    let read = |attribute| unsafe { device::get_attribute(gpu, attribute) };
    let major = read(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = read(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(format!("{major}{minor}"))
}
