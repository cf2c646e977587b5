//! The loop's own thread: it takes commands, steps and reports, until it is stopped or fails.

use std::any::Any;
use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use baton_core::Backlog;

use super::shared::{Command, Shared, State};
use super::timer::StepTimer;
use super::{Event, Unavailable};
use crate::{DeviceError, Engine, StepReport};

/// How long a loop may sleep before it looks whether its device has failed.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run_to_end(mut engine: Engine, shared: &Shared, mut listener: impl FnMut(Event)) {
    let steps = AssertUnwindSafe(|| run(&mut engine, shared, &mut listener));
    let reason = match panic::catch_unwind(steps) {
        Ok(Ok(())) => Unavailable::Stopped,
        Ok(Err(error)) => failed(error.0),
        Err(panic) => failed(panic_message(&*panic)),
    };
    listener(Event::Ended(shared.end(reason)));
}

fn run(
    engine: &mut Engine,
    shared: &Shared,
    listener: &mut impl FnMut(Event),
) -> Result<(), DeviceError> {
    let (mut commands, grouped) = (Vec::new(), engine.info().placement.is_grouped());
    let mut timer = StepTimer::default();
    while let Some(began) = wait_for_work(shared, engine.is_idle(), &mut commands) {
        if commands.is_empty() && engine.is_idle() {
            engine.check_device()?;
            shared.lock().busy_since = None;
            continue;
        }
        for command in commands.drain(..) {
            match command {
                Command::Run(task) => task(engine)?,
                Command::Submit(id, request) => engine.enqueue(id, *request),
                Command::Cancel(id) => engine.cancel(id),
                Command::ReportCachedPages => {
                    listener(Event::CachedPages(engine.scheduler().cached_pages()));
                }
            }
        }
        shared.review(engine);
        let report = engine.step()?;
        let step = timer.after_turn(engine, &report, began.elapsed());
        step.into_iter().for_each(|step| engine.observe_step(step));
        shared.lock().record(engine, &report, step);
        // The requests that were paused for the one that has just ended must not sleep with the loop.
        if engine.scheduler().is_idle() {
            shared.review(engine);
        }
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

pub(super) fn failed(cause: String) -> Unavailable {
    tracing::error!(cause, "the step loop has failed");
    Unavailable::Failed(cause)
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    format!("panic: {}", text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message"))
}
