//! What a pooling model changes about an engine's settings, and the engine of an encoder.

use std::num::NonZeroU32;

use anyhow::{Result, bail, ensure};
use baton_core::Placement;
use baton_cpu::{CpuEncoderExecutor, CpuOptions};
use baton_engine::{Engine, EngineConfig};
use baton_model::{EncoderModel, PoolerConfig};

use crate::{Device, EngineSettings, limits};

/// The default budget where prompts are not split. A step has room for several of the usual length.
const WHOLE_PROMPTS_BUDGET: u32 = 1024;

/// The settings for a pooling model with a context of `positions`, in place of those that chose
/// `device`. With `whole_prompts`, every prompt has to fit one step.
pub(crate) fn settings(
    asked: &EngineSettings,
    (device, placement): (Device, Placement),
    config: &PoolerConfig,
    positions: usize,
    whole_prompts: bool,
) -> Result<EngineSettings> {
    if device != Device::Cpu {
        let problem = "models for embeddings and scores run only on the CPU";
        ensure!(asked.device.is_empty(), "{problem}; pass --device cpu");
        tracing::warn!("using the CPU after all, since {problem}");
    }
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
    let mut settings = EngineSettings { device: vec![Device::Cpu], ..asked.clone() };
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
    match asked.max_num_batched_tokens {
        Some(budget) if budget.get() < context => bail!(
            "--max-num-batched-tokens is {budget}, but the model reads a prompt of up to {context} \
             tokens in one step; raise it, or lower --max-model-len"
        ),
        Some(_) => {}
        None => {
            let seqs = asked.max_num_seqs.map_or(0, NonZeroU32::get);
            settings.max_num_batched_tokens =
                NonZeroU32::new(WHOLE_PROMPTS_BUDGET.max(context).max(seqs));
        }
    }
    settings.prefix_caching = false;
    Ok(settings)
}

pub(crate) fn encoder_engine(
    settings: &EngineSettings,
    model: &EncoderModel,
    fingerprint: impl FnOnce([u8; 32]) -> String,
) -> Result<Engine> {
    ensure!(settings.quantization.is_none(), "an encoder cannot be quantized; drop --quantization");
    ensure!(
        settings.tensor_parallel_size.is_none_or(|size| size.get() == 1),
        "an encoder is not split into shards; drop --tensor-parallel-size, and run several workers"
    );
    let scheduler = limits::scheduler_config(settings, Device::Cpu, model.encoder.max_positions)?;
    let mut built_for = limits::executor_config(settings, &scheduler);
    built_for.capture.clear();
    let options = CpuOptions { threads: settings.threads, ..CpuOptions::default() };
    let executor = CpuEncoderExecutor::new(model, &built_for, &options)?;
    let fingerprint = fingerprint(model.fingerprint());
    model.files.check_unchanged()?;
    let vocab_size = model.encoder.vocab_size.try_into()?;
    let config =
        EngineConfig { scheduler, capture: Vec::new(), vocab_size, fingerprint, overlap: false };
    Ok(Engine::new(Box::new(executor), config)?)
}

#[cfg(test)]
mod tests {
    use baton_model::{AnyModel, Overrides};

    use super::*;

    #[test]
    fn a_gpu_gives_way_to_the_cpu_unless_it_was_asked_for() {
        let model = AnyModel::open(
            &std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../../tests/fixtures/pooling/roberta"),
            &Overrides::default(),
        );
        let Ok(AnyModel::Encoder(model)) = model else { panic!("{model:?}") };
        let on_gpu = |device| {
            let asked = EngineSettings { device, ..EngineSettings::default() };
            settings(
                &asked,
                (Device::Cuda(0), Placement::default()),
                &model.pooler_config,
                64,
                true,
            )
        };
        assert_eq!(on_gpu(Vec::new()).unwrap().device, [Device::Cpu]);
        assert!(on_gpu(vec![Device::Cuda(0)]).unwrap_err().to_string().ends_with("--device cpu"));
    }
}
