//! A scheduler and an executor, advanced one step at a time by the caller.

use baton_core::{
    Backlog, BatchExecutionDescriptor, BatchMode, ConfigError, DecodeFirstScheduler, DispatchTable,
    InvalidRequest, PageChanges, QueueFull, Request, RequestId, RequestLimits, RequestOutput,
    SchedulerConfig, SchedulerStats,
};

use crate::{DeviceError, Executor, ExecutorInfo, STEPS_IN_FLIGHT_MAX};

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

/// What is fixed once an engine is built.
#[derive(Clone, Debug)]
pub struct EngineInfo {
    pub executor: ExecutorInfo,
    /// With the context limit as capped by the pool.
    pub scheduler: SchedulerConfig,
    /// Smallest first.
    pub captured: Vec<BatchExecutionDescriptor>,
    pub vocab_size: u32,
    pub fingerprint: String,
    pub numerics_class: String,
}

impl EngineInfo {
    pub fn limits(&self) -> RequestLimits {
        RequestLimits { max_model_len: self.scheduler.max_model_len, vocab_size: self.vocab_size }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AdmitError {
    #[error(transparent)]
    Invalid(#[from] InvalidRequest),
    #[error(transparent)]
    QueueFull(#[from] QueueFull),
    #[error("request id {} is already in flight; choose another", .0.0)]
    DuplicateId(RequestId),
}

/// A step as it was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    pub descriptor: BatchExecutionDescriptor,
    /// Before padding.
    pub num_tokens: u32,
    pub num_rows: u32,
}

/// What one call of [`Engine::step`] did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepReport {
    pub launch: Option<Launch>,
    /// In order; a request may have more than one.
    pub outputs: Vec<RequestOutput>,
    pub pages: PageChanges,
}

/// Launched steps by mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepCounts {
    pub uniform: u64,
    pub mixed: u64,
    pub eager: u64,
}

impl StepCounts {
    pub fn total(&self) -> u64 {
        self.uniform + self.mixed + self.eager
    }

    fn count(&mut self, mode: BatchMode) {
        match mode {
            BatchMode::Uniform => self.uniform += 1,
            BatchMode::Mixed => self.mixed += 1,
            BatchMode::Eager => self.eager += 1,
        }
    }
}

pub struct Engine {
    info: EngineInfo,
    scheduler: DecodeFirstScheduler,
    graphs: DispatchTable,
    executor: Box<dyn Executor>,
    /// How many steps are launched before the oldest is collected.
    depth: usize,
    steps: StepCounts,
    failure: Option<DeviceError>,
}

impl Engine {
    pub fn new(executor: Box<dyn Executor>, config: EngineConfig) -> Result<Self, ConfigError> {
        let device = executor.info().clone();
        let numerics_class = format!("{}/{}", config.fingerprint, device.numerics);
        let scheduler =
            DecodeFirstScheduler::new(config.scheduler, device.kv_pages, numerics_class.clone())?;
        let graphs = DispatchTable::new(config.capture);
        let info = EngineInfo {
            executor: device,
            scheduler: scheduler.config().clone(),
            captured: graphs.captured().to_vec(),
            vocab_size: config.vocab_size,
            fingerprint: config.fingerprint,
            numerics_class,
        };
        let depth = if config.overlap { STEPS_IN_FLIGHT_MAX } else { 1 };
        let steps = StepCounts::default();
        Ok(Self { info, scheduler, graphs, executor, depth, steps, failure: None })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    pub fn limits(&self) -> RequestLimits {
        self.info.limits()
    }

    pub fn scheduler(&self) -> &DecodeFirstScheduler {
        &self.scheduler
    }

    pub fn stats(&self) -> SchedulerStats {
        self.scheduler.stats()
    }

    pub fn steps(&self) -> StepCounts {
        self.steps
    }

    /// Whether `step` has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// A refusal changes nothing.
    pub fn submit(&mut self, id: RequestId, request: Request) -> Result<(), AdmitError> {
        if self.scheduler.is_unfinished(id) {
            return Err(AdmitError::DuplicateId(id));
        }
        request.validate(self.limits())?;
        self.info.scheduler.check_room(self.backlog(), request.tokens.len())?;
        self.enqueue(id, request);
        Ok(())
    }

    pub(crate) fn backlog(&self) -> Backlog {
        self.stats().waiting
    }

    /// For a request that has passed the checks of `submit` elsewhere.
    pub(crate) fn enqueue(&mut self, id: RequestId, request: Request) {
        self.scheduler.submit(id, request);
    }

    /// The next step reports the request's end, unless it has already ended.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// Launches a step if there is one to launch, then collects one unless the device could take
    /// another. After an error the executor is left alone, and every later call returns that error.
    pub fn step(&mut self) -> Result<StepReport, DeviceError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.advance().inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    fn advance(&mut self) -> Result<StepReport, DeviceError> {
        let launch = self.launch()?;
        let may_stay_in_flight = if launch.is_some() { self.depth - 1 } else { 0 };
        let pages = if self.scheduler.steps_in_flight() > may_stay_in_flight {
            self.scheduler.commit(self.executor.collect()?)
        } else {
            PageChanges::default()
        };
        Ok(StepReport { launch, outputs: self.scheduler.take_outputs(), pages })
    }

    fn launch(&mut self) -> Result<Option<Launch>, DeviceError> {
        let Some(plan) = self.scheduler.schedule() else { return Ok(None) };
        let shape = plan.shape();
        let descriptor = self.graphs.dispatch(shape);
        self.executor.forward(&plan, descriptor)?;
        self.executor.sample(&[])?;
        self.steps.count(descriptor.mode);
        let num_rows = plan.rows.len() as u32;
        Ok(Some(Launch { descriptor, num_tokens: shape.num_tokens, num_rows }))
    }
}
