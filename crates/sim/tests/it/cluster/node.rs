//! A worker: the real engine and scheduler over the fake executor.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use baton_core::{PageChanges, Request, RequestId, RequestOutput};
use baton_engine::{AdmitError, Engine, StepReport};
use baton_router::{Profile, Report, WorkerState};
use baton_sim::Setup;

use super::world::{Down, Event, Fault, Up, World};

/// A step takes this long, and the second for each of its tokens.
const STEP_TIME: Duration = Duration::from_millis(20);
const TOKEN_TIME: Duration = Duration::from_micros(500);
const RESTART_TIME: Duration = Duration::from_secs(3);

pub struct Node {
    /// `None` while it is down.
    engine: Option<Engine>,
    pub fingerprint: &'static str,
    pub frozen_until: Duration,
    /// It will not restart.
    pub killed: bool,
    pub links: Vec<usize>,
    /// The link and the stream of each unfinished request.
    requests: BTreeMap<RequestId, (usize, usize)>,
    /// Counts deaths, so that a step does not outlive its process.
    life: u32,
    stepping: bool,
    draining: bool,
}

impl Node {
    pub fn new(setup: &Setup) -> Self {
        Self {
            engine: Some(setup.engine().unwrap()),
            fingerprint: "v1",
            frozen_until: Duration::ZERO,
            killed: false,
            links: Vec::new(),
            requests: BTreeMap::new(),
            life: 0,
            stepping: false,
            draining: false,
        }
    }

    pub fn restart(&mut self, setup: &Setup) {
        if !self.killed {
            *self = Self { fingerprint: self.fingerprint, life: self.life, ..Self::new(setup) };
        }
    }

    pub fn profile(&self, index: usize) -> Option<Profile> {
        let info = self.engine.as_ref()?.info();
        Some(Profile {
            images: None,
            cache_groups: info.groups.clone(),
            name: format!("worker-{index}"),
            model: "model".into(),
            fingerprint: self.fingerprint.into(),
            numerics_class: info.numerics_class(),
            limits: info.scheduler.clone(),
        })
    }

    pub fn cached_pages(&self) -> Vec<u64> {
        self.engine.as_ref().map_or(Vec::new(), |engine| engine.scheduler().cached_pages())
    }

    pub fn report(&self, pages: PageChanges) -> Report {
        let stats = self.engine.as_ref().expect("it is up").stats();
        let state = if self.draining { WorkerState::Draining } else { WorkerState::Ready };
        Report { state, running: stats.running, waiting: stats.waiting, pages }
    }

    pub fn assert_idle(&self) {
        assert!(self.requests.is_empty(), "{:?} were left behind", self.requests);
        assert!(self.engine.as_ref().is_none_or(|engine| engine.stats().pool.held == 0));
    }
}

impl World {
    pub fn on_gateway_frame(&mut self, link: usize, frame: Down) {
        let index = self.links[link].node;
        let node = &mut self.nodes[index];
        let Some(engine) = node.engine.as_mut().filter(|_| node.links.contains(&link)) else {
            return;
        };
        match frame {
            Down::Submit { id, stream, request, alone } => {
                self.admit(link, id, stream, *request, alone)
            }
            Down::Cancel(id) => engine.cancel(id),
            Down::Close => {
                node.links.retain(|&other| other != link);
                let orphans = node.requests.iter().filter(|(_, (owner, _))| *owner == link);
                orphans.for_each(|(&id, _)| engine.cancel(id));
            }
        }
        self.start_step(index);
    }

    fn admit(&mut self, link: usize, id: RequestId, stream: usize, request: Request, alone: bool) {
        let node = &mut self.nodes[self.links[link].node];
        assert_eq!(node.fingerprint, self.streams[stream].fingerprint, "it left its fingerprint");
        let accepted = !node.draining
            && (!alone || node.requests.is_empty())
            && match node.engine.as_mut().expect("it is up").submit(id, request) {
                Ok(()) => true,
                Err(AdmitError::Overloaded(_)) => false,
                Err(error) => panic!("a valid request was refused: {error}"),
            };
        if accepted {
            node.requests.insert(id, (link, stream));
        }
        let (report, verdict) = (node.report(PageChanges::default()), Some((id, accepted)));
        self.send_up(link, Up::Update { report, outputs: Vec::new(), verdict });
    }

    fn start_step(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(engine) = node.engine.as_mut().filter(|_| !node.stepping) else { return };
        if node.requests.values().any(|&(_, stream)| self.streams[stream].poisonous) {
            self.tally.poison_crashes += 1;
            return self.inflict(index, Fault::Crash);
        }
        if engine.is_idle() {
            if node.draining {
                self.inflict(index, Fault::Crash);
            }
            return;
        }
        let computed = engine.stats().prefill_tokens;
        let report = engine.step().unwrap();
        engine.scheduler().assert_consistent();
        self.tally.prefill_tokens += engine.stats().prefill_tokens - computed;
        node.stepping = true;
        let tokens = report.launch.map_or(0, |launch| launch.num_tokens);
        let done = Event::StepDone { node: index, life: node.life, report };
        self.after(STEP_TIME + TOKEN_TIME * tokens, done);
    }

    pub fn finish_step(&mut self, index: usize, life: u32, step: StepReport) {
        let node = &mut self.nodes[index];
        if node.life != life {
            return;
        }
        node.stepping = false;
        let mut by_link = BTreeMap::<usize, Vec<RequestOutput>>::new();
        for output in step.outputs {
            let (link, _) = node.requests[&output.id];
            if output.finish.is_some() {
                node.requests.remove(&output.id);
            }
            by_link.entry(link).or_default().push(output);
        }
        self.update_links(index, &step.pages, by_link);
        self.start_step(index);
    }

    fn update_links(
        &mut self,
        node: usize,
        pages: &PageChanges,
        mut by_link: BTreeMap<usize, Vec<RequestOutput>>,
    ) {
        for link in self.nodes[node].links.clone() {
            let report = self.nodes[node].report(pages.clone());
            let outputs = by_link.remove(&link).unwrap_or_default();
            self.send_up(link, Up::Update { report, outputs, verdict: None });
        }
    }

    pub fn send_heartbeats(&mut self) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].frozen_until <= self.now {
                self.update_links(node, &PageChanges::default(), BTreeMap::new());
            }
        }
    }

    pub fn inflict(&mut self, index: usize, fault: Fault) {
        let node = &mut self.nodes[index];
        node.killed |= matches!(fault, Fault::Kill);
        match fault {
            _ if node.engine.is_none() => {}
            Fault::Kill | Fault::Crash => {
                (node.engine, node.life) = (None, node.life + 1);
                node.requests.clear();
                for link in mem::take(&mut node.links) {
                    self.send_up(link, Up::Close);
                }
                self.after(RESTART_TIME, Event::Restart(index));
            }
            Fault::Drain => {
                node.draining = true;
                self.start_step(index);
            }
            Fault::Freeze(lasting) => node.frozen_until = node.frozen_until.max(self.now + lasting),
            Fault::Partition { gateway, lasting } => {
                for &link in &node.links {
                    let link = &mut self.links[link];
                    if link.gateway == gateway {
                        link.clear_at = link.clear_at.map(|at| at.max(self.now + lasting));
                    }
                }
            }
        }
    }
}
