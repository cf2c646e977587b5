//! Pages from GPU to GPU. A `Pair` call keeps the two ends' sends and receives in step.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use baton_engine::Side;
use baton_proto::v1::{self, pair_command, pair_event};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{Client, Transport};
use crate::handoff::exports::Exports;
use crate::handoff::hold::HeldPages;
use crate::handoff::pair::Pair;
use crate::handoff::replies::Replies;
use crate::handoff::{Failure, KvTransport, LocalPages, blocking, in_time};

/// What a pair stages on each device, unless one page is more.
const SEND_BYTES_MAX: usize = 64 << 20;
/// A pair moves one range at a time, and the next should be at hand.
const LANES: usize = 2;

struct Fetch {
    range: v1::PageRange,
    into: HeldPages,
    done: oneshot::Sender<Result<(), Failure>>,
}

/// The generation worker's end. The pair lasts until this is dropped, or anything goes wrong.
pub(in crate::handoff) struct Nccl {
    fetches: mpsc::Sender<Fetch>,
    pages_max: usize,
    /// `None` while it connects.
    health: watch::Receiver<Option<Result<(), Failure>>>,
    pub began: Instant,
}

impl Nccl {
    /// Connects in the background.
    pub fn start(local: Arc<LocalPages>, client: Client) -> Self {
        let pages_max = (local.chunk_pages * local.streams).min(send_pages_max(&local));
        let ((fetches, queue), (report, health)) = (mpsc::channel(LANES), watch::channel(None));
        tokio::spawn(async move {
            let connected = Receiver::connect(&local, client, pages_max).await;
            let outcome = async {
                let receiver = connected?;
                report.send_replace(Some(Ok(())));
                receiver.serve(queue).await
            };
            if let Err(failure) = outcome.await {
                tracing::info!(%failure, "cannot connect to a prefill worker by NCCL");
                report.send_replace(Some(Err(failure)));
            }
        });
        Self { fetches, pages_max, health, began: Instant::now() }
    }

    /// `None` while it connects.
    pub fn is_up(&self) -> Option<bool> {
        self.health.borrow().as_ref().map(Result::is_ok)
    }

    pub async fn connected(&self) -> Result<(), Failure> {
        let mut health = self.health.clone();
        let settled = health.wait_for(Option::is_some).await.ok();
        settled.and_then(|health| health.clone()).unwrap_or_else(|| Err(dissolved()))
    }
}

#[tonic::async_trait]
impl Transport for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn lanes(&self) -> usize {
        LANES
    }

    fn pages_max(&self, _: v1::PrefillAccepted) -> usize {
        self.pages_max
    }

    async fn fetch(&self, range: v1::PageRange, into: HeldPages) -> Result<(), Failure> {
        let (done, outcome) = oneshot::channel();
        self.fetches.send(Fetch { range, into, done }).await.map_err(|_| dissolved())?;
        outcome.await.map_err(|_| dissolved())?
    }
}

struct Receiver {
    commands: mpsc::Sender<v1::PairCommand>,
    events: Streaming<v1::PairEvent>,
    pair: Pair,
}

impl Receiver {
    async fn connect(
        local: &LocalPages,
        mut client: Client,
        pages: usize,
    ) -> Result<Self, Failure> {
        let (commands, outgoing) = mpsc::channel(1);
        let open = v1::PairOpen { header: Some(local.header()), send_pages_max: pages as u32 };
        command(&commands, pair_command::Kind::Open(open))?;
        let mut events = in_time(client.pair(ReceiverStream::new(outgoing))).await??.into_inner();
        let pair_event::Kind::Ticket(ticket) = in_time(next(&mut events)).await?? else {
            return Err(Failure::Protocol("a pair begins with a ticket"));
        };
        let connect = Pair::connect(local.store.clone(), ticket, Side::Receiver, pages);
        let pair = unless_broken(&mut events, connect).await??;
        Ok(Self { commands, events, pair })
    }

    /// A fetch that has begun is finished even if nobody waits for it, or the ends would fall out of step.
    async fn serve(mut self, mut queue: mpsc::Receiver<Fetch>) -> Result<(), Failure> {
        while let Some(fetch) = unless_broken(&mut self.events, queue.recv()).await? {
            let Fetch { range, into, done } = fetch;
            if !done.is_closed() {
                let outcome = self.fetch(range, into).await;
                done.send(outcome.clone().flatten()).ok();
                outcome.map(drop)?;
            }
        }
        Ok(())
    }

    /// The inner error is a refusal, which leaves the pair as it was.
    async fn fetch(
        &mut self,
        range: v1::PageRange,
        into: HeldPages,
    ) -> Result<Result<(), Failure>, Failure> {
        command(&self.commands, pair_command::Kind::Send(range))?;
        match in_time(next(&mut self.events)).await?? {
            pair_event::Kind::Refused(reason) => return Ok(Err(Failure::Other(reason))),
            event => expect(event, pair_event::Kind::Sending(range))?,
        }
        let confirmed = async {
            let event = in_time(self.events.message()).await??.unwrap_or_default();
            expect(event.kind.ok_or_else(dissolved)?, pair_event::Kind::Sent(range))?;
            Ok(event.checksum)
        };
        let (received, sent) = tokio::try_join!(self.pair.transfer(into), confirmed)?;
        if received == sent { Ok(Ok(())) } else { Err(Failure::Corrupt) }
    }
}

fn command(
    commands: &mpsc::Sender<v1::PairCommand>,
    kind: pair_command::Kind,
) -> Result<(), Failure> {
    commands.try_send(v1::PairCommand { kind: Some(kind) }).map_err(|_| dissolved())
}

async fn next(events: &mut Streaming<v1::PairEvent>) -> Result<pair_event::Kind, Failure> {
    events.message().await?.and_then(|event| event.kind).ok_or_else(dissolved)
}

fn expect(event: pair_event::Kind, due: pair_event::Kind) -> Result<(), Failure> {
    (event == due).then_some(()).ok_or(Failure::Protocol("it is sending other pages"))
}

/// Waits for `work` at a time when no event is due.
async fn unless_broken<T>(
    events: &mut Streaming<v1::PairEvent>,
    work: impl Future<Output = T>,
) -> Result<T, Failure> {
    tokio::select! {
        outcome = work => Ok(outcome),
        event = next(events) => event.and(Err(Failure::Protocol("it spoke out of turn"))),
    }
}

fn dissolved() -> Failure {
    Failure::Other("the NCCL pair has ended".into())
}

fn send_pages_max(local: &LocalPages) -> usize {
    (SEND_BYTES_MAX / local.store.layout().page_bytes()).max(1)
}

/// The prefill worker's end.
pub(in crate::handoff) async fn serve_pair(
    exports: Arc<Exports>,
    mut commands: Streaming<v1::PairCommand>,
    replies: Replies<v1::PairEvent>,
) -> Result<Infallible, Status> {
    let local = &exports.local;
    let reply = |kind| replies.send(v1::PairEvent { kind: Some(kind), checksum: 0 });
    let first = in_time(commands.message()).await??.and_then(|command| command.kind);
    let Some(pair_command::Kind::Open(open)) = first else {
        return Err(Status::invalid_argument("a pair must start with an open command"));
    };
    local.check(open.header.as_ref())?;
    let pages = open.send_pages_max as usize;
    if local.transport == KvTransport::Grpc {
        return Err(Status::failed_precondition("the prefill worker hands off over gRPC only"));
    }
    if !(1..=send_pages_max(local)).contains(&pages) {
        return Err(Status::invalid_argument(format!("a pair cannot stage {pages} pages")));
    }
    let full = |_| Status::resource_exhausted("the prefill worker has all the pairs that it may");
    let _place = exports.pairs.try_acquire().map_err(full)?;

    let store = local.store.clone();
    let ticket = blocking(move || Ok(store.pairing()?.ticket()?)).await?;
    reply(pair_event::Kind::Ticket(ticket.clone())).await?;
    let mut pair = Pair::connect(local.store.clone(), ticket, Side::Sender, pages).await?;
    loop {
        let command = commands.message().await?.and_then(|command| command.kind);
        let Some(pair_command::Kind::Send(range)) = command else { return Err(dissolved().into()) };
        match exports.lend(range, pages) {
            Ok(held) => {
                reply(pair_event::Kind::Sending(range)).await?;
                let checksum = pair.transfer(held).await?;
                let kind = Some(pair_event::Kind::Sent(range));
                replies.send(v1::PairEvent { kind, checksum }).await?;
            }
            Err(refusal) => reply(pair_event::Kind::Refused(refusal.message().into())).await?,
        }
    }
}
