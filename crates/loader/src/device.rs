//! Which device runs the model, and its executor.

use std::num::NonZeroUsize;
use std::thread;

use anyhow::{Result, bail, ensure};
use baton_core::{Placement, SHARDS_MAX};
use baton_cpu::{CpuExecutor, CpuOptions, KvDType};
use baton_cuda::{COMPACT_SIZE_MIN, CudaExecutor, CudaOptions, Fp8, Probe};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::{DType, DraftModel, Model};

use crate::{EngineSettings, KvCacheDType, Quantization};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda(usize),
}

impl Device {
    /// The devices that the settings ask for, one for each shard of each of this process's `ranks`, if
    /// they are there and can do what the settings say.
    pub(crate) fn choose(settings: &EngineSettings, ranks: usize) -> Result<Vec<Vec<Self>>> {
        let device = resolve(settings.device.first().copied(), baton_cuda::probe)?;
        ensure!(
            device == Self::Cpu || settings.kv_cache_dtype != Some(KvCacheDType::F32),
            "--kv-cache-dtype float32 is not supported on a GPU; use bfloat16, or --device cpu"
        );
        ensure!(
            device != Self::Cpu || !fp8(settings).kv,
            "keys and values in FP8 need a Hopper GPU; leave --kv-cache-dtype fp8 out on the CPU"
        );
        device.check_precision(settings.dtype)?;
        device.spread(settings, ranks, baton_cuda::probe)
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

    /// Ranks and shards share the CPU. Unless `--device` lists their GPUs, they take one each from this one on.
    fn spread(
        self,
        settings: &EngineSettings,
        ranks: usize,
        probe: impl FnOnce() -> Probe,
    ) -> Result<Vec<Vec<Self>>> {
        let listed = &settings.device;
        let shards =
            settings.tensor_parallel_size.map_or((listed.len() / ranks).max(1), NonZeroUsize::get);
        ensure!(
            shards <= SHARDS_MAX,
            "--tensor-parallel-size is {shards}, but a worker has at most {SHARDS_MAX} shards; lower it"
        );
        let Self::Cuda(first) = self else { return Ok(vec![vec![self; shards]; ranks]) };
        let (count, sizes) =
            (ranks * shards, [("--data-parallel-size", ranks), ("--tensor-parallel-size", shards)]);
        let flags = sizes
            .iter()
            .filter(|&&(_, size)| size > 1)
            .map(|(flag, size)| format!("{flag} {size}"));
        let asker = flags
            .reduce(|a, b| format!("{a} with {b}"))
            .unwrap_or("a worker with one shard".into());
        let devices = if listed.len() > 1 {
            listed.clone()
        } else {
            (first..first + count).map(Self::Cuda).collect()
        };
        ensure!(
            devices.len() == count,
            "--device lists {} GPUs, but {asker} needs {count}",
            devices.len()
        );
        let visible = if let Probe::Present { devices } = probe() { devices } else { 0 };
        let last = devices.iter().filter_map(|device| device.ordinal()).fold(first, usize::max);
        ensure!(
            last < visible,
            "{asker} needs the GPUs cuda:{first} to cuda:{last}, but {visible} are visible; lower it, or \
             change --device"
        );
        Ok(devices.chunks(shards).map(<[_]>::to_vec).collect())
    }

    fn ordinal(self) -> Option<usize> {
        if let Self::Cuda(ordinal) = self { Some(ordinal) } else { None }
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

    /// With a shard on each of `shards`. `ranks` is how many this process runs.
    pub(crate) fn executor(
        shards: &[Self],
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        settings: &EngineSettings,
        placement: Placement,
        ranks: usize,
    ) -> Result<Box<dyn Executor>> {
        match shards[0] {
            Self::Cpu => {
                let options = cpu_options(settings, placement, ranks);
                Ok(match shards.len() {
                    1 => Box::new(CpuExecutor::with_drafter(model, drafter, config, &options)?),
                    count => {
                        Box::new(CpuExecutor::sharded(model, drafter, config, &options, count)?)
                    }
                })
            }
            Self::Cuda(ordinal) => {
                let options = cuda_options(settings, ordinal, placement);
                let ordinals = Vec::from_iter(shards.iter().filter_map(|device| device.ordinal()));
                Ok(match shards.len() {
                    1 => Box::new(CudaExecutor::with_drafter(model, drafter, config, &options)?),
                    _ => Box::new(CudaExecutor::sharded(
                        model, drafter, config, &options, &ordinals,
                    )?),
                })
            }
        }
    }
}

/// `ranks` is how many this process runs.
pub(crate) fn cpu_options(
    settings: &EngineSettings,
    placement: Placement,
    ranks: usize,
) -> CpuOptions {
    let kv_dtype = match settings.kv_cache_dtype {
        Some(KvCacheDType::Bf16) => KvDType::Bf16,
        _ => KvDType::F32,
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = settings.threads.or(NonZeroUsize::new((cores / ranks).max(1)));
    CpuOptions { threads, kv_dtype, placement, ..Default::default() }
}

pub(crate) fn cuda_options(
    settings: &EngineSettings,
    ordinal: usize,
    placement: Placement,
) -> CudaOptions {
    CudaOptions {
        ordinal,
        placement,
        peer_memory: !settings.disable_custom_all_reduce,
        fp8: fp8(settings),
        memory_utilization: settings.gpu_memory_utilization,
        deterministic: settings.deterministic,
        dependent_launch: settings.dependent_launch,
        compact_size_min: settings.compact_weights.then_some(COMPACT_SIZE_MIN),
        reports_experts: settings.reports_experts,
        ..Default::default()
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

    /// With five GPUs. A size of 0 is unset.
    fn spread(gpus: &[usize], ranks: usize, size: usize) -> Result<Vec<Vec<usize>>, String> {
        let settings = EngineSettings {
            device: gpus.iter().copied().map(Device::Cuda).collect(),
            tensor_parallel_size: NonZeroUsize::new(size),
            ..EngineSettings::default()
        };
        let ranks = settings.device[0].spread(&settings, ranks, || Probe::Present { devices: 5 });
        let ordinals =
            |shards: Vec<Device>| shards.into_iter().filter_map(Device::ordinal).collect();
        Ok(ranks.map_err(|error| error.to_string())?.into_iter().map(ordinals).collect())
    }

    #[test]
    fn ranks_and_shards_take_a_gpu_each_or_share_the_cpu() {
        let on_cpu = Device::Cpu.spread(&EngineSettings::default(), 4, || unreachable!());
        assert_eq!(on_cpu.unwrap(), [[Device::Cpu]; 4]);
        assert_eq!(spread(&[0], 3, 0).unwrap(), [[0], [1], [2]]);
        assert_eq!(spread(&[1], 2, 2).unwrap(), [[1, 2], [3, 4]]);
        assert_eq!(spread(&[0, 0], 1, 0).unwrap(), [[0, 0]]);
        assert_eq!(spread(&[4, 2], 2, 0).unwrap(), [[4], [2]]);
        for (refused, why) in [
            (
                spread(&[3], 3, 0),
                "--data-parallel-size 3 needs the GPUs cuda:3 to cuda:5, but 5 are",
            ),
            (spread(&[0], 2, 4), "--data-parallel-size 2 with --tensor-parallel-size 4 needs"),
            (spread(&[0, 7], 1, 2), "to cuda:7, but 5 are visible"),
            (spread(&[0, 1, 2], 1, 2), "lists 3 GPUs, but --tensor-parallel-size 2 needs 2"),
            (spread(&[0], 1, 16), "at most 8 shards"),
        ] {
            assert!(refused.as_ref().is_err_and(|error| error.contains(why)), "{refused:?}");
        }
    }
}
