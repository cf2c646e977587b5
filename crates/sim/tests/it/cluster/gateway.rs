//! A gateway: the real router, retry policy and watchdog, and the clients' streams.

use std::mem;
use std::time::Duration;

use baton_core::{PageChanges, Request, RequestId, RequestOutput, TokenId};
use baton_router::{
    AffinityKey, AttemptFailure, Class, LOSSES_MAX, Query, Retries, Router, Ticket, Watchdog,
    WorkerState,
};
use rand::Rng;

use super::world::{Down, Event, Link, Up, World};

const REDIAL_INTERVAL: Duration = Duration::from_secs(1);
const ALONE_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Gateway {
    /// Each worker has its link attached.
    pub router: Router<usize>,
}

impl Gateway {
    pub fn new(salt: u64) -> Self {
        Self { router: Router::new(salt) }
    }
}

/// One client's request.
pub struct Stream {
    pub affinity: Option<AffinityKey>,
    pub fingerprint: &'static str,
    /// It crashes any worker that runs it.
    pub poisonous: bool,
    gateway: usize,
    request: Request,
    /// The tokens of an undisturbed run.
    expected: Vec<TokenId>,
    retries: Retries,
    attempt: Option<Attempt>,
    accepted: bool,
    losses: u32,
    ended: bool,
}

struct Attempt {
    id: RequestId,
    link: usize,
    ticket: Ticket,
    booked: Duration,
    sent: bool,
    accepted: bool,
    draining: bool,
}

impl World {
    /// A client sends `request` to `gateway` at `time`, and waits for at most `patience`.
    pub fn add_stream(
        &mut self,
        time: Duration,
        gateway: usize,
        request: Request,
        patience: Option<Duration>,
    ) -> &mut Stream {
        let index = self.streams.len();
        self.unfinished += 1;
        self.at(time, Event::Place(index));
        if let Some(patience) = patience {
            self.at(time + patience, Event::Abandon(index));
        }
        self.streams.push(Stream {
            affinity: None,
            fingerprint: "v1",
            poisonous: false,
            gateway,
            request,
            expected: Vec::new(),
            retries: Retries::default(),
            attempt: None,
            accepted: false,
            losses: 0,
            ended: false,
        });
        &mut self.streams[index]
    }

    pub fn dial(&mut self, gateway: usize, index: usize) {
        let node = &mut self.nodes[index];
        let Some(profile) = node.profile(index) else {
            if !node.killed {
                self.after(REDIAL_INTERVAL, Event::Dial { gateway, node: index });
            }
            return;
        };
        let (link, router) = (self.links.len(), &mut self.gateways[gateway].router);
        let worker = router.add(profile, link);
        let pages = PageChanges { gained: node.cached_pages(), lost: Vec::new() };
        router.report(worker, node.report(pages));
        node.links.push(link);
        self.links.push(Link {
            gateway,
            node: index,
            worker: Some(worker),
            watchdog: Watchdog::default(),
            attempts: Default::default(),
            clear_at: [self.now; 2],
        });
    }

    pub fn place(&mut self, index: usize) {
        if self.streams[index].ended {
            return;
        }
        match self.book(index) {
            Some(ticket) => self.begin_attempt(index, ticket),
            None => self.suffer(index, AttemptFailure::NoRoom),
        }
    }

    fn book(&mut self, index: usize) -> Option<Ticket> {
        let Stream { request, retries, fingerprint, affinity, gateway, .. } = &self.streams[index];
        let (model, class, affinity) = ("model", Class::Any, *affinity);
        let max_model_len = self.setup.scheduler.max_model_len;
        let query = Query {
            image_processor: "",
            request,
            model,
            fingerprint,
            max_model_len,
            class,
            affinity,
            sibling: None,
            retries,
        };
        self.gateways[*gateway].router.place(query)
    }

    fn begin_attempt(&mut self, index: usize, ticket: Ticket) {
        let stream = &mut self.streams[index];
        let link = self.gateways[stream.gateway].router.get(ticket.worker()).unwrap().attached;
        self.attempts += 1;
        self.tally.suspects += u32::from(stream.retries.is_suspect());
        let (id, booked) = (RequestId(self.attempts), self.now);
        let attempt =
            Attempt { id, link, ticket, booked, sent: false, accepted: false, draining: false };
        assert!(stream.attempt.replace(attempt).is_none(), "two attempts at once");
        self.links[link].attempts.insert(id, index);
        self.offer(index, id);
    }

    pub fn offer(&mut self, index: usize, id: RequestId) {
        let stream = &mut self.streams[index];
        let Some(attempt) = stream.attempt.as_mut().filter(|attempt| attempt.id == id) else {
            return;
        };
        let router = &mut self.gateways[stream.gateway].router;
        if router.may_send(&mut attempt.ticket, self.now - attempt.booked) {
            let (link, request) = (attempt.link, Box::new(stream.request.clone()));
            let alone = attempt.ticket.is_alone();
            attempt.sent = true;
            self.send_down(link, Down::Submit { id, stream: index, request, alone });
        } else {
            self.after(ALONE_POLL_INTERVAL, Event::Offer { stream: index, attempt: id });
        }
    }

    fn end_attempt(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        let Some(Attempt { id, link, ticket, .. }) = stream.attempt.take() else { return };
        self.gateways[stream.gateway].router.release(ticket);
        self.links[link].attempts.remove(&id);
        self.send_down(link, Down::Cancel(id));
    }

    fn end(&mut self, index: usize) {
        self.end_attempt(index);
        assert!(!mem::replace(&mut self.streams[index].ended, true), "a stream ended twice");
        self.unfinished -= 1;
    }

    pub fn abandon(&mut self, index: usize) {
        if !self.streams[index].ended {
            self.tally.abandoned += 1;
            self.end(index);
        }
    }

    fn suffer(&mut self, index: usize, failure: AttemptFailure) {
        self.end_attempt(index);
        let stream = &mut self.streams[index];
        stream.losses += u32::from(matches!(
            failure,
            AttemptFailure::Crashed { .. } | AttemptFailure::Unsent(_)
        ));
        match stream.retries.after(failure, self.now, self.rng.random()) {
            Ok(delay) => {
                assert!(stream.losses <= LOSSES_MAX, "it has overdrawn its budget");
                self.after(delay, Event::Place(index));
            }
            Err(_) => {
                *if stream.accepted { &mut self.tally.failed } else { &mut self.tally.refused } +=
                    1;
                self.end(index);
            }
        }
    }

    pub fn watch_links(&mut self) {
        for link in 0..self.links.len() {
            if self.links[link].worker.is_some() && self.links[link].watchdog.tick() {
                self.tally.silent_links += 1;
                self.lose_link(link);
            }
        }
    }

    fn lose_link(&mut self, link: usize) {
        let Link { gateway, node, worker, attempts, .. } = &mut self.links[link];
        let (gateway, node, worker) = (*gateway, *node, worker.take().expect("it is open"));
        self.gateways[gateway].router.remove(worker);
        for index in mem::take(attempts).into_values() {
            let failure = match self.streams[index].attempt.as_ref().expect("it is on the link") {
                Attempt { sent: false, .. } => AttemptFailure::Unsent(worker),
                Attempt { draining: true, .. } => AttemptFailure::Drained(worker),
                Attempt { ticket, .. } => ticket.crash(),
            };
            self.suffer(index, failure);
        }
        self.send_down(link, Down::Close);
        self.after(REDIAL_INTERVAL, Event::Dial { gateway, node });
    }

    pub fn on_worker_frame(&mut self, link: usize, frame: Up) {
        let Link { gateway, worker: Some(worker), .. } = self.links[link] else { return };
        let Up::Update { report, outputs, verdict } = frame else { return self.lose_link(link) };
        let draining = report.state == WorkerState::Draining;
        self.links[link].watchdog.heard();
        self.gateways[gateway].router.report(worker, report);

        if let Some((id, accepted)) = verdict
            && let Some(&index) = self.links[link].attempts.get(&id)
        {
            if accepted {
                self.on_accepted(index)
            } else {
                self.suffer(index, AttemptFailure::Refused(worker))
            }
        }
        for output in outputs {
            if let Some(&index) = self.links[link].attempts.get(&output.id) {
                self.on_output(index, output);
            }
        }
        if draining {
            self.links[link].attempts.clone().into_values().for_each(|index| self.hand_over(index));
        }
    }

    fn on_accepted(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        let attempt = stream.attempt.as_mut().expect("it is on the link");
        attempt.accepted = true;
        self.gateways[stream.gateway].router.answered(&mut attempt.ticket);
        stream.retries.accepted();
        if mem::replace(&mut stream.accepted, true) {
            self.tally.failovers += 1;
        } else {
            let solo = baton_sim::expected(&stream.request, self.setup.scheduler.max_model_len);
            stream.expected = solo.tokens.iter().map(|token| token.id).collect();
        }
    }

    fn on_output(&mut self, index: usize, output: RequestOutput) {
        let stream = &mut self.streams[index];
        let ticket = &mut stream.attempt.as_mut().expect("it is on the link").ticket;
        if ticket.count_tokens(output.tokens.len() as u32) {
            self.gateways[stream.gateway].router.progressed(ticket);
        }
        stream.retries.progressed(ticket);
        stream.request.tokens.extend(output.tokens.iter().map(|token| token.id));
        assert!(stream.expected.starts_with(stream.request.output()), "stream {index} went astray");
        if output.finish.is_some() {
            assert_eq!(stream.request.output(), stream.expected, "stream {index} was cut short");
            self.tally.finished.push(self.now);
            self.end(index);
        }
    }

    /// Bolder than a real gateway, which keeps the old attempt until the new one is accepted.
    fn hand_over(&mut self, index: usize) {
        let stream = &mut self.streams[index];
        let Some(attempt) = stream.attempt.as_mut().filter(|attempt| attempt.accepted) else {
            return;
        };
        attempt.draining = true;
        if !stream.retries.is_suspect()
            && let Some(ticket) = self.book(index)
        {
            self.tally.handovers += 1;
            self.end_attempt(index);
            self.begin_attempt(index, ticket);
        }
    }
}
