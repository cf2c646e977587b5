//! Simulated time, the network, and the order of events.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_core::{Request, RequestId, RequestOutput};
use baton_engine::StepReport;
use baton_router::{Report, WATCHDOG_TICK, Watchdog, WorkerId};
use baton_sim::Setup;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::gateway::{Gateway, Stream};
use super::node::Node;

/// No run goes on for this long unless something is stuck.
const TIME_MAX: Duration = Duration::from_secs(600);

pub enum Event {
    /// A stream is due to look for a worker.
    Place(usize),
    /// A suspect looks whether its worker has emptied.
    Offer {
        stream: usize,
        attempt: RequestId,
    },
    /// A stream's client stops waiting.
    Abandon(usize),
    Dial {
        gateway: usize,
        node: usize,
    },
    ToWorker(usize, Down),
    ToGateway(usize, Up),
    StepDone {
        node: usize,
        life: u32,
        report: StepReport,
    },
    Fault(usize, Fault),
    Restart(usize),
    Tick(u64),
}

/// What a gateway sends.
pub enum Down {
    Submit { id: RequestId, stream: usize, request: Box<Request>, alone: bool },
    Cancel(RequestId),
    Close,
}

/// What a worker sends.
pub enum Up {
    Update { report: Report, outputs: Vec<RequestOutput>, verdict: Option<(RequestId, bool)> },
    Close,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// For good.
    Kill,
    /// Followed by a restart.
    Crash,
    /// The worker hands its streams over, and restarts when it is empty.
    Drain,
    Freeze(Duration),
    /// From one gateway only.
    Partition {
        gateway: usize,
        lasting: Duration,
    },
}

/// Like TCP, it delays and never reorders.
pub struct Link {
    pub gateway: usize,
    pub node: usize,
    /// Until the gateway gives the link up.
    pub worker: Option<WorkerId>,
    pub watchdog: Watchdog,
    /// The stream of each attempt that the gateway still wants.
    pub attempts: BTreeMap<RequestId, usize>,
    /// Nothing arrives earlier, at the worker and at the gateway.
    pub clear_at: [Duration; 2],
}

/// What happened, in numbers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// When each complete answer ended.
    pub finished: Vec<Duration>,
    pub refused: u32,
    pub abandoned: u32,
    /// Accepted, and then given up.
    pub failed: u32,
    pub failovers: u32,
    pub handovers: u32,
    pub silent_links: u32,
    pub suspects: u32,
    pub poison_crashes: u32,
    pub prefill_tokens: u64,
}

pub struct World {
    pub now: Duration,
    pub rng: StdRng,
    pub setup: Setup,
    pub nodes: Vec<Node>,
    pub gateways: Vec<Gateway>,
    pub links: Vec<Link>,
    pub streams: Vec<Stream>,
    pub tally: Tally,
    pub unfinished: usize,
    pub attempts: u64,
    /// The longest that the network takes, short of a partition.
    pub delay_max: Duration,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
}

impl World {
    /// Nothing is linked yet.
    pub fn new(seed: u64, setup: Setup, nodes: usize, gateways: usize) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            now: Duration::ZERO,
            nodes: (0..nodes).map(|_| Node::new(&setup)).collect(),
            gateways: (0..gateways).map(|_| Gateway::new(rng.random())).collect(),
            rng,
            setup,
            links: Vec::new(),
            streams: Vec::new(),
            tally: Tally::default(),
            unfinished: 0,
            attempts: 0,
            delay_max: Duration::from_millis(2),
            events: BTreeMap::new(),
            scheduled: 0,
        }
    }

    pub fn link_all(&mut self) {
        for gateway in 0..self.gateways.len() {
            (0..self.nodes.len()).for_each(|node| self.dial(gateway, node));
        }
    }

    pub fn at(&mut self, time: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.at(self.now + delay, event);
    }

    pub fn send_down(&mut self, link: usize, frame: Down) {
        let arrival = self.arrival(link, 0);
        self.at(arrival, Event::ToWorker(link, frame));
    }

    pub fn send_up(&mut self, link: usize, frame: Up) {
        let arrival = self.arrival(link, 1);
        self.at(arrival, Event::ToGateway(link, frame));
    }

    fn arrival(&mut self, link: usize, direction: usize) -> Duration {
        let unhindered = self.now + self.delay_max.mul_f64(self.rng.random());
        let clear_at = &mut self.links[link].clear_at[direction];
        *clear_at = unhindered.max(*clear_at);
        *clear_at
    }

    /// Runs until every stream has ended and all is quiet, then checks that nothing has leaked.
    pub fn run(mut self) -> Tally {
        self.at(WATCHDOG_TICK, Event::Tick(1));
        while let Some(((time, _), event)) = self.events.pop_first() {
            assert!(time < TIME_MAX, "{} streams never end", self.unfinished);
            self.now = time;
            match self.thaw_for(&event) {
                Some(thaw) => self.at(thaw, event),
                None => self.handle(event),
            }
        }
        self.nodes.iter().for_each(Node::assert_idle);
        for link in &self.links {
            let router = &self.gateways[link.gateway].router;
            let Some(worker) = link.worker.and_then(|id| router.get(id)) else { continue };
            assert!(worker.is_settled() && link.attempts.is_empty(), "{worker:?}");
            assert_eq!(worker.cached_pages(), self.nodes[link.node].cached_pages().len());
        }
        self.tally
    }

    /// When a frozen worker will get to the event.
    fn thaw_for(&self, event: &Event) -> Option<Duration> {
        let node = match *event {
            Event::ToWorker(link, _) => self.links[link].node,
            Event::StepDone { node, .. } | Event::Dial { node, .. } => node,
            _ => return None,
        };
        Some(self.nodes[node].frozen_until).filter(|&thaw| thaw > self.now)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Place(stream) => self.place(stream),
            Event::Offer { stream, attempt } => self.offer(stream, attempt),
            Event::Abandon(stream) => self.abandon(stream),
            Event::Dial { gateway, node } => self.dial(gateway, node),
            Event::ToWorker(link, frame) => self.on_gateway_frame(link, frame),
            Event::ToGateway(link, frame) => self.on_worker_frame(link, frame),
            Event::StepDone { node, life, report } => self.finish_step(node, life, report),
            Event::Fault(node, fault) => self.inflict(node, fault),
            Event::Restart(node) => self.nodes[node].restart(&self.setup),
            Event::Tick(count) => {
                if self.unfinished > 0 {
                    self.after(WATCHDOG_TICK, Event::Tick(count + 1));
                }
                if count % 2 == 0 {
                    self.send_heartbeats();
                }
                self.watch_links();
            }
        }
    }
}
