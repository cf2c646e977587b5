//! The parts of a step: plan, launch, sample and commit.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use baton_core::{
    BatchExecutionDescriptor, DecodeFirstScheduler, DispatchTable, GroupStep, StepOutput, StepPlan,
};
use baton_grammar::Compiler;

use crate::images::Encodings;
use crate::masks::{MaskedRow, Matchers};
use crate::{
    Copier, DeviceError, Executor, Launch, MemoryPart, STEPS_IN_FLIGHT_MAX, Speculation,
    StepCounts, StepReport,
};

/// With this many tokens beyond one a row, a step lasts far longer than it takes to plan the next.
const LONG_STEP_TOKENS: u32 = 512;
/// How long a turn that has nothing else to do waits for a copy, or for an image. A new request may
/// wait as long.
const COPY_WAIT: Duration = Duration::from_millis(1);

/// What a step needs, alone or in a group.
pub(crate) struct Stepper {
    pub scheduler: DecodeFirstScheduler,
    pub graphs: DispatchTable,
    pub executor: Box<dyn Executor>,
    /// How many steps are launched before the oldest is collected.
    depth: usize,
    /// Whether a long step is in flight, on a worker that is not in a group. The next is then not
    /// planned ahead: requests that arrive meanwhile would miss it, and pause the decodes once more.
    /// A model that pools has no decodes, so its steps are always planned ahead.
    awaits_long_step: bool,
    vocab_size: u32,
    pub steps: StepCounts,
    pub matchers: Matchers,
    /// The masked rows of the latest step, while its sampling waits for the step before it.
    unsampled: Vec<MaskedRow>,
    pub speculation: Option<Speculation>,
    /// Present if the scheduler has tiers.
    pub copier: Option<Box<dyn Copier>>,
    /// Present if the executor takes images.
    encodings: Option<Encodings>,
    /// The parts of its memory that the executor has given up.
    pub asleep: Vec<MemoryPart>,
    /// From a sleep that discards the weights until some are loaded.
    pub lacks_weights: bool,
}

impl Stepper {
    pub fn new(
        scheduler: DecodeFirstScheduler,
        graphs: DispatchTable,
        executor: Box<dyn Executor>,
        overlap: bool,
        vocab_size: u32,
    ) -> Self {
        Self {
            scheduler,
            graphs,
            encodings: executor.image_encoder().map(Encodings::new),
            executor,
            depth: if overlap { STEPS_IN_FLIGHT_MAX } else { 1 },
            awaits_long_step: false,
            vocab_size,
            steps: StepCounts::default(),
            matchers: Matchers::new(Arc::new(Compiler::new(|| Err("the engine has none".into())))),
            unsampled: Vec::new(),
            speculation: None,
            copier: None,
            asleep: Vec::new(),
            lacks_weights: false,
        }
    }

    /// Forgets every request, step in flight and page of the pool.
    pub fn clear(&mut self) {
        while self.scheduler.awaits_copies() {
            self.exchange_copies(COPY_WAIT);
        }
        self.scheduler.clear();
        self.awaits_long_step = false;
        self.matchers.clear();
        self.unsampled.clear();
        self.speculation.iter_mut().for_each(Speculation::reset);
    }

    /// Waits until the image encoder has left the device alone.
    pub fn end_encodings(&mut self) {
        self.encodings.take().into_iter().for_each(Encodings::end);
    }

    /// Forgets the encoded images, and lets go of an encoder that the executor no longer has.
    pub fn renew_encodings(&mut self) {
        self.encodings = self.executor.image_encoder().map(Encodings::new);
    }

    /// Starts the loads that the scheduler wants, and tells it of the copies that have ended.
    fn exchange_copies(&mut self, patience: Duration) {
        let Some(copier) = &mut self.copier else { return };
        let patience = if self.scheduler.awaits_copies() { patience } else { Duration::ZERO };
        self.scheduler.take_loads().into_iter().for_each(|job| copier.start(job));
        copier.poll(patience).into_iter().for_each(|event| self.scheduler.finish_copy(event));
    }

    pub fn plan(&mut self, executor_is_idle: bool) -> Result<Option<StepPlan>, DeviceError> {
        self.exchange_copies(Duration::ZERO);
        let plan = self.schedule(executor_is_idle)?;
        let is_idle = plan.is_none() && executor_is_idle;
        let patience = if is_idle { COPY_WAIT } else { Duration::ZERO };
        self.exchange_copies(patience);
        if let Some(encodings) = &mut self.encodings {
            encodings.serve(&mut self.scheduler, patience)?;
        }
        Ok(plan)
    }

    /// Only a step that is planned while the executor has none in flight can have drafts.
    fn schedule(&mut self, executor_is_idle: bool) -> Result<Option<StepPlan>, DeviceError> {
        let Some(speculation) = &mut self.speculation else { return Ok(self.scheduler.schedule()) };
        let executor: &mut dyn Executor = &mut *self.executor;
        speculation.plan(
            &mut self.scheduler,
            &mut self.matchers,
            executor_is_idle.then_some(executor),
        )
    }

    /// Whether the step planned last must be collected before the next is planned.
    pub fn speculates(&self) -> bool {
        self.speculation.as_ref().is_some_and(Speculation::is_waiting)
    }

    pub fn commit(&mut self, output: StepOutput) {
        if let Some(speculation) = &mut self.speculation
            && self.scheduler.steps_in_flight() == 1
        {
            speculation.observe(&output);
        }
        self.scheduler.commit(output);
    }

    /// A step whose masks need the tokens of the one before is left to [`Self::sample_if_waiting`].
    pub fn launch(
        &mut self,
        plan: &StepPlan,
        descriptor: BatchExecutionDescriptor,
        at: GroupStep,
    ) -> Result<Launch, DeviceError> {
        // Even a rank with no request is called to pad the steps of the others.
        if !self.asleep.is_empty() || self.lacks_weights {
            return Err(DeviceError("it is asleep, and can take no step".into()));
        }
        self.executor.forward(plan, descriptor)?;
        let masked = self.matchers.masked_rows(plan, &self.scheduler);
        if masked.is_empty() || self.scheduler.steps_in_flight() == 1 {
            self.sample(&masked)?;
        } else {
            self.unsampled = masked;
        }
        self.steps.count(descriptor.mode);
        let (num_tokens, num_rows) = (plan.num_tokens(), plan.rows.len() as u32);
        Ok(Launch { at, descriptor, num_tokens, num_rows })
    }

    /// Follows each commit. The device is in the waiting step's forward pass while the masks are made.
    pub fn sample_if_waiting(&mut self) -> Result<(), DeviceError> {
        let masked = mem::take(&mut self.unsampled);
        if masked.is_empty() { Ok(()) } else { self.sample(&masked) }
    }

    fn sample(&mut self, masked: &[MaskedRow]) -> Result<(), DeviceError> {
        self.executor.sample(&self.matchers.masks(masked, &mut self.scheduler, self.vocab_size))
    }

    /// Takes all that has happened since the last report. Its pages are now known to be good, so
    /// they can be saved.
    pub fn report(&mut self, launch: Option<Launch>) -> StepReport {
        self.exchange_copies(Duration::ZERO);
        if let Some(copier) = &mut self.copier {
            self.scheduler.take_saves().into_iter().for_each(|job| copier.start(job));
        }
        let outputs = self.matchers.take_outputs(&mut self.scheduler);
        let (pages, pinned) = (self.scheduler.take_page_changes(), self.scheduler.take_pinned());
        StepReport { launch, outputs, pages, pinned }
    }

    pub fn may_stay_in_flight(&self, launch: Option<Launch>, speculates: bool) -> usize {
        if launch.is_some() && !speculates { self.depth - 1 } else { 0 }
    }

    pub fn advance_alone(&mut self) -> Result<StepReport, DeviceError> {
        let at = GroupStep { epoch: 0, step: self.steps.total() };
        let is_idle = self.scheduler.steps_in_flight() == 0;
        let plan = if self.awaits_long_step { None } else { self.plan(is_idle)? };
        let launch = plan.map(|plan| self.launch(&plan, self.graphs.dispatch(plan.shape()), at));
        let launch = launch.transpose()?;
        let staying = self.may_stay_in_flight(launch, self.speculates());
        self.awaits_long_step = staying > 0
            && !self.executor.info().runner.pools()
            && launch.is_some_and(|step| step.num_tokens - step.num_rows >= LONG_STEP_TOKENS);
        while self.scheduler.steps_in_flight() > staying {
            let output = self.executor.collect()?;
            self.commit(output);
            self.sample_if_waiting()?;
        }
        Ok(self.report(launch))
    }
}
