//! One copy of a model: the threads that keep its process running and feed it batches.

use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, slice, thread};

use anyhow::{Context, Result};
use baton_pt2::{Lane, Launch, Package, Process, RunError};
use tokio::sync::oneshot;

use crate::batcher::{self, Job};
use crate::binding::Binding;
use crate::config::{Batching, Settings};
use crate::queue::{Outcome, Queue};
use crate::{ErrorKind, batch};

/// After a start that failed. A crash is followed by a start at once.
const RETRY_PAUSE: Duration = Duration::from_secs(2);

pub struct Instance {
    pub index: usize,
    pub launch: Launch,
    /// The model owns it, so that its files are gone as soon as the model is dropped.
    pub package: Weak<Package>,
    pub settings: Arc<Settings>,
    pub queue: Arc<Queue>,
}

struct Started {
    process: Arc<Process>,
    lanes: Vec<Lane>,
    binding: Binding,
}

impl Instance {
    /// Runs until the queue is closed, unless the first start fails. The receiver says which.
    pub fn spawn(self) -> io::Result<oneshot::Receiver<Result<Binding>>> {
        let (report, receiver) = oneshot::channel();
        thread::Builder::new().name("instance".into()).spawn(move || match self.start() {
            Ok(started) => {
                report.send(Ok(started.binding.clone())).ok();
                self.supervise(started);
            }
            Err(error) => drop(report.send(Err(error))),
        })?;
        Ok(receiver)
    }

    fn start(&self) -> Result<Started> {
        let package = self.package.upgrade().context("the model is no longer served")?;
        let (process, lanes, call) = Process::start(&package, &self.launch)?;
        let binding = Binding::new(&self.settings, &call, package.parameters())?;
        self.queue.started(self.index);
        Ok(Started { process, lanes, binding })
    }

    fn supervise(&self, first: Started) {
        let (model, mut started) = (&self.launch.name, Ok(first));
        while !self.queue.is_closed() {
            match started {
                Ok(started) => {
                    let cause = self.serve(started).to_string();
                    if self.queue.is_closed() {
                        return;
                    }
                    tracing::error!(model, "{cause}; starting it again");
                    self.queue.crashed(self.index, &cause);
                }
                Err(error) => {
                    tracing::error!(model, "the model's process cannot start: {error:#}");
                    self.queue.failed_to_start(self.index, format!("{error:#}"));
                    thread::sleep(RETRY_PAUSE);
                }
            }
            started = self.start();
        }
    }

    /// Returns when the process has ended, and its batches have been answered.
    fn serve(&self, Started { process, lanes, binding }: Started) -> RunError {
        thread::scope(|scope| {
            for lane in lanes {
                scope.spawn(|| self.feed(lane, &process, &binding));
            }
            let ending = process.wait().to_owned();
            self.queue.wake();
            RunError::Ended(ending)
        })
    }

    fn feed(&self, mut lane: Lane, process: &Process, binding: &Binding) {
        while let Some((jobs, replies)) = self.queue.take(self.index, || process.has_ended()) {
            let outcomes = self.run(&mut lane, binding, &jobs);
            self.queue.finish(self.index, &jobs, replies, outcomes);
        }
        process.kill();
    }

    fn run(&self, lane: &mut Lane, binding: &Binding, jobs: &[Job]) -> Vec<Outcome> {
        match batch::run(lane, &self.settings, binding, jobs) {
            Ok(shares) => {
                self.queue.count(|it| it.count_batch(shares[0].batch_size, shares[0].timings));
                shares.into_iter().map(Ok).collect()
            }
            // Each runs again alone, so that one request's bad values do not fail the others.
            Err(RunError::Failed(_)) if jobs.len() > 1 && !self.may_keep_state() => {
                jobs.iter().flat_map(|job| self.run(lane, binding, slice::from_ref(job))).collect()
            }
            Err(error) => jobs.iter().map(|job| Err(failure(job, &error))).collect(),
        }
    }

    /// A model with sequences and no implicit state remembers in its own buffers what it has run.
    fn may_keep_state(&self) -> bool {
        matches!(self.settings.batching, Batching::Sequence(_)) && self.settings.states.is_empty()
    }
}

fn failure(job: &Job, error: &RunError) -> crate::Error {
    let cause = error.to_string();
    match (error, &job.sequence) {
        (RunError::Failed(_), _) => ErrorKind::Failed.because(cause),
        (RunError::Ended(_), Some(sequence)) => batcher::lost(&sequence.id, &cause),
        (RunError::Ended(_), None) => ErrorKind::Unavailable.because(cause + ", and starts again"),
    }
}
