use std::time::Duration;

use baton_core::{CacheKey, Request};
use baton_router::{
    AttemptFailure, Backoff, LOSSES_MAX, QUARANTINE_TIME, Quarantine, Retries, RetryError,
    SILENCE_MAX, SUCCESSOR_WAIT_MAX, WATCHDOG_TICK, Watchdog,
};

use crate::router;

/// Each failure follows an acceptance. Only the last may end the request.
#[track_caller]
fn check(failures: &[AttemptFailure], want: Result<(), RetryError>) {
    let mut retries = Retries::default();
    let verdicts = failures.iter().map(|&failure| {
        retries.accepted();
        retries.after(failure, Duration::ZERO, 0.5).map(drop)
    });
    let mut verdicts: Vec<_> = verdicts.collect();
    assert_eq!(verdicts.pop(), Some(want));
    assert!(verdicts.iter().all(Result::is_ok));
}

#[test]
fn crashes_spend_the_budget_and_drains_do_not() {
    let worker = router(1, 0).1[0];
    let crash =
        |tokens_generated, alone| AttemptFailure::Crashed { worker, tokens_generated, alone };
    let budget = LOSSES_MAX as usize;
    check(&[crash(9, false), crash(0, false), crash(0, true)], Err(RetryError::Poisonous));
    check(&[crash(0, false); 3], Err(RetryError::BudgetSpent)); // others may be to blame
    check(&[crash(0, false), crash(0, false), crash(64, true)], Ok(())); // it went on well
    check(&vec![crash(64, false); budget], Ok(()));
    check(&vec![crash(64, false); budget + 1], Err(RetryError::BudgetSpent));
    check(&vec![AttemptFailure::Unsent(worker); budget + 1], Err(RetryError::BudgetSpent));
    check(&[AttemptFailure::Drained(worker); 100], Ok(()));
}

#[test]
fn a_new_request_is_refused_at_once_and_a_stream_waits_for_a_while() {
    let refused = AttemptFailure::Refused(router(1, 0).1[0]);
    let mut fresh = Retries::default();
    let verdicts = [refused; 4].map(|failure| fresh.after(failure, Duration::ZERO, 0.0));
    let at_once = Ok(Duration::ZERO);
    assert_eq!(verdicts, [at_once, at_once, at_once, Err(RetryError::NoRoom)]);

    let (mut stream, mut now, mut tries) = (Retries::default(), Duration::ZERO, 0);
    stream.accepted();
    while let Ok(delay) = stream.after(AttemptFailure::NoRoom, now, 0.0) {
        (now, tries) = (now + delay, tries + 1);
    }
    assert!((SUCCESSOR_WAIT_MAX..=SUCCESSOR_WAIT_MAX + Duration::from_secs(1)).contains(&now));
    assert_eq!(tries, 34);
}

#[test]
fn a_suspect_waits_for_a_worker_even_if_none_has_accepted_it() {
    let crash =
        AttemptFailure::Crashed { worker: router(1, 0).1[0], tokens_generated: 0, alone: false };
    let mut retries = Retries::default();
    for failure in [crash, crash, AttemptFailure::NoRoom] {
        assert!(retries.after(failure, Duration::ZERO, 0.0).is_ok());
    }
    assert_eq!(
        retries.after(AttemptFailure::NoRoom, SUCCESSOR_WAIT_MAX, 0.0),
        Err(RetryError::NoRoom)
    );
}

#[test]
fn delays_double_up_to_a_limit_and_jitter_takes_off_up_to_half() {
    let backoff = Backoff { first: Duration::from_secs(2), last: Duration::from_secs(10) };
    let rows = [(0, 0.0), (0, 1.0), (2, 0.0), (3, 0.0), (u32::MAX, 1.0)];
    assert_eq!(rows.map(|(n, jitter)| backoff.delay(n, jitter).as_secs()), [2, 1, 8, 10, 5]);
}

#[test]
fn a_quarantine_covers_one_prompt_of_one_audience_for_a_while() {
    let (mut quarantine, request) = (Quarantine::default(), Request::new(vec![1, 2]));
    quarantine.add("v1", &Request { tokens: vec![1, 2, 3], ..request.clone() }, Duration::ZERO);
    assert!(quarantine.holds("v1", &request, QUARANTINE_TIME / 2));
    assert!(!quarantine.holds("v1", &request, QUARANTINE_TIME));
    assert!(!quarantine.holds("v2", &request, Duration::ZERO));
    assert!(!quarantine.holds("v1", &Request::new(vec![1, 3]), Duration::ZERO));
    let stranger = Request { cache_key: CacheKey::new("other", ""), ..request };
    assert!(!quarantine.holds("v1", &stranger, Duration::ZERO));
}

#[test]
fn silence_is_noticed_one_tick_after_its_limit() {
    let mut watchdog = Watchdog::default();
    for _ in 0..2 {
        let ticks = (1..).find(|_| watchdog.tick()).unwrap();
        assert_eq!(WATCHDOG_TICK * ticks, SILENCE_MAX + WATCHDOG_TICK);
        watchdog.heard();
    }
}
