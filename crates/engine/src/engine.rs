//! A scheduler and an executor, advanced one step at a time by the caller.

use std::sync::Arc;

use baton_core::{
    AdapterLimits, Backlog, BatchExecutionDescriptor, CacheGroups, ConfigError,
    DecodeFirstScheduler, DispatchTable, GroupStep, ImageSupport, InvalidRequest, LogprobsMode,
    Overloaded, Placement, Request, RequestId, RequestLimits, Runner, SchedulerConfig,
    SchedulerStats, StepSample, TierConfig,
};
use baton_grammar::Compiler;

use crate::lockstep::Lockstep;
use crate::masks::Matchers;
use crate::stepper::Stepper;
use crate::weights::Fingerprint;
use crate::{
    Copier, DeviceError, Executor, ExecutorInfo, JoinContext, LockstepAction, MemoryPart,
    PageStore, SleepLevel, Speculation, SpeculationStats, StagedWeights, StepCounts, StepReport,
    WakePeers,
};

#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// Within the limits that the executor was built for.
    pub scheduler: SchedulerConfig,
    /// The descriptors that the executor has captured.
    pub capture: Vec<BatchExecutionDescriptor>,
    pub vocab_size: u32,
    /// Names the model's weights, configuration and tokenizer.
    pub fingerprint: String,
    /// Launches each step before collecting the one before. It pays only on a device that works
    /// while the host plans.
    pub overlap: bool,
}

/// What is fixed once an engine is built, and which weights it has now.
#[derive(Clone, Debug)]
pub struct EngineInfo {
    pub executor: ExecutorInfo,
    pub groups: CacheGroups,
    pub placement: Placement,
    /// With the context limit as capped by the pool.
    pub scheduler: SchedulerConfig,
    /// Smallest first.
    pub captured: Vec<BatchExecutionDescriptor>,
    pub vocab_size: u32,
    fingerprint: Fingerprint,
    /// See [`Executor::is_reloadable`].
    pub is_reloadable: bool,
    /// See [`Executor::offloaded_bytes`].
    pub offloaded_bytes: usize,
    /// With speculation, the most tokens of a tree, and the most that a step verifies.
    pub verification: Option<(u32, u32)>,
    /// `None` if the engine takes no images.
    pub images: Option<ImageSupport>,
    /// `None` if it takes no adapters.
    pub adapters: Option<AdapterLimits>,
}

impl EngineInfo {
    pub fn fingerprint(&self) -> String {
        self.fingerprint.get()
    }

    pub fn numerics_class(&self) -> String {
        numerics_class(&self.fingerprint(), &self.executor)
    }

    /// A request that passes cannot harm the engine.
    pub fn validate(&self, request: &Request) -> Result<(), InvalidRequest> {
        request.validate(self.limits())?;
        self.check_reports(request)?;
        request.validate_adapter(self.adapters)?;
        request.validate_images(self.images, &self.scheduler)
    }

    fn check_reports(&self, request: &Request) -> Result<(), InvalidRequest> {
        let reports = self.executor.reports;
        let is_raw = request.sampling.logprobs_mode == LogprobsMode::RawLogprobs;
        let field = match request.routed_experts_from {
            Some(_) if reports.routing.is_none() => "routed_experts",
            _ if !is_raw && !reports.logprobs_modes => "logprobs_mode",
            _ => return Ok(()),
        };
        let problem = format!("is not supported for this model on {}", self.executor.device);
        Err(InvalidRequest { field, problem })
    }

    pub fn limits(&self) -> RequestLimits {
        RequestLimits {
            max_model_len: self.scheduler.max_model_len,
            vocab_size: self.vocab_size,
            pools: self.executor.runner.pools(),
        }
    }
}

fn numerics_class(fingerprint: &str, executor: &ExecutorInfo) -> String {
    format!("{fingerprint}/{}", executor.numerics)
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AdmitError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error(transparent)]
    Overloaded(#[from] Overloaded),
    #[error("request id {} is already in flight; choose another", .0.0)]
    DuplicateId(RequestId),
}

pub struct Engine {
    info: EngineInfo,
    stepper: Stepper,
    /// Present while this is a rank that has joined its group.
    lockstep: Option<Lockstep>,
    failure: Option<DeviceError>,
}

impl Engine {
    pub fn new(executor: Box<dyn Executor>, config: EngineConfig) -> Result<Self, ConfigError> {
        let device = executor.info().clone();
        let images = executor.image_encoder().map(|encoder| encoder.support());
        let groups = executor.cache_groups();
        let mut scheduler = DecodeFirstScheduler::new(
            config.scheduler,
            device.kv_pages,
            groups.clone(),
            numerics_class(&config.fingerprint, &device),
        )?;
        if device.runner == Runner::PoolWholePrompt {
            scheduler.keep_prompts_whole();
        }
        scheduler.set_ridge(device.ridge_tokens);
        if let Some(shape) = device.reports.routing {
            scheduler.report_routing(shape);
        }
        let adapters = executor.adapter_limits();
        scheduler.set_adapter_slots(adapters.map_or(0, |limits| limits.slots));
        let graphs = DispatchTable::new(config.capture);
        let info = EngineInfo {
            executor: device,
            groups,
            placement: executor.placement(),
            scheduler: scheduler.config().clone(),
            captured: graphs.captured().to_vec(),
            vocab_size: config.vocab_size,
            fingerprint: Fingerprint::new(config.fingerprint),
            is_reloadable: executor.is_reloadable(),
            offloaded_bytes: executor.offloaded_bytes(),
            verification: None,
            images,
            adapters,
        };
        let stepper = Stepper::new(scheduler, graphs, executor, config.overlap, config.vocab_size);
        Ok(Self { info, stepper, lockstep: None, failure: None })
    }

    /// Without one for its model, an engine fails every request that has a grammar.
    pub fn with_compiler(mut self, compiler: Compiler) -> Self {
        self.stepper.matchers = Matchers::new(Arc::new(compiler));
        self
    }

    /// The executor must have been built for the drafter's trees. A drafter that borrows pages may
    /// lower the context limit.
    pub fn with_speculation(mut self, speculation: Speculation) -> Self {
        let scheduler = &mut self.stepper.scheduler;
        // Drafts take the arithmetic that decodes leave.
        scheduler.set_ridge(None);
        if speculation.info.looks_ahead {
            scheduler.recompute_last_cached_page();
        }
        if speculation.info.borrows_pages {
            scheduler.lend_pages_to_drafter();
            self.info.groups = scheduler.groups().clone();
            self.info.scheduler = scheduler.config().clone();
        }
        self.info.verification = Some((speculation.info.row_tokens(), speculation.logits_max));
        self.stepper.speculation = Some(speculation);
        self
    }

    /// `copier` serves all of `tiers`.
    pub fn with_tiers(mut self, tiers: Vec<TierConfig>, copier: Box<dyn Copier>) -> Self {
        tiers.into_iter().for_each(|tier| self.stepper.scheduler.add_tier(tier));
        self.stepper.copier = Some(copier);
        self
    }

    pub fn speculation(&self) -> SpeculationStats {
        self.stepper.speculation.as_ref().map(Speculation::stats).unwrap_or_default()
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    pub fn limits(&self) -> RequestLimits {
        self.info.limits()
    }

    pub fn scheduler(&self) -> &DecodeFirstScheduler {
        &self.stepper.scheduler
    }

    /// For the holds of a hand-off; requests go through the engine.
    pub fn scheduler_mut(&mut self) -> &mut DecodeFirstScheduler {
        &mut self.stepper.scheduler
    }

    pub fn page_store(&self) -> Option<Arc<dyn PageStore>> {
        self.stepper.executor.page_store()
    }

    /// Requests that wait for their grammar count as waiting.
    pub fn stats(&self) -> SchedulerStats {
        let mut stats = self.scheduler().stats();
        for request in self.stepper.matchers.suspended() {
            stats.waiting = stats.waiting.with(request.tokens.len());
        }
        stats
    }

    pub fn steps(&self) -> StepCounts {
        self.stepper.steps
    }

    /// Whether `step` has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.has_no_step() && self.stepper.matchers.suspended().len() == 0
    }

    fn has_no_step(&self) -> bool {
        match &self.lockstep {
            Some(lockstep) => lockstep.is_idle(&self.stepper),
            None => self.info.placement.is_grouped() || self.scheduler().is_idle(),
        }
    }

    /// See [`Executor::check_device`].
    pub(crate) fn check_device(&mut self) -> Result<(), DeviceError> {
        self.stepper.executor.check_device()
    }

    /// See [`Copier::observe_step`].
    pub(crate) fn observe_step(&mut self, step: StepSample) {
        self.stepper.copier.iter_mut().for_each(|copier| copier.observe_step(step));
    }

    /// A refusal changes nothing.
    pub fn submit(&mut self, id: RequestId, request: Request) -> Result<(), AdmitError> {
        if self.scheduler().is_unfinished(id) || self.stepper.matchers.is_suspended(id) {
            return Err(AdmitError::DuplicateId(id));
        }
        self.info.validate(&request)?;
        self.info.scheduler.check_room(self.backlog(), &request).map_err(Overloaded::from)?;
        self.enqueue(id, request);
        Ok(())
    }

    pub(crate) fn backlog(&self) -> Backlog {
        self.stats().waiting
    }

    /// For a request that has passed the checks of `submit` elsewhere.
    pub(crate) fn enqueue(&mut self, id: RequestId, request: Request) {
        self.stepper.matchers.submit(id, request, &mut self.stepper.scheduler);
    }

    /// The next step reports the request's end, unless it has already ended.
    pub fn cancel(&mut self, id: RequestId) {
        self.stepper.matchers.cancel(id, &mut self.stepper.scheduler);
    }

    /// Launches a step if there is one to launch, then collects one unless the device could take
    /// another. After an error the executor is left alone, and every later call returns that error.
    ///
    /// A rank of a group takes one [`LockstepAction`] instead. If that fails, it fires the epoch's abort
    /// and leaves the group, so an error here is one that leaving has not cured.
    pub fn step(&mut self) -> Result<StepReport, DeviceError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.advance().inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    fn advance(&mut self) -> Result<StepReport, DeviceError> {
        let has_no_step = self.has_no_step();
        self.stepper.matchers.resume(&mut self.stepper.scheduler, has_no_step);
        match &mut self.lockstep {
            Some(lockstep) => match lockstep.advance(&mut self.stepper) {
                Ok(report) => Ok(report),
                Err(DeviceError(cause)) => {
                    lockstep.abort.fire(cause);
                    self.leave().map(|()| StepReport::default())
                }
            },
            None if self.info.placement.is_grouped() => Ok(StepReport::default()),
            None => self.stepper.advance_alone(),
        }
    }
}

/// New weights and sleep. Unless a method says otherwise, the scheduler must be at rest, and an error
/// means that the device has failed.
impl Engine {
    /// At any time. An error only says why the executor cannot take them.
    pub fn check_weights(&mut self, weights: StagedWeights) -> Result<StagedWeights, DeviceError> {
        self.stepper.executor.check_weights(weights)
    }

    /// Drops every request, and all that the old weights computed. A rank leaves its group.
    pub fn update_weights(
        &mut self,
        weights: StagedWeights,
        fingerprint: String,
    ) -> Result<(), DeviceError> {
        self.leave()?;
        self.restore_weights(weights)?;
        self.info.fingerprint.set(fingerprint);
        self.stepper.scheduler.set_numerics_class(self.info.numerics_class());
        Ok(())
    }

    /// For the very weights that sleep has discarded.
    pub fn restore_weights(&mut self, weights: StagedWeights) -> Result<(), DeviceError> {
        self.stepper.end_encodings();
        self.stepper.scheduler.empty_adapter_slots();
        self.stepper.executor.replace_weights(weights)?;
        self.stepper.asleep.retain(|&part| part != MemoryPart::Weights);
        self.stepper.lacks_weights = false;
        self.stepper.renew_encodings();
        Ok(())
    }

    /// Running requests go back to the queue. Returns false instead of sleeping while a hand-off
    /// still holds pages. Until it has both parts and weights again, a step fails instead of launching.
    pub fn sleep(&mut self, level: SleepLevel) -> Result<bool, DeviceError> {
        let stepper = &mut self.stepper;
        stepper.scheduler.preempt_all();
        if stepper.scheduler.stats().pool.held > 0 {
            return Ok(false);
        }
        stepper.scheduler.empty_pool();
        stepper.scheduler.empty_adapter_slots();
        stepper.speculation.iter_mut().for_each(Speculation::reset);
        stepper.end_encodings();
        stepper.asleep = vec![MemoryPart::Weights, MemoryPart::KvCache];
        stepper.lacks_weights |= level == SleepLevel::DiscardWeights;
        stepper.executor.sleep(level)?;
        stepper.renew_encodings();
        Ok(true)
    }

    /// After an error, as when another program has the memory, it may be called again.
    pub fn wake_memory(&mut self, part: MemoryPart) -> Result<(), DeviceError> {
        self.stepper.executor.wake(part)?;
        self.stepper.asleep.retain(|&other| other != part);
        Ok(())
    }

    /// See [`Executor::woken_bytes`].
    pub fn woken_bytes(&self) -> usize {
        self.stepper.executor.woken_bytes()
    }
}

/// A rank of a group. An error means that the device is beyond repair; any lesser failure fires
/// the epoch's abort.
impl Engine {
    /// See [`Executor::ticket`].
    pub fn ticket(&mut self) -> Result<Vec<u8>, DeviceError> {
        self.stepper.executor.ticket()
    }

    /// Blocks until the executor has joined, or the epoch's abort has fired.
    pub fn join(
        &mut self,
        context: &JoinContext,
        wake_peers: WakePeers,
    ) -> Result<(), DeviceError> {
        assert!(self.lockstep.is_none(), "the epoch before was never left");
        match self.stepper.executor.join(context) {
            Ok(collective) => self.lockstep = Some(Lockstep::new(collective, context, wake_peers)),
            Err(DeviceError(cause)) => {
                context.abort.fire(cause);
                self.stepper.executor.leave()?;
            }
        }
        Ok(())
    }

    /// Takes in another rank's call to the agreement `at`.
    pub fn wake(&mut self, at: GroupStep) {
        if let Some(lockstep) = &mut self.lockstep {
            lockstep.wake(at);
        }
    }

    /// `None` outside an epoch.
    pub fn next_action(&self) -> Option<LockstepAction> {
        self.lockstep.as_ref().map(|lockstep| lockstep.next)
    }

    /// Ends the epoch, if there is one. Every request is dropped with no further output, and so is
    /// the pool, which the epoch's last steps may have spoilt.
    pub fn leave(&mut self) -> Result<(), DeviceError> {
        self.stepper.clear();
        let Some(lockstep) = self.lockstep.take() else { return Ok(()) };
        lockstep.abort.fire("this rank has left");
        drop(lockstep);
        self.stepper.executor.leave()
    }
}
