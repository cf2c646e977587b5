//! What the loop's thread and its callers share.

use std::collections::{HashMap, VecDeque};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_core::{
    AdmissionController, Backlog, Request, RequestId, SchedulerConfig, SchedulerStats, StepSample,
};

use super::{RECENT_LAUNCHES_MAX, Unavailable};
use crate::{DeviceError, Engine, Launch, SpeculationStats, StepCounts, StepReport};

pub(super) type Task = Box<dyn FnOnce(&mut Engine) -> Result<(), DeviceError> + Send>;

pub(super) enum Command {
    Run(Task),
    Submit(RequestId, Box<Request>),
    Cancel(RequestId),
    ReportCachedPages,
}

/// The lock is never held across a step or a call of the listener.
pub(super) struct State {
    /// Bounded by the queue's limits, given that a request is cancelled at most once.
    pub commands: Vec<Command>,
    pub next_id: u64,
    pub admission: AdmissionController,
    /// Admission control counts time from here.
    epoch: Instant,
    /// Submitted since the current step began, so not yet in the engine's figures.
    pub unseen: Backlog,
    /// Accepted, and kept from the loop until their hand-offs end.
    pub withheld: HashMap<RequestId, Box<Request>>,
    /// `waiting` includes `unseen` and `withheld`.
    pub stats: SchedulerStats,
    pub steps: StepCounts,
    pub speculation: SpeculationStats,
    pub recent: VecDeque<Launch>,
    pub busy_since: Option<Instant>,
    /// Why a rank's group is not whole.
    pub apart: Option<String>,
    pub ended: Option<Unavailable>,
}

pub(super) struct Shared {
    state: Mutex<State>,
    pub wake: Condvar,
}

impl Shared {
    pub fn new(config: SchedulerConfig) -> Self {
        let state = State {
            commands: Vec::new(),
            next_id: 0,
            admission: AdmissionController::new(config),
            epoch: Instant::now(),
            unseen: Backlog::default(),
            withheld: HashMap::new(),
            stats: SchedulerStats::default(),
            steps: StepCounts::default(),
            speculation: SpeculationStats::default(),
            recent: VecDeque::new(),
            busy_since: None,
            apart: None,
            ended: None,
        };
        Self { state: Mutex::new(state), wake: Condvar::new() }
    }

    /// Pauses the requests that admission control sets aside, and resumes the others.
    pub fn review(&self, engine: &mut Engine) {
        let mut state = self.lock();
        let now = state.now();
        let paused = state.admission.review(engine.scheduler().is_idle(), now);
        drop(state);
        if let Some(paused) = paused {
            engine.scheduler_mut().set_paused(paused);
        }
    }

    /// A panic must not keep its own cause from being reported, so poison is ignored.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn send(&self, mut state: MutexGuard<'_, State>, command: Command) {
        if state.ended.is_none() {
            state.commands.push(command);
            drop(state);
            self.wake.notify_one();
        }
    }

    /// The first reason stands, and is returned.
    pub fn end(&self, reason: Unavailable) -> Unavailable {
        let reason = self.lock().ended.get_or_insert(reason).clone();
        self.wake.notify_one();
        reason
    }
}

impl State {
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub fn busy_for(&self) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn hand_over(&mut self, id: RequestId, request: Box<Request>) {
        self.unseen = self.unseen.with(request.tokens.len());
        self.commands.push(Command::Submit(id, request));
    }

    pub fn record(&mut self, engine: &Engine, report: &StepReport, step: Option<StepSample>) {
        let now = self.now();
        report.outputs.iter().for_each(|output| self.admission.observe_output(output, now));
        if let Some(step) = step {
            self.admission.observe_step(step);
        }
        self.stats = engine.stats();
        self.stats.waiting.requests += self.unseen.requests;
        self.stats.waiting.tokens += self.unseen.tokens;
        for request in self.withheld.values() {
            self.stats.waiting = self.stats.waiting.with(request.tokens.len());
        }
        self.steps = engine.steps();
        self.speculation = engine.speculation();
        self.busy_since = None;
        self.recent.extend(report.launch);
        if self.recent.len() > RECENT_LAUNCHES_MAX {
            self.recent.pop_front();
        }
    }
}
