//! One rank's calls to and from the others, for one attempt at an epoch.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{iter, mem};

use baton_core::Placement;
use baton_engine::{Abort, DeviceError, Exchange};
use baton_net::Channel;
use baton_proto::v1::group_client::GroupClient;
use baton_proto::v1::rank_frame::Kind;
use baton_proto::v1::{RankChunk, RankFrame, RankOpen, RankState};
use futures::{Stream, StreamExt, stream};
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::sleep;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::{Code, Status, Streaming};

/// Well within gRPC's limit on a message.
const CHUNK_BYTES: usize = 1 << 20;
/// The experts' rows of the largest steps come to about a quarter of this.
const MESSAGE_BYTES_MAX: usize = 4 << 30;
/// No rank can finish an exchange before the others have begun it, so none is further ahead.
const MESSAGES_QUEUED_MAX: usize = 2;
/// How long a call outlives an abort. Hanging up at once could overtake the cause on its way.
const LINGER: Duration = Duration::from_secs(1);

/// What another rank has said.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PeerProgress {
    pub state: RankState,
    /// How often it has said it.
    pub count: u64,
}

pub(super) struct Mesh {
    placement: Placement,
    pub nonce: u64,
    pub abort: Abort,
    aborted: SetOnce<()>,
    /// What the others are told.
    pub state: watch::Sender<RankState>,
    /// By rank.
    heard: watch::Sender<Vec<PeerProgress>>,
    mail: Mutex<Vec<Mailbox>>,
    delivered: Condvar,
}

/// The executors' messages to and from one other rank.
#[derive(Default)]
struct Mailbox {
    outgoing: Option<mpsc::Sender<Vec<u8>>>,
    incoming: VecDeque<Vec<u8>>,
}

impl Mesh {
    /// Takes calls from now on, since another rank may learn of the epoch before this one does.
    pub fn new(placement: Placement) -> Arc<Self> {
        let ranks = placement.size as usize;
        let mesh = Arc::new(Self {
            placement,
            nonce: rand::random(),
            abort: Abort::default(),
            aborted: SetOnce::new(),
            state: watch::Sender::default(),
            heard: watch::Sender::new(vec![PeerProgress::default(); ranks]),
            mail: Mutex::new(iter::repeat_with(Mailbox::default).take(ranks).collect()),
            delivered: Condvar::new(),
        });
        let waiting = Arc::clone(&mesh);
        mesh.abort.on_fire(move || {
            waiting.aborted.set(()).ok();
            // With the lock, so that no exchange is between its check and its wait.
            let _mail = waiting.mail();
            waiting.delivered.notify_all();
        });
        mesh
    }

    /// Resolves with the cause.
    pub async fn aborted(&self) -> String {
        self.aborted.wait().await;
        self.abort.check().expect_err("it has fired").0
    }

    /// What each of the other ranks has said.
    pub fn peers(&self) -> Vec<(u32, PeerProgress)> {
        let heard = self.heard.borrow();
        self.placement.peers().map(|rank| (rank, heard[rank as usize])).collect()
    }

    /// Resolves once the states of the other ranks give an answer.
    pub async fn until<T>(&self, answer: impl Fn(Vec<RankState>) -> Option<T>) -> T {
        let mut changes = self.heard.subscribe();
        loop {
            if let Some(answer) = answer(self.peers().iter().map(|(_, peer)| peer.state).collect())
            {
                return answer;
            }
            changes.changed().await.expect("the sender is in `self`");
        }
    }

    /// Starts the call to `rank`, whose bid had `nonce`.
    pub fn call(self: &Arc<Self>, rank: u32, nonce: u64, channel: Channel) {
        let (outgoing, messages) = mpsc::channel(MESSAGES_QUEUED_MAX);
        self.mail()[rank as usize].outgoing = Some(outgoing);
        let open = stream::iter([Kind::Open(RankOpen { rank: self.placement.rank, nonce })]);
        let states = WatchStream::new(self.state.subscribe()).map(Kind::State);
        let chunks = ReceiverStream::new(messages).flat_map(chunks);
        let frames = open.chain(stream::select(states, chunks));
        let frames = frames.map(|kind| RankFrame { kind: Some(kind) });
        let mesh = Arc::clone(self);
        tokio::spawn(async move {
            let mut client = GroupClient::new(channel);
            tokio::select! {
                ended = client.tell(frames) => mesh.abort.fire(loss(rank, ended.err())),
                () = async { mesh.aborted().await; sleep(LINGER).await } => {}
            }
        });
    }

    /// Takes in the call of `rank` until the epoch ends, and returns the answer to it.
    pub async fn listen(&self, rank: u32, frames: Streaming<RankFrame>) -> Status {
        tokio::select! {
            ended = self.receive(rank, frames) => self.abort.fire(loss(rank, ended.err())),
            _ = self.aborted() => {}
        }
        Status::aborted(self.aborted().await)
    }

    async fn receive(&self, rank: u32, mut frames: Streaming<RankFrame>) -> Result<(), Status> {
        let (rank, mut message) = (rank as usize, Vec::new());
        while let Some(frame) = frames.message().await? {
            match frame.kind {
                Some(Kind::State(state)) => self.heard.send_modify(|heard| {
                    heard[rank] = PeerProgress { state, count: heard[rank].count + 1 };
                }),
                Some(Kind::Chunk(chunk)) if message.len() < MESSAGE_BYTES_MAX => {
                    message.extend(chunk.data);
                    if chunk.last {
                        self.deliver(rank, mem::take(&mut message))?;
                    }
                }
                Some(Kind::Chunk(_)) => {
                    let remedy = "its message is too large; lower --max-num-batched-tokens";
                    return Err(Status::out_of_range(remedy));
                }
                Some(Kind::Open(_)) | None => {
                    return Err(Status::invalid_argument("it sent a frame that is out of place"));
                }
            }
        }
        Ok(())
    }

    fn deliver(&self, rank: usize, message: Vec<u8>) -> Result<(), Status> {
        let incoming = &mut self.mail()[rank].incoming;
        if incoming.len() == MESSAGES_QUEUED_MAX {
            return Err(Status::failed_precondition("it is out of step"));
        }
        incoming.push_back(message);
        self.delivered.notify_all();
        Ok(())
    }

    fn mail(&self) -> MutexGuard<'_, Vec<Mailbox>> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Exchange for Mesh {
    fn all_to_all(&self, mut messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, DeviceError> {
        let peers = || self.placement.peers().map(|rank| rank as usize);
        let mail = self.mail();
        for rank in peers() {
            let outgoing = mail[rank].outgoing.as_ref().expect("calls start before the join");
            // A closed queue belongs to a call that has ended, and is about to say why.
            if let Err(mpsc::error::TrySendError::Full(_)) =
                outgoing.try_send(mem::take(&mut messages[rank]))
            {
                return Err(DeviceError(format!("rank {rank} answers what it has not read")));
            }
        }
        let awaited = |mail: &mut Vec<Mailbox>| {
            self.abort.check().is_ok() && peers().any(|rank| mail[rank].incoming.is_empty())
        };
        let mut mail =
            self.delivered.wait_while(mail, awaited).unwrap_or_else(PoisonError::into_inner);
        self.abort.check()?;
        for rank in peers() {
            messages[rank] = mail[rank].incoming.pop_front().expect("it was waited for");
        }
        Ok(messages)
    }
}

/// At least one, so that an empty message arrives too.
fn chunks(message: Vec<u8>) -> impl Stream<Item = Kind> {
    let starts = (0..message.len().max(1)).step_by(CHUNK_BYTES);
    stream::iter(starts.map(move |start| {
        let end = message.len().min(start + CHUNK_BYTES);
        Kind::Chunk(RankChunk { data: message[start..end].to_vec(), last: end == message.len() })
    }))
}

/// Why a call to or from `rank` has ended.
fn loss(rank: u32, status: Option<Status>) -> String {
    let Some(status) = status else { return format!("lost rank {rank}: it hung up") };
    // A transport error's own message is only "transport error".
    let root = iter::successors(status.source(), |&error| error.source()).last();
    match (status.code(), root) {
        (Code::Aborted, _) => format!("rank {rank} reports: {}", status.message()),
        (_, Some(root)) => format!("lost rank {rank}: {root}"),
        (_, None) => format!("lost rank {rank}: {}", status.message()),
    }
}
