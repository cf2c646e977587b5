//! Chooses a batch from the jobs that could run now.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{Job, Load, Ticket};

/// By default each job runs alone.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Jobs are joined up to this many rows.
    pub max_rows: usize,
    /// A batch of such a size runs without waiting.
    pub preferred_rows: Vec<RangeInclusive<usize>>,
    /// How long a job may wait for others to join it.
    pub delay: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Take(Vec<Ticket>),
    Wait(Option<Instant>),
}

impl Policy {
    /// `jobs` come oldest first. A batch is the oldest, and the next oldest that have its shapes.
    pub(super) fn choose<'a>(
        &self,
        mut jobs: impl Iterator<Item = &'a Job>,
        load: Load,
        now: Instant,
    ) -> Choice {
        let Some(oldest) = jobs.next() else { return Choice::Wait(None) };
        let mut others = jobs.filter(|job| job.fits(oldest));
        let (mut tickets, mut rows, mut preferred) = (vec![oldest.ticket], oldest.rows, None);
        let is_full = loop {
            if self.preferred_rows.iter().any(|sizes| sizes.contains(&rows)) {
                preferred = Some(tickets.len());
            }
            if rows >= self.max_rows {
                break true;
            }
            let Some(job) = others.next() else { break false };
            if rows + job.rows > self.max_rows {
                break true;
            }
            tickets.push(job.ticket);
            rows += job.rows;
        };
        if load == Load::Busy && !is_full {
            return Choice::Wait(None);
        }
        let due = oldest.arrived + self.delay;
        // As in Triton, a delay that has run out sends all that there is, preferred or not.
        let has_run_out = !self.delay.is_zero() && now >= due;
        match preferred {
            Some(count) if !has_run_out => tickets.truncate(count),
            None if !is_full && now < due => return Choice::Wait(Some(due)),
            _ => {}
        }
        Choice::Take(tickets)
    }
}

#[cfg(test)]
mod tests {
    use super::super::simulation::job;
    use super::*;

    /// All jobs arrive at 0. `want` is the jobs that are taken, or the time to wait until.
    #[track_caller]
    fn check(
        (preferred, delay): (&[usize], u64),
        jobs: &[(usize, usize)],
        (load, now): (Load, u64),
        want: Result<&[u64], Option<u64>>,
    ) {
        let start = Instant::now();
        let at = |time| start + Duration::from_micros(time);
        let preferred_rows = preferred.iter().map(|&rows| rows..=rows).collect();
        let policy = Policy { max_rows: 8, preferred_rows, delay: Duration::from_micros(delay) };
        let jobs = jobs.iter().zip(0..).map(|(&(rows, width), id)| job(id, rows, width, start));
        let want = match want {
            Ok(tickets) => Choice::Take(tickets.iter().copied().map(Ticket).collect()),
            Err(until) => Choice::Wait(until.map(at)),
        };
        assert_eq!(policy.choose(Vec::from_iter(jobs).iter(), load, at(now)), want);
    }

    #[test]
    fn batches() {
        use Load::{Busy, Idle};
        // (preferred sizes, delay), (rows, width) of each job, (load, time), choice
        check((&[], 0), &[], (Idle, 0), Err(None));
        check((&[], 0), &[(2, 1), (1, 1), (3, 1)], (Idle, 0), Ok(&[0, 1, 2]));
        check((&[], 9), &[(2, 1), (1, 1)], (Idle, 8), Err(Some(9)));
        check((&[], 9), &[(2, 1), (1, 1)], (Idle, 9), Ok(&[0, 1]));
        check((&[], 9), &[(4, 1), (4, 1), (1, 1)], (Idle, 0), Ok(&[0, 1])); // full
        check((&[], 9), &[(4, 1), (5, 1), (1, 1)], (Idle, 0), Ok(&[0])); // no overtaking
        check((&[], 0), &[(1, 1), (1, 2), (1, 1)], (Idle, 0), Ok(&[0, 2])); // one shape
        check((&[2, 4], 9), &[(2, 1), (2, 1), (1, 1)], (Idle, 0), Ok(&[0, 1])); // the largest
        check((&[2, 4], 0), &[(2, 1), (2, 1), (1, 1)], (Idle, 5), Ok(&[0, 1]));
        check((&[2, 4], 9), &[(2, 1), (2, 1), (1, 1)], (Idle, 9), Ok(&[0, 1, 2])); // too late
        check((&[4], 9), &[(3, 1), (2, 1)], (Idle, 0), Err(Some(9))); // a request is never split
        check((&[], 0), &[(4, 1), (3, 1)], (Busy, 0), Err(None));
        check((&[], 0), &[(4, 1), (4, 1)], (Busy, 0), Ok(&[0, 1]));
    }
}
