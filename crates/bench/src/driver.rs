//! Keeps up one level of load for a bounded time.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::ProgressBar;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout, timeout_at};
use tokio_util::task::TaskTracker;

use crate::workload::Conversation;
use crate::{Answer, CONVERSATIONS_MAX, Format, Goal, Level, Load, Tally, Target, Turn, Workload};

/// So that a closed loop does not spin on a server that refuses everything.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// The course of each level.
#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    /// Load before the measured time.
    pub warmup: Duration,
    pub duration: Duration,
    /// After the measured time nothing more is sent, and what is unfinished after this fails.
    pub grace: Duration,
    pub count: Option<Count>,
}

/// Ends the measured time early.
#[derive(Clone, Copy, Debug)]
pub enum Count {
    /// When this many requests have been sent in it, and have ended.
    Requests(u64),
    /// When the level's first conversations, this many, have had all their turns. No others start.
    Conversations(u64),
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub workload: Workload,
    pub goal: Goal,
    pub schedule: Schedule,
    pub seed: u64,
}

/// Sends each server one small request of the workload's kind, so that a mistake shows at once.
pub async fn probe(target: &impl Target, workload: &Workload) -> Result<()> {
    let given = workload.prompts.as_ref().and_then(|prompts| prompts.get(0));
    let messages = &[vec![workload.vocab_size - 1]];
    let turn = Turn {
        workload,
        model: workload.lora_modules.first().map(String::as_str),
        messages,
        image: None,
        given,
        max_tokens: 1,
    };
    let hint = match workload.format {
        Format::Tokens if given.is_none() => {
            ", whose prompt is the last token id below --vocab-size"
        }
        _ => "",
    };
    for route in 0..target.servers() {
        let mut answer = Answer::default();
        let sent =
            timeout(PROBE_TIMEOUT, target.send(route, target.prepare(turn, None), &mut answer));
        let outcome = sent.await.unwrap_or_else(|_| Err(anyhow!("no answer in {PROBE_TIMEOUT:?}")));
        outcome.with_context(|| format!("server {} failed a first request{hint}", route + 1))?;
    }
    Ok(())
}

/// Levels with different `index`es have different prompts. A terminal is shown the progress.
pub async fn measure<T: Target>(target: Arc<T>, plan: &Plan, index: usize, load: Load) -> Level {
    let Schedule { warmup, duration, count, .. } = plan.schedule;
    let (requests, conversations_max) = match count {
        Some(Count::Requests(requests)) => (requests, u64::MAX),
        Some(Count::Conversations(conversations)) => (u64::MAX, conversations),
        None => (u64::MAX, u64::MAX),
    };
    let (begun, started) = (Instant::now(), SystemTime::now() + warmup);
    let driver = Arc::new(Driver {
        target,
        plan: plan.clone(),
        index: index as u64,
        window: begun + warmup..begun + warmup + duration,
        requests_left: AtomicU64::new(requests),
        conversations: AtomicU64::new(0),
        conversations_max,
        totals: Mutex::new(Totals { tally: Tally::default(), last_end: begun }),
    });
    let tasks = TaskTracker::new();
    let work = async {
        match load {
            Load::Clients(clients) => {
                (0..clients).for_each(|_| drop(tasks.spawn(driver.clone().keep_conversing())));
            }
            Load::Rate(rate) => driver.start_at_random(begun, rate, &tasks).await,
        }
        tasks.close();
        tasks.wait().await;
    };
    tokio::select! {
        () = work => {}
        () = driver.show_progress(load, &tasks) => {}
    }

    let totals = driver.totals();
    let has_counted_out = driver.requests_left.load(Ordering::Relaxed) == 0
        || driver.conversations.load(Ordering::Relaxed) >= conversations_max;
    let measured = match has_counted_out {
        true => duration.min(totals.last_end - driver.window.start),
        false => duration,
    };
    let started = started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    Level {
        load,
        started,
        seconds: measured.as_secs_f64(),
        tally: totals.tally.clone(),
        counters: None,
    }
}

struct Driver<T> {
    target: Arc<T>,
    plan: Plan,
    index: u64,
    /// The measured time.
    window: Range<Instant>,
    requests_left: AtomicU64,
    conversations: AtomicU64,
    conversations_max: u64,
    totals: Mutex<Totals>,
}

struct Totals {
    tally: Tally,
    last_end: Instant,
}

impl<T: Target> Driver<T> {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().expect("counting does not panic")
    }

    /// Stream 0 draws the arrivals, and each conversation has one of the others.
    fn rng(&self, stream: u64) -> ChaCha8Rng {
        let key = [self.plan.seed, self.index, stream, 0].map(u64::to_le_bytes);
        ChaCha8Rng::from_seed(key.as_flattened().try_into().expect("it has 32 bytes"))
    }

    fn next_conversation(&self) -> Option<u64> {
        let number = self.conversations.fetch_add(1, Ordering::Relaxed) + 1;
        (number <= self.conversations_max).then_some(number)
    }

    fn is_open_at(&self, due: Instant) -> bool {
        due < self.window.end && self.requests_left.load(Ordering::Relaxed) > 0
    }

    /// Counts a request that is due now against the limit, unless that is reached.
    fn admit(&self, due: Instant) -> bool {
        let take = |left: u64| left.checked_sub(self.window.contains(&due).into());
        self.requests_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok()
    }

    async fn keep_conversing(self: Arc<Self>) {
        while self.is_open_at(Instant::now())
            && let Some(number) = self.next_conversation()
            && self.converse(number, None).await
        {}
    }

    async fn start_at_random(self: &Arc<Self>, mut due: Instant, rate: f64, tasks: &TaskTracker) {
        let (mut rng, mean_gap) = (self.rng(0), f64::from(self.plan.workload.turns) / rate);
        loop {
            let gap = -(1.0 - rng.random::<f64>()).ln() * mean_gap;
            due += Duration::from_secs_f64(gap.min((self.window.end - due).as_secs_f64() + 1.0));
            if !self.is_open_at(due) {
                return;
            }
            let Some(number) = self.next_conversation() else { return };
            if tasks.len() < CONVERSATIONS_MAX as usize {
                let driver = self.clone();
                // Now, so that it is ready when it is due.
                tasks.spawn(async move { driver.converse(number, Some(due)).await });
            } else if self.admit(due) {
                let full = anyhow!("not sent: {CONVERSATIONS_MAX} conversations were under way");
                self.record(due, &Answer::default(), Err(full));
            }
            sleep_until(due).await;
        }
    }

    /// False if the level ended before the conversation. With no time, a turn is due once it is ready.
    async fn converse(&self, number: u64, mut planned: Option<Instant>) -> bool {
        let workload = &self.plan.workload;
        let mut conversation = Conversation::new(workload, number, self.rng(number));
        let session = workload.sessions.then(|| format!("bench-{:032x}", rand::random::<u128>()));
        let (first_route, mut turns) = (number as usize, 0);
        while turns < workload.turns as usize {
            let turn = conversation.next_turn();
            let request = self.target.prepare(turn, session.as_deref());
            let due = planned.unwrap_or_else(Instant::now);
            if !self.is_open_at(due) {
                break;
            }
            if planned.is_some() {
                sleep_until(due).await;
            }
            if !self.admit(due) {
                break;
            }
            let (route, mut answer) = (first_route + turns, Answer::default());
            let exchange = async {
                if let Some(id) = session.as_deref().filter(|_| turns == 0) {
                    self.target.open_session(route, id).await?;
                }
                self.target.send(route, request, &mut answer).await?;
                check_work(turn, &answer)
            };
            let outcome = timeout_at(self.window.end + self.plan.schedule.grace, exchange).await;
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("unfinished after --grace")));
            let failed = outcome.is_err();
            self.record(due, &answer, outcome);
            turns += 1;
            if failed {
                sleep(PAUSE_AFTER_FAILURE).await;
            }
            let think = Duration::from_millis(workload.think_millis);
            planned = (!think.is_zero()).then(|| Instant::now() + think);
        }
        if let Some(id) = session.filter(|_| turns > 0) {
            timeout(CLOSE_TIMEOUT, self.target.close_session(first_route, &id)).await.ok();
        }
        turns == workload.turns as usize
    }

    fn record(&self, due: Instant, answer: &Answer, outcome: Result<()>) {
        let (ended, all_chunks) = (Instant::now(), answer.chunks().count() as u64);
        let chunks = answer.chunks().filter(|at| self.window.contains(at)).count() as u64;
        let mut totals = self.totals();
        totals.last_end = ended;
        let tally = &mut totals.tally;
        // Over HTTP only the total is known, so every chunk counts alike.
        tally.output_tokens += u64::from(answer.output_tokens) * chunks / all_chunks.max(1);
        tally.chunks += chunks;
        match outcome {
            _ if !self.window.contains(&due) => {}
            Ok(()) => tally.complete(due, ended, answer, self.plan.goal),
            Err(error) => tally.fail(&format!("{error:#}"), 1),
        }
    }

    /// Never ends. The line is cleared when this is dropped.
    async fn show_progress(&self, load: Load, tasks: &TaskTracker) {
        let (line, mut ticks) = (ProgressBar::new_spinner(), interval(PROGRESS_INTERVAL));
        loop {
            ticks.tick().await;
            let (now, Range { start, end }) = (Instant::now(), self.window.clone());
            let (stage, until) = match now {
                _ if now < start => ("warming up", start),
                _ if now < end => ("measuring", end),
                _ => ("finishing", end + self.plan.schedule.grace),
            };
            let (done, failed) = {
                let tally = &self.totals().tally;
                (tally.completed, tally.failed())
            };
            let (left, under_way) = ((until - now).as_secs(), tasks.len());
            line.set_message(format!(
                "load {load}: {stage}, {left} s left; {done} done, {failed} failed, {under_way} under way"
            ));
            line.tick();
        }
    }
}

/// A server that ignores `n`, `logprobs` or `ignore_eos` would seem faster than it is.
fn check_work(turn: Turn<'_>, answer: &Answer) -> Result<()> {
    if let Some(wanted) = turn.workload.embed {
        let got = answer.vectors;
        ensure!(got == wanted, "the server gave {got} of the {wanted} embeddings asked for");
        return Ok(());
    }
    let (got, wanted) = (answer.arrivals.len(), turn.workload.answers() as usize);
    ensure!(got >= wanted, "the server gave {got} of the {wanted} answers asked for");
    ensure!(
        answer.has_logprobs || turn.workload.logprobs.is_none(),
        "the server gave no log-probabilities"
    );
    ensure!(
        !turn.workload.ignore_eos
            || answer.output_tokens == turn.max_tokens.saturating_mul(turn.workload.answers()),
        "the answer does not have the length asked for; if the server lacks ignore_eos or reports \
         no usage, add --no-ignore-eos"
    );
    Ok(())
}
