//! Which device runs the model. Nothing else in the binary knows one from another.

use std::num::NonZeroUsize;
use std::str::FromStr;
use std::thread;

use anyhow::{Result, bail, ensure};
use baton_core::Placement;
use baton_cpu::{CpuExecutor, CpuOptions, KvDType};
use baton_cuda::{CudaExecutor, CudaOptions, Fp8, Probe};
use baton_engine::{Executor, ExecutorConfig, StepCost};
use baton_model::{Decoder, DraftModel, Linear, Model, Op};

use crate::engine_flags::{DType, EngineArgs, KvCacheDType, Quantization};

/// The weights that a step of Llama 3 8B reads.
const MEASURED_WEIGHTS: f32 = 7.5e9;
/// Roughly the weights that a GPU could read in the time that a layer's kernels take to start.
const LAUNCH_WEIGHTS: f32 = 2.5e7;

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
    /// The devices that the flags ask for, one for each of this process's `ranks`, if they are there
    /// and can do what the flags say.
    pub fn choose(args: &EngineArgs, ranks: usize) -> Result<Vec<Self>> {
        let device = resolve(args.device, baton_cuda::probe)?;
        ensure!(
            device == Self::Cpu || args.kv_cache_dtype != KvCacheDType::Float32,
            "--kv-cache-dtype float32 is not supported on a GPU; use bfloat16, or --device cpu"
        );
        ensure!(
            device != Self::Cpu || fp8(args) == Fp8::default(),
            "--quantization fp8 and --kv-cache-dtype fp8 need a Hopper GPU; leave them out on the CPU"
        );
        device.check_precision(args.dtype)?;
        device.spread(ranks, baton_cuda::probe)
    }

    /// A device may compute more precisely than `--dtype` asks, but not less.
    fn check_precision(self, asked: DType) -> Result<()> {
        match (self, asked) {
            (Self::Cpu, DType::Bfloat16 | DType::Float16) => {
                tracing::info!("the CPU computes in float32, which is more than --dtype asks for");
            }
            (Self::Cuda(_), DType::Float16 | DType::Float32) => bail!(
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
    pub fn default_batch(self) -> (u32, u32) {
        match self {
            Self::Cpu => (32, 512),
            // Room for 8,192 tokens of prompts beside a decode in every slot.
            Self::Cuda(_) => (256, 8448),
        }
    }

    pub fn works_while_the_host_plans(self) -> bool {
        self != Self::Cpu
    }

    /// What drafts cost. The GPU's figures are an H100's with a dense model of [`MEASURED_WEIGHTS`].
    pub fn step_cost(self, decoder: &Decoder) -> StepCost {
        // The host's share of a step grows as the model shrinks.
        let no_overlap = (0.02 * MEASURED_WEIGHTS / weights_read(decoder)).min(0.1);
        match (self, decoder.moes().next()) {
            (Self::Cpu, _) => StepCost { free_tokens: 1, per_token: 0.12, no_overlap: 0.0 },
            (Self::Cuda(_), None) => StepCost { free_tokens: 32, per_token: 0.003, no_overlap },
            // Each further token wakes further experts.
            (Self::Cuda(_), Some(_)) => StepCost { free_tokens: 1, per_token: 0.2, no_overlap },
        }
    }

    /// An estimate of one pass of `drafter`, as a share of a step of `target`.
    pub fn pass_cost(self, drafter: &DraftModel, target: &Decoder) -> f32 {
        let per_layer = if self == Self::Cpu { 0.0 } else { LAUNCH_WEIGHTS };
        // The embedding, the head and the sampler count as one more layer.
        let cost = |decoder: &Decoder| {
            weights_read(decoder) + per_layer * (decoder.num_layers() + 1) as f32
        };
        cost(&drafter.decoder) / cost(target)
    }

    /// `ranks` is how many this process runs.
    pub fn executor(
        self,
        model: &Model,
        drafter: Option<&DraftModel>,
        config: &ExecutorConfig,
        args: &EngineArgs,
        placement: Placement,
        ranks: usize,
    ) -> Result<Box<dyn Executor>> {
        match self {
            Self::Cpu => {
                let kv_dtype = match args.kv_cache_dtype {
                    KvCacheDType::Bfloat16 => KvDType::Bf16,
                    _ => KvDType::F32,
                };
                let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
                let threads = args.threads.or(NonZeroUsize::new((cores / ranks).max(1)));
                let options = CpuOptions { threads, kv_dtype, placement, ..Default::default() };
                Ok(Box::new(CpuExecutor::with_drafter(model, drafter, config, &options)?))
            }
            Self::Cuda(ordinal) => {
                let options = CudaOptions {
                    ordinal,
                    placement,
                    fp8: fp8(args),
                    memory_utilization: args.gpu_memory_utilization,
                    deterministic: args.deterministic || !args.no_deterministic,
                    dependent_launch: !args.no_dependent_launch,
                    ..Default::default()
                };
                let options = options.suited_to(model)?;
                Ok(Box::new(CudaExecutor::with_drafter(model, drafter, config, &options)?))
            }
        }
    }
}

/// For one token.
fn weights_read(decoder: &Decoder) -> f32 {
    let size = |linear: &Linear| linear.outputs() * linear.inputs();
    let of_op = |op: &Op| match op {
        Op::Moe(moe) => moe.router.top_k * moe.experts[0].linears().map(size).iter().sum::<usize>(),
        op => op.linears().into_iter().map(size).sum(),
    };
    (decoder.ops().map(of_op).sum::<usize>() + size(&decoder.head.linear)) as f32
}

fn fp8(args: &EngineArgs) -> Fp8 {
    Fp8 {
        weights: args.quantization == Some(Quantization::Fp8),
        kv: args.kv_cache_dtype == KvCacheDType::Fp8,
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

    #[test]
    fn a_device_takes_a_dtype_that_it_is_as_precise_as() {
        let dtypes = [DType::Auto, DType::Bfloat16, DType::Float16, DType::Float32];
        let takes = |device: Device| dtypes.map(|dtype| device.check_precision(dtype).is_ok());
        assert_eq!(takes(Device::Cpu), [true; 4]);
        assert_eq!(takes(Device::Cuda(0)), [true, true, false, false]);
    }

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
