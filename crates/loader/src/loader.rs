//! Puts executors, schedulers and drafters together.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_core::{Placement, Runner};
use baton_cpu::{DrafterShape, SystemMemory};
use baton_cuda::TrainerLink;
use baton_engine::{
    Abort, Broadcasts, DeviceError, Drafter, Engine, EngineConfig, Executor, ExecutorConfig,
    Lookahead, Speculation, StagedWeights, TrainerGroup,
};
use baton_model::{DraftModel, EncoderModel, Model, ModelError, PoolerConfig, Tensors};

use crate::device::cpu_options;
use crate::speculation::Method;
use crate::{Device, EngineSettings, draft_model, limits, pooling, tiers};

type Fingerprint = [u8; 32];

/// Builds one engine for each rank of this process.
pub struct Loader {
    settings: EngineSettings,
    /// Each with a device for each of its shards.
    ranks: Vec<(Vec<Device>, Placement)>,
    /// Set once it has built engines that have a drafter's model.
    drafter_shape: OnceLock<DrafterShape>,
}

impl Loader {
    /// Chooses the devices. It needs no model, so a mistake is refused before any download.
    pub fn new(settings: EngineSettings, placements: &[Placement]) -> Result<Self> {
        tiers::check(&settings, SystemMemory::now())?;
        let devices = Device::choose(&settings, placements.len())?;
        let ranks = devices.into_iter().zip(placements.iter().copied()).collect();
        Ok(Self { settings, ranks, drafter_shape: OnceLock::new() })
    }

    /// Blocks for the drafter's download and for the load. `fingerprint` makes the engines'
    /// fingerprint from the model's own. The engines never read the model's files again.
    pub fn engines(
        &self,
        model: &Model,
        fingerprint: impl FnOnce(Fingerprint) -> String,
    ) -> Result<Vec<Engine>> {
        let Some((_, config)) = &model.pooler else {
            return self.decoder_engines(model, fingerprint);
        };
        let whole_prompts = model.runner() == Runner::PoolWholePrompt;
        let loader = self.for_pooling(config, model.decoder.max_positions, whole_prompts)?;
        loader.decoder_engines(model, fingerprint)
    }

    /// Like [`Loader::engines`].
    pub fn encoder_engine(
        &self,
        model: &EncoderModel,
        fingerprint: impl FnOnce(Fingerprint) -> String,
    ) -> Result<Engine> {
        let started = Instant::now();
        let loader = self.for_pooling(&model.pooler_config, model.encoder.max_positions, true)?;
        let engine =
            pooling::encoder_engine(&loader.settings, &self.ranks[0].0, model, fingerprint)?;
        report(&engine, 0, started);
        Ok(engine)
    }

    /// A folder's tensors, for [`Loader::stage_weights`]. A GPU has no room for a second model, so it stages
    /// them as they are, in host memory.
    pub fn tensors(&self, folder: &Path) -> Result<Tensors, ModelError> {
        match self.ranks[0].0[0] {
            Device::Cpu => Tensors::map(folder),
            Device::Cuda(_) => Tensors::copy(folder, |bytes| self.check_room(bytes)),
        }
    }

    /// Fails unless each rank can have so many more bytes of weights in host memory.
    pub fn check_room(&self, bytes: usize) -> Result<(), String> {
        let needed = (bytes as u64).saturating_mul(self.ranks.len() as u64);
        match SystemMemory::now().available {
            available if available < needed => Err(format!(
                "the weights need {} MiB of host memory to wait in, and {} MiB are free; give the \
                 worker more",
                needed >> 20,
                available >> 20
            )),
            _ => Ok(()),
        }
    }

    pub fn check_can_join(&self) -> Result<()> {
        ensure!(
            self.ranks[0].0[0] != Device::Cpu,
            "NCCL needs a GPU, and this worker runs on the CPU; use /update_weights_from_disk"
        );
        Ok(TrainerLink::check_library()?)
    }

    /// Blocks until all of the `group` have joined. The rank at `placement` listens on its first GPU.
    pub fn join_trainer(
        &self,
        placement: Placement,
        group: &TrainerGroup,
        abort: &Abort,
    ) -> Result<Box<dyn Broadcasts>, DeviceError> {
        match self.ranks.iter().find(|(_, its)| *its == placement).map(|(shards, _)| shards[0]) {
            Some(Device::Cuda(ordinal)) => Ok(Box::new(TrainerLink::join(ordinal, group, abort)?)),
            _ => Err(DeviceError("this rank has no GPU".into())),
        }
    }

    /// Stages the weights of `model` for the engine at `placement`, which must be reloadable and have the
    /// same architecture. If they are those of [`Loader::tensors`], the result never reads a file again.
    pub fn stage_weights(
        &self,
        model: &Model,
        placement: Placement,
    ) -> Result<(StagedWeights, Fingerprint)> {
        let options = cpu_options(&self.settings, placement, self.ranks.len());
        let draft = draft_model::open(&self.settings, model)?;
        ensure!(
            draft.as_ref().map(DrafterShape::of).as_ref() == self.drafter_shape.get(),
            "the drafter of --speculative-config no longer has the layers, heads and context that \
             it started with; an update changes only its weights, so put it back, or restart"
        );
        let shards = &self.ranks[0].0;
        let staged = match shards[0] {
            Device::Cpu => baton_cpu::stage_weights(model, draft.as_ref(), &options, shards.len()),
            Device::Cuda(_) => Ok(baton_cuda::stage_weights(model, draft.as_ref(), shards.len())),
        };
        let fingerprint = model.fingerprint();
        check_files_unchanged(model, draft.as_ref())?;
        Ok((staged?, fingerprint))
    }

    fn for_pooling(
        &self,
        config: &PoolerConfig,
        positions: usize,
        whole_prompts: bool,
    ) -> Result<Self> {
        let (shards, placement) = &self.ranks[0];
        let rank = (shards[0], *placement);
        let settings = pooling::settings(&self.settings, rank, config, positions, whole_prompts)?;
        Ok(Self { settings, ranks: self.ranks.clone(), drafter_shape: OnceLock::new() })
    }

    fn decoder_engines(
        &self,
        model: &Model,
        fingerprint: impl FnOnce(Fingerprint) -> String,
    ) -> Result<Vec<Engine>> {
        let started = Instant::now();
        let (settings, (shards, placement)) = (&self.settings, &self.ranks[0]);
        let device = shards[0];
        ensure!(
            model.decoder.moes().next().is_some() || !placement.expert_parallel,
            "--enable-expert-parallel needs a mixture-of-experts model, and this one has no experts"
        );
        if let Some(quantization) = settings.quantization {
            quantization.check(model, device)?;
        }
        let scheduler = limits::scheduler_config(settings, device, model.decoder.max_positions)?;
        let adapters = limits::adapters(settings, &scheduler, shards, *placement, &model.decoder);
        let built_for =
            ExecutorConfig { adapters, ..limits::executor_config(settings, &scheduler) };
        let draft = draft_model::open(settings, model)?;
        let (executors, of_model) = self.executors(model, draft.as_ref(), &built_for);
        // Only now is it known that the executors copied the bytes that were hashed.
        check_files_unchanged(model, draft.as_ref())?;
        if let Some(draft) = &draft {
            self.drafter_shape.get_or_init(|| DrafterShape::of(draft));
        }
        // The weights may have taken the memory that the host tier counted on.
        let memory = SystemMemory::now();
        tiers::check(settings, memory)?;
        let host = tiers::host_budget(settings, device, self.ranks.len() * shards.len(), memory);
        let config = EngineConfig {
            scheduler,
            capture: built_for.capture.clone(),
            vocab_size: model.decoder.vocab_size.try_into()?,
            fingerprint: fingerprint(of_model),
            overlap: device.works_while_the_host_plans(),
        };
        let engine = |executor| {
            let engine = self.engine(executor, config.clone(), draft.is_some())?;
            let engine =
                self.with_speculation(engine, model, draft.as_ref(), built_for.logits_max());
            report(&engine, built_for.max_model_len, started);
            baton_tiers::attach(engine, &settings.tiers, host, self.ranks.len())
        };
        executors?.into_iter().map(engine).collect()
    }

    /// Builds each on a thread of its own, and meanwhile hashes the weights for the fingerprint.
    fn executors(
        &self,
        model: &Model,
        draft: Option<&DraftModel>,
        config: &ExecutorConfig,
    ) -> (Result<Vec<Box<dyn Executor>>>, Fingerprint) {
        thread::scope(|scope| {
            let Self { settings, ranks, .. } = self;
            let build = |rank: usize| {
                let (shards, placement) = &ranks[rank];
                scope.spawn(move || {
                    Device::executor(
                        shards,
                        model,
                        draft,
                        config,
                        settings,
                        *placement,
                        ranks.len(),
                    )
                })
            };
            let builders: Vec<_> = (0..ranks.len()).map(build).collect();
            let fingerprint = model.fingerprint();
            let built = builders.into_iter().map(|builder| builder.join());
            let built = built.map(|executor| executor.unwrap_or_else(|panic| resume_unwind(panic)));
            (built.collect(), fingerprint)
        })
    }

    fn engine(
        &self,
        executor: Box<dyn Executor>,
        config: EngineConfig,
        has_draft_model: bool,
    ) -> Result<Engine> {
        let (pages, groups) = (executor.info().kv_pages, executor.cache_groups());
        let groups = if has_draft_model { groups.with_drafter() } else { groups };
        let scheduler = limits::fit_to_pool(&self.settings, config.scheduler, pages, &groups)?;
        let mut engine = Engine::new(executor, EngineConfig { scheduler, ..config })?;
        engine.scheduler_mut().pace_prompts_over(self.settings.paced_prompt_tokens);
        Ok(engine)
    }

    fn with_speculation(
        &self,
        engine: Engine,
        model: &Model,
        draft: Option<&DraftModel>,
        logits_max: u32,
    ) -> Engine {
        let Some(config) = &self.settings.speculative_config else { return engine };
        let device = self.ranks[0].0[0];
        let drafter: Box<dyn Drafter> = match &config.method {
            Method::Ngram(ngram) => Box::new(*ngram),
            Method::Lookahead(lookahead) => Box::new(Lookahead::new(*lookahead)),
            Method::Model { drafts, .. } => {
                let draft = draft.expect("the method's model was opened");
                let cost = device.pass_cost(draft, &model.decoder);
                Box::new(draft_model::drafter(draft, *drafts, cost, engine.info()))
            }
        };
        let policy = config.policy(device.step_cost(&model.decoder));
        engine.with_speculation(Speculation::new(drafter, policy, logits_max))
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

fn check_files_unchanged(model: &Model, draft: Option<&DraftModel>) -> Result<()> {
    model.decoder.files.check_unchanged()?;
    Ok(draft.iter().try_for_each(|draft| draft.decoder.files.check_unchanged())?)
}
