//! Where a model's requests meet its instances: the batcher behind a lock, with a clock and limits.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::oneshot;

use crate::batch::Share;
use crate::batcher::{Batcher, DynamicBatcher, Job, Load, Lost, Next, SequenceBatcher, Ticket};
use crate::check::Checked;
use crate::config::{Batching, Settings};
use crate::{Error, ErrorKind, Statistics};

/// Of the inputs that wait for one model. An empty queue takes any request.
const QUEUED_BYTES_MAX: usize = 1 << 30;

pub type Outcome = Result<Share, Error>;
pub type Reply = oneshot::Sender<Outcome>;

pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
    max_requests: usize,
}

struct State {
    batcher: Box<dyn Batcher>,
    /// For each job in the batcher that has not begun to run, its reply and its bytes.
    waiting: HashMap<Ticket, (Reply, usize)>,
    waiting_bytes: usize,
    tickets: u64,
    instances: Vec<Status>,
    statistics: Statistics,
    is_closed: bool,
}

#[derive(Clone, PartialEq, Eq)]
enum Status {
    Starting,
    Running {
        batches: usize,
    },
    /// Its last start failed for this cause.
    Broken(String),
}

impl Queue {
    pub fn new(settings: &Settings, instances: usize) -> Self {
        let batcher: Box<dyn Batcher> = match settings.batching.clone() {
            Batching::Dynamic(policy) => Box::new(DynamicBatcher::new(policy)),
            Batching::Sequence(policy) => {
                let states = settings.states.iter().map(|state| state.initial.clone()).collect();
                Box::new(SequenceBatcher::new(policy, instances, states))
            }
        };
        let state = State {
            batcher,
            waiting: HashMap::new(),
            waiting_bytes: 0,
            tickets: 0,
            instances: vec![Status::Starting; instances],
            statistics: Statistics::default(),
            is_closed: false,
        };
        let max_requests = settings.queue.max_requests;
        Self { state: Mutex::new(state), changed: Condvar::new(), max_requests }
    }

    /// Destructors take the lock, and must not panic in their turn.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has every instance look at the queue again afterwards.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    pub fn add(&self, request: Checked, reply: Reply) -> Result<Ticket, Error> {
        let Checked { rows, inputs, sequence, .. } = request;
        let bytes = inputs.iter().map(|input| input.data.len()).sum();
        self.change(|state| {
            if let Some(cause) = state.cause_of_outage() {
                return Err(ErrorKind::Unavailable.because(cause));
            }
            state.tickets += 1;
            let (ticket, arrived) = (Ticket(state.tickets), Instant::now());
            let job =
                Job { ticket, arrived, rows, inputs, sequence, states: Vec::new(), row: None };
            let (count, all_bytes) = (state.waiting.len(), state.waiting_bytes + bytes);
            let is_full = count >= self.max_requests || count > 0 && all_bytes > QUEUED_BYTES_MAX;
            if is_full && !state.batcher.is_awaited(&job) {
                return Err(ErrorKind::Overloaded.because(format!(
                    "the model's queue is full; it holds {} requests or 1 GiB",
                    self.max_requests
                )));
            }
            state.batcher.add(job, arrived)?;
            state.waiting.insert(ticket, (reply, bytes));
            state.waiting_bytes = all_bytes;
            Ok(ticket)
        })
    }

    /// Fails a request with `error`, unless it has begun to run.
    pub fn withdraw(&self, ticket: Ticket, error: Error) {
        self.change(|state| state.withdraw(ticket, error));
    }

    /// Blocks until there is a batch for `instance`. `None` once the queue is closed, or once
    /// `has_ended` holds at a change.
    pub fn take(
        &self,
        instance: usize,
        has_ended: impl Fn() -> bool,
    ) -> Option<(Vec<Job>, Vec<Reply>)> {
        let mut state = self.lock();
        while !state.is_closed && !has_ended() {
            let now = Instant::now();
            state = match state.next(instance, now) {
                Next::Run(jobs) => {
                    let replies = jobs.iter().filter_map(|job| state.remove(job.ticket)).collect();
                    *state.batches(instance) += 1;
                    self.changed.notify_all();
                    return Some((jobs, replies));
                }
                Next::Wait(Some(until)) => {
                    let waited = self.changed.wait_timeout(state, until - now);
                    waited.unwrap_or_else(PoisonError::into_inner).0
                }
                Next::Wait(None) => {
                    self.changed.wait(state).unwrap_or_else(PoisonError::into_inner)
                }
            };
        }
        None
    }

    /// Answers the jobs of a batch that `instance` took.
    pub fn finish(
        &self,
        instance: usize,
        jobs: &[Job],
        replies: Vec<Reply>,
        mut outcomes: Vec<Outcome>,
    ) {
        self.change(|state| {
            let now = Instant::now();
            *state.batches(instance) -= 1;
            for ((job, reply), outcome) in jobs.iter().zip(&replies).zip(&mut outcomes) {
                let states = match outcome {
                    // Its client cannot know whether it ran.
                    Ok(_) if reply.is_closed() => Err("one of its requests was cancelled"),
                    Ok(share) => Ok(std::mem::take(&mut share.states)),
                    Err(error) if error.kind == ErrorKind::Failed => {
                        Err("one of its requests failed")
                    }
                    Err(_) => Err("the model's process crashed"),
                };
                let lost = state.batcher.finish(job, states, now);
                state.fail(lost);
            }
        });
        for (reply, outcome) in replies.into_iter().zip(outcomes) {
            reply.send(outcome).ok();
        }
    }

    pub fn started(&self, instance: usize) {
        self.change(|state| {
            state.instances[instance] = Status::Running { batches: 0 };
            state.batcher.started(instance);
        });
    }

    /// Makes the threads in [`take`](Self::take) look whether their process has ended.
    pub fn wake(&self) {
        self.change(|_| ());
    }

    /// Ends the instance's sequences. Other requests wait for it to start again.
    pub fn crashed(&self, instance: usize, cause: &str) {
        self.change(|state| {
            state.instances[instance] = Status::Starting;
            state.statistics.crashes += 1;
            let lost = state.batcher.stopped(instance, cause);
            state.fail(lost);
        });
    }

    /// If no instance is left, requests fail until one has started.
    pub fn failed_to_start(&self, instance: usize, cause: String) {
        self.change(|state| {
            state.instances[instance] = Status::Broken(cause);
            state.fail_all_in_outage();
        });
    }

    pub fn close(&self) {
        self.change(|state| {
            state.is_closed = true;
            state.fail_all_in_outage();
        });
    }

    pub fn is_closed(&self) -> bool {
        self.lock().is_closed
    }

    pub fn is_ready(&self) -> bool {
        let state = self.lock();
        !state.is_closed && state.instances.iter().any(|it| matches!(it, Status::Running { .. }))
    }

    pub fn count(&self, change: impl FnOnce(&mut Statistics)) {
        change(&mut self.lock().statistics);
    }

    pub fn statistics(&self) -> Statistics {
        let state = self.lock();
        Statistics { live_sequences: state.batcher.live_sequences(), ..state.statistics.clone() }
    }
}

impl State {
    fn next(&mut self, instance: usize, now: Instant) -> Next {
        let batches = *self.batches(instance);
        match batches {
            0 => self.batcher.next(instance, Load::Idle, now),
            // An idle instance would run the batch sooner.
            _ if self.instances.contains(&Status::Running { batches: 0 }) => Next::Wait(None),
            _ => self.batcher.next(instance, Load::Busy, now),
        }
    }

    fn batches(&mut self, instance: usize) -> &mut usize {
        match &mut self.instances[instance] {
            Status::Running { batches } => batches,
            _ => unreachable!("an instance takes batches only while it is running"),
        }
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Reply> {
        let (reply, bytes) = self.waiting.remove(&ticket)?;
        self.waiting_bytes -= bytes;
        Some(reply)
    }

    fn withdraw(&mut self, ticket: Ticket, error: Error) {
        if self.waiting.contains_key(&ticket) {
            let mut lost = self
                .batcher
                .withdraw(ticket, &format!("one of its requests did not run ({error})"));
            lost.push((ticket, error));
            self.fail(lost);
        }
    }

    fn fail(&mut self, lost: Lost) {
        for (ticket, error) in lost {
            self.remove(ticket).expect("the job was waiting").send(Err(error)).ok();
        }
    }

    fn fail_all_in_outage(&mut self) {
        if let Some(cause) = self.cause_of_outage() {
            for ticket in Vec::from_iter(self.waiting.keys().copied()) {
                self.withdraw(ticket, ErrorKind::Unavailable.because(&cause));
            }
        }
    }

    fn cause_of_outage(&self) -> Option<String> {
        if self.is_closed {
            return Some("the server is stopping".into());
        }
        let is_out = self.instances.iter().all(|status| matches!(status, Status::Broken(_)));
        match self.instances.first() {
            Some(Status::Broken(cause)) if is_out => {
                Some(format!("the model cannot start: {cause}"))
            }
            _ => None,
        }
    }
}
