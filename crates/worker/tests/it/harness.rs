use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc as sync_mpsc;
use std::time::Duration;

use baton_core::{Request, SampledToken};
use baton_engine::{Completion, Engine};
use baton_proto::link::{End, MESSAGE_BYTES_MAX};
use baton_proto::v1::admin_server::AdminServer;
use baton_proto::v1::debug_server::DebugServer;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::{self, GatewayFrame, worker_frame};
use baton_sim::Setup;
use baton_worker::{ModelCard, STALL_LIMIT_DEFAULT, Worker};
use prometheus_client::registry::Registry;
use tokio::sync::mpsc;
use tokio::time;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Status, Streaming};

pub const DEADLINE: Duration = Duration::from_secs(60);

pub fn request(token: u32, len: usize, max_tokens: u32) -> Request {
    Request { max_tokens: Some(max_tokens), ..Request::new(vec![token; len]) }
}

/// An engine that collects one step for each `()` sent, and freely once the sender is dropped.
pub fn gated(setup: &Setup) -> (Engine, sync_mpsc::Sender<()>) {
    let (gate, permits) = sync_mpsc::channel();
    (setup.engine_on(move || permits.recv().or(Ok(()))).unwrap(), gate)
}

pub struct Served {
    pub worker: Worker,
    pub registry: Registry,
    pub address: String,
    pub channel: Channel,
}

impl Served {
    pub async fn new(engine: Engine) -> Self {
        Self::with(engine, ModelCard::default(), STALL_LIMIT_DEFAULT).await
    }

    pub async fn with(engine: Engine, card: ModelCard, stall_limit: Duration) -> Self {
        let mut registry = Registry::default();
        let worker = Worker::start(engine, card, stall_limit).unwrap();
        baton_worker::register_metrics([&worker], &mut registry);
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap().to_string();
        let url = format!("http://{address}");
        let server = Server::builder()
            .add_service(worker.link_service())
            .add_service(AdminServer::new(worker.clone()))
            .add_service(worker.group_service())
            .add_service(worker.hand_off_service())
            .add_service(DebugServer::new(baton_worker::WorkerProcess::from(worker.clone())));
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        let channel = Endpoint::from_shared(url).unwrap().connect().await.unwrap();
        Self { worker, registry, address, channel }
    }

    pub fn client(&self) -> WorkerClient<Channel> {
        WorkerClient::new(self.channel.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub async fn link(&self) -> Link {
        self.link_with(GatewayFrame::open()).await.unwrap()
    }

    pub async fn link_with(&self, first: GatewayFrame) -> Result<Link, Status> {
        let (outbound, frames) = mpsc::unbounded_channel();
        outbound.send(first).unwrap();
        let frames = UnboundedReceiverStream::new(frames);
        let mut inbound = self.client().link(frames).await?.into_inner();
        let first = inbound.message().await?.and_then(|frame| frame.kind);
        let Some(worker_frame::Kind::Hello(hello)) = first else { panic!("{first:?}") };
        Ok(Link { hello, outbound, inbound, answers: HashMap::new(), pages: BTreeSet::new() })
    }

    pub async fn wait_until(&self, condition: impl Fn(&v1::DescribeWorkerResponse) -> bool) {
        let poll = async {
            while !condition(&self.worker.describe()) {
                time::sleep(Duration::from_millis(1)).await;
            }
        };
        let outcome = time::timeout(DEADLINE, poll).await;
        assert!(outcome.is_ok(), "the worker stayed at {:?}", self.worker.describe().load);
    }

    pub async fn wait_until_pool_is_whole(&self) {
        self.wait_until(|worker| {
            let load = worker.load.unwrap();
            (load.requests_running, load.requests_waiting, load.kv_pages_held) == (0, 0, 0)
        })
        .await;
    }
}

#[derive(Debug, Default)]
pub struct Answer {
    pub accepted: bool,
    pub queue_micros: Option<u64>,
    pub completion: Completion,
    pub failure: Option<Status>,
}

impl Answer {
    fn is_over(&self) -> bool {
        self.completion.finish.is_some() || self.failure.is_some()
    }

    fn extend(&mut self, output: v1::LinkOutput) {
        assert!(!self.is_over(), "{output:?} follows the end");
        self.accepted |= output.accepted;
        if let Some(start) = output.start {
            assert_eq!(self.queue_micros.replace(start.queue_micros), None, "started twice");
            self.completion.cached_tokens = start.cached_tokens;
        }
        self.completion.prompt_logprobs.extend(output.prompt_logprobs.into_iter().map(Into::into));
        self.completion.tokens.extend(output.tokens.into_iter().map(SampledToken::from));
        match output.end.map(End::from) {
            Some(Ok(reason)) => self.completion.finish = Some(reason),
            Some(Err(status)) => self.failure = Some(status),
            None => {}
        }
        assert!(self.accepted || self.failure.is_some(), "the first output must be a verdict");
    }
}

/// A gateway's end of a link.
pub struct Link {
    pub hello: v1::LinkHello,
    outbound: mpsc::UnboundedSender<GatewayFrame>,
    inbound: Streaming<v1::WorkerFrame>,
    pub answers: HashMap<u64, Answer>,
    pub pages: BTreeSet<u64>,
}

impl Link {
    pub fn send(&self, frame: GatewayFrame) {
        self.outbound.send(frame).unwrap();
    }

    pub fn submit(&self, id: u64, request: Request) {
        self.send(GatewayFrame::submit(id, request));
    }

    /// Takes in the next update and returns it.
    pub async fn update(&mut self) -> Result<v1::LinkUpdate, Status> {
        let frame = time::timeout(DEADLINE, self.inbound.message()).await.unwrap()?;
        let kind = frame.and_then(|frame| frame.kind);
        let Some(worker_frame::Kind::Update(update)) = kind else { panic!("{kind:?}") };
        assert!(update.pages_lost.iter().all(|page| self.pages.remove(page)));
        assert!(update.pages_gained.iter().all(|&page| self.pages.insert(page)));
        for output in &update.outputs {
            self.answers.entry(output.id).or_default().extend(output.clone());
        }
        Ok(update)
    }

    pub async fn read_until(&mut self, condition: impl Fn(&Self) -> bool) {
        let read = async {
            while !condition(self) {
                self.update().await.unwrap();
            }
        };
        time::timeout(DEADLINE, read).await.unwrap();
    }

    /// Waits for a request to be accepted or refused.
    pub async fn verdict(&mut self, id: u64) -> &Answer {
        self.read_until(|link| link.answers.contains_key(&id)).await;
        &self.answers[&id]
    }

    /// Waits for a request to end, and forgets it.
    pub async fn answer(&mut self, id: u64) -> Answer {
        self.read_until(|link| link.answers.get(&id).is_some_and(Answer::is_over)).await;
        self.answers.remove(&id).unwrap()
    }

    /// Waits for the link to fail.
    pub async fn error(&mut self) -> Status {
        let read = async {
            loop {
                if let Err(status) = self.update().await {
                    return status;
                }
            }
        };
        time::timeout(DEADLINE, read).await.unwrap()
    }
}
