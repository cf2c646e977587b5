//! Batches the requests of sequences. A sequence holds a slot on one instance, and its requests run
//! there one at a time, in order. If one of them does not succeed, none after it runs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZero;
use std::time::{Duration, Instant};

use baton_pt2::Tensor;
use lru::LruCache;

use super::policy::Choice;
use super::slots::{Slot, Slots};
use super::{Batcher, Job, Load, Lost, Next, Policy, Ticket};
use crate::{Error, ErrorKind, Sequence, SequenceId};

/// For this many sequences that were cut off, the next request learns the cause.
const CAUSES_KEPT: NonZero<usize> = NonZero::new(16_384).unwrap();

#[derive(Clone, Debug)]
pub struct SequencePolicy {
    pub batches: Policy,
    /// Of each instance.
    pub slots: usize,
    /// Whether a slot is a row of the batch, as under Triton's strategy `direct`.
    pub keeps_rows: bool,
    pub idle_limit: Duration,
}

/// A sequence's owner and id.
type Key = (String, SequenceId);

struct Live {
    slot: Option<Slot>,
    waiting: VecDeque<Job>,
    is_running: bool,
    /// Whether a request that does not start it again may follow.
    is_open: bool,
    states: Vec<Tensor>,
    last_active: Instant,
}

pub struct SequenceBatcher {
    policy: SequencePolicy,
    initial_states: Vec<Tensor>,
    slots: Slots,
    live: BTreeMap<Key, Live>,
    // A live sequence that is not running is in one of the next three, as `update` sees to.
    /// Those that have no slot, by their first jobs.
    backlog: BTreeMap<Ticket, Key>,
    /// For each instance, those that can run, by their first jobs.
    ready: Vec<BTreeMap<Ticket, Key>>,
    /// Those that have no job, by the time of their last.
    idle: BTreeSet<(Instant, Key)>,
    cut_off: LruCache<Key, Error>,
}

impl SequenceBatcher {
    pub fn new(policy: SequencePolicy, instances: usize, initial_states: Vec<Tensor>) -> Self {
        Self {
            slots: Slots::new(instances, policy.slots),
            policy,
            initial_states,
            live: BTreeMap::new(),
            backlog: BTreeMap::new(),
            ready: vec![BTreeMap::new(); instances],
            idle: BTreeSet::new(),
            cut_off: LruCache::new(CAUSES_KEPT),
        }
    }

    /// Changes a live sequence, and files it where it then belongs. One that is over is forgotten.
    fn update<T>(&mut self, key: &Key, change: impl FnOnce(&mut Live) -> T) -> T {
        let mut live = self.live.remove(key).expect("the sequence is live");
        match live.waiting.front() {
            Some(first) => drop(self.queue(live.slot).remove(&first.ticket)),
            None => drop(self.idle.remove(&(live.last_active, key.clone()))),
        }
        let result = change(&mut live);
        match live.waiting.front_mut() {
            _ if live.is_running => {}
            Some(first) => {
                first.states =
                    if starts(first) { &self.initial_states } else { &live.states }.clone();
                first.row = live.slot.filter(|_| self.policy.keeps_rows).map(|slot| slot.row);
                self.queue(live.slot).insert(first.ticket, key.clone());
            }
            None if live.is_open => drop(self.idle.insert((live.last_active, key.clone()))),
            None => {
                live.slot.into_iter().for_each(|slot| self.slots.release(slot));
                return result;
            }
        }
        self.live.insert(key.clone(), live);
        result
    }

    fn queue(&mut self, slot: Option<Slot>) -> &mut BTreeMap<Ticket, Key> {
        match slot {
            Some(slot) => &mut self.ready[slot.instance],
            None => &mut self.backlog,
        }
    }

    /// Forgets the sequences that have been idle for too long, and gives free slots to the backlog.
    fn reassign_slots(&mut self, now: Instant) {
        while let Some((since, key)) = self.idle.first()
            && *since + self.policy.idle_limit <= now
        {
            self.update(&key.clone(), |live| live.is_open = false);
        }
        while let Some((_, key)) = self.backlog.first_key_value()
            && let Some(slot) = self.slots.take()
        {
            self.update(&key.clone(), |live| live.slot = Some(slot));
        }
    }

    /// Applies `change`, which returns a position among the waiting jobs. Then it drops the jobs
    /// from there up to the next start, since they follow a request that has no result.
    fn cut(&mut self, key: &Key, cause: &str, change: impl FnOnce(&mut Live) -> usize) -> Lost {
        let error = lost(&key.1, cause);
        let (jobs, was_open) = self.update(key, |live| {
            let from = change(live);
            let count = live.waiting.range(from..).take_while(|job| !starts(job)).count();
            let jobs = Vec::from_iter(live.waiting.drain(from..from + count));
            (jobs, from == live.waiting.len() && std::mem::take(&mut live.is_open))
        });
        if was_open {
            self.cut_off.put(key.clone(), error.clone());
        }
        jobs.iter().map(|job| (job.ticket, error.clone())).collect()
    }

    fn not_started(&mut self, key: &Key) -> Error {
        self.cut_off.get(key).cloned().unwrap_or_else(|| {
            ErrorKind::Invalid.because(format!(
                "the first request of sequence {} must specify the START flag; it has not started, \
                 has ended, or was idle for more than {:?}",
                key.1, self.policy.idle_limit
            ))
        })
    }
}

impl Batcher for SequenceBatcher {
    fn add(&mut self, job: Job, now: Instant) -> Result<(), Error> {
        self.reassign_slots(now);
        let key = key(&job);
        if starts(&job) {
            self.cut_off.pop(&key);
        } else if !self.live.get(&key).is_some_and(|live| live.is_open) {
            return Err(self.not_started(&key));
        }
        self.live.entry(key.clone()).or_insert_with(|| Live {
            slot: None,
            waiting: VecDeque::new(),
            is_running: false,
            is_open: false,
            states: Vec::new(),
            last_active: now,
        });
        self.update(&key, |live| {
            live.is_open = !sequence(&job).end;
            live.waiting.push_back(job);
        });
        Ok(())
    }

    fn withdraw(&mut self, ticket: Ticket, cause: &str) -> Lost {
        let found = self.live.iter().find_map(|(key, live)| {
            let position = live.waiting.binary_search_by_key(&ticket, |job| job.ticket).ok()?;
            Some((key.clone(), position))
        });
        let (key, position) = found.expect("the job is waiting");
        self.cut(&key, cause, |live| {
            live.waiting.remove(position);
            position
        })
    }

    fn next(&mut self, instance: usize, load: Load, now: Instant) -> Next {
        self.reassign_slots(now);
        let firsts = self.ready[instance].values().map(|key| &self.live[key].waiting[0]);
        let tickets = match self.policy.batches.choose(firsts, load, now) {
            Choice::Take(tickets) => tickets,
            Choice::Wait(until) => {
                let expiry = self.idle.first().map(|(since, _)| *since + self.policy.idle_limit);
                return Next::Wait(until.into_iter().chain(expiry).min());
            }
        };
        let mut jobs = Vec::new();
        for ticket in tickets {
            jobs.extend(self.update(&self.ready[instance][&ticket].clone(), |live| {
                live.is_running = true;
                live.waiting.pop_front()
            }));
        }
        jobs.sort_by_key(|job| job.row);
        Next::Run(jobs)
    }

    fn finish(&mut self, job: &Job, states: Result<Vec<Tensor>, &str>, now: Instant) -> Lost {
        match states {
            Ok(states) => self.update(&key(job), |live| {
                (live.is_running, live.states, live.last_active) = (false, states, now);
                Lost::new()
            }),
            Err(cause) => self.cut(&key(job), cause, |live| {
                live.is_running = false;
                0
            }),
        }
    }

    fn started(&mut self, instance: usize) {
        self.slots.set_open(instance, true);
    }

    fn stopped(&mut self, instance: usize, cause: &str) -> Lost {
        self.slots.set_open(instance, false);
        let slots = self.live.iter().filter_map(|(key, live)| Some((key.clone(), live.slot?)));
        let mut lost = Lost::new();
        for (key, slot) in Vec::from_iter(slots.filter(|(_, slot)| slot.instance == instance)) {
            self.slots.release(slot);
            // A start that has not run yet loses nothing, and waits for another slot.
            lost.extend(self.cut(&key, cause, |live| {
                live.slot = None;
                0
            }));
        }
        lost
    }

    fn is_awaited(&self, job: &Job) -> bool {
        self.live.get(&key(job)).is_some_and(|live| live.slot.is_some() && live.waiting.is_empty())
    }

    fn live_sequences(&self) -> usize {
        self.live.len()
    }
}

/// The error for a request whose sequence was cut off.
pub fn lost(id: &SequenceId, cause: &str) -> Error {
    let remedy = "start it again with sequence_start";
    ErrorKind::SequenceLost.because(format!("sequence {id} has ended, because {cause}; {remedy}"))
}

fn sequence(job: &Job) -> &Sequence {
    job.sequence.as_ref().expect("the checks let no request pass without its sequence")
}

fn starts(job: &Job) -> bool {
    sequence(job).start
}

fn key(job: &Job) -> Key {
    (sequence(job).owner.clone(), sequence(job).id.clone())
}
