//! The limits of a scheduler and its executor.

use std::num::{NonZeroU32, NonZeroU64};

use anyhow::{Result, ensure};
use baton_core::{
    AdapterLimits, CacheGroups, Placement, SchedulerConfig, SpeculationLimits, capture_list,
    capture_list_with_trees,
};
use baton_engine::ExecutorConfig;
use baton_model::Decoder;

use crate::{Device, EngineSettings, LoraSettings};

/// The default budget where pages are handed off: a chunk's pages move while the next is computed.
const HAND_OFF_BUDGET: u32 = 2048;
/// What adapters may take from each GPU's KV pool, unless `--max-loras` is set.
const ADAPTER_BYTES_DEFAULT: usize = 2 << 30;

pub fn scheduler_config(
    settings: &EngineSettings,
    device: Device,
    context: usize,
) -> Result<SchedulerConfig> {
    let context = u32::try_from(context).unwrap_or(u32::MAX);
    let max_model_len = settings.max_model_len.map_or(context, NonZeroU32::get);
    ensure!(
        max_model_len <= context,
        "--max-model-len is {max_model_len}, but the model's context is {context} tokens; lower it"
    );
    // Every sequence needs a token of the budget, so a default gives way to the flag that is set.
    let (default_seqs, default_budget) = device.default_batch();
    let default_budget =
        default_budget.min(if settings.hands_off { HAND_OFF_BUDGET } else { u32::MAX });
    let budget = settings.max_num_batched_tokens.map(NonZeroU32::get);
    let fitting_seqs = default_seqs.min(budget.unwrap_or(default_budget));
    let seqs = settings.max_num_seqs.map_or(fitting_seqs, NonZeroU32::get);
    let config = SchedulerConfig {
        max_queued_tokens: settings.max_queued_tokens,
        prefix_caching: settings.prefix_caching,
        reserve_kv: settings.reserve_kv,
        ..SchedulerConfig::new(seqs, budget.unwrap_or(default_budget.max(seqs)), max_model_len)
    };
    config.validate()?;
    Ok(config)
}

/// With no adapters.
pub fn executor_config(settings: &EngineSettings, scheduler: &SchedulerConfig) -> ExecutorConfig {
    let &SchedulerConfig { max_num_seqs, max_num_batched_tokens, max_model_len, .. } = scheduler;
    let speculative = settings.speculative_config.as_ref();
    let trees = speculative.map(|config| (config.row_tokens(), config.limits(scheduler)));
    ExecutorConfig {
        max_num_seqs,
        max_num_batched_tokens,
        max_model_len,
        kv_cache_tokens: settings.kv_cache_tokens.map(NonZeroU64::get),
        capture: match trees {
            _ if settings.enforce_eager => Vec::new(),
            None => capture_list(max_num_seqs, max_num_batched_tokens),
            Some((row, SpeculationLimits { logits_max, .. })) => {
                capture_list_with_trees(max_num_seqs, max_num_batched_tokens, row, logits_max)
            }
        },
        speculation: trees.map(|(_, limits)| limits),
        adapters: None,
    }
}

/// For a model that is split over `shards`.
pub fn adapters(
    settings: &EngineSettings,
    scheduler: &SchedulerConfig,
    shards: &[Device],
    placement: Placement,
    decoder: &Decoder,
) -> Option<AdapterLimits> {
    let LoraSettings { max_loras, max_rank } = settings.lora?;
    let default = match shards[0] {
        Device::Cpu => u32::MAX,
        Device::Cuda(_) => slots_within_default(baton_cuda::adapter_slot_bytes(
            decoder,
            max_rank,
            shards.len(),
            placement.shares_experts(),
        )),
    };
    let slots = max_loras.map_or(default, NonZeroU32::get).min(scheduler.max_num_seqs);
    Some(AdapterLimits { slots, max_rank })
}

fn slots_within_default(slot_bytes: usize) -> u32 {
    (ADAPTER_BYTES_DEFAULT / slot_bytes.max(1)).max(1) as u32
}

/// Once the pool is there. With `reserve_kv`, a context that was not asked for is a slot's share.
pub fn fit_to_pool(
    settings: &EngineSettings,
    mut config: SchedulerConfig,
    pages: u32,
    groups: &CacheGroups,
) -> Result<SchedulerConfig> {
    if settings.reserve_kv && settings.max_model_len.is_none() {
        let share = groups.longest_context(pages, config.max_num_seqs);
        config.max_model_len = config.max_model_len.min(share);
    }
    Ok(config.fit_to_pool(pages, groups)?)
}

#[cfg(test)]
mod tests {
    use baton_core::CacheKind::{Full, Window};

    use super::*;

    /// The sequences, the budget and the context.
    fn settings(seqs: Option<u32>, budget: Option<u32>, context: Option<u32>) -> EngineSettings {
        EngineSettings {
            max_num_seqs: seqs.and_then(NonZeroU32::new),
            max_num_batched_tokens: budget.and_then(NonZeroU32::new),
            max_model_len: context.and_then(NonZeroU32::new),
            max_queued_tokens: 1,
            ..EngineSettings::default()
        }
    }

    /// `want` is the sequences, the budget and the context, or a part of the error.
    #[track_caller]
    fn check(got: Result<SchedulerConfig>, want: Result<(u32, u32, u32), &str>) {
        let got = got.map(|got| (got.max_num_seqs, got.max_num_batched_tokens, got.max_model_len));
        match (got, want) {
            (Ok(got), Ok(want)) => assert_eq!(got, want),
            (Err(got), Err(want)) => assert!(got.to_string().contains(want), "{got}"),
            (got, want) => panic!("got {got:?}, want {want:?}"),
        }
    }

    #[test]
    fn limits_come_from_settings_then_from_the_device_and_the_model() {
        let on = |device, seqs, budget, context| {
            scheduler_config(&settings(seqs, budget, context), device, 4096)
        };
        check(on(Device::Cpu, None, None, None), Ok((32, 512, 4096)));
        check(on(Device::Cuda(0), None, None, None), Ok((256, 8448, 4096)));
        check(on(Device::Cpu, Some(600), None, Some(1024)), Ok((600, 600, 1024)));
        check(on(Device::Cpu, None, Some(7), None), Ok((7, 7, 4096)));
        check(on(Device::Cpu, Some(8), Some(7), None), Err("too few for 8"));
        check(on(Device::Cpu, None, None, Some(4097)), Err("context is 4096"));
    }

    #[test]
    fn a_gpu_has_the_adapter_slots_that_fit_its_default_and_at_least_one() {
        assert_eq!([80 << 20, 2 << 30, 3 << 30].map(slots_within_default), [25, 1, 1]);
    }

    #[test]
    fn a_reserved_context_is_what_the_groups_allow_in_a_share_of_the_pool() {
        let reserved = |groups: CacheGroups, context| {
            let settings = EngineSettings { reserve_kv: true, ..settings(Some(2), None, context) };
            fit_to_pool(&settings, scheduler_config(&settings, Device::Cpu, 4096)?, 100, &groups)
        };
        let windows = || CacheGroups::new(&[Window(64)]);
        check(reserved(CacheGroups::default(), None), Ok((2, 512, 800)));
        check(reserved(CacheGroups::new(&[Full, Window(64)]), None), Ok((2, 512, 656)));
        check(reserved(windows(), None), Ok((2, 512, 4096)));
        check(reserved(windows().with_drafter(), Some(801)), Err("only 800"));
    }
}
