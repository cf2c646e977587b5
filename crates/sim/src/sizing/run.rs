//! One load at one rate on one layout.

use std::collections::BTreeMap;

use baton_core::{
    Backlog, CacheGroups, CacheKey, DecodeFirstScheduler, Request, RequestId, RequestOutput, Row,
    RowOutput, SampledToken, SchedulerConfig, StepOutput, page_names,
};
use baton_router::{Class, Profile, Query, Report, Retries, Role, Router, Ticket, WorkerId};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::cost::step_ms;
use super::{DURATION_MS, Layout, Load, MISSES_MAX, START_MS_MAX};

/// 56 GB, about what the weights leave of the card.
const KV_PAGES: u32 = 27_000;
const CONTEXT: u32 = 32_768;
const MAX_NUM_SEQS: u32 = 256;
const HAND_OFF_BUDGET: u32 = 2048;
/// One token's 128 KiB of keys and values leaving a prefill worker, at an assumed 6 GB/s.
const TRANSFER_MS: f64 = 131_072.0 / 6e6;
const NAME: &str = "model";

enum Event {
    Arrival(usize),
    StepEnd(usize, Vec<Row>),
    Landed(usize),
}

struct Worker {
    id: WorkerId,
    role: Role,
    scheduler: DecodeFirstScheduler,
    is_busy: bool,
    /// Requests that wait for their pages.
    importing: Backlog,
    /// When the pages computed so far will have left.
    sent_at: f64,
}

#[derive(Default)]
struct Stream {
    request: Request,
    ticket: Option<Ticket>,
    worker: usize,
    arrived: f64,
    tokens: u32,
    last_token: f64,
    has_missed: bool,
}

pub(super) struct Run {
    now: f64,
    /// By the bits of their time, which order as positive times do, and then in order of posting.
    events: BTreeMap<(u64, u64), Event>,
    posted: u64,
    router: Router<usize>,
    workers: Vec<Worker>,
    streams: Vec<Stream>,
    gap_ms: f64,
    misses: usize,
}

impl Run {
    pub fn new(layout: Layout, load: Load, rate: f64, gap_ms: f64) -> Self {
        let (roles, budget) = match layout {
            Layout::Mixed { workers, budget } => (vec![Role::Both; workers], budget),
            Layout::Pools { prefill, generation } => {
                let roles = [vec![Role::Prefill; prefill], vec![Role::Generation; generation]];
                (roles.concat(), HAND_OFF_BUDGET)
            }
        };
        // No two prompts share a page.
        let limits = SchedulerConfig::new(MAX_NUM_SEQS.min(budget), budget, CONTEXT);
        let limits = SchedulerConfig { prefix_caching: false, ..limits };
        let mut router = Router::new(0);
        let worker = |(index, role): (usize, Role)| {
            let [model, fingerprint, numerics_class] = [NAME; 3].map(str::to_owned);
            let (name, limits) = (index.to_string(), limits.clone());
            let cache_groups = CacheGroups::default();
            let scheduler = DecodeFirstScheduler::new(
                limits.clone(),
                KV_PAGES,
                cache_groups.clone(),
                NAME.into(),
            )
            .unwrap();
            let profile = Profile {
                name,
                model,
                fingerprint,
                numerics_class,
                limits,
                cache_groups,
                images: None,
            };
            let id = router.add_as(profile, role, index);
            Worker {
                id,
                role,
                scheduler,
                is_busy: false,
                importing: Backlog::default(),
                sent_at: 0.0,
            }
        };
        let workers = roles.into_iter().enumerate().map(worker).collect();
        let (events, streams) = Default::default();
        let mut run =
            Self { now: 0.0, events, posted: 0, router, workers, streams, gap_ms, misses: 0 };

        let (mut rng, mut arrived) = (StdRng::seed_from_u64(0), 0.0);
        while arrived < DURATION_MS {
            let [prompt, output] = [load.prompt_tokens, load.output_tokens]
                .map(|mean| rng.random_range(mean / 2..=mean + mean / 2));
            let (max_tokens, cache_key) = (Some(output), CacheKey(rng.random()));
            let request =
                Request { max_tokens, cache_key, ..Request::new(vec![0; prompt as usize]) };
            run.post(arrived, Event::Arrival(run.streams.len()));
            run.streams.push(Stream { request, arrived, ..Stream::default() });
            arrived -= 1000.0 / rate * (1.0 - rng.random::<f64>()).ln();
        }
        run
    }

    pub fn meets_goal(mut self) -> bool {
        while let Some(((time, _), event)) = self.events.pop_first() {
            self.now = f64::from_bits(time);
            match event {
                Event::Arrival(stream) => self.arrive(stream),
                Event::StepEnd(worker, rows) => self.end_step(worker, &rows),
                Event::Landed(stream) => self.land(stream),
            }
            if self.misses as f64 > MISSES_MAX * self.streams.len() as f64 {
                return false;
            }
        }
        assert!(self.streams.iter().all(|stream| Some(stream.tokens) == stream.request.max_tokens));
        assert!(self.router.workers().all(|worker| worker.is_settled()));
        assert!(self.workers.iter().all(|worker| worker.scheduler.stats().pool.held == 0));
        true
    }

    fn post(&mut self, time: f64, event: Event) {
        self.posted += 1;
        self.events.insert((time.to_bits(), self.posted), event);
    }

    fn arrive(&mut self, index: usize) {
        let (stream, id) = (&mut self.streams[index], RequestId(index as u64));
        let query = Query {
            image_processor: "",
            request: &stream.request,
            model: NAME,
            fingerprint: NAME,
            max_model_len: CONTEXT,
            class: Class::Any,
            affinity: None,
            sibling: None,
            retries: &Retries::default(),
        };
        let ticket = self.router.place(query).expect("every worker suits");
        let ticket = stream.ticket.insert(ticket);
        self.router.answered(ticket);
        let index_of = |id| self.router.get(id).expect("no worker leaves").attached;
        let taker = index_of(ticket.worker());
        stream.worker = taker;
        let (worker, request) = (&mut self.workers[taker], stream.request.clone());
        let names = || page_names(NAME, &request);
        let prefill = ticket.prefill_worker().map(index_of);
        match prefill.filter(|_| worker.scheduler.begin_import(id, &names()).is_some()) {
            Some(prefill) => {
                worker.importing = worker.importing.with(request.tokens.len());
                self.workers[prefill]
                    .scheduler
                    .submit(id, Request { max_tokens: Some(1), ..request });
                self.advance(prefill);
            }
            None => worker.scheduler.submit(id, request),
        }
        self.advance(taker);
    }

    fn land(&mut self, index: usize) {
        let (stream, id) = (&self.streams[index], RequestId(index as u64));
        let Worker { scheduler, importing, .. } = &mut self.workers[stream.worker];
        importing.requests -= 1;
        importing.tokens -= stream.request.tokens.len() as u64;
        let mut request = Request { always_cached: true, ..stream.request.clone() };
        request.tokens.push(0);
        scheduler.land(id, usize::MAX);
        scheduler.submit(id, request);
        scheduler.release_hold(id);
        self.advance(stream.worker);
    }

    /// Launches the worker's next step unless it is in one, and reports to the router.
    fn advance(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        let plan = if worker.is_busy { None } else { worker.scheduler.schedule() };
        worker.is_busy |= plan.is_some();
        let (stats, Backlog { requests, tokens }) = (worker.scheduler.stats(), worker.importing);
        let waiting = Backlog {
            requests: requests + stats.waiting.requests,
            tokens: tokens + stats.waiting.tokens,
        };
        self.router
            .report(worker.id, Report { running: stats.running, waiting, ..Report::default() });
        if let Some(plan) = plan {
            let rows = plan.rows.iter().map(|row| (row.input.num_tokens(), row.input.end_max()));
            self.post(self.now + step_ms(rows), Event::StepEnd(index, plan.rows));
        }
    }

    fn end_step(&mut self, index: usize, rows: &[Row]) {
        let worker = &mut self.workers[index];
        let output = |row: &Row| {
            let tokens =
                Vec::from_iter(row.sample.then_some(SampledToken { id: 0, logprobs: None }));
            RowOutput { tokens, ..RowOutput::default() }
        };
        worker.scheduler.commit(StepOutput { rows: rows.iter().map(output).collect() });
        worker.is_busy = false;
        let tokens: u32 = rows.iter().map(|row| row.input.num_tokens()).sum();
        worker.sent_at = worker.sent_at.max(self.now) + f64::from(tokens) * TRANSFER_MS;
        let landed_at = (worker.role == Role::Prefill).then_some(worker.sent_at);
        for output in worker.scheduler.take_outputs().iter().filter(|out| !out.tokens.is_empty()) {
            self.take_token(output);
            if let Some(time) = landed_at {
                self.post(time, Event::Landed(output.id.0 as usize));
            }
        }
        self.advance(index);
    }

    fn take_token(&mut self, output: &RequestOutput) {
        let stream = &mut self.streams[output.id.0 as usize];
        stream.tokens += 1;
        let is_late = match stream.tokens {
            ..=2 => self.now - stream.arrived > START_MS_MAX,
            _ => self.now - stream.last_token > self.gap_ms,
        };
        stream.last_token = self.now;
        self.misses += usize::from(is_late && !std::mem::replace(&mut stream.has_missed, true));
        let ticket = stream.ticket.as_mut().expect("it has arrived");
        if ticket.count_tokens(1) {
            self.router.progressed(ticket);
        }
        if let Some(ticket) =
            stream.ticket.take_if(|_| Some(stream.tokens) == stream.request.max_tokens)
        {
            self.router.release(ticket);
        }
    }
}
