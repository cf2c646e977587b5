//! The flags that choose a device and size its engine.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::str::FromStr;

use baton_hub::HubSettings;
use baton_loader::{Device, EngineSettings, SpeculativeConfig};
use clap::{Args, ValueEnum};

use crate::adapters::AdapterArgs;
use crate::offloading::OffloadingArgs;
use crate::quantities::{share, tokens};

#[derive(Debug, Args)]
#[command(next_help_heading = "Device")]
pub struct EngineArgs {
    /// Where the model runs: auto, cpu, cuda, cuda:N for the GPUs from N on, or a list such as cuda:0,2
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,

    /// Split the model over this many GPUs of one host; the output does not change [default: 1, or as many as --device lists]
    #[arg(long, value_name = "COUNT")]
    pub tensor_parallel_size: Option<NonZeroUsize>,

    /// Make the GPUs of a split model exchange by NCCL, even where they can reach each other's memory
    #[arg(long)]
    pub disable_custom_all_reduce: bool,

    /// The lowest precision to accept (the CPU always computes in float32, and a GPU in bfloat16)
    #[arg(long, default_value = "auto", value_name = "TYPE")]
    pub dtype: DType,

    /// Threads that compute on the CPU device [default: one for each core]
    #[arg(long, value_name = "COUNT")]
    pub threads: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its answer together; auto or -1 is the model's context, or
    /// as much of it as the KV pool holds
    #[arg(long, default_value = "auto", value_name = "TOKENS", help_heading = "Scheduling")]
    pub max_model_len: ContextLength,

    /// The most requests that run at once [default: 32 on the CPU, 256 on a GPU]
    #[arg(long, value_name = "COUNT", help_heading = "Scheduling")]
    pub max_num_seqs: Option<NonZeroU32>,

    /// The most tokens that one step computes [default: 512 on the CPU, 8448 on a GPU]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<NonZeroU32>, help_heading = "Scheduling")]
    pub max_num_batched_tokens: Option<NonZeroU32>,

    /// While other requests stream, a prompt with more uncached tokens than this is computed in small steps
    #[arg(long, default_value_t = 16_384, value_name = "TOKENS", value_parser = tokens::<u32>)]
    #[arg(help_heading = "Scheduling")]
    pub paced_prompt_tokens: u32,

    /// Prompt tokens that may wait for their turn; further requests are refused
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<u64>)]
    #[arg(default_value_t = baton_core::QUEUED_TOKENS_DEFAULT)]
    #[arg(alias = "max-num-queued-tokens", help_heading = "Scheduling")]
    pub max_queued_tokens: u64,

    /// The share of the GPU's memory for weights, working memory and the KV pool
    #[arg(long, default_value_t = 0.9, value_name = "SHARE", value_parser = share)]
    #[arg(alias = "device-memory-utilization", help_heading = "KV cache")]
    pub gpu_memory_utilization: f64,

    /// The size of the KV pool [default: set by the device's memory]
    #[arg(long, value_name = "TOKENS", value_parser = tokens::<NonZeroU64>, help_heading = "KV cache")]
    pub kv_cache_tokens: Option<NonZeroU64>,

    /// How the checkpoint must be quantized; on a Hopper GPU, fp8 also quantizes one as it loads
    #[arg(long, value_name = "METHOD")]
    pub quantization: Option<Quantization>,

    /// How keys and values are stored
    #[arg(long, default_value = "auto", value_name = "TYPE", help_heading = "KV cache")]
    pub kv_cache_dtype: KvCacheDType,

    /// Split the KV pool evenly over --max-num-seqs, so that no request is ever preempted
    #[arg(long, help_heading = "KV cache")]
    pub reserve_kv: bool,

    /// Turn on speculative decoding, as in {"method": "ngram"}; the output does not change
    #[arg(long, value_name = "JSON")]
    pub speculative_config: Option<SpeculativeConfig>,

    /// Run every step unpadded, without CUDA graphs
    #[arg(long)]
    pub enforce_eager: bool,

    /// Reuse the cached start of a prompt; this is the default
    #[arg(long, help_heading = "KV cache")]
    pub enable_prefix_caching: bool,

    /// Compute every prompt in full
    #[arg(long, help_heading = "KV cache")]
    pub no_enable_prefix_caching: bool,

    /// Make a request's results independent of what else runs; this is the default
    #[arg(long)]
    pub deterministic: bool,

    /// On a GPU, let cuBLASLt sum in any order, so that results may depend on the batch
    #[arg(long)]
    pub no_deterministic: bool,

    /// On a GPU, keep no second copy of bf16 weights, which speeds up small steps, and give its memory to the KV pool
    #[arg(long)]
    pub no_compact_weights: bool,

    /// On a GPU, start each kernel only when the one before has ended; for profiling
    #[arg(long)]
    pub no_dependent_launch: bool,

    #[command(flatten)]
    pub offloading: OffloadingArgs,

    #[command(flatten)]
    pub adapters: AdapterArgs,

    /// Set for a prefill or generation worker.
    #[arg(skip)]
    pub hands_off: bool,
}

impl EngineArgs {
    pub fn settings(&self) -> EngineSettings {
        EngineSettings {
            device: self.device.0.clone(),
            tensor_parallel_size: self.tensor_parallel_size,
            disable_custom_all_reduce: self.disable_custom_all_reduce,
            dtype: match self.dtype {
                DType::Auto => None,
                DType::Bfloat16 => Some(baton_model::DType::Bf16),
                DType::Float16 => Some(baton_model::DType::F16),
                DType::Float32 => Some(baton_model::DType::F32),
            },
            kv_cache_dtype: match self.kv_cache_dtype {
                KvCacheDType::Auto => None,
                KvCacheDType::Float32 => Some(baton_loader::KvCacheDType::F32),
                KvCacheDType::Bfloat16 => Some(baton_loader::KvCacheDType::Bf16),
                KvCacheDType::Fp8 => Some(baton_loader::KvCacheDType::Fp8),
            },
            quantization: self.quantization.map(Into::into),
            threads: self.threads,
            gpu_memory_utilization: self.gpu_memory_utilization,
            deterministic: self.deterministic || !self.no_deterministic,
            compact_weights: !self.no_compact_weights,
            dependent_launch: !self.no_dependent_launch,
            enforce_eager: self.enforce_eager,
            max_model_len: self.max_model_len.0,
            max_num_seqs: self.max_num_seqs,
            max_num_batched_tokens: self.max_num_batched_tokens,
            paced_prompt_tokens: self.paced_prompt_tokens,
            max_queued_tokens: self.max_queued_tokens,
            kv_cache_tokens: self.kv_cache_tokens,
            reserve_kv: self.reserve_kv,
            prefix_caching: self.enable_prefix_caching || !self.no_enable_prefix_caching,
            tiers: self.offloading.settings(),
            speculative_config: self.speculative_config.clone(),
            lora: self.adapters.settings(),
            reports_experts: false,
            hands_off: self.hands_off,
            hub: HubSettings::default(),
        }
    }
}

/// The value of `--max-model-len`; `None` for `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextLength(pub Option<NonZeroU32>);

impl FromStr for ContextLength {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_auto = text == "-1" || text.eq_ignore_ascii_case("auto");
        (!is_auto).then(|| tokens(text)).transpose().map(Self)
    }
}

/// The value of `--device`; empty for `auto`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceChoice(pub Vec<Device>);

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let gpus = |list: &str| list.split(',').map(|x| x.parse().ok().map(Device::Cuda)).collect();
        let devices = match text {
            "auto" => Some(Vec::new()),
            "cpu" => Some(vec![Device::Cpu]),
            "cuda" => gpus("0"),
            _ => text.strip_prefix("cuda:").and_then(gpus),
        };
        devices.map(Self).ok_or("expected auto, cpu, cuda, cuda:N, or a list such as cuda:0,1")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DType {
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KvCacheDType {
    /// float32 on the CPU, bfloat16 on a GPU
    Auto,
    #[value(alias = "f32")]
    Float32,
    #[value(alias = "bf16")]
    Bfloat16,
    /// On a Hopper GPU only
    #[value(alias = "fp8_e4m3")]
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Quantization {
    Fp8,
    #[value(aliases = ["awq_marlin", "auto_awq"])]
    Awq,
    #[value(aliases = ["gptq_marlin", "auto_gptq"])]
    Gptq,
    #[value(name = "moe_wna16")]
    MoeWna16,
    #[value(alias = "compressed_tensors")]
    CompressedTensors,
    #[value(alias = "gpt_oss_mxfp4")]
    Mxfp4,
    #[value(name = "modelopt", alias = "modelopt_mixed")]
    ModelOpt,
    #[value(name = "modelopt_fp4")]
    ModelOptFp4,
}

impl From<Quantization> for baton_loader::Quantization {
    fn from(choice: Quantization) -> Self {
        match choice {
            Quantization::Fp8 => Self::Fp8,
            Quantization::Awq => Self::Awq,
            Quantization::Gptq => Self::Gptq,
            Quantization::MoeWna16 => Self::MoeWna16,
            Quantization::CompressedTensors => Self::CompressedTensors,
            Quantization::Mxfp4 => Self::Mxfp4,
            Quantization::ModelOpt => Self::ModelOpt,
            Quantization::ModelOptFp4 => Self::ModelOptFp4,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tests::serve;

    #[test]
    fn a_quantization_has_each_of_vllms_names() {
        use baton_loader::Quantization::*;
        for (name, want) in [
            ("awq_marlin", Awq),
            ("gptq_marlin", Gptq),
            ("moe_wna16", MoeWna16),
            ("compressed-tensors", CompressedTensors),
            ("mxfp4", Mxfp4),
            ("modelopt", ModelOpt),
            ("modelopt_fp4", ModelOptFp4),
        ] {
            let args = serve(&format!("--quantization {name}")).unwrap();
            assert_eq!(args.engine.settings().quantization, Some(want));
        }
    }

    #[test]
    fn a_device_is_named_by_its_kind_and_ordinal() {
        let device = |name| {
            serve(&format!("--device {name}")).ok().map(|args| args.engine.settings().device)
        };
        let named =
            [Device::Cpu, Device::Cuda(0), Device::Cuda(3)].map(|device| Some(vec![device]));
        assert_eq!(["cpu", "cuda", "cuda:3"].map(device), named);
        assert_eq!(device("cuda:2,0,2"), Some([2, 0, 2].map(Device::Cuda).into()));
        assert_eq!(
            ["auto", "cuda:", "gpu", "cuda:0,"].map(device),
            [Some(Vec::new()), None, None, None]
        );
    }
}
