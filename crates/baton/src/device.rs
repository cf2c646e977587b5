//! Which device runs the model. Nothing else in the binary knows one from another.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use baton_cpu::{CpuExecutor, CpuOptions, KvDType};
use baton_cuda::{CudaExecutor, CudaOptions, Probe};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::Model;

use crate::cli::{EngineArgs, KvCacheDType};

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Named(Device),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Named(Device::Cpu)),
            "cuda" => Ok(Self::Named(Device::Cuda(0))),
            _ => {
                let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                Ok(Self::Named(Device::Cuda(ordinal.ok_or("expected auto, cpu, cuda or cuda:N")?)))
            }
        }
    }
}

impl Device {
    /// The device that the flags ask for, if it is there and can do what they say.
    pub fn choose(args: &EngineArgs) -> Result<Self> {
        let device = resolve(args.device, baton_cuda::probe)?;
        ensure!(
            device == Self::Cpu || args.kv_cache_dtype != KvCacheDType::Float32,
            "--kv-cache-dtype float32 is not supported on a GPU; use bfloat16, or --device cpu"
        );
        Ok(device)
    }

    /// The defaults of `--max-num-seqs` and `--max-num-batched-tokens`.
    pub fn default_batch(self) -> (u32, u32) {
        match self {
            Self::Cpu => (32, 512),
            Self::Cuda(_) => (256, 8192),
        }
    }

    pub fn works_while_the_host_plans(self) -> bool {
        self != Self::Cpu
    }

    pub fn executor(
        self,
        model: &Model,
        config: &ExecutorConfig,
        args: &EngineArgs,
    ) -> Result<Box<dyn Executor>> {
        match self {
            Self::Cpu => {
                let kv_dtype = match args.kv_cache_dtype {
                    KvCacheDType::Auto | KvCacheDType::Float32 => KvDType::F32,
                    KvCacheDType::Bfloat16 => KvDType::Bf16,
                };
                let options = CpuOptions { threads: args.threads, kv_dtype, ..Default::default() };
                Ok(Box::new(CpuExecutor::new(model, config, &options)?))
            }
            Self::Cuda(ordinal) => {
                let options = CudaOptions {
                    ordinal,
                    memory_utilization: args.gpu_memory_utilization,
                    deterministic: args.deterministic || !args.no_deterministic,
                    dependent_launch: !args.no_dependent_launch,
                    ..Default::default()
                };
                Ok(Box::new(CudaExecutor::new(&model.spec, &model.weights, config, &options)?))
            }
        }
    }
}

/// A GPU that is there but cannot be used is an error: falling to the CPU would hide the fault
/// behind a server that is a hundred times slower.
fn resolve(choice: DeviceChoice, probe: impl FnOnce() -> Probe) -> Result<Device> {
    let ordinal = match choice {
        DeviceChoice::Named(Device::Cpu) => return Ok(Device::Cpu),
        DeviceChoice::Named(Device::Cuda(ordinal)) => Some(ordinal),
        DeviceChoice::Auto => None,
    };
    match (probe(), ordinal) {
        (Probe::Unusable(why), _) => {
            bail!("a GPU is present but cannot be used: {why}; fix that, or pass --device cpu")
        }
        (Probe::Absent(why), None) => {
            tracing::info!("using the CPU, since there is no GPU: {why}");
            Ok(Device::Cpu)
        }
        (Probe::Absent(why), Some(_)) => {
            bail!("--device asks for a GPU, but there is none: {why}; pass --device cpu")
        }
        (Probe::Present { devices }, None) => {
            tracing::info!("using cuda:0, the first of {devices} visible GPUs");
            Ok(Device::Cuda(0))
        }
        (Probe::Present { devices }, Some(ordinal)) => {
            ensure!(
                ordinal < devices,
                "--device asks for cuda:{ordinal}, but GPUs are numbered from 0 and {devices} are \
                 visible"
            );
            Ok(Device::Cuda(ordinal))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(choice: &str, probe: Probe, want: Result<Device, &str>) {
        let got = resolve(choice.parse().unwrap(), || probe).map_err(|error| error.to_string());
        match want {
            Ok(want) => assert_eq!(got, Ok(want)),
            Err(want) => assert!(got.as_ref().is_err_and(|got| got.contains(want)), "{got:?}"),
        }
    }

    #[test]
    fn only_the_absence_of_a_gpu_makes_auto_take_the_cpu() {
        let absent = || Probe::Absent("no driver".into());
        let unusable = || Probe::Unusable("old driver".into());
        let two = || Probe::Present { devices: 2 };
        check("auto", absent(), Ok(Device::Cpu));
        check("auto", two(), Ok(Device::Cuda(0)));
        check("auto", unusable(), Err("old driver"));
        check("cpu", unusable(), Ok(Device::Cpu));
        check("cuda", absent(), Err("no driver"));
        check("cuda:1", two(), Ok(Device::Cuda(1)));
        check("cuda:2", two(), Err("2 are visible"));
    }
}
