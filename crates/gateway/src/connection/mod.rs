//! Opens the link to a worker, and keeps that worker in the fleet for as long as it lasts.

mod driver;

use std::sync::Arc;

use baton_net::Channel;
use baton_proto::link::{MESSAGE_BYTES_MAX, PROTOCOL_VERSION};
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{self, worker_frame};
use baton_router::{Profile, Role, SILENCE_MAX};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use self::driver::Driver;
use crate::Error;
use crate::fleet::{Fleet, Member};
use crate::images::Vision;
use crate::link::{Link, LinkError, Multiplexer, REQUESTS_IN_FLIGHT_MAX};
use crate::model::Model;
use crate::text::Texts;

/// Frames handed to the transport and not yet written. Few, since no cancel can overtake them.
const FRAMES_HANDED_OVER_MAX: usize = 16;

/// A worker to link to.
pub struct Peer<'a> {
    pub name: &'a str,
    pub channel: Channel,
    /// Whether silence means anything. A worker in this process freezes only with the gateway.
    pub is_remote: bool,
}

/// Opens a link and keeps its worker in the fleet until it ends, then fails its attempts.
pub async fn run(peer: Peer<'_>, fleet: &Fleet, texts: &Texts) -> LinkError {
    let (profile, member, mut driver) = match open(&peer, texts).await {
        Ok(opened) => opened,
        Err(error) => return error,
    };
    if peer.is_remote {
        tracing::info!(worker = peer.name, model = profile.model, "linked to a worker");
    }
    let membership = fleet.join(profile, member);
    let Err(error) = driver.run(&membership).await;
    // First, so that no attempt is sent here again.
    drop(membership);
    driver.multiplexer.fail_all(&Error::WorkerLost(error.to_string()));
    error
}

async fn open(peer: &Peer<'_>, texts: &Texts) -> Result<(Profile, Member, Driver), LinkError> {
    let channel = peer.channel.clone();
    let client = WorkerClient::new(channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX);
    let (outgoing, frames) = mpsc::channel(FRAMES_HANDED_OVER_MAX);
    let (hello, incoming) = tokio::select! {
        greeted = greet(client.clone(), frames) => greeted?,
        () = tokio::time::sleep(SILENCE_MAX), if peer.is_remote => {
            return Err(LinkError::Silent(SILENCE_MAX));
        }
    };
    let text = texts.get(&hello.fingerprint, client).await?;
    let vision = hello.images.clone().and_then(Vision::new);
    let profile = Profile {
        name: peer.name.to_owned(),
        model: hello.model.clone(),
        fingerprint: hello.fingerprint.clone(),
        numerics_class: hello.numerics_class.clone(),
        limits: hello.scheduler_config(),
        cache_groups: hello.cache_groups(),
        images: vision.as_ref().map(|it| it.profile.clone()),
    };
    let role = match hello.role() {
        v1::WorkerRole::Both => Role::Both,
        v1::WorkerRole::Prefill => Role::Prefill,
        v1::WorkerRole::Generation => Role::Generation,
    };
    let (sender, commands) = mpsc::channel(REQUESTS_IN_FLIGHT_MAX);
    let (model, link) = (Arc::new(Model::new(hello, text, vision)), Link::new(peer.name, sender));
    let member = Member { model, link, channel, load: v1::WorkerLoad::default(), role };
    let multiplexer = Multiplexer::default();
    let driver = Driver { incoming, outgoing, commands, multiplexer, is_remote: peer.is_remote };
    Ok((profile, member, driver))
}

async fn greet(
    mut client: WorkerClient<Channel>,
    frames: mpsc::Receiver<v1::GatewayFrame>,
) -> Result<(v1::LinkHello, Streaming<v1::WorkerFrame>), LinkError> {
    let frames = stream::iter([v1::GatewayFrame::open()]).chain(ReceiverStream::new(frames));
    let mut incoming = client.link(frames).await?.into_inner();
    match next_frame(&mut incoming).await? {
        worker_frame::Kind::Hello(hello) if hello.protocol_version == PROTOCOL_VERSION => {
            Ok((hello, incoming))
        }
        worker_frame::Kind::Hello(hello) => Err(LinkError::Version(hello.protocol_version)),
        worker_frame::Kind::Update(_) => Err(LinkError::Protocol("its first frame is not a hello")),
    }
}

async fn next_frame(
    incoming: &mut Streaming<v1::WorkerFrame>,
) -> Result<worker_frame::Kind, LinkError> {
    let frame = incoming.message().await?.ok_or(LinkError::Closed)?;
    frame.kind.ok_or(LinkError::Protocol("it sent an empty frame"))
}
