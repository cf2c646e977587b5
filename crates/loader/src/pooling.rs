//! What a pooling model changes about an engine's settings, and the engine of an encoder.

use std::num::NonZeroU32;

use anyhow::{Result, bail, ensure};
use baton_core::Placement;
use baton_cpu::{CpuEncoderExecutor, CpuOptions};
use baton_cuda::CudaEncoderExecutor;
use baton_engine::{Engine, EngineConfig, Executor};
use baton_model::{EncoderModel, PoolerConfig};

use crate::device::cuda_options;
use crate::{Device, EngineSettings, limits};

/// The defaults of `--max-num-seqs` and `--max-num-batched-tokens` where prompts are not split. A step
/// has room for several of the usual length, and a GPU has slots for two steps of short ones.
fn whole_prompts_batch(device: Device) -> (u32, u32) {
    let (seqs, budget) = device.default_batch();
    match device {
        Device::Cpu => (seqs, 1024),
        Device::Cuda(_) => (1024, budget),
    }
}

/// The settings for a pooling model with a context of `positions`, in place of those that were
/// `asked` for. With `whole_prompts`, every prompt has to fit one step.
pub(crate) fn settings(
    asked: &EngineSettings,
    (device, placement): (Device, Placement),
    config: &PoolerConfig,
    positions: usize,
    whole_prompts: bool,
) -> Result<EngineSettings> {
    for (is_set, flag, remedy) in [
        (asked.speculative_config.is_some(), "--speculative-config", "drop it"),
        (asked.lora.is_some(), "--enable-lora", "merge the adapter into the weights"),
        (asked.hands_off, "--role", "drop it"),
        (placement.is_grouped(), "--data-parallel-size", "run several workers instead"),
    ] {
        ensure!(!is_set, "{flag} is not for a model that gives embeddings or scores; {remedy}");
    }
    let PoolerConfig { task, pooling, use_activation, .. } = config;
    tracing::info!(?task, ?pooling, use_activation, "the model pools, and generates no text");
    let mut settings = asked.clone();
    if !whole_prompts {
        return Ok(settings);
    }
    let tiers = &asked.tiers;
    ensure!(
        tiers.host_bytes.unwrap_or(0) == 0 && tiers.folder.is_none(),
        "the model reads each prompt whole and has no prefix cache to offload; drop \
         --kv-offloading-size and --kv-offloading-dir"
    );
    let context = asked.max_model_len.map_or(positions as u32, NonZeroU32::get);
    if let Some(budget) = asked.max_num_batched_tokens.filter(|budget| budget.get() < context) {
        bail!(
            "--max-num-batched-tokens is {budget}, but the model reads a prompt of up to {context} \
             tokens in one step; raise it, or lower --max-model-len"
        );
    }
    let (seqs, budget) = whole_prompts_batch(device);
    let budget = budget.max(context).max(asked.max_num_seqs.map_or(0, NonZeroU32::get));
    let budget = asked.max_num_batched_tokens.map_or(budget, NonZeroU32::get);
    settings.max_num_batched_tokens = NonZeroU32::new(budget);
    settings.max_num_seqs = asked.max_num_seqs.or(NonZeroU32::new(seqs.min(budget)));
    settings.prefix_caching = false;
    Ok(settings)
}

pub(crate) fn encoder_engine(
    settings: &EngineSettings,
    shards: &[Device],
    model: &EncoderModel,
    fingerprint: impl FnOnce([u8; 32]) -> String,
) -> Result<Engine> {
    ensure!(settings.quantization.is_none(), "an encoder cannot be quantized; drop --quantization");
    ensure!(
        shards.len() == 1,
        "an encoder is not split into shards; drop --tensor-parallel-size, and run several workers"
    );
    let device = shards[0];
    let scheduler = limits::scheduler_config(settings, device, model.encoder.max_positions)?;
    let mut built_for = limits::executor_config(settings, &scheduler);
    built_for.capture.clear();
    let executor: Box<dyn Executor> = match device {
        Device::Cpu => {
            let options = CpuOptions { threads: settings.threads, ..CpuOptions::default() };
            Box::new(CpuEncoderExecutor::new(model, &built_for, &options)?)
        }
        Device::Cuda(ordinal) => {
            let options = cuda_options(settings, ordinal, Placement::default());
            Box::new(CudaEncoderExecutor::new(model, &built_for, &options)?)
        }
    };
    let fingerprint = fingerprint(model.fingerprint());
    model.files.check_unchanged()?;
    let vocab_size = model.encoder.vocab_size.try_into()?;
    let overlap = device.works_while_the_host_plans();
    let config = EngineConfig { scheduler, capture: Vec::new(), vocab_size, fingerprint, overlap };
    Ok(Engine::new(executor, config)?)
}

#[cfg(test)]
mod tests {
    use baton_model::{AnyModel, Overrides};

    use super::*;

    #[test]
    fn a_step_of_whole_prompts_suits_the_device_the_context_and_the_flags() {
        let model = AnyModel::open(
            &std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../../tests/fixtures/pooling/roberta"),
            &Overrides::default(),
        );
        let Ok(AnyModel::Encoder(model)) = model else { panic!("{model:?}") };
        // Each pair is the sequences and the budget, of which 0 is unset.
        for (device, context, asked, want) in [
            (Device::Cpu, 512, [0, 0], [32, 1024]),
            (Device::Cpu, 8192, [0, 0], [32, 8192]),
            (Device::Cpu, 512, [2000, 0], [2000, 2000]),
            (Device::Cuda(0), 512, [0, 0], [1024, 8448]),
            (Device::Cuda(0), 32_768, [8, 0], [8, 32_768]),
            (Device::Cuda(0), 512, [0, 600], [600, 600]),
        ] {
            let [max_num_seqs, max_num_batched_tokens] = asked.map(NonZeroU32::new);
            let asked =
                EngineSettings { max_num_seqs, max_num_batched_tokens, ..Default::default() };
            let rank = (device, Placement::default());
            let got = settings(&asked, rank, &model.pooler_config, context, true).unwrap();
            assert_eq!([got.max_num_seqs, got.max_num_batched_tokens], want.map(NonZeroU32::new));
        }
    }
}
