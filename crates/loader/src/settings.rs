//! What an operator chooses about an engine.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};

use baton_hub::HubSettings;
use baton_model::DType;
use baton_tiers::TierSettings;

use crate::{Device, Quantization, SpeculativeConfig};

/// The fields are named after their flags. What is unset follows from the device and the model.
#[derive(Clone, Debug, Default)]
pub struct EngineSettings {
    /// The first device, or else one for each shard of each rank. Empty for `auto`.
    pub device: Vec<Device>,
    pub tensor_parallel_size: Option<NonZeroUsize>,
    pub disable_custom_all_reduce: bool,
    /// The lowest precision to accept.
    pub dtype: Option<DType>,
    pub kv_cache_dtype: Option<KvCacheDType>,
    pub quantization: Option<Quantization>,
    pub threads: Option<NonZeroUsize>,
    pub gpu_memory_utilization: f64,
    pub deterministic: bool,
    pub compact_weights: bool,
    pub dependent_launch: bool,
    pub enforce_eager: bool,
    pub max_model_len: Option<NonZeroU32>,
    pub max_num_seqs: Option<NonZeroU32>,
    pub max_num_batched_tokens: Option<NonZeroU32>,
    pub paced_prompt_tokens: u32,
    pub max_queued_tokens: u64,
    pub kv_cache_tokens: Option<NonZeroU64>,
    pub reserve_kv: bool,
    pub prefix_caching: bool,
    /// For all the ranks of the process together.
    pub tiers: TierSettings,
    pub speculative_config: Option<SpeculativeConfig>,
    /// Set by `--enable-lora`.
    pub lora: Option<LoraSettings>,
    /// Set by `--enable-return-routed-experts`.
    pub reports_experts: bool,
    /// Whether it is a prefill or a generation worker.
    pub hands_off: bool,
    /// Where a drafter is downloaded to, and with which token.
    pub hub: HubSettings,
}

#[derive(Clone, Copy, Debug)]
pub struct LoraSettings {
    pub max_loras: Option<NonZeroU32>,
    pub max_rank: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCacheDType {
    F32,
    Bf16,
    Fp8,
}
