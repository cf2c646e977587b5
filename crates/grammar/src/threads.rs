//! The threads that compile grammars and make masks, and the watchdog that interrupts them.

use std::collections::{HashMap, VecDeque};
use std::num::NonZero;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use llguidance::CancellationHandle;

/// Compiling recurses once for each property of an object. Only the pages that it touches count.
pub(crate) const STACK_BYTES: usize = 32 << 20;
/// The time for one mask, or for replaying an answer.
pub(crate) const MASK_SECONDS_MAX: u32 = 10;
/// The watchdog counts its own rounds, so time in which the process was stopped does not count.
const ROUNDS_PER_SECOND: u32 = 10;
/// The most threads that one grammar has at once.
const LANE_THREADS_MAX: usize = 16;

type Task = Box<dyn FnOnce() + Send>;

/// The tasks of one grammar. A lane gets half of the threads at most, and lanes take turns, so a
/// slow grammar does not keep the others from running.
#[derive(Default)]
pub(crate) struct Lane(Mutex<LaneState>);

#[derive(Default)]
struct LaneState {
    tasks: VecDeque<Task>,
    /// Its turns that are queued or running.
    turns: usize,
}

static TURNS: Mutex<VecDeque<Arc<Lane>>> = Mutex::new(VecDeque::new());
static TURN_QUEUED: Condvar = Condvar::new();
static WATCHED: LazyLock<Mutex<HashMap<ThreadId, Watched>>> = LazyLock::new(Mutex::default);

/// The first use starts the threads.
static LANE_THREADS: LazyLock<usize> = LazyLock::new(|| {
    let lane_threads =
        thread::available_parallelism().map_or(1, NonZero::get).min(LANE_THREADS_MAX);
    let start = |name: &str, stack_bytes, run: fn()| {
        let builder = thread::Builder::new().name(name.into()).stack_size(stack_bytes);
        builder.spawn(run).is_ok()
    };
    let has_watchdog = start("baton-grammar-watchdog", 256 << 10, run_watchdog);
    // Under a limit on address space, fewer will do.
    let started =
        (0..2 * lane_threads).take_while(|_| start("baton-grammar", STACK_BYTES, take_turns));
    let started = started.count();
    assert!(has_watchdog && started > 0, "no thread can be started");
    started.div_ceil(2)
});

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn push<T>(queue: &mut VecDeque<T>, item: T, is_urgent: bool) {
    if is_urgent { queue.push_front(item) } else { queue.push_back(item) }
}

impl Lane {
    /// An urgent task goes ahead of those that wait.
    pub fn spawn(self: &Arc<Self>, is_urgent: bool, task: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.0);
        push(&mut state.tasks, Box::new(task), is_urgent);
        if state.turns < *LANE_THREADS {
            state.turns += 1;
            push(&mut lock(&TURNS), self.clone(), is_urgent);
            TURN_QUEUED.notify_one();
        }
    }

    /// Runs one task. Returns whether the lane wants another turn.
    fn take_turn(&self) -> bool {
        let task = lock(&self.0).tasks.pop_front();
        task.into_iter().for_each(|task| task());
        let mut state = lock(&self.0);
        state.turns -= usize::from(state.tasks.is_empty());
        !state.tasks.is_empty()
    }
}

fn take_turns() {
    loop {
        let turns = TURN_QUEUED.wait_while(lock(&TURNS), |turns| turns.is_empty());
        let lane = turns.unwrap_or_else(PoisonError::into_inner).pop_front().expect("not empty");
        if lane.take_turn() {
            lock(&TURNS).push_back(lane);
        }
    }
}

struct Watched {
    parser: CancellationHandle,
    is_wanted: Box<dyn Fn() -> bool + Send>,
    rounds: u32,
}

/// Does `work`, and cancels its `parser` if it takes too long or is no longer wanted.
pub(crate) fn watch<T>(
    parser: CancellationHandle,
    is_wanted: impl Fn() -> bool + Send + 'static,
    work: impl FnOnce() -> T,
) -> T {
    let id = thread::current().id();
    lock(&WATCHED).insert(id, Watched { parser, is_wanted: Box::new(is_wanted), rounds: 0 });
    let result = work();
    lock(&WATCHED).remove(&id);
    result
}

fn run_watchdog() {
    loop {
        thread::sleep(Duration::from_secs(1) / ROUNDS_PER_SECOND);
        for watched in lock(&WATCHED).values_mut() {
            watched.rounds += 1;
            if watched.rounds > MASK_SECONDS_MAX * ROUNDS_PER_SECOND || !(watched.is_wanted)() {
                watched.parser.cancel();
            }
        }
    }
}
