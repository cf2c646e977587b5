//! A thread pool for jobs of tens of microseconds, several hundred of them a step.
//!
//! The caller works too, and waits only for items that a thread has claimed. So when other
//! processes keep a worker off the processor, the job goes on without it.

use std::{
    hint, io,
    marker::PhantomData,
    num::NonZeroUsize,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use baton_engine::ProgressCounter;

/// Longer than the gap between two jobs of a step, and about what it costs to wake a thread.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// The fewest values worth handing to another thread for element-wise work.
const ROW_VALUES_MIN: usize = 16 << 10;
/// The most work between two signs of progress: well under a second, even for the largest items.
const GRAINS_PER_ADVANCE: usize = 16;

pub(crate) struct Pool {
    pub progress: ProgressCounter,
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    threads: usize,
    /// Valid for as long as the job has unfinished items.
    job: AtomicPtr<Job<'static>>,
    grain: AtomicUsize,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

struct Job<'a> {
    work: &'a (dyn Fn(Range<usize>) + Sync),
    items: usize,
    caller: Thread,
}

impl Pool {
    pub fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            threads: threads.get(),
            job: AtomicPtr::default(),
            grain: AtomicUsize::new(1),
            unclaimed: AtomicUsize::new(0),
            unfinished: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let mut pool = Self { progress: ProgressCounter::default(), shared, workers: Vec::new() };
        for index in 1..threads.get() {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("baton-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve())?);
        }
        Ok(pool)
    }

    /// Calls `work` on disjoint ranges that cover `0..items`, and returns when every call has. A
    /// thread takes at least `grain` items at a time, while there are that many.
    pub fn run(&mut self, items: usize, grain: usize, work: impl Fn(Range<usize>) + Sync) {
        let grain = grain.max(1);
        let run_items = grain.saturating_mul(GRAINS_PER_ADVANCE);
        let work = |items: Range<usize>| {
            for start in items.clone().step_by(run_items) {
                work(start..start + run_items.min(items.end - start));
                self.progress.advance();
            }
        };
        if items <= grain || self.workers.is_empty() {
            return work(0..items);
        }
        let job = Job { work: &work, items, caller: thread::current() };
        let shared = &*self.shared;
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Ordering::Relaxed);
        shared.grain.store(grain, Ordering::Relaxed);
        shared.unfinished.store(items, Ordering::Relaxed);
        shared.unclaimed.store(items, Ordering::Release);
        for worker in self.workers.iter().take(items.div_ceil(grain) - 1) {
            worker.thread().unpark();
        }
        shared.help();
        wait_until(|| shared.unfinished.load(Ordering::Acquire) == 0);
        assert!(!shared.panicked.swap(false, Ordering::Relaxed), "a job of the pool panicked");
    }

    /// Calls `work` with the index and the contents of each row of `width` values.
    pub fn for_rows<T: Send>(
        &mut self,
        values: &mut [T],
        width: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_rows_with_grain(values, width, ROW_VALUES_MIN / width, work);
    }

    /// As [`Self::for_rows`], for work so heavy that `grain` rows are worth a thread.
    pub fn for_rows_with_grain<T: Send>(
        &mut self,
        values: &mut [T],
        width: usize,
        grain: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let rows = values.len() / width;
        let values = Disjoint::new(values);
        self.run(rows, grain, |rows| {
            // SAFETY: `run` gives each row to one call.
            rows.for_each(|row| work(row, unsafe { values.part(row * width, width) }));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("workers catch the panics of jobs");
        }
    }
}

impl Shared {
    fn serve(&self) {
        let closed = || self.closed.load(Ordering::Acquire);
        while !closed() {
            self.help();
            wait_until(|| self.unclaimed.load(Ordering::Relaxed) > 0 || closed());
        }
    }

    /// Works until nothing is left to claim. Shares shrink, so that threads read long runs of
    /// memory at first and still finish together.
    fn help(&self) {
        let mut share = 0;
        while let Ok(left) =
            self.unclaimed.fetch_update(Ordering::Acquire, Ordering::Relaxed, |left| {
                share =
                    (left / (2 * self.threads)).max(self.grain.load(Ordering::Relaxed)).min(left);
                (left > 0).then_some(left - share)
            })
        {
            // SAFETY: the claim saw the store that published this job, and `run` keeps the job
            // alive until the claimed items are reported finished below.
            let job = unsafe { &*self.job.load(Ordering::Relaxed) };
            let first = job.items - left;
            if panic::catch_unwind(AssertUnwindSafe(|| (job.work)(first..first + share))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            let caller = job.caller.clone();
            if self.unfinished.fetch_sub(share, Ordering::AcqRel) == share {
                caller.unpark();
            }
        }
    }
}

/// Whoever makes `ready` true must unpark this thread afterwards.
fn wait_until(ready: impl Fn() -> bool) {
    let mut since = Instant::now();
    while !ready() {
        if since.elapsed() < SPIN_TIME {
            hint::spin_loop();
        } else {
            thread::park();
            since = Instant::now();
        }
    }
}

/// A slice whose parts are written by different threads.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only moves exclusive access to some elements to another thread.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No two parts that are in use at the same time may overlap.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range lies in the borrowed slice, and the caller keeps it exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn pool(threads: usize) -> Pool {
        Pool::new(NonZeroUsize::new(threads).unwrap()).unwrap()
    }

    #[test]
    fn every_item_runs_once_with_more_threads_than_cores() {
        let mut pool = pool(9);
        for job in 0..3000 {
            let mut counts = vec![0; job % 97];
            pool.for_rows_with_grain(&mut counts, 1, job % 5, |row, count| count[0] += row + 1);
            assert!(counts.iter().copied().eq(1..=job % 97), "job {job}");
        }
    }

    #[test]
    fn every_thread_takes_part() {
        let mut pool = pool(4);
        let leaders = AtomicUsize::new(0);
        let all_arrived = Barrier::new(4);
        for _ in 0..20 {
            pool.run(4, 1, |_| {
                leaders.fetch_add(all_arrived.wait().is_leader().into(), Ordering::Relaxed);
            });
        }
        assert_eq!(leaders.into_inner(), 20);
    }

    #[test]
    fn progress_is_counted_during_a_long_job() {
        let mut pool = pool(1);
        let progress = pool.progress.clone();
        pool.run(10 * GRAINS_PER_ADVANCE, 1, |items| {
            assert_eq!(progress.count() as usize, items.start / GRAINS_PER_ADVANCE);
        });
        assert_eq!(progress.count(), 10);
    }

    #[test]
    fn a_panic_reaches_the_caller() {
        let mut pool = pool(3);
        let job = AssertUnwindSafe(|| pool.run(64, 1, |items| assert!(!items.contains(&40))));
        assert!(panic::catch_unwind(job).is_err());
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn idle_workers_sleep() {
        let mut pool = pool(2);
        let (caller, both) = (thread::current().id(), Barrier::new(2));
        let worker = std::sync::OnceLock::new();
        pool.run(2, 1, |_| {
            both.wait();
            if thread::current().id() != caller {
                worker.get_or_init(|| std::fs::canonicalize("/proc/thread-self").unwrap());
            }
        });
        let status = worker.get().unwrap().join("status");
        let deadline = Instant::now() + Duration::from_secs(60);
        while !std::fs::read_to_string(&status).unwrap().contains("(sleeping)") {
            assert!(Instant::now() < deadline, "the worker is still spinning");
            thread::yield_now();
        }
    }
}
