//! Opens the link to a worker, and keeps that worker in the fleet for as long as it lasts.

mod driver;

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_net::Channel;
use baton_proto::link::{MESSAGE_BYTES_MAX, PROTOCOL_VERSION};
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{self, worker_frame};
use baton_router::{Profile, Report, Role, SILENCE_MAX, WorkerState};
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

use self::driver::Driver;
use crate::Error;
use crate::fleet::{Fleet, KnownUpdate, Member};
use crate::link::{Link, LinkError, Multiplexer, REQUESTS_IN_FLIGHT_MAX};
use crate::model::Model;
use crate::text::Texts;
use crate::vision::Vision;

/// Frames handed to the transport and not yet written. Few, since no cancel can overtake them.
const FRAMES_HANDED_OVER_MAX: usize = 16;
/// How often, and for how long, a worker that is changing its weights is asked for a new link.
const REOPEN_INTERVAL: Duration = Duration::from_millis(10);
const REOPEN_TIME_MAX: Duration = Duration::from_secs(120);

/// A worker to link to.
pub struct Peer<'a> {
    pub name: &'a str,
    pub channel: Channel,
    /// Whether silence means anything. A worker in this process freezes only with the gateway.
    pub is_remote: bool,
}

/// Opens a link and keeps its worker in the fleet until it ends, then fails its attempts.
///
/// A worker that takes new weights ends its link. It stays in the fleet, paused, until it has another.
pub async fn run(peer: Peer<'_>, fleet: &Fleet, texts: &Texts) -> LinkError {
    let (mut opened, mut former) = (open(&peer, texts).await, None);
    loop {
        let (profile, member, mut driver) = match opened {
            Ok(opened) => opened,
            Err(error) => return error,
        };
        if peer.is_remote {
            tracing::info!(worker = peer.name, model = profile.model, "linked to a worker");
        }
        let membership = fleet.join(profile, member);
        drop(former.take());
        let Err(error) = driver.run(&membership).await;
        // First, so that no attempt is sent here again.
        former = Some(membership).filter(|_| is_for_new_weights(&error));
        if let Some(former) = &former {
            let paused = Report { state: WorkerState::Paused, ..Report::default() };
            former.report(paused, v1::WorkerLoad::default());
        }
        driver.multiplexer.fail_all(&Error::WorkerLost(error.to_string()));
        drop(driver);
        if former.is_none() {
            return error;
        }
        opened = reopen(&peer, texts).await;
    }
}

fn is_for_new_weights(error: &LinkError) -> bool {
    match error {
        LinkError::Failed(status) => status.code() == Code::Aborted,
        error => matches!(error, LinkError::Replaced),
    }
}

async fn reopen(peer: &Peer<'_>, texts: &Texts) -> Result<(Profile, Member, Driver), LinkError> {
    let began = Instant::now();
    loop {
        match open(peer, texts).await {
            Err(error) if is_for_new_weights(&error) && began.elapsed() < REOPEN_TIME_MAX => {}
            outcome => return outcome,
        }
        tokio::time::sleep(REOPEN_INTERVAL).await;
    }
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
    let first_fingerprint = hello.first_fingerprint.clone();
    let update =
        hello.weights_update.clone().map(|latest| KnownUpdate { latest, first_fingerprint });
    let adapters = hello.adapters.clone().unwrap_or_default().into();
    let (sender, commands) = mpsc::channel(REQUESTS_IN_FLIGHT_MAX);
    let (model, link) = (Arc::new(Model::new(hello, text, vision)), Link::new(peer.name, sender));
    let member =
        Member { model, adapters, link, channel, load: v1::WorkerLoad::default(), role, update };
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
