//! The gateway's end of the one stream that carries all of its requests to a worker.

mod attempt;
mod switchboard;

use std::convert::Infallible;
use std::time::Instant;

use baton_proto::link::MESSAGE_BYTES_MAX;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{self, worker_frame};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Status, Streaming};

pub use self::attempt::{Attempt, Link};
use self::attempt::{Command, REQUESTS_IN_FLIGHT_MAX};
use self::switchboard::Switchboard;
#[cfg(test)]
pub use self::switchboard::UNREAD_OUTPUTS_MAX;
use crate::Error;
use crate::metrics::Metrics;
use crate::model::Model;

/// Frames handed to the transport and not yet written. Few, since no cancel can overtake them.
const FRAMES_HANDED_OVER_MAX: usize = 16;

/// Why a link could not be opened, or ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("the link failed: {}", .0.message())]
    Failed(#[from] Status),
    #[error("the worker closed the link")]
    Closed,
    #[error("the worker broke the link's protocol: {0}")]
    Protocol(&'static str),
    #[error("the worker was replaced while the link was being opened")]
    Replaced,
    #[error("cannot use the model's tokenizer: {0}")]
    Tokenizer(String),
}

/// Opens a link and learns the worker's model. Requests move only while the pump runs.
pub async fn open(channel: Channel, metrics: &Metrics) -> Result<(Model, Link, Pump), LinkError> {
    let mut client = WorkerClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX);
    let files = client.get_text_files(v1::GetTextFilesRequest {}).await?.into_inner();

    let (outgoing, frames) = mpsc::channel(FRAMES_HANDED_OVER_MAX);
    let frames = stream::iter([v1::GatewayFrame::open()]).chain(ReceiverStream::new(frames));
    let mut incoming = client.link(frames).await?.into_inner();
    let worker_frame::Kind::Hello(hello) = next_frame(&mut incoming).await? else {
        return Err(LinkError::Protocol("its first frame is not a hello"));
    };
    if hello.fingerprint != files.fingerprint {
        return Err(LinkError::Replaced);
    }
    let model = tokio::task::spawn_blocking(move || Model::new(hello, &files.files))
        .await
        .map_err(|panic| LinkError::Tokenizer(panic.to_string()))?
        .map_err(|error| LinkError::Tokenizer(error.to_string()))?;

    let (sender, commands) = mpsc::channel(REQUESTS_IN_FLIGHT_MAX);
    let switchboard = Switchboard::new(metrics.clone());
    Ok((model, Link::new(sender), Pump { incoming, outgoing, commands, switchboard }))
}

async fn next_frame(
    incoming: &mut Streaming<v1::WorkerFrame>,
) -> Result<worker_frame::Kind, LinkError> {
    let frame = incoming.message().await?.ok_or(LinkError::Closed)?;
    frame.kind.ok_or(LinkError::Protocol("it sent an empty frame"))
}

/// Moves frames between a link and its [`Switchboard`]. It waits neither for a client nor for room
/// to write, so it always reads the link.
pub struct Pump {
    incoming: Streaming<v1::WorkerFrame>,
    outgoing: mpsc::Sender<v1::GatewayFrame>,
    commands: mpsc::Receiver<Command>,
    switchboard: Switchboard,
}

impl Pump {
    /// Runs until the link ends, then fails its requests. `on_stall` hears when the worker's step
    /// loop gets stuck, and when it moves again.
    pub async fn run(mut self, on_stall: impl Fn(bool)) -> LinkError {
        let Err(error) = self.pump(on_stall).await;
        self.switchboard.fail_all(&Error::WorkerLost(error.to_string()));
        error
    }

    async fn pump(&mut self, on_stall: impl Fn(bool)) -> Result<Infallible, LinkError> {
        let mut stalled = false;
        loop {
            tokio::select! {
                frame = next_frame(&mut self.incoming) => {
                    let worker_frame::Kind::Update(update) = frame? else {
                        return Err(LinkError::Protocol("it sent a second hello"));
                    };
                    if update.stalled != stalled {
                        stalled = update.stalled;
                        on_stall(stalled);
                    }
                    self.switchboard.deliver(update.outputs, Instant::now());
                }
                Some(command) = self.commands.recv() => match command {
                    Command::Submit { id, request, events } => {
                        self.switchboard.submit(id, *request, events);
                    }
                    Command::Cancel(id) => self.switchboard.cancel(id),
                },
                // If the transport has gone, the read says why.
                Ok(room) = self.outgoing.reserve(), if self.switchboard.has_frames() => {
                    room.send(self.switchboard.next_frame().expect("it has frames"));
                }
            }
        }
    }
}
