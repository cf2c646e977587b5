//! A real worker around an executor that computes nothing.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use baton_cluster::etcd::{Etcd, EtcdConfig};
use baton_cluster::members::{Limits, Member, Registration, Role};
use baton_core::{
    BatchExecutionDescriptor, CacheKind, PAGE_TOKENS, RowOutput, SampledToken, SchedulerConfig,
    StepOutput, StepPlan, TokenMask,
};
use baton_engine::{DeviceError, Engine, EngineConfig, Executor, ExecutorInfo};
use baton_model::Model;
use baton_net::{CONNECTION_WINDOW_BYTES, STREAM_WINDOW_BYTES};
use baton_proto::link::PROTOCOL_VERSION;
use baton_worker::{ModelCard, STALL_LIMIT_DEFAULT, Worker};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

pub const MAX_MODEL_LEN: u32 = 2048;
const BATCHED_TOKENS: u32 = 1 << 20;

pub struct IdleWorker {
    pub address: SocketAddr,
    pub vocab_size: u32,
    step_millis: Arc<AtomicU64>,
}

impl IdleWorker {
    /// Serves until the process ends. Of `model` it takes the tokenizer alone.
    pub async fn start(model: &Path, streams: u32, etcd: &str) -> Self {
        let model = Model::open(model).unwrap();
        let (vocab_size, step_millis) = (model.decoder.vocab_size as u32, Arc::default());
        let engine = engine(vocab_size, streams, Arc::clone(&step_millis));
        let text_files = HashMap::from([("tokenizer.json".into(), model.text.tokenizer.into())]);
        let card = ModelCard { name: "idle".into(), text_files, ..ModelCard::default() };
        let worker = Worker::start(engine, card, STALL_LIMIT_DEFAULT).unwrap();

        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = incoming.local_addr().unwrap();
        let server = Server::builder()
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .add_service(worker.link_service());
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));

        let etcd = Etcd::new(EtcdConfig::new([etcd], "default")).unwrap();
        let (mut registration, member) = (Registration::new(etcd), member(&worker, address));
        registration.publish(&member).await;
        tokio::spawn(async move { registration.keep(&member).await });
        Self { address, vocab_size, step_millis }
    }

    /// Makes each step take this long, so that streams stay open.
    pub fn slow_down(&self, step: Duration) {
        self.step_millis.store(step.as_millis() as u64, Ordering::Relaxed);
    }
}

/// A gateway learns the rest over its link.
fn member(worker: &Worker, address: SocketAddr) -> Member {
    let description = worker.describe();
    Member {
        id: address.to_string(),
        role: Role::Both,
        address: address.to_string(),
        model: description.model,
        aliases: Vec::new(),
        fingerprint: description.fingerprint,
        numerics_class: description.numerics_class,
        limits: Limits::default(),
        protocol_version: PROTOCOL_VERSION,
        draining: false,
        repository: Vec::new(),
    }
}

/// With room for `streams` requests of the whole context.
fn engine(vocab_size: u32, streams: u32, step_millis: Arc<AtomicU64>) -> Engine {
    let info = ExecutorInfo {
        device: "none".into(),
        numerics: "none".into(),
        batch_invariant: false,
        runner: baton_core::Runner::Generate,
        kv_pages: streams * (MAX_MODEL_LEN / PAGE_TOKENS as u32),
        groups: vec![CacheKind::Full],
        state_pages: 0,
        ridge_tokens: None,
        reports: Default::default(),
    };
    let (rng, steps) = (ChaCha8Rng::seed_from_u64(0), VecDeque::new());
    let scheduler = SchedulerConfig {
        max_queued_tokens: u64::from(streams * MAX_MODEL_LEN),
        ..SchedulerConfig::new(streams, BATCHED_TOKENS, MAX_MODEL_LEN)
    };
    let (capture, fingerprint) = (Vec::new(), "idle".into());
    let config = EngineConfig { scheduler, capture, vocab_size, fingerprint, overlap: false };
    Engine::new(Box::new(IdleExecutor { info, vocab_size, rng, step_millis, steps }), config)
        .unwrap()
}

/// Samples evenly from the vocabulary.
struct IdleExecutor {
    info: ExecutorInfo,
    vocab_size: u32,
    rng: ChaCha8Rng,
    step_millis: Arc<AtomicU64>,
    steps: VecDeque<StepOutput>,
}

impl Executor for IdleExecutor {
    fn info(&self) -> &ExecutorInfo {
        &self.info
    }

    fn forward(&mut self, plan: &StepPlan, _: BatchExecutionDescriptor) -> Result<(), DeviceError> {
        let rows = plan.rows.iter().map(|row| {
            let token =
                SampledToken { id: self.rng.random_range(0..self.vocab_size), logprobs: None };
            RowOutput {
                tokens: Vec::from_iter(row.sample.then_some(token)),
                ..RowOutput::default()
            }
        });
        self.steps.push_back(StepOutput { rows: rows.collect() });
        Ok(())
    }

    fn sample(&mut self, _: &[TokenMask]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        thread::sleep(Duration::from_millis(self.step_millis.load(Ordering::Relaxed)));
        Ok(self.steps.pop_front().expect("a step is in flight"))
    }
}
