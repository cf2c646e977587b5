//! A running step loop, and the services in front of it.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use baton_core::TokenId;
use baton_engine::{Engine, Event, PageStore, StepLoop, StepReport, Unavailable};
use baton_grammar::Compiler;
use baton_proto::link::{MESSAGE_BYTES_MAX, PROTOCOL_VERSION};
use baton_proto::v1;
use baton_proto::v1::worker_server::WorkerServer;
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::{broadcast, watch};
use tonic::{Request, Response, Status, Streaming};

use crate::adapters::{AdapterSettings, Adapters};
use crate::admin::{Control, Reloader, Served};
use crate::group::Membership;
use crate::handoff::RoleState;
use crate::images::{Held, ImageSettings, Images};
use crate::{describe, link, metrics, vocabulary};

/// Steps that a link may fall behind before it is dropped: eight seconds of the fastest.
const EVENTS_MAX: usize = 8192;

/// What a gateway needs to know of the model, beyond what the engine does.
#[derive(Clone, Debug, Default)]
pub struct ModelCard {
    pub name: String,
    /// Further names by which requests may ask for it.
    pub aliases: Vec<String>,
    /// The model's end-of-sequence tokens.
    pub stop_tokens: Vec<TokenId>,
    pub sampling_defaults: v1::LinkSamplingDefaults,
    /// Set for a model that gives embeddings or scores.
    pub pooler: Option<v1::LinkPooler>,
    /// Set if requests may have adapters. The worker takes them out.
    pub adapters: Option<AdapterSettings>,
    /// Set if requests may have images.
    pub images: Option<ImageSettings>,
    /// Set if answers are to have their routed experts.
    pub routing: Option<v1::LinkRouting>,
    /// The tokenizer's and the chat template's files, by name.
    pub text_files: HashMap<String, Vec<u8>>,
    /// Set if the weights can be read again.
    pub reloader: Option<Arc<dyn Reloader>>,
}

#[derive(Clone, Copy, Default)]
struct Drain {
    for_good: bool,
    /// Because another rank of the group is stopping.
    for_epoch: bool,
}

impl Drain {
    fn is_on(&self) -> bool {
        self.for_good || self.for_epoch
    }
}

/// A handle; the step loop stops when the last one is dropped.
#[derive(Clone)]
pub struct Worker {
    /// As it was at the start. What new weights change is in [`Served`].
    pub(crate) card: Arc<ModelCard>,
    pub(crate) step_loop: Arc<StepLoop>,
    pub(crate) step_tokens: Histogram,
    pub(crate) adapters: Arc<Adapters>,
    /// Every link hears every step and picks out its own requests.
    pub(crate) events: broadcast::Sender<Arc<Event>>,
    ended: watch::Sender<Option<Unavailable>>,
    draining: watch::Sender<Drain>,
    pub(crate) membership: Arc<Membership>,
    /// Each unfinished request holds a receiver, and nothing is ever sent.
    pub(crate) occupancy: watch::Sender<()>,
    pub(crate) page_store: Option<Arc<dyn PageStore>>,
    /// Unset for the role `Both`.
    pub(crate) role_state: Arc<OnceLock<RoleState>>,
    pub(crate) control: Arc<Control>,
}

impl Worker {
    /// Gives `engine` its thread.
    pub fn start(engine: Engine, mut card: ModelCard, stall_limit: Duration) -> io::Result<Self> {
        let adapters = Arc::new(Adapters::new(card.adapters.take()));
        let events = broadcast::Sender::new(EVENTS_MAX);
        let ended = watch::Sender::new(None);
        let step_tokens = metrics::vllm::step_tokens();
        let listener = {
            let (events, ended, step_tokens) = (events.clone(), ended.clone(), step_tokens.clone());
            move |event| {
                if let Event::Step { report: StepReport { launch: Some(launch), .. }, .. } = &event
                {
                    step_tokens.observe(launch.num_tokens.into());
                }
                match event {
                    Event::Ended(reason) => drop(ended.send_replace(Some(reason))),
                    // An error only says that no link is open.
                    event => drop(events.send(Arc::new(event))),
                }
            }
        };
        let card = Arc::new(card);
        let compiler = Compiler::new({
            let (card, vocab_size) = (card.clone(), engine.info().vocab_size);
            move || vocabulary::token_texts(&card, vocab_size)
        });
        let engine = engine.with_compiler(compiler);
        let control = Arc::new(Control::new(Served::first(&card, engine.info().fingerprint())));
        let page_store = engine.page_store();
        let step_loop = Arc::new(StepLoop::spawn(engine, stall_limit, listener)?);
        let (draining, membership, occupancy, role_state) = Default::default();
        Ok(Self {
            card,
            step_loop,
            step_tokens,
            adapters,
            events,
            ended,
            draining,
            membership,
            occupancy,
            page_store,
            role_state,
            control,
        })
    }

    pub(crate) fn model(&self) -> &str {
        &self.card.name
    }

    /// Further names by which requests may ask for the model.
    pub fn aliases(&self) -> &[String] {
        &self.card.aliases
    }

    pub fn link_service(&self) -> WorkerServer<Self> {
        WorkerServer::new(self.clone()).max_decoding_message_size(MESSAGE_BYTES_MAX)
    }

    pub fn describe(&self) -> v1::DescribeWorkerResponse {
        describe::describe(&self.card.name, &self.step_loop, self.group_status())
    }

    /// Fails while the step loop is stuck, and once it has ended.
    pub fn liveness(&self) -> Result<(), String> {
        match self.step_loop.status().problem {
            None | Some(Unavailable::Apart(_)) => Ok(()),
            Some(problem) => Err(problem.to_string()),
        }
    }

    /// Fails when liveness does, and while the worker's group is not whole.
    pub fn availability(&self) -> Result<(), String> {
        self.step_loop.status().problem.map_or(Ok(()), |problem| Err(problem.to_string()))
    }

    /// Refuses new requests from now on, and asks every gateway to move the others.
    pub fn start_drain(&self) {
        self.draining.send_modify(|drain| drain.for_good = true);
    }

    pub(crate) fn drain_for_epoch(&self, on: bool) {
        self.draining.send_modify(|drain| drain.for_epoch = on);
    }

    pub fn is_draining(&self) -> bool {
        self.draining.borrow().is_on()
    }

    /// Resolves once a drain has begun.
    pub async fn draining(&self) {
        let mut draining = self.draining.subscribe();
        draining.wait_for(Drain::is_on).await.expect("the sender is in `self`");
    }

    /// Resolves once a drain has begun and every request has moved or finished.
    pub async fn drained(&self) {
        self.draining().await;
        self.occupancy.closed().await;
    }

    /// Fails the unfinished requests and ends every link, then blocks until the executor is dropped
    /// or the step loop is past its stall limit.
    pub fn stop(&self) {
        self.ended.send_replace(Some(self.step_loop.stop()));
        self.step_loop.join();
    }

    /// Fails the worker without waiting for its step loop.
    pub(crate) fn abandon(&self, cause: String) {
        self.ended.send_replace(Some(self.step_loop.abandon(cause)));
    }

    /// Resolves with the cause when the step loop dies; never after a clean stop.
    pub async fn failed(&self) -> String {
        match self.ended().await {
            Unavailable::Stopped => std::future::pending().await,
            reason => reason.to_string(),
        }
    }

    pub(crate) async fn ended(&self) -> Unavailable {
        let mut ended = self.ended.subscribe();
        let reason = ended.wait_for(Option::is_some).await;
        reason.ok().and_then(|reason| reason.clone()).unwrap_or(Unavailable::Stopped)
    }

    /// The request that `wire` stands for, with its images ready for the engine.
    pub(crate) async fn decode(
        &self,
        wire: &v1::LinkRequest,
    ) -> Result<(baton_core::Request, Held), Status> {
        let request = baton_core::Request::try_from(wire.clone());
        let mut request =
            request.map_err(|invalid| Status::invalid_argument(invalid.to_string()))?;
        let held = match &self.served().images {
            _ if wire.images.is_empty() => Held::new(),
            Some(images) => images.add(&mut request, &wire.images).await?,
            None => return Err(Status::invalid_argument("this worker takes no images")),
        };
        Ok((request, held))
    }

    pub(crate) fn hello(&self) -> v1::LinkHello {
        let (info, served) = (self.step_loop.info(), self.served());
        let (weights_update, first_fingerprint) = self.latest_update();
        v1::LinkHello {
            protocol_version: PROTOCOL_VERSION,
            model: self.card.name.clone(),
            aliases: self.card.aliases.clone(),
            fingerprint: info.fingerprint(),
            numerics_class: info.numerics_class(),
            max_model_len: info.scheduler.max_model_len,
            vocab_size: info.vocab_size,
            max_num_seqs: info.scheduler.max_num_seqs,
            max_num_batched_tokens: info.scheduler.max_num_batched_tokens,
            max_queued_tokens: info.scheduler.max_queued_tokens,
            prefix_caching: info.scheduler.prefix_caching,
            stop_token_ids: self.card.stop_tokens.clone(),
            sampling_defaults: Some(self.card.sampling_defaults.clone()),
            pooler: self.card.pooler.clone(),
            routing: self.card.routing,
            images: served.images.as_deref().map(Images::to_wire),
            adapters: Some(self.adapters.loaded.borrow().to_wire()),
            weights_update,
            first_fingerprint,
            role: self.link_role().into(),
            cache_groups: info.executor.groups.iter().map(Into::into).collect(),
            state_pages: info.executor.state_pages as u32,
        }
    }
}

#[tonic::async_trait]
impl v1::worker_server::Worker for Worker {
    type LinkStream = link::Frames;

    async fn link(
        &self,
        request: Request<Streaming<v1::GatewayFrame>>,
    ) -> Result<Response<link::Frames>, Status> {
        Ok(Response::new(link::spawn(self.clone(), request.into_inner())))
    }

    async fn get_text_files(
        &self,
        _: Request<v1::GetTextFilesRequest>,
    ) -> Result<Response<v1::GetTextFilesResponse>, Status> {
        Ok(Response::new(self.served().text_files.clone()))
    }
}
