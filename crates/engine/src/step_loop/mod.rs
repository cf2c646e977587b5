//! An engine on a thread of its own. No call here waits for a step, except `join`.

mod shared;
mod timer;
mod turns;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use baton_core::{AdmissionController, Request, RequestId, SchedulerStats};

use self::shared::{Command, Shared, State};
use crate::{
    AdmitError, DeviceError, Engine, EngineInfo, Launch, SpeculationStats, StepCounts, StepReport,
};

/// How long one step may take before the loop counts as stuck. A full prefill step of a large model
/// on a CPU takes minutes.
pub const STALL_LIMIT_DEFAULT: Duration = Duration::from_secs(300);
/// Launches that are remembered for inspection.
pub const RECENT_LAUNCHES_MAX: usize = 64;

/// What the loop tells its listener, in order.
#[derive(Debug)]
pub enum Event {
    /// A request that starts in this report was launched at `began`.
    Step { began: Instant, report: StepReport },
    /// Every cached page, as asked for by [`StepLoop::request_cached_pages`].
    CachedPages(Vec<u64>),
    /// Requests that are unfinished get no more output. From the loop, it is the last event.
    Ended(Unavailable),
}

/// Why the loop takes no requests.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the worker's step loop has been stuck in one step for {} s", .0.as_secs())]
    Stalled(Duration),
    #[error("the worker has failed and must be restarted: {0}")]
    Failed(String),
    /// The only one that is no fault of this worker, which stays live.
    #[error("the worker's group is not whole: {0}")]
    Apart(String),
    #[error("the worker is stopping")]
    Stopped,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Refused(#[from] AdmitError),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
}

/// The loop as of its latest step.
#[derive(Clone, Debug)]
pub struct Status {
    /// Requests that the loop has not seen yet count as waiting.
    pub stats: SchedulerStats,
    pub steps: StepCounts,
    pub speculation: SpeculationStats,
    /// Time spent in the current step; zero when idle.
    pub busy_for: Duration,
    pub problem: Option<Unavailable>,
}

/// Dropping it stops the loop.
pub struct StepLoop {
    info: EngineInfo,
    stall_limit: Duration,
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl StepLoop {
    /// `listener` runs on the loop's thread, between steps, and must not block.
    pub fn spawn(
        engine: Engine,
        stall_limit: Duration,
        listener: impl FnMut(Event) + Send + 'static,
    ) -> io::Result<Self> {
        let info = engine.info().clone();
        let shared = Arc::new(Shared::new(info.scheduler.clone()));
        shared.lock().stats = engine.stats();
        shared.lock().apart = info.placement.is_grouped().then(|| "it has yet to form".into());
        let thread = thread::Builder::new().name("baton-step-loop".into()).spawn({
            let shared = Arc::clone(&shared);
            move || turns::run_to_end(engine, &shared, listener)
        })?;
        Ok(Self { info, stall_limit, shared, thread: Mutex::new(Some(thread)) })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// Accepts or refuses at once. An accepted request's outputs carry the id returned.
    pub fn submit(&self, request: Request) -> Result<RequestId, SubmitError> {
        self.accept(request, None).inspect(|&id| self.proceed(id, |_| {}))
    }

    /// Like [`Self::submit`], but the request only counts as waiting until [`Self::proceed`].
    /// `timeout` is the time until its deadline. It bears only on admission, and ends nothing.
    pub fn accept(
        &self,
        request: Request,
        timeout: Option<Duration>,
    ) -> Result<RequestId, SubmitError> {
        self.info.validate(&request).map_err(AdmitError::from)?;
        let tokens = request.tokens.len();
        let mut state = self.shared.lock();
        if let Some(problem) = self.problem(&state) {
            return Err(problem.into());
        }
        let (id, backlog, now) = (RequestId(state.next_id + 1), state.stats.waiting, state.now());
        state.admission.admit(id, &request, timeout, backlog, now).map_err(AdmitError::from)?;
        (state.next_id, state.stats.waiting) = (id.0, backlog.with(tokens));
        state.withheld.insert(id, Box::new(request));
        Ok(id)
    }

    /// Lets an accepted request run, unless it has been cancelled. `update` may add to it what was
    /// computed elsewhere, and must leave it valid or finished.
    pub fn proceed(&self, id: RequestId, update: impl FnOnce(&mut Request)) {
        let mut state = self.shared.lock();
        let Some(mut request) = state.withheld.remove(&id) else { return };
        update(&mut request);
        state.hand_over(id, request);
        drop(state);
        self.shared.wake.notify_one();
    }

    /// Takes effect before the next step is planned.
    pub fn cancel(&self, id: RequestId) {
        self.end_early(id, AdmissionController::cancel);
    }

    /// Cancels a request whose client has left, which shows how long clients wait.
    pub fn cancel_abandoned(&self, id: RequestId) {
        self.end_early(id, AdmissionController::abandon);
    }

    fn end_early(&self, id: RequestId, report: fn(&mut AdmissionController, RequestId, Duration)) {
        let mut state = self.shared.lock();
        let now = state.now();
        report(&mut state.admission, id, now);
        // The engine reports its end, and takes both commands before it plans.
        if let Some(request) = state.withheld.remove(&id) {
            state.hand_over(id, request);
        }
        self.shared.send(state, Command::Cancel(id));
    }

    /// Asks for an [`Event::CachedPages`], to which the changes of later steps apply.
    pub fn request_cached_pages(&self) {
        let state = self.shared.lock();
        if !state.commands.iter().any(|command| matches!(command, Command::ReportCachedPages)) {
            self.shared.send(state, Command::ReportCachedPages);
        }
    }

    /// Runs `task` on the loop's thread before the next step, unless the loop ends first. An error
    /// from it ends the loop.
    pub fn run(&self, task: impl FnOnce(&mut Engine) -> Result<(), DeviceError> + Send + 'static) {
        self.shared.send(self.shared.lock(), Command::Run(Box::new(task)));
    }

    /// A rank refuses requests for as long as a `cause` is set, as one is at the start.
    pub fn set_apart(&self, cause: Option<String>) {
        let mut state = self.shared.lock();
        if cause.is_some() {
            // They end with the epoch, like the engine's requests.
            state.withheld.clear();
            state.admission.clear();
        }
        state.apart = cause;
    }

    pub fn status(&self) -> Status {
        let state = self.shared.lock();
        Status {
            stats: state.stats,
            steps: state.steps,
            speculation: state.speculation,
            busy_for: state.busy_for(),
            problem: self.problem(&state),
        }
    }

    /// Oldest first.
    pub fn recent_launches(&self) -> Vec<Launch> {
        self.shared.lock().recent.iter().copied().collect()
    }

    fn problem(&self, state: &State) -> Option<Unavailable> {
        let busy_for = state.busy_for();
        let stalled = (busy_for > self.stall_limit).then_some(Unavailable::Stalled(busy_for));
        state.ended.clone().or(stalled).or_else(|| state.apart.clone().map(Unavailable::Apart))
    }

    /// Ends the loop after its current step. Returns why it ended, which may be an earlier failure.
    pub fn stop(&self) -> Unavailable {
        self.shared.end(Unavailable::Stopped)
    }

    /// Gives up on a loop whose thread will not come back: it has failed, and `join` does not wait.
    pub fn abandon(&self, cause: String) -> Unavailable {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.shared.end(turns::failed(cause))
    }

    /// Waits until a stopped loop has dropped its executor, or is past the stall limit.
    pub fn join(&self) {
        const POLL_INTERVAL: Duration = Duration::from_millis(5);
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (began, busy_for) = (Instant::now(), self.status().busy_for);
        while thread.as_ref().is_some_and(|thread| !thread.is_finished())
            && busy_for + began.elapsed() <= self.stall_limit
        {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for StepLoop {
    fn drop(&mut self) {
        self.stop();
    }
}
