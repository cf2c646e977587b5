//! Drives the batchers with random arrivals, cancellations, failures and crashes, and checks every
//! decision against a plain record of what each client has sent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_pt2::{DataType, Tensor};
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{ErrorKind, SequenceId};

const SEEDS: u64 = 300;
const STEPS: usize = 400;
const IDLE_LIMIT: Duration = Duration::from_micros(300);

pub fn job(ticket: u64, rows: usize, width: usize, arrived: Instant) -> Job {
    let inputs = vec![Tensor { shape: vec![rows, width], ..state(0) }];
    Job { ticket: Ticket(ticket), arrived, rows, inputs, sequence: None, states: vec![], row: None }
}

/// The simulated model's state is the ticket of the last request that it ran.
fn state(ticket: u64) -> Tensor {
    Tensor {
        datatype: DataType::Uint64,
        shape: vec![1],
        data: ticket.to_le_bytes().to_vec().into(),
    }
}

/// What is known of the sequence with one id.
#[derive(Default)]
struct Record {
    /// The last request that was accepted, unless that was an end.
    last_accepted: Option<u64>,
    /// Whether something may have cut it off since its last start was accepted.
    may_be_cut: bool,
    /// Where and when its last request ran.
    last_run: Option<(usize, Option<usize>, Instant)>,
}

struct World {
    random: ChaCha8Rng,
    batcher: Box<dyn Batcher>,
    policy: Policy,
    sequences: Option<SequencePolicy>,
    now: Instant,
    tickets: u64,
    /// Each job that waits, and the ticket whose state it must get.
    waiting: BTreeMap<Ticket, (Job, u64)>,
    /// For each instance that is up, the batches that it runs.
    running: Vec<Option<Vec<Vec<Job>>>>,
    records: BTreeMap<SequenceId, Record>,
    joined_batches: usize,
}

impl World {
    fn new(seed: u64, has_sequences: bool) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (max_rows, instances) = (random.random_range(1..=6), random.random_range(1..=3));
        let preferred = (1..=max_rows).filter(|_| random.random_bool(0.2));
        let preferred_rows = preferred.map(|rows| rows..=rows).collect();
        let delay = Duration::from_micros(random.random_range(0..3) * 20);
        let policy = Policy { max_rows, preferred_rows, delay };
        let keeps_rows = random.random();
        let slots = if keeps_rows { max_rows } else { random.random_range(1..=8) };
        let sequences =
            SequencePolicy { batches: policy.clone(), slots, keeps_rows, idle_limit: IDLE_LIMIT };
        let sequences = has_sequences.then_some(sequences);
        let batcher: Box<dyn Batcher> = match sequences.clone() {
            Some(policy) => Box::new(SequenceBatcher::new(policy, instances, vec![state(0)])),
            None => Box::new(DynamicBatcher::new(policy.clone())),
        };
        Self {
            random,
            batcher,
            policy,
            sequences,
            now: Instant::now(),
            tickets: 0,
            waiting: BTreeMap::new(),
            running: vec![None; instances],
            records: BTreeMap::new(),
            joined_batches: 0,
        }
    }

    fn step(&mut self) {
        self.now += Duration::from_micros(self.random.random_range(0..10));
        let instance = self.random.random_range(0..self.running.len());
        match self.random.random_range(0..100) {
            0..35 => self.arrive(),
            35..65 => drop(self.ask(instance)),
            65..90 => self.finish(instance, Ok(())),
            90..92 => self.finish(instance, Err("it failed")),
            92..94 => self.cancel(),
            94..95 => self.crash(instance),
            _ => self.start(instance),
        }
    }

    fn arrive(&mut self) {
        self.tickets += 1;
        let (rows, width) =
            (self.random.random_range(1..=self.policy.max_rows), self.random.random_range(1..=2));
        if self.sequences.is_none() {
            let job = job(self.tickets, rows, width, self.now);
            self.batcher.add(job.clone(), self.now).unwrap();
            self.waiting.insert(job.ticket, (job, 0));
            return;
        }
        let id = SequenceId::Number(self.random.random_range(1..10));
        let (start, end) = (self.random.random_bool(0.3), self.random.random_bool(0.2));
        let sequence = Some(Sequence { owner: String::new(), id: id.clone(), start, end });
        let job = Job { sequence, ..job(self.tickets, 1, width, self.now) };
        let record = self.records.entry(id).or_default();
        match self.batcher.add(job.clone(), self.now) {
            Ok(()) => {
                let previous =
                    if start { 0 } else { record.last_accepted.expect("it has started") };
                record.last_accepted = Some(self.tickets).filter(|_| !end);
                record.may_be_cut &= !start;
                self.waiting.insert(job.ticket, (job, previous));
            }
            Err(error) => {
                let was_idle = record.last_run.is_some_and(|(.., at)| at + IDLE_LIMIT <= self.now);
                let is_excused = match error.kind {
                    ErrorKind::SequenceLost => record.may_be_cut,
                    _ => record.last_accepted.is_none() || was_idle,
                };
                assert!(!start && is_excused, "{error}");
            }
        }
    }

    /// Says until when the instance is to wait, if it gets no batch.
    fn ask(&mut self, instance: usize) -> Option<Instant> {
        let batches = self.running[instance].as_ref().filter(|batches| batches.len() < 2)?;
        let load = if batches.is_empty() { Load::Idle } else { Load::Busy };
        match self.batcher.next(instance, load, self.now) {
            Next::Run(jobs) => {
                self.check_batch(instance, &jobs);
                self.running[instance].as_mut()?.push(jobs);
                None
            }
            Next::Wait(until) => {
                assert!(until.is_none_or(|until| until > self.now));
                if let (None, Load::Idle, Some((oldest, _))) =
                    (&self.sequences, load, self.waiting.values().next())
                {
                    assert_eq!(until, Some(oldest.arrived + self.policy.delay));
                }
                until
            }
        }
    }

    fn check_batch(&mut self, instance: usize, jobs: &[Job]) {
        self.joined_batches += usize::from(jobs.len() > 1);
        assert!(jobs.iter().map(|job| job.rows).sum::<usize>() <= self.policy.max_rows);
        assert!(jobs.iter().all(|job| job.inputs[0].shape[1] == jobs[0].inputs[0].shape[1]));
        let Some(policy) = &self.sequences else {
            assert_eq!(self.waiting.keys().next(), Some(&jobs[0].ticket), "the oldest goes first");
            return jobs.iter().for_each(|job| drop(self.waiting.remove(&job.ticket).unwrap()));
        };
        let others = Vec::from_iter(self.running.iter().flatten().flatten().flatten());
        for (index, job) in jobs.iter().enumerate() {
            let (_, previous) = self.waiting.remove(&job.ticket).expect("it runs once");
            assert_eq!(job.states, [state(previous)], "it gets the state of the request before it");
            assert!(others.iter().copied().chain(&jobs[..index]).all(|other| id(other) != id(job)));
            assert!(
                self.waiting.range(..job.ticket).all(|(_, (earlier, _))| id(earlier) != id(job))
            );
            assert_eq!(job.row.is_some_and(|row| row < policy.slots), policy.keeps_rows);
            assert!(!policy.keeps_rows || index == 0 || jobs[index - 1].row < job.row);
            if previous != 0 {
                let (was, row, _) = self.records[id(job)].last_run.unwrap();
                assert_eq!((was, row), (instance, job.row), "a sequence keeps its slot");
            }
        }
    }

    fn finish(&mut self, instance: usize, outcome: Result<(), &str>) {
        for job in self.running[instance].as_mut().and_then(Vec::pop).unwrap_or_default() {
            if let Some(sequence) = &job.sequence {
                let record = self.records.get_mut(&sequence.id).unwrap();
                record.last_run = Some((instance, job.row, self.now));
                record.may_be_cut |= outcome.is_err();
            }
            let lost =
                self.batcher.finish(&job, outcome.map(|()| vec![state(job.ticket.0)]), self.now);
            assert!(outcome.is_err() || lost.is_empty());
            self.lose(lost, |other| id(other) == id(&job));
        }
    }

    fn cancel(&mut self) {
        let Some(&ticket) = self.waiting.keys().choose(&mut self.random) else { return };
        let (job, _) = self.waiting.remove(&ticket).unwrap();
        if let Some(sequence) = &job.sequence {
            self.records.get_mut(&sequence.id).unwrap().may_be_cut = true;
        }
        let lost = self.batcher.withdraw(ticket, "it was cancelled");
        self.lose(lost, |other| id(other) == id(&job) && other.ticket > ticket);
    }

    fn crash(&mut self, instance: usize) {
        (0..2).for_each(|_| self.finish(instance, Err("it crashed")));
        if self.running[instance].take().is_none() {
            return;
        }
        let mut affected = Vec::new();
        for (id, record) in &mut self.records {
            if record.last_run.is_some_and(|(was, ..)| was == instance) {
                record.may_be_cut = true;
                // No later request may go on from what ran there.
                record.last_run = record.last_run.map(|(_, row, at)| (usize::MAX, row, at));
                affected.push(id.clone());
            }
        }
        let lost = self.batcher.stopped(instance, "it crashed");
        self.lose(lost, |job| affected.contains(id(job)));
    }

    fn start(&mut self, instance: usize) {
        self.running[instance].get_or_insert_default();
        self.batcher.started(instance);
    }

    fn lose(&mut self, lost: Lost, may_be_lost: impl Fn(&Job) -> bool) {
        for (ticket, error) in lost {
            let (job, previous) = self.waiting.remove(&ticket).expect("it is lost once");
            assert!(error.kind == ErrorKind::SequenceLost && previous != 0 && may_be_lost(&job));
        }
    }

    /// With no further arrivals, every job runs and every sequence is forgotten.
    fn drain(&mut self) {
        let instances = 0..self.running.len();
        instances.clone().for_each(|instance| self.start(instance));
        for _ in 0..4 * STEPS {
            let wakes = Vec::from_iter(instances.clone().map(|instance| self.ask(instance)));
            if self.running.iter().flatten().all(Vec::is_empty) {
                let Some(wake) = wakes.into_iter().flatten().min() else { break };
                self.now = wake;
            }
            instances.clone().for_each(|instance| self.finish(instance, Ok(())));
        }
        assert_eq!((self.waiting.len(), self.batcher.live_sequences()), (0, 0));
    }
}

fn id(job: &Job) -> &SequenceId {
    &job.sequence.as_ref().unwrap().id
}

fn simulate(has_sequences: bool) {
    let mut joined_batches = 0;
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let mut world = World::new(seed, has_sequences);
        (0..STEPS).for_each(|_| world.step());
        world.drain();
        joined_batches += world.joined_batches;
    }
    assert!(joined_batches > SEEDS as usize, "{joined_batches}");
}

#[test]
fn every_request_runs_once_in_a_batch_that_fits() {
    simulate(false);
}

#[test]
fn every_sequence_runs_in_order_on_its_slot_with_its_state() {
    simulate(true);
}
