//! The engine's thread: liveness, failure and stopping.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{panic, thread};

use baton_engine::{
    AdmitError, DeviceError, Engine, Event, STALL_LIMIT_DEFAULT, StepLoop, SubmitError, Unavailable,
};
use baton_sim::Setup;

use crate::request;

const DEADLINE: Duration = Duration::from_secs(60);

fn spawn(engine: Engine, stall_limit: Duration) -> (StepLoop, Receiver<Event>) {
    let (sender, events) = mpsc::channel();
    (StepLoop::spawn(engine, stall_limit, move |event| drop(sender.send(event))).unwrap(), events)
}

/// A step loop that collects one step for each `()` sent, and freely once the sender is dropped.
fn gated(setup: &Setup, stall_limit: Duration) -> (StepLoop, Receiver<Event>, mpsc::Sender<()>) {
    let (gate, permits) = mpsc::channel();
    let engine = setup.engine_on(move || permits.recv().or(Ok(()))).unwrap();
    let (step_loop, events) = spawn(engine, stall_limit);
    (step_loop, events, gate)
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < DEADLINE, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

fn end(events: &Receiver<Event>) -> Unavailable {
    loop {
        if let Event::Ended(reason) = events.recv_timeout(DEADLINE).unwrap() {
            return reason;
        }
    }
}

#[test]
fn an_idle_loop_takes_no_steps_and_stays_live() {
    let stall_limit = Duration::from_millis(5);
    let (step_loop, events) = spawn(Setup::new(8).engine().unwrap(), stall_limit);
    assert!(events.recv_timeout(10 * stall_limit).is_err());
    assert_eq!(step_loop.status().problem, None);
}

#[test]
fn a_stuck_step_fails_liveness_until_it_ends() {
    let (step_loop, _events, gate) = gated(&Setup::new(8), Duration::from_millis(5));
    step_loop.submit(request('A', 4, 1)).unwrap();
    wait_until(|| matches!(step_loop.status().problem, Some(Unavailable::Stalled(_))));
    let refused = step_loop.submit(request('B', 4, 1));
    assert!(matches!(refused, Err(SubmitError::Unavailable(Unavailable::Stalled(_)))));
    drop(gate);
    wait_until(|| step_loop.status().problem.is_none());
}

#[test]
fn the_stall_clock_restarts_with_every_step() {
    let (step_loop, events, gate) = gated(&Setup::new(8), STALL_LIMIT_DEFAULT);
    step_loop.submit(request('A', 4, 10)).unwrap();
    for _ in 0..3 {
        wait_until(|| step_loop.status().busy_for > Duration::from_millis(20));
        let released = Instant::now();
        gate.send(()).unwrap();
        events.recv_timeout(DEADLINE).unwrap();
        assert!(step_loop.status().busy_for <= released.elapsed());
    }
}

#[test]
fn the_queue_is_bounded_while_a_step_blocks() {
    let mut setup = Setup::new(8);
    setup.scheduler.max_queued_tokens = 10;
    let (step_loop, _events, gate) = gated(&setup, STALL_LIMIT_DEFAULT);
    step_loop.submit(request('A', 6, 1)).unwrap();
    step_loop.submit(request('B', 4, 1)).unwrap();
    let refused = step_loop.submit(request('C', 1, 1));
    assert!(matches!(refused, Err(SubmitError::Refused(AdmitError::Overloaded(_)))));
    assert_eq!(step_loop.status().stats.waiting.tokens, 10);
    drop(gate);
    wait_until(|| step_loop.status().stats.waiting.requests == 0);
    step_loop.submit(request('C', 10, 1)).unwrap();
}

#[test]
fn a_device_error_or_a_panic_ends_the_loop_with_its_cause() {
    let faults: [fn() -> Result<(), DeviceError>; 3] = [
        || Err(DeviceError("bus fault 7".into())),
        || panic!("bus fault 7"),
        || panic::panic_any(format!("bus fault {}", 7)),
    ];
    for fault in faults {
        let (step_loop, events) = spawn(Setup::new(8).engine_on(fault).unwrap(), DEADLINE);
        step_loop.submit(request('A', 4, 1)).unwrap();
        let reason = end(&events);
        assert!(matches!(&reason, Unavailable::Failed(cause) if cause.contains("bus fault 7")));
        assert_eq!(step_loop.submit(request('B', 4, 1)), Err(reason.clone().into()));
        assert_eq!(step_loop.stop(), reason);
    }
}

#[test]
fn a_failed_step_caches_nothing_and_the_device_is_left_alone() {
    let mut failure = Some(DeviceError("bus fault".into()));
    let mut engine = Setup::new(8).engine_on(move || Err(failure.take().unwrap())).unwrap();
    assert!(engine.complete(vec![request('A', 40, 2)]).is_err());
    assert_eq!(engine.step().unwrap_err().0, "bus fault");
    assert!(engine.scheduler().cached_pages().is_empty());
}

#[test]
fn dropping_the_loop_stops_it() {
    let (step_loop, events) = spawn(Setup::new(8).engine().unwrap(), DEADLINE);
    drop(step_loop);
    assert_eq!(end(&events), Unavailable::Stopped);
}

#[test]
fn joining_gives_up_on_a_stuck_loop() {
    let (step_loop, events, _gate) = gated(&Setup::new(8), Duration::from_millis(5));
    step_loop.submit(request('A', 4, 1)).unwrap();
    wait_until(|| step_loop.status().problem.is_some());
    step_loop.stop();
    step_loop.join();
    assert!(!events.try_iter().any(|event| matches!(event, Event::Ended(_))));
}
