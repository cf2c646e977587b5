//! The loop that serves an open link.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use baton_core::{Backlog, PageChanges};
use baton_proto::v1::{self, worker_frame};
use baton_router::{Report, SILENCE_MAX, WATCHDOG_TICK, Watchdog, WorkerState};
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval};
use tonic::Streaming;

use super::next_frame;
use crate::Error;
use crate::fleet::Membership;
use crate::link::{Command, LinkError, Multiplexer};

/// How often a link looks whether the answers that its worker waits for have ended.
const SETTLE_INTERVAL: Duration = Duration::from_millis(5);

/// Moves frames between a link and its [`Multiplexer`]. It waits neither for a client nor for room
/// to write, so it always reads the link.
pub struct Driver {
    pub incoming: Streaming<v1::WorkerFrame>,
    pub outgoing: mpsc::Sender<v1::GatewayFrame>,
    pub commands: mpsc::Receiver<Command>,
    pub multiplexer: Multiplexer,
    pub is_remote: bool,
}

impl Driver {
    pub async fn run(&mut self, membership: &Membership<'_>) -> Result<Infallible, LinkError> {
        let (mut watchdog, mut ticks) = (Watchdog::default(), interval(WATCHDOG_TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut state, mut settle_ticks) = (WorkerState::Ready, interval(SETTLE_INTERVAL));
        settle_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // As in `LinkUpdate.finishing`, and the latest such round that has been answered.
        let (mut finishing, mut settled) = (0, 0);
        loop {
            tokio::select! {
                frame = next_frame(&mut self.incoming) => {
                    let worker_frame::Kind::Update(update) = frame? else {
                        return Err(LinkError::Protocol("it sent a second hello"));
                    };
                    watchdog.heard();
                    finishing = update.finishing;
                    state = take_in(update, state, membership, &mut self.multiplexer);
                }
                Some(command) = self.commands.recv() => match command {
                    Command::Submit { id, submission, events } => {
                        self.multiplexer.submit(id, *submission, events);
                    }
                    Command::Cancel(id) => self.multiplexer.cancel(id),
                    Command::Abandon(id) => self.multiplexer.abandon(id),
                },
                // If the transport has gone, the read says why.
                Ok(room) = self.outgoing.reserve(), if self.multiplexer.has_frames() => {
                    room.send(self.multiplexer.next_frame(Instant::now()).expect("it has frames"));
                }
                _ = settle_ticks.tick(), if finishing > settled => {
                    let frame = v1::gateway_frame::Kind::Settled(finishing).into();
                    if !membership.has_answers() && self.outgoing.try_send(frame).is_ok() {
                        settled = finishing;
                    }
                }
                _ = ticks.tick(), if self.is_remote => {
                    membership.tell_of_missed_update();
                    if watchdog.tick() {
                        return Err(LinkError::Silent(SILENCE_MAX));
                    }
                    // A stream that found no successor may find one now.
                    if state == WorkerState::Draining {
                        self.multiplexer.announce_drain();
                    }
                }
            }
        }
    }
}

/// Tells the router before the requests, so that what they do next rests on this update.
fn take_in(
    update: v1::LinkUpdate,
    was: WorkerState,
    membership: &Membership<'_>,
    multiplexer: &mut Multiplexer,
) -> WorkerState {
    let state = match update {
        v1::LinkUpdate { stalled: true, .. } => WorkerState::Stalled,
        v1::LinkUpdate { draining: true, .. } => WorkerState::Draining,
        v1::LinkUpdate { paused: true, .. } => WorkerState::Paused,
        v1::LinkUpdate { finishing: 1.., .. } => WorkerState::Finishing,
        _ => WorkerState::Ready,
    };
    if let Some(adapters) = update.adapters {
        membership.set_adapters(adapters);
    }
    let load = update.load.unwrap_or_default();
    let report = Report {
        state,
        running: load.requests_running,
        waiting: Backlog { requests: load.requests_waiting, tokens: load.queued_tokens },
        pages: PageChanges { lost: update.pages_lost, gained: update.pages_gained },
    };
    membership.report(report, load);
    match state {
        _ if state == was => {}
        WorkerState::Ready | WorkerState::Finishing | WorkerState::Paused => {}
        WorkerState::Draining => multiplexer.announce_drain(),
        WorkerState::Stalled => {
            multiplexer.fail_all(&Error::WorkerLost("its step loop is stuck".into()));
        }
    }
    multiplexer.deliver(update.outputs, Instant::now(), &membership.metrics);
    state
}
