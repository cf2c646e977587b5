//! From flags to an engine that is ready for its first step.

use std::num::{NonZeroU32, NonZeroU64};
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use baton_core::{
    CacheGroups, Placement, SchedulerConfig, SpeculationLimits, capture_list,
    capture_list_with_trees,
};
use baton_engine::{
    Drafter, Engine, EngineConfig, Executor, ExecutorConfig, Lookahead, Speculation,
};
use baton_model::{Model, Overrides};
use baton_proto::v1::LinkSamplingDefaults;
use baton_worker::ModelCard;

use crate::cli::ModelArgs;
use crate::device::Device;
use crate::draft_model;
use crate::engine_flags::EngineArgs;
use crate::speculation::Method;

/// The default budget where pages are handed off: a chunk's pages move while the next is computed.
const HAND_OFF_BUDGET: u32 = 2048;

/// [`engines`], or a test's stand-in for it.
pub type Loader = fn(&ModelArgs, &EngineArgs, &[Placement]) -> Result<(Vec<Engine>, ModelCard)>;

/// One engine for each of `placements`, the ranks of this process. Blocks for the download and the
/// load. What can be refused early is.
pub fn engines(
    source: &ModelArgs,
    args: &EngineArgs,
    placements: &[Placement],
) -> Result<(Vec<Engine>, ModelCard)> {
    source.vllm.report();
    let devices = Device::choose(args, placements.len())?;
    let folder = baton_hub::locate(&source.model, source.revision.as_deref())?;
    let started = Instant::now();
    let model = open(&folder, source, args)?;
    let card = card(source, &model);
    source.overrides.check_template(&card)?;
    ensure!(
        model.decoder.moes().next().is_some() || !placements[0].expert_parallel,
        "--enable-expert-parallel needs a mixture-of-experts model, and this one has no experts"
    );
    let scheduler = scheduler_config(args, devices[0], model.decoder.max_positions)?;
    let config = executor_config(args, &scheduler);
    let draft = draft_model::open(args.speculative_config.as_ref(), &model)?;

    let (executors, fingerprint) = thread::scope(|scope| {
        let (model, draft, config) = (&model, draft.as_ref(), &config);
        let build = |(device, &placement): (&Device, _)| {
            let device = *device;
            scope.spawn(move || {
                device.executor(model, draft, config, args, placement, placements.len())
            })
        };
        let builders: Vec<_> = devices.iter().zip(placements).map(build).collect();
        let fingerprint = model.fingerprint();
        let built = builders.into_iter().map(|builder| builder.join());
        let built = built.map(|executor| executor.unwrap_or_else(|panic| resume_unwind(panic)));
        (built.collect::<Result<Vec<_>>>(), fingerprint)
    });
    let engine_config = EngineConfig {
        scheduler,
        capture: config.capture.clone(),
        vocab_size: model.decoder.vocab_size.try_into()?,
        fingerprint: source.overrides.fingerprint(fingerprint),
        overlap: devices[0].works_while_the_host_plans(),
    };
    let engines = executors?.into_iter().map(|executor| {
        let engine = engine(executor, engine_config.clone(), args, draft.is_some())?;
        let Some(speculative) = &args.speculative_config else { return Ok(engine) };
        let drafter: Box<dyn Drafter> = match &speculative.method {
            Method::Ngram(ngram) => Box::new(*ngram),
            Method::Lookahead(lookahead) => Box::new(Lookahead::new(*lookahead)),
            Method::Model { drafts, .. } => {
                let draft = draft.as_ref().expect("the method's model was opened");
                let cost = devices[0].pass_cost(draft, &model.decoder);
                Box::new(draft_model::drafter(draft, *drafts, cost, engine.info()))
            }
        };
        let policy = speculative.policy(devices[0].step_cost(&model.decoder));
        Ok(engine.with_speculation(Speculation::new(drafter, policy, config.logits_max())))
    });
    let engines = engines.collect::<Result<Vec<_>>>()?;
    engines.iter().for_each(|engine| report(engine, config.max_model_len, started));
    Ok((engines, card))
}

/// An error names a file, whose text may not be what is at fault.
fn open(folder: &Path, source: &ModelArgs, args: &EngineArgs) -> Result<Model> {
    let context_limit = args.max_model_len.map(|limit| limit.get() as usize);
    let overrides = Overrides { context_limit, ..source.overrides.of_files() };
    let model = Model::open_with(folder, &overrides);
    match overrides.config.is_empty() && overrides.generation.is_empty() {
        true => Ok(model?),
        false => model.context("cannot load the model with its overrides"),
    }
}

fn engine(
    executor: Box<dyn Executor>,
    mut config: EngineConfig,
    args: &EngineArgs,
    has_draft_model: bool,
) -> Result<Engine> {
    let (pages, groups) = (executor.info().kv_pages, CacheGroups::new(&executor.info().groups));
    let groups = if has_draft_model { groups.with_drafter() } else { groups };
    if args.reserve_kv && args.max_model_len.is_none() {
        let scheduler = &mut config.scheduler;
        let share = groups.longest_context(pages, scheduler.max_num_seqs);
        scheduler.max_model_len = scheduler.max_model_len.min(share);
    }
    config.scheduler = config.scheduler.fit_to_pool(pages, &groups)?;
    let mut engine = Engine::new(executor, config)?;
    engine.scheduler_mut().pace_prompts_over(args.paced_prompt_tokens);
    Ok(engine)
}

fn scheduler_config(args: &EngineArgs, device: Device, context: usize) -> Result<SchedulerConfig> {
    let context = u32::try_from(context).unwrap_or(u32::MAX);
    let max_model_len = args.max_model_len.map_or(context, NonZeroU32::get);
    ensure!(
        max_model_len <= context,
        "--max-model-len is {max_model_len}, but the model's context is {context} tokens; lower it"
    );
    // Every sequence needs a token of the budget, so a default gives way to the flag that is set.
    let (default_seqs, default_budget) = device.default_batch();
    let default_budget =
        default_budget.min(if args.hands_off { HAND_OFF_BUDGET } else { u32::MAX });
    let budget = args.max_num_batched_tokens.map(NonZeroU32::get);
    let fitting_seqs = default_seqs.min(budget.unwrap_or(default_budget));
    let seqs = args.max_num_seqs.map_or(fitting_seqs, NonZeroU32::get);
    let config = SchedulerConfig {
        max_queued_tokens: args.max_queued_tokens,
        prefix_caching: args.enable_prefix_caching || !args.no_enable_prefix_caching,
        reserve_kv: args.reserve_kv,
        ..SchedulerConfig::new(seqs, budget.unwrap_or(default_budget.max(seqs)), max_model_len)
    };
    config.validate()?;
    Ok(config)
}

fn executor_config(args: &EngineArgs, scheduler: &SchedulerConfig) -> ExecutorConfig {
    let &SchedulerConfig { max_num_seqs, max_num_batched_tokens, max_model_len, .. } = scheduler;
    let speculative = args.speculative_config.as_ref();
    let trees = speculative.map(|config| (config.row_tokens(), config.limits(scheduler)));
    ExecutorConfig {
        max_num_seqs,
        max_num_batched_tokens,
        max_model_len,
        kv_cache_tokens: args.kv_cache_tokens.map(NonZeroU64::get),
        capture: match trees {
            _ if args.enforce_eager => Vec::new(),
            None => capture_list(max_num_seqs, max_num_batched_tokens),
            Some((row, SpeculationLimits { logits_max, .. })) => {
                capture_list_with_trees(max_num_seqs, max_num_batched_tokens, row, logits_max)
            }
        },
        speculation: trees.map(|(_, limits)| limits),
    }
}

fn report(engine: &Engine, wanted_context: u32, started: Instant) {
    let info = engine.info();
    let (pages, context) = (info.executor.kv_pages, info.scheduler.max_model_len);
    tracing::info!(
        device = info.executor.device,
        kv_cache_tokens = info.groups.tokens_in(pages),
        full_contexts = pages as usize / info.groups.pages_needed(context as usize),
        max_num_seqs = info.scheduler.max_num_seqs,
        max_num_batched_tokens = info.scheduler.max_num_batched_tokens,
        graphs = info.captured.len(),
        "loaded the model in {:.1?}",
        started.elapsed(),
    );
    if context < wanted_context {
        tracing::warn!("the KV pool limits the context to {context} of {wanted_context} tokens");
    }
}

pub fn card(source: &ModelArgs, model: &Model) -> ModelCard {
    let (name, aliases) = source.served_model_name.split_first().unwrap_or((&source.model, &[]));
    let (sampling, text) = (&model.generation.sampling, model.text.clone());
    let files = [
        ("tokenizer.json", Some(text.tokenizer)),
        ("tokenizer_config.json", text.tokenizer_config),
        ("special_tokens_map.json", text.special_tokens_map),
        ("chat_template.jinja", text.chat_template_jinja),
        ("chat_template.json", text.chat_template_json),
    ];
    let parsers = source.overrides.parser_files().map(|(file, name)| (file, Some(name)));
    let present = |(name, text): (&str, Option<String>)| Some((name.into(), text?.into()));
    ModelCard {
        name: name.to_owned(),
        aliases: aliases.to_vec(),
        stop_tokens: model.generation.stop_tokens.clone(),
        sampling_defaults: LinkSamplingDefaults {
            temperature: Some(sampling.temperature),
            top_k: Some(sampling.top_k),
            top_p: Some(sampling.top_p),
            min_p: Some(sampling.min_p),
            repetition_penalty: Some(sampling.repetition_penalty),
            ..LinkSamplingDefaults::default()
        },
        text_files: files.into_iter().chain(parsers).filter_map(present).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tests::serve;

    /// `want` is the sequences, the budget and the context, or a part of the error.
    #[track_caller]
    fn check(flags: &str, device: Device, want: Result<(u32, u32, u32), &str>) {
        let got = scheduler_config(&serve(flags).unwrap().engine, device, 4096)
            .map(|got| (got.max_num_seqs, got.max_num_batched_tokens, got.max_model_len));
        match (got, want) {
            (Ok(got), Ok(want)) => assert_eq!(got, want),
            (Err(got), Err(want)) => assert!(got.to_string().contains(want), "{got}"),
            (got, want) => panic!("got {got:?}, want {want:?}"),
        }
    }

    #[test]
    fn limits_come_from_flags_then_from_the_device_and_the_model() {
        check("", Device::Cpu, Ok((32, 512, 4096)));
        check("", Device::Cuda(0), Ok((256, 8448, 4096)));
        check("--max-model-len 1K --max-num-seqs 600", Device::Cpu, Ok((600, 600, 1024)));
        check("--max-num-batched-tokens 7", Device::Cpu, Ok((7, 7, 4096)));
        check("--max-num-batched-tokens 7 --max-num-seqs 8", Device::Cpu, Err("too few for 8"));
        check("--max-model-len 4097", Device::Cpu, Err("context is 4096"));
    }
}
