//! Which device runs the model, and its executor.

use std::num::NonZeroUsize;
use std::thread;

use anyhow::{Result, bail, ensure};
use baton_core::Placement;
use baton_cpu::{CpuExecutor, CpuOptions, KvDType};
use baton_cuda::{CudaExecutor, CudaOptions, Fp8, Probe};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::{DType, DraftModel, Model};

use crate::{EngineSettings, KvCacheDType, Quantization};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl Device {
    /// The devices that the settings ask for, one for each of this process's `ranks`, if they are there
    /// and can do what the settings say.
    pub(crate) fn choose(settings: &EngineSettings, ranks: usize) -> Result<Vec<Self>> {
        let device = resolve(settings.device, baton_cuda::probe)?;
        ensure!(
            device == Self::Cpu || settings.kv_cache_dtype != Some(KvCacheDType::F32),
            "--kv-cache-dtype float32 is not supported on a GPU; use bfloat16, or --device cpu"
        );
        ensure!(
            device != Self::Cpu || !fp8(settings).kv,
            "keys and values in FP8 need a Hopper GPU; leave --kv-cache-dtype fp8 out on the CPU"
        );
        device.check_precision(settings.dtype)?;
        device.spread(ranks, baton_cuda::probe)
    }

    /// A device may compute more precisely than `--dtype` asks, but not less.
    fn check_precision(self, asked: Option<DType>) -> Result<()> {
        match (self, asked) {
            (Self::Cpu, Some(DType::Bf16 | DType::F16)) => {
                tracing::info!("the CPU computes in float32, which is more than --dtype asks for");
            }
            (Self::Cuda(_), Some(DType::F16 | DType::F32)) => bail!(
                "a GPU computes in bfloat16, whatever the checkpoint's type; use --dtype auto or \
                 bfloat16, or --device cpu for float32"
            ),
            _ => {}
        }
        Ok(())
    }

    /// Ranks share the CPU, and take one GPU each from this one on.
    fn spread(self, ranks: usize, probe: impl FnOnce() -> Probe) -> Result<Vec<Self>> {
        let Self::Cuda(first) = self else { return Ok(vec![self; ranks]) };
        let visible = if let Probe::Present { devices } = probe() { devices } else { 0 };
        ensure!(
            first + ranks <= visible,
            "--data-parallel-size {ranks} needs a GPU for each rank, cuda:{first} to cuda:{}, but \
             {visible} are visible; lower it",
            first + ranks - 1
        );
        Ok((first..first + ranks).map(Self::Cuda).collect())
    }

    /// The defaults of `--max-num-seqs` and `--max-num-batched-tokens`.
    pub(crate) fn default_batch(self) -> (u32, u32) {
        match self {
            Self::Cpu => (32, 512),
            // Room for 8,192 tokens of prompts beside a decode in every slot.
            Self::Cuda(_) => (256, 8448),
        }
    }

    pub(crate) fn works_while_the_host_plans(self) -> bool {
        self != Self::Cpu
    }

    /// `ranks` is how many this process runs.
    pub(crate) fn executor(
        self,
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        settings: &EngineSettings,
        placement: Placement,
        ranks: usize,
    ) -> Result<Box<dyn Executor>> {
        match self {
            Self::Cpu => {
                let kv_dtype = match settings.kv_cache_dtype {
                    Some(KvCacheDType::Bf16) => KvDType::Bf16,
                    _ => KvDType::F32,
                };
                let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
                let threads = settings.threads.or(NonZeroUsize::new((cores / ranks).max(1)));
                let options = CpuOptions { threads, kv_dtype, placement, ..Default::default() };
                Ok(Box::new(CpuExecutor::with_drafter(model, drafter, config, &options)?))
            }
            Self::Cuda(ordinal) => {
                let options = CudaOptions {
                    ordinal,
                    placement,
                    fp8: fp8(settings),
                    memory_utilization: settings.gpu_memory_utilization,
                    deterministic: settings.deterministic,
                    dependent_launch: settings.dependent_launch,
                    ..Default::default()
                };
                Ok(Box::new(CudaExecutor::with_drafter(model, drafter, config, &options)?))
            }
        }
    }
}

fn fp8(settings: &EngineSettings) -> Fp8 {
    Fp8 {
        weights: settings.quantization == Some(Quantization::Fp8),
        kv: settings.kv_cache_dtype == Some(KvCacheDType::Fp8),
    }
}

/// A GPU that is there but cannot be used is an error: falling to the CPU would hide the fault
/// behind a server that is a hundred times slower.
fn resolve(choice: Option<Device>, probe: impl FnOnce() -> Probe) -> Result<Device> {
    let ordinal = match choice {
        Some(Device::Cpu) => return Ok(Device::Cpu),
        Some(Device::Cuda(ordinal)) => Some(ordinal),
        None => None,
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

    #[test]
    fn a_device_takes_a_dtype_that_it_is_as_precise_as() {
        let dtypes = [None, Some(DType::Bf16), Some(DType::F16), Some(DType::F32)];
        let takes = |device: Device| dtypes.map(|dtype| device.check_precision(dtype).is_ok());
        assert_eq!(takes(Device::Cpu), [true; 4]);
        assert_eq!(takes(Device::Cuda(0)), [true, true, false, false]);
    }

    #[track_caller]
    fn check(choice: Option<Device>, probe: Probe, want: Result<Device, &str>) {
        let got = resolve(choice, || probe).map_err(|error| error.to_string());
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
        check(None, absent(), Ok(Device::Cpu));
        check(None, two(), Ok(Device::Cuda(0)));
        check(None, unusable(), Err("old driver"));
        check(Some(Device::Cpu), unusable(), Ok(Device::Cpu));
        check(Some(Device::Cuda(0)), absent(), Err("no driver"));
        check(Some(Device::Cuda(1)), two(), Ok(Device::Cuda(1)));
        check(Some(Device::Cuda(2)), two(), Err("2 are visible"));
    }

    #[test]
    fn ranks_take_a_gpu_each_or_share_the_cpu() {
        let spread = |first: Device, ranks| first.spread(ranks, || Probe::Present { devices: 3 });
        assert_eq!(spread(Device::Cpu, 4).unwrap(), [Device::Cpu; 4]);
        assert_eq!(spread(Device::Cuda(0), 3).unwrap(), [0, 1, 2].map(Device::Cuda));
        assert_eq!(spread(Device::Cuda(1), 2).unwrap(), [1, 2].map(Device::Cuda));
        let error = spread(Device::Cuda(1), 3).unwrap_err().to_string();
        assert!(error.contains("cuda:1 to cuda:3, but 3 are visible"), "{error}");
    }
}
