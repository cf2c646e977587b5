//! A gateway whose worker does only what a test tells it to, over the real link.
//!
//! The worker's model has one token for each byte, whose id is that byte, and [`EOS`].

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_core::{FinishReason, QUEUED_TOKENS_DEFAULT, Request, TokenId};
use baton_proto::link::{End, PROTOCOL_VERSION};
use baton_proto::v1::worker_server::{Worker, WorkerServer};
use baton_proto::v1::{self, gateway_frame, worker_frame};
use futures::FutureExt;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Response, Status, Streaming};

use crate::{Gateway, LinkError, transport};

pub const MODEL: &str = "bytes";
pub const FINGERPRINT: &str = "f00d";
pub const EOS: TokenId = 256;
pub const MAX_MODEL_LEN: u32 = 8192;
/// The model's own sampling defaults.
pub const TEMPERATURE: f32 = 0.6;
pub const TOP_K: u32 = 20;

const FRAMES_MAX: usize = 16;
/// Only a test that would hang waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

type Frames = mpsc::Sender<Result<v1::WorkerFrame, Status>>;
type LinkEnds = (Streaming<v1::GatewayFrame>, Frames);

/// Awaits something that a correct gateway is sure to bring about.
pub fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    tokio::time::timeout(PATIENCE, future).map(|outcome| outcome.expect("waited in vain"))
}

/// Waits for a state that a correct gateway is sure to reach.
pub async fn until(holds: impl Fn() -> bool) {
    soon(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

pub fn tokens(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

/// An output of request `id` with these tokens and nothing else.
pub fn output(id: u64, tokens: &[TokenId]) -> v1::LinkOutput {
    let tokens = tokens.iter().map(|&id| v1::LinkToken { id, logprobs: None }).collect();
    v1::LinkOutput { id, tokens, ..Default::default() }
}

/// The worker's end of the link. Dropping it closes the link.
pub struct ScriptedWorker {
    incoming: Streaming<v1::GatewayFrame>,
    outgoing: Frames,
    /// Ends when the gateway has given the worker up.
    pub link: JoinHandle<LinkError>,
    /// Whether the gateway has asked it for the tokenizer.
    pub files_sent: Arc<AtomicBool>,
}

impl ScriptedWorker {
    /// A ready gateway and its one worker.
    pub async fn with_gateway() -> (Gateway, Self) {
        let gateway = Gateway::new(&mut Registry::default());
        let worker = Self::join(&gateway).await;
        (gateway, worker)
    }

    /// Returns once `gateway` is ready.
    pub async fn join(gateway: &Gateway) -> Self {
        Self::join_as(gateway, "scripted", |_| {}).await
    }

    /// With a hello as `edit` changes it. Returns once `gateway` has taken or refused the worker.
    pub async fn join_as(
        gateway: &Gateway,
        name: &'static str,
        edit: impl FnOnce(&mut v1::LinkHello),
    ) -> Self {
        Self::join_with_files(gateway, name, edit, text_files()).await
    }

    /// Like [`Self::join_as`], with `files` in place of [`text_files`].
    pub async fn join_with_files(
        gateway: &Gateway,
        name: &'static str,
        edit: impl FnOnce(&mut v1::LinkHello),
        files: HashMap<String, Vec<u8>>,
    ) -> Self {
        let mut hello = hello();
        edit(&mut hello);
        let (hand_over, ends) = oneshot::channel();
        let files_sent = Arc::new(AtomicBool::new(false));
        let service = WorkerServer::new(Service {
            hand_over: Mutex::new(Some(hand_over)),
            fingerprint: hello.fingerprint.clone(),
            files,
            files_sent: files_sent.clone(),
        });
        let (user, channel) = (gateway.clone(), transport::in_process(Routes::new(service)));
        let link = tokio::spawn(async move { user.use_worker(name, channel).await });

        let (incoming, outgoing) = soon(ends).await.expect("the gateway opens a link");
        let mut worker = Self { incoming, outgoing, link, files_sent };
        assert!(matches!(worker.receive().await, gateway_frame::Kind::Open(_)));
        worker.send(worker_frame::Kind::Hello(hello)).await;
        let is_listed = || gateway.workers().iter().any(|status| status.name == name);
        until(|| is_listed() || worker.link.is_finished()).await;
        worker
    }

    async fn receive(&mut self) -> gateway_frame::Kind {
        let frame = soon(self.incoming.message()).await.expect("the link is sound");
        frame.and_then(|frame| frame.kind).expect("the link is open")
    }

    async fn send(&self, kind: worker_frame::Kind) {
        let frame = v1::WorkerFrame { kind: Some(kind) };
        soon(self.outgoing.send(Ok(frame))).await.expect("the link is open");
    }

    /// The next frame, which must be a request; it is left unanswered.
    pub async fn expect_request(&mut self) -> (u64, Request) {
        match self.receive().await {
            gateway_frame::Kind::Submit(wire) => (wire.id, wire.try_into().expect("well formed")),
            other => panic!("expected a request, not {other:?}"),
        }
    }

    /// The next frame, which must be a request; it is accepted.
    pub async fn accept(&mut self) -> (u64, Request) {
        let (id, request) = self.expect_request().await;
        self.step(vec![v1::LinkOutput { id, accepted: true, ..Default::default() }]).await;
        (id, request)
    }

    /// The id in the next frame, which must be a cancel.
    pub async fn expect_cancel(&mut self) -> u64 {
        match self.receive().await {
            gateway_frame::Kind::Cancel(id) => id,
            other => panic!("expected a cancel, not {other:?}"),
        }
    }

    /// Whether the next frame, which must be a cancel, says that the client has left.
    pub async fn next_cancel_is_abandoned(&mut self) -> bool {
        let frame = soon(self.incoming.message()).await.expect("the link is sound");
        let frame = frame.expect("the link is open");
        assert!(matches!(frame.kind, Some(gateway_frame::Kind::Cancel(_))), "{frame:?}");
        frame.abandoned
    }

    pub async fn update(&self, update: v1::LinkUpdate) {
        self.send(worker_frame::Kind::Update(update)).await;
    }

    pub async fn step(&self, outputs: Vec<v1::LinkOutput>) {
        self.update(v1::LinkUpdate { outputs, ..Default::default() }).await;
    }

    /// Generates `text` in one step.
    pub async fn say(&self, id: u64, text: &str) {
        self.step(vec![output(id, &tokens(text))]).await;
    }

    /// Generates `text` and [`EOS`] in one step.
    pub async fn say_last(&self, id: u64, text: &str) {
        self.end(id, &[tokens(text), vec![EOS]].concat(), Ok(FinishReason::Stop)).await;
    }

    pub async fn end(&self, id: u64, tokens: &[TokenId], end: End) {
        self.step(vec![v1::LinkOutput { end: Some(end.into()), ..output(id, tokens) }]).await;
    }
}

fn hello() -> v1::LinkHello {
    let (temperature, top_k) = (Some(TEMPERATURE), Some(TOP_K));
    let defaults = v1::LinkSamplingDefaults { temperature, top_k, ..Default::default() };
    v1::LinkHello {
        protocol_version: PROTOCOL_VERSION,
        model: MODEL.into(),
        fingerprint: FINGERPRINT.into(),
        max_model_len: MAX_MODEL_LEN,
        vocab_size: EOS + 1,
        max_num_seqs: 8,
        max_queued_tokens: QUEUED_TOKENS_DEFAULT,
        prefix_caching: true,
        stop_token_ids: vec![EOS],
        sampling_defaults: Some(defaults),
        ..Default::default()
    }
}

/// The tokenizer and the chat template of the model.
pub fn text_files() -> HashMap<String, Vec<u8>> {
    let bytes: String = (0..=u8::MAX).map(|byte| format!(r#""<0x{byte:02X}>": {byte},"#)).collect();
    let tokenizer = format!(
        r#"{{
            "added_tokens": [{{"id": {EOS}, "content": "<eos>", "special": true, "lstrip": false,
                "rstrip": false, "single_word": false, "normalized": false}}],
            "decoder": {{"type": "ByteFallback"}},
            "model": {{"type": "BPE", "byte_fallback": true, "merges": [],
                "vocab": {{{bytes} "<eos>": {EOS}}}}}
        }}"#
    );
    let template = "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}\
                    {% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments | tojson }}\
                    {% endfor %}<eos>{% endfor %}{# <think> <tool_call></tool_call> #}";
    HashMap::from([
        ("tokenizer.json".into(), tokenizer.into()),
        ("chat_template.jinja".into(), template.into()),
    ])
}

/// Hands the ends of its one link to the [`ScriptedWorker`].
struct Service {
    hand_over: Mutex<Option<oneshot::Sender<LinkEnds>>>,
    fingerprint: String,
    files: HashMap<String, Vec<u8>>,
    files_sent: Arc<AtomicBool>,
}

#[tonic::async_trait]
impl Worker for Service {
    type LinkStream = ReceiverStream<Result<v1::WorkerFrame, Status>>;

    async fn link(
        &self,
        call: tonic::Request<Streaming<v1::GatewayFrame>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let (outgoing, frames) = mpsc::channel(FRAMES_MAX);
        let hand_over =
            self.hand_over.lock().expect("not poisoned").take().expect("the first link");
        hand_over.send((call.into_inner(), outgoing)).expect("the test is waiting");
        Ok(Response::new(frames.into()))
    }

    async fn get_text_files(
        &self,
        _: tonic::Request<v1::GetTextFilesRequest>,
    ) -> Result<Response<v1::GetTextFilesResponse>, Status> {
        self.files_sent.store(true, Ordering::Relaxed);
        let fingerprint = self.fingerprint.clone();
        Ok(Response::new(v1::GetTextFilesResponse { files: self.files.clone(), fingerprint }))
    }
}
