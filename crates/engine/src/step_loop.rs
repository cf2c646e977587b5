//! An engine on a thread of its own. No call here waits for a step, except `join`.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use baton_core::{Backlog, Request, RequestId, SchedulerStats};
use baton_grammar::Compiler;

use crate::engine::Compiled;
use crate::{
    AdmitError, DeviceError, Engine, EngineInfo, Launch, SpeculationStats, StepCounts, StepReport,
};

/// How long one step may take before the loop counts as stuck. A full prefill step of a large model
/// on a CPU takes minutes.
pub const STALL_LIMIT_DEFAULT: Duration = Duration::from_secs(300);
/// How long a loop may sleep before it looks whether its device has failed.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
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

type Task = Box<dyn FnOnce(&mut Engine) -> Result<(), DeviceError> + Send>;

enum Command {
    Run(Task),
    Submit(RequestId, Box<Request>, Option<Compiled>),
    Cancel(RequestId),
    ReportCachedPages,
}

/// The lock is never held across a step or a call of the listener.
#[derive(Default)]
struct State {
    /// Bounded by the queue's limits, given that a request is cancelled at most once.
    commands: Vec<Command>,
    next_id: u64,
    /// Submitted since the current step began, so not yet in the engine's figures.
    unseen: Backlog,
    /// Accepted, and kept from the loop until their hand-offs end and their grammars are compiled.
    withheld: HashMap<RequestId, Box<Request>>,
    /// `waiting` includes `unseen` and `withheld`.
    stats: SchedulerStats,
    steps: StepCounts,
    speculation: SpeculationStats,
    recent: VecDeque<Launch>,
    busy_since: Option<Instant>,
    /// Why a rank's group is not whole.
    apart: Option<String>,
    ended: Option<Unavailable>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    wake: Condvar,
}

impl Shared {
    /// A panic must not keep its own cause from being reported, so poison is ignored.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, mut state: MutexGuard<'_, State>, command: Command) {
        if state.ended.is_none() {
            state.commands.push(command);
            drop(state);
            self.wake.notify_one();
        }
    }

    /// Runs on one of the compiler's threads. A request that has been cancelled costs nothing more.
    fn compile(&self, id: RequestId, compiler: &Compiler) {
        let inputs =
            |request: &Request| Some((request.grammar.clone()?, request.output().to_vec()));
        let found = self.lock().withheld.get(&id).and_then(|request| inputs(request));
        let Some((grammar, output)) = found else { return };
        let compiled = compiler.matcher(&grammar, &output).map(Box::new);
        let mut state = self.lock();
        if let Some(request) = state.withheld.remove(&id) {
            state.hand_over(id, request, Some(compiled));
            self.wake.notify_one();
        }
    }

    /// The first reason stands, and is returned.
    fn end(&self, reason: Unavailable) -> Unavailable {
        let reason = self.lock().ended.get_or_insert(reason).clone();
        self.wake.notify_one();
        reason
    }
}

/// Dropping it stops the loop.
pub struct StepLoop {
    info: EngineInfo,
    stall_limit: Duration,
    shared: Arc<Shared>,
    compiler: Arc<Compiler>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl StepLoop {
    /// `listener` runs on the loop's thread, between steps, and must not block.
    pub fn spawn(
        mut engine: Engine,
        stall_limit: Duration,
        mut listener: impl FnMut(Event) + Send + 'static,
    ) -> io::Result<Self> {
        let (info, compiler) = (engine.info().clone(), engine.compiler.clone());
        let shared = Arc::new(Shared::default());
        shared.lock().stats = engine.stats();
        shared.lock().apart = info.placement.is_grouped().then(|| "it has yet to form".into());
        let thread = thread::Builder::new().name("baton-step-loop".into()).spawn({
            let shared = Arc::clone(&shared);
            move || {
                let steps = AssertUnwindSafe(|| run(&mut engine, &shared, &mut listener));
                let reason = match panic::catch_unwind(steps) {
                    Ok(Ok(())) => Unavailable::Stopped,
                    Ok(Err(error)) => failed(error.0),
                    Err(panic) => failed(panic_message(&*panic)),
                };
                listener(Event::Ended(shared.end(reason)));
            }
        })?;
        Ok(Self { info, stall_limit, shared, compiler, thread: Mutex::new(Some(thread)) })
    }

    pub fn info(&self) -> &EngineInfo {
        &self.info
    }

    /// Accepts or refuses at once. An accepted request's outputs carry the id returned.
    pub fn submit(&self, request: Request) -> Result<RequestId, SubmitError> {
        self.accept(request).inspect(|&id| self.proceed(id, |_| {}))
    }

    /// Like [`Self::submit`], but the request only counts as waiting until [`Self::proceed`].
    pub fn accept(&self, request: Request) -> Result<RequestId, SubmitError> {
        request.validate(self.info.limits()).map_err(AdmitError::from)?;
        let tokens = request.tokens.len();
        let mut state = self.shared.lock();
        if let Some(problem) = self.problem(&state) {
            return Err(problem.into());
        }
        self.info.scheduler.check_room(state.stats.waiting, &request).map_err(AdmitError::from)?;
        state.stats.waiting = state.stats.waiting.with(tokens);
        state.next_id += 1;
        let id = RequestId(state.next_id);
        state.withheld.insert(id, Box::new(request));
        Ok(id)
    }

    /// Lets an accepted request run, unless it has been cancelled. `update` may add to it what was
    /// computed elsewhere, and must leave it valid or finished.
    pub fn proceed(&self, id: RequestId, update: impl FnOnce(&mut Request)) {
        let mut state = self.shared.lock();
        let Some(mut request) = state.withheld.remove(&id) else { return };
        update(&mut request);
        if request.grammar.is_some() {
            state.withheld.insert(id, request);
            drop(state);
            let shared = Arc::clone(&self.shared);
            self.compiler.spawn(move |compiler| shared.compile(id, compiler));
        } else {
            state.hand_over(id, request, None);
            drop(state);
            self.shared.wake.notify_one();
        }
    }

    /// Takes effect before the next step is planned.
    pub fn cancel(&self, id: RequestId) {
        let mut state = self.shared.lock();
        // The engine reports its end, and takes both commands before it plans.
        if let Some(request) = state.withheld.remove(&id) {
            state.hand_over(id, request, None);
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
        self.shared.end(failed(cause))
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

impl State {
    fn busy_for(&self) -> Duration {
        self.busy_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn hand_over(&mut self, id: RequestId, request: Box<Request>, compiled: Option<Compiled>) {
        self.unseen = self.unseen.with(request.tokens.len());
        self.commands.push(Command::Submit(id, request, compiled));
    }

    fn record(&mut self, engine: &Engine, launch: Option<Launch>) {
        self.stats = engine.stats();
        self.stats.waiting.requests += self.unseen.requests;
        self.stats.waiting.tokens += self.unseen.tokens;
        for request in self.withheld.values() {
            self.stats.waiting = self.stats.waiting.with(request.tokens.len());
        }
        self.steps = engine.steps();
        self.speculation = engine.speculation();
        self.busy_since = None;
        self.recent.extend(launch);
        if self.recent.len() > RECENT_LAUNCHES_MAX {
            self.recent.pop_front();
        }
    }
}

fn run(
    engine: &mut Engine,
    shared: &Shared,
    listener: &mut impl FnMut(Event),
) -> Result<(), DeviceError> {
    let (mut commands, grouped) = (Vec::new(), engine.info().placement.is_grouped());
    while let Some(began) = wait_for_work(shared, engine.is_idle(), &mut commands) {
        if commands.is_empty() && engine.is_idle() {
            engine.check_device()?;
            shared.lock().busy_since = None;
            continue;
        }
        for command in commands.drain(..) {
            match command {
                Command::Run(task) => task(engine)?,
                Command::Submit(id, request, compiled) => engine.enqueue(id, *request, compiled),
                Command::Cancel(id) => engine.cancel(id),
                Command::ReportCachedPages => {
                    listener(Event::CachedPages(engine.scheduler().cached_pages()));
                }
            }
        }
        let report = engine.step()?;
        shared.lock().record(engine, report.launch);
        // Of a rank's three moves in a step, two have nothing to tell.
        if !grouped || report != StepReport::default() {
            listener(Event::Step { began, report });
        }
    }
    if grouped { engine.leave() } else { Ok(()) }
}

/// Sleeps a while if there is nothing to do, then takes the commands and marks the start of a step.
/// Returns `None` once the loop is to stop.
fn wait_for_work(shared: &Shared, idle: bool, commands: &mut Vec<Command>) -> Option<Instant> {
    let asleep = |state: &mut State| idle && state.commands.is_empty() && state.ended.is_none();
    let woken = shared.wake.wait_timeout_while(shared.lock(), IDLE_CHECK_INTERVAL, asleep);
    let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
    if state.ended.is_some() {
        return None;
    }
    mem::swap(&mut state.commands, commands);
    state.unseen = Backlog::default();
    Some(*state.busy_since.insert(Instant::now()))
}

fn failed(cause: String) -> Unavailable {
    tracing::error!(cause, "the step loop has failed");
    Unavailable::Failed(cause)
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!("panic: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message"))
}
