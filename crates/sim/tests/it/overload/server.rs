//! The real scheduler and admission control on a virtual clock, with clients that may leave.

use std::collections::BTreeSet;
use std::iter::repeat_n;
use std::num::NonZeroU32;
use std::time::Duration;

use baton_core::{
    AdmissionController, CacheGroups, CacheKey, DecodeFirstScheduler, FinishReason, PAGE_TOKENS,
    Request, RequestId, Row, RowOutput, SampledToken, SchedulerConfig, StepOutput, StepSample,
    TenantId, TokenId,
};
use baton_sim::sizing::step_ms;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const STOP_TOKEN: TokenId = 1;
const CONTEXT: u32 = 8192;
/// Each step takes up to this much more or less than its device's formula says.
const NOISE: f64 = 0.25;

/// With the default limits of its kind.
#[derive(Clone, Copy, Debug)]
pub enum Device {
    /// A small model on two cores, with every step taking so many times as long.
    Cpu(f64),
    /// A model three times as slow as Llama 3 8B on an H100, with so many KV pages.
    Gpu(u32),
    /// The same with a recurrent state of 150 pages.
    Hybrid(u32),
}

impl Device {
    fn config(self) -> SchedulerConfig {
        match self {
            Self::Cpu(_) => SchedulerConfig::new(32, 512, CONTEXT),
            Self::Gpu(_) | Self::Hybrid(_) => SchedulerConfig::new(256, 8448, CONTEXT),
        }
    }

    fn kv_pages(self) -> u32 {
        if let Self::Gpu(pages) | Self::Hybrid(pages) = self { pages } else { 8192 }
    }

    fn state_pages(self) -> u32 {
        if let Self::Hybrid(_) = self { 150 } else { 0 }
    }

    /// Requests a second, when every step is as full as the limits allow.
    pub fn capacity(self, prompt: u32, output: u32) -> f64 {
        let (config, len) = (self.config(), prompt + output);
        let [pool, state] = [self.kv_pages(), self.state_pages()].map(|it| it * PAGE_TOKENS as u32);
        let batch = config.max_num_seqs.min(pool / (len + state));
        let per_step = f64::min(
            f64::from(batch) / f64::from(output),
            f64::from(config.max_num_batched_tokens) / f64::from(len),
        );
        let [decodes, prefill] = [output - 1, prompt].map(|it| (per_step * f64::from(it)) as u32);
        let decodes = repeat_n((1, prompt + output / 2), decodes as usize);
        let prompts = repeat_n((prompt, prompt), (prefill / prompt) as usize);
        per_step / self.step_seconds(decodes.chain(prompts).chain([(prefill % prompt, prompt)]))
    }

    /// Each row is its new tokens, and its sequence's length with them.
    fn step_seconds(self, sizes: impl Iterator<Item = (u32, u32)>) -> f64 {
        let Self::Cpu(slowness) = self else { return 3.0 * step_ms(sizes) / 1000.0 };
        slowness * sizes.fold(0.016, |sum, (tokens, _)| sum + 0.0015 + 0.002 * f64::from(tokens))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    Waits,
    /// After so many seconds, which the server is not told.
    HangsUp(f64),
    Deadline(f64),
    /// Waits for the answer to start, and leaves after so many tokens.
    PressesStop(u32),
}

#[derive(Clone, Copy, Debug)]
pub struct Client {
    pub arrives: f64,
    pub tenant: u64,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// Whether `max_tokens` gives the answer's length away. Otherwise a stop token ends it.
    pub states_length: bool,
    pub behaviour: Behaviour,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// At this time.
    Answered(f64),
    Refused,
    Left,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrives,
    Leaves,
}

struct Server<'a> {
    clients: &'a [Client],
    scheduler: DecodeFirstScheduler,
    admission: AdmissionController,
    events: BTreeSet<(Duration, Event, usize)>,
    outcomes: Vec<Option<Outcome>>,
    rng: StdRng,
    now: Duration,
}

/// What becomes of each client.
pub fn serve(device: Device, clients: &[Client], seed: u64) -> Vec<Outcome> {
    let config = device.config();
    let groups = CacheGroups::default().with_state(device.state_pages() as usize);
    let arrival = |(index, client): (usize, &Client)| {
        (Duration::from_secs_f64(client.arrives), Event::Arrives, index)
    };
    let mut server = Server {
        clients,
        admission: AdmissionController::new(config.clone()),
        scheduler: DecodeFirstScheduler::new(config, device.kv_pages(), groups, "".into()).unwrap(),
        events: clients.iter().enumerate().map(arrival).collect(),
        outcomes: vec![None; clients.len()],
        rng: StdRng::seed_from_u64(seed),
        now: Duration::ZERO,
    };
    server.scheduler.set_ridge(NonZeroU32::new(256).filter(|_| matches!(device, Device::Gpu(_))));
    loop {
        server.take_events();
        server.take_outputs();
        if let Some(paused) = server.admission.review(server.scheduler.is_idle(), server.now) {
            server.scheduler.set_paused(paused);
        }
        match (server.scheduler.schedule(), server.events.first()) {
            (Some(plan), _) => server.step(device, &plan.rows),
            (None, Some(&(next, ..))) => server.now = next,
            (None, None) => break,
        }
    }
    assert_eq!(server.scheduler.stats().pool.held, 0);
    server.outcomes.into_iter().map(|outcome| outcome.expect("a request was lost")).collect()
}

impl Server<'_> {
    fn take_events(&mut self) {
        while let Some(&(time, event, index)) = self.events.first().filter(|it| it.0 <= self.now) {
            self.events.pop_first();
            match event {
                Event::Arrives => self.arrive(index, time),
                Event::Leaves => self.leave(index, time),
            }
        }
    }

    fn arrive(&mut self, index: usize, time: Duration) {
        let (client, id) = (self.clients[index], RequestId(index as u64));
        let request = Request {
            max_tokens: client.states_length.then_some(client.output_tokens),
            stop_tokens: vec![STOP_TOKEN],
            tenant: TenantId(client.tenant),
            cache_key: CacheKey(self.rng.random()),
            ..Request::new(vec![0; client.prompt_tokens as usize])
        };
        let (leaves_after, is_stated) = match client.behaviour {
            Behaviour::HangsUp(seconds) => (Some(Duration::from_secs_f64(seconds)), false),
            Behaviour::Deadline(seconds) => (Some(Duration::from_secs_f64(seconds)), true),
            Behaviour::Waits | Behaviour::PressesStop(_) => (None, false),
        };
        let (timeout, backlog) =
            (leaves_after.filter(|_| is_stated), self.scheduler.stats().waiting);
        if self.admission.admit(id, &request, timeout, backlog, time).is_err() {
            self.outcomes[index] = Some(Outcome::Refused);
            return;
        }
        self.scheduler.submit(id, request);
        self.events.extend(leaves_after.map(|wait| (time + wait, Event::Leaves, index)));
    }

    fn leave(&mut self, index: usize, time: Duration) {
        self.outcomes[index].get_or_insert(Outcome::Left);
        self.admission.abandon(RequestId(index as u64), time);
        self.scheduler.cancel(RequestId(index as u64));
    }

    fn step(&mut self, device: Device, rows: &[Row]) {
        let noise = self.rng.random_range(1.0 - NOISE..1.0 + NOISE);
        let sizes = rows.iter().map(|row| (row.input.num_tokens(), row.input.end_max()));
        let time = Duration::from_secs_f64(device.step_seconds(sizes) * noise);
        let stats = self.scheduler.stats();
        let results = rows.iter().map(|row| self.result(row)).collect();
        self.now += time;
        self.take_events();
        self.scheduler.commit(StepOutput { rows: results });
        self.take_outputs();
        let sequences = rows.iter().filter(|row| row.sample).count() as u32;
        let prefill_tokens = rows.iter().map(|row| row.input.num_tokens()).filter(|&n| n > 1).sum();
        self.admission.observe_step(StepSample {
            time,
            sequences,
            output_tokens: sequences,
            prefill_tokens,
            had_queue: stats.waiting.requests > 0,
            was_short_of_pages: stats.is_short_of_pages,
        });
    }

    fn result(&mut self, row: &Row) -> RowOutput {
        let (id, request) = self.scheduler.running_in(row.slot).expect("it was just scheduled");
        let (client, generated) = (self.clients[id.0 as usize], request.output().len() as u32 + 1);
        if client.behaviour == Behaviour::PressesStop(generated) {
            self.events.insert((self.now, Event::Leaves, id.0 as usize));
        }
        let stops = !client.states_length && generated == client.output_tokens;
        let token = SampledToken { id: if stops { STOP_TOKEN } else { 0 }, logprobs: None };
        RowOutput { tokens: Vec::from_iter(row.sample.then_some(token)), ..RowOutput::default() }
    }

    fn take_outputs(&mut self) {
        for output in self.scheduler.take_outputs() {
            self.admission.observe_output(&output, self.now);
            if matches!(output.finish, Some(FinishReason::Stop | FinishReason::Length)) {
                self.outcomes[output.id.0 as usize] =
                    Some(Outcome::Answered(self.now.as_secs_f64()));
            }
        }
    }
}
