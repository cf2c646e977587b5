//! Which request each output of a link belongs to, and which frame to write next.
//! Invariant: nothing here waits.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use baton_core::{Request, RequestId};
use baton_proto::link::Terms;
use baton_proto::v1;
use tokio::sync::mpsc;

use crate::Error;
use crate::metrics::ModelMetrics;

/// Steps of output that a client may leave unread, beyond what its connection buffers: four
/// seconds at 1,000 tokens a second. One more cancels its request.
pub const UNREAD_OUTPUTS_MAX: usize = 4096;
/// The tokens and images of requests that the worker has not yet read. A request beyond that is
/// refused.
const UNSENT_BYTES_MAX: usize = 256 << 20;

/// What an attempt hears.
#[derive(Debug)]
pub enum Event {
    Output(v1::LinkOutput),
    /// The worker would like the request to move.
    Draining,
    Failed(Error),
}

pub struct Submission {
    pub request: Request,
    pub deadline: Option<Instant>,
    pub alone: bool,
    pub traceparent: String,
    /// Empty unless the prompt is to be handed off.
    pub prefill_worker: String,
}

struct Route {
    events: mpsc::Sender<Event>,
    last_token: Option<Instant>,
}

#[derive(Default)]
pub struct Multiplexer {
    routes: HashMap<RequestId, Route>,
    /// Ids rise, so this is the order of arrival.
    unsent_requests: BTreeMap<RequestId, Submission>,
    unsent_bytes: usize,
    unsent_cancels: VecDeque<v1::GatewayFrame>,
}

impl Multiplexer {
    pub fn submit(&mut self, id: RequestId, submission: Submission, events: mpsc::Sender<Event>) {
        let route = Route { events, last_token: None };
        if self.unsent_bytes >= UNSENT_BYTES_MAX {
            let message = format!(
                "{} MiB of prompts wait to be sent to the worker; try again shortly",
                UNSENT_BYTES_MAX >> 20
            );
            return route.send(Event::Failed(Error::Overloaded(message)));
        }
        self.unsent_bytes += size(&submission.request);
        self.unsent_requests.insert(id, submission);
        self.routes.insert(id, route);
    }

    /// Forgets a request, and tells the worker if it has it.
    pub fn cancel(&mut self, id: RequestId) {
        self.forget(id, v1::GatewayFrame::cancel);
    }

    /// Likewise, for a request whose client has left.
    pub fn abandon(&mut self, id: RequestId) {
        self.forget(id, v1::GatewayFrame::abandon);
    }

    fn forget(&mut self, id: RequestId, frame: fn(u64) -> v1::GatewayFrame) {
        if self.routes.remove(&id).is_none() {
            return;
        }
        match self.unsent_requests.remove(&id) {
            Some(unsent) => self.unsent_bytes -= size(&unsent.request),
            None => self.unsent_cancels.push_back(frame(id.0)),
        }
    }

    pub fn has_frames(&self) -> bool {
        !self.unsent_cancels.is_empty() || !self.unsent_requests.is_empty()
    }

    /// Cancels go first: they are small, and free the worker for the requests behind them.
    pub fn next_frame(&mut self, now: Instant) -> Option<v1::GatewayFrame> {
        if let Some(cancel) = self.unsent_cancels.pop_front() {
            return Some(cancel);
        }
        let (id, Submission { request, deadline, alone, traceparent, prefill_worker }) =
            self.unsent_requests.pop_first()?;
        self.unsent_bytes -= size(&request);
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now));
        Some(v1::GatewayFrame::submit_on(
            id.0,
            request,
            Terms { timeout, alone, traceparent, prefill_worker },
        ))
    }

    /// Hands each output to its request. Those of cancelled requests are dropped.
    pub fn deliver(&mut self, outputs: Vec<v1::LinkOutput>, now: Instant, metrics: &ModelMetrics) {
        for output in outputs {
            let id = RequestId(output.id);
            let Some(route) = self.routes.get_mut(&id) else { continue };
            route.record_times(&output, now, metrics);
            if output.end.is_some() {
                route.send(Event::Output(output));
                self.routes.remove(&id);
            } else if route.events.capacity() > 1 {
                route.send(Event::Output(output));
            } else {
                route.send(Event::Failed(Error::SlowConsumer));
                self.cancel(id);
            }
        }
    }

    pub fn announce_drain(&self) {
        let with_room = self.routes.values().filter(|route| route.events.capacity() > 1);
        with_room.for_each(|route| route.send(Event::Draining));
    }

    /// A request that was never written gets no event, which is how it knows.
    pub fn fail_all(&mut self, error: &Error) {
        let written = self.routes.iter().filter(|(id, _)| !self.unsent_requests.contains_key(id));
        written.for_each(|(_, route)| route.send(Event::Failed(error.clone())));
        let ids: Vec<_> = self.routes.keys().copied().collect();
        ids.into_iter().for_each(|id| self.cancel(id));
    }
}

fn size(request: &Request) -> usize {
    let images = request.images.iter().map(|image| image.file.len());
    size_of_val(&request.tokens[..]) + images.sum::<usize>()
}

impl Route {
    fn send(&self, event: Event) {
        // There is room, as only a last event takes the last place. If the receiver has gone, its
        // cancel is on the way.
        let _ = self.events.try_send(event);
    }

    fn record_times(&mut self, output: &v1::LinkOutput, now: Instant, metrics: &ModelMetrics) {
        if let Some(start) = &output.start {
            metrics.queue_time.observe(Duration::from_micros(start.queue_micros).as_secs_f64());
        }
        if !output.tokens.is_empty() {
            let gap = self.last_token.replace(now).map(|last| now - last);
            metrics.next_tokens(gap, output.tokens.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use v1::GatewayFrame;

    use super::*;

    fn submit(multiplexer: &mut Multiplexer, id: u64, tokens: usize) -> mpsc::Receiver<Event> {
        let (sender, events) = mpsc::channel(2);
        let submission = Submission {
            request: Request::new(vec![0; tokens]),
            deadline: None,
            alone: false,
            traceparent: String::new(),
            prefill_worker: String::new(),
        };
        multiplexer.submit(RequestId(id), submission, sender);
        events
    }

    #[test]
    fn cancels_overtake_prompts_and_an_unsent_request_is_never_mentioned() {
        let mut multiplexer = Multiplexer::default();
        let _events = [0, 1, 2].map(|id| submit(&mut multiplexer, id, 1));
        let submitted = |id| GatewayFrame::submit(id, Request::new(vec![0]));
        assert_eq!(multiplexer.next_frame(Instant::now()), Some(submitted(0)));

        for id in [1, 0, 0] {
            multiplexer.cancel(RequestId(id));
        }
        let frames: Vec<_> = iter::from_fn(|| multiplexer.next_frame(Instant::now())).collect();
        assert_eq!(frames, [GatewayFrame::cancel(0), submitted(2)]);
        assert_eq!(multiplexer.unsent_bytes, 0);
    }

    #[test]
    fn requests_are_refused_while_the_worker_is_too_far_behind_in_reading() {
        let mut multiplexer = Multiplexer::default();
        assert!(submit(&mut multiplexer, 0, UNSENT_BYTES_MAX / 4).is_empty());
        let refused = submit(&mut multiplexer, 1, 1).try_recv().unwrap();
        assert!(matches!(refused, Event::Failed(Error::Overloaded(_))), "{refused:?}");

        multiplexer.next_frame(Instant::now()).unwrap();
        assert!(submit(&mut multiplexer, 2, 1).is_empty());
    }
}
