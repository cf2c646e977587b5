//! Infers the timeout of clients that state none, from when they hang up.
//!
//! Clients with a timeout hang up at about the same age, and people who press stop do not. Several
//! such hang-ups make a timeout *suspected*, which only defers requests. Deferring tests the
//! suspicion: if the deferred clients hang up too it is *confirmed*, and if they stay it is dropped.

use std::collections::VecDeque;
use std::time::Duration;

/// A timeout is suspected when `HANG_UPS_MIN` of the last `ENDINGS_KEPT` requests were abandoned at
/// ages within a factor of `AGE_SPREAD_MAX`.
const ENDINGS_KEPT: usize = 8;
const HANG_UPS_MIN: usize = 5;
const AGE_SPREAD_MAX: f64 = 1.3;
/// A client that leaves sooner has changed its mind, not waited too long.
const TIMEOUT_MIN: Duration = Duration::from_millis(200);
/// Hang-ups that are closer together count as one, like those of one request's `n` answers.
const HANG_UP_GAP_MIN: Duration = Duration::from_millis(20);
/// How late a hang-up may reach the worker.
const HANG_UP_DELAY_MAX: Duration = Duration::from_millis(300);
/// Hang-ups of deferred requests that confirm a timeout.
const CONFIRMATIONS_MIN: u32 = 4;
/// Patient clients get this long to show themselves before anybody is refused.
const CONFIRMATION_TIME_MIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Timeout {
    /// Clients hang up from this age on, and until `longest`.
    pub shortest: Duration,
    longest: Duration,
    suspected_at: Duration,
    /// Rises with each hang-up, and falls with each client that stays.
    support: usize,
    confirmations: u32,
}

impl Timeout {
    /// A client that is still there at this age has another timeout, or none.
    pub fn outlasted_at(self) -> Duration {
        self.longest.mul_f64(1.15) + HANG_UP_DELAY_MAX
    }

    /// `oldest` is the age of the oldest request whose client is still there.
    pub fn is_confirmed(self, oldest: Duration, now: Duration) -> bool {
        self.confirmations >= CONFIRMATIONS_MIN
            && now >= self.suspected_at + CONFIRMATION_TIME_MIN
            && oldest <= self.longest + HANG_UP_DELAY_MAX
    }
}

#[derive(Debug, Default)]
pub(super) struct TimeoutDetector {
    /// Newest first: the age of a request that was abandoned, or `None` for one that was answered.
    endings: VecDeque<Option<Duration>>,
    last_hang_up: Duration,
    timeout: Option<Timeout>,
}

impl TimeoutDetector {
    pub fn timeout(&self) -> Option<Timeout> {
        self.timeout
    }

    pub fn answered(&mut self) {
        self.record(None);
    }

    pub fn hung_up(&mut self, age: Duration, was_deferred: bool, now: Duration) {
        if age < TIMEOUT_MIN || now < self.last_hang_up + HANG_UP_GAP_MIN {
            return;
        }
        self.last_hang_up = now;
        self.record(Some(age));
        if let Some((shortest, longest)) = self.similar_ages() {
            let (suspected_at, support) = (now, HANG_UPS_MIN);
            let new = Timeout { shortest, longest, suspected_at, support, confirmations: 0 };
            let timeout = self.timeout.get_or_insert(new);
            timeout.shortest = timeout.shortest.min(shortest);
        }
        if let Some(timeout) = self.timeout.as_mut().filter(|timeout| age <= 2 * timeout.shortest) {
            timeout.longest = timeout.longest.max(age);
            timeout.support = (timeout.support + 1).min(2 * ENDINGS_KEPT);
            timeout.confirmations = timeout.confirmations.saturating_add(was_deferred.into());
        }
    }

    /// A client has stayed until [`Timeout::outlasted_at`].
    pub fn outlasted(&mut self) {
        self.unconfirm();
        let Some(timeout) = &mut self.timeout else { return };
        timeout.support -= 1;
        if timeout.support == 0 {
            *self = Self::default();
        }
    }

    /// The clients that come next may be others.
    pub fn unconfirm(&mut self) {
        if let Some(timeout) = &mut self.timeout {
            timeout.confirmations = 0;
        }
    }

    /// Drops a timeout that has not mattered for a while. The last overload ended at `calm_since`.
    pub fn expire(&mut self, calm_since: Duration, now: Duration) {
        let is_stale = |it: Timeout| now > calm_since.max(it.suspected_at) + 2 * it.longest;
        if self.timeout.is_some_and(is_stale) {
            *self = Self::default();
        }
    }

    fn record(&mut self, ending: Option<Duration>) {
        self.endings.truncate(ENDINGS_KEPT - 1);
        self.endings.push_front(ending);
    }

    fn similar_ages(&self) -> Option<(Duration, Duration)> {
        let mut ages: Vec<_> = self.endings.iter().flatten().copied().collect();
        ages.sort_unstable();
        let mut ranges = ages.windows(HANG_UPS_MIN).map(|ages| (ages[0], ages[HANG_UPS_MIN - 1]));
        ranges.find(|&(shortest, longest)| longest <= shortest.mul_f64(AGE_SPREAD_MAX))
    }
}
