//! A prompt computed by a prefill worker, and its KV pages moved to a generation worker.
//! Invariant: pages are freed only by dropping a [`hold::Hold`], which every copy keeps alive.

mod exports;
pub mod frames;
mod hold;
mod import;
mod landing;
mod metrics;
mod pair;
mod peers;
mod prefill;
mod service;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use baton_cluster::members::{Role, Roster};
use baton_core::{CacheKey, PAGE_TOKENS, PageHash, Request};
use baton_engine::{DeviceError, EngineInfo, PageStore};
use baton_net::Dialer;
use baton_proto::v1;
use tokio::sync::{Semaphore, watch};
use tonic::Status;

use self::exports::Exports;
pub(crate) use self::import::{Import, Importer};
pub(crate) use self::metrics::Metrics;
use crate::Worker;

/// Of the frames, and of what a header says about a page's bytes.
const VERSION: u32 = 1;
/// How long either side waits for the other's next sign of life, or for pages to move.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(5);
/// So that one chunk is on the wire while another is being copied.
const READS_PER_STREAM: usize = 2;

pub const TRANSFER_STREAMS_DEFAULT: usize = 8;
const TRANSFER_CHUNK_BYTES_DEFAULT: usize = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvTransport {
    /// NCCL where both workers have it and it has connected, and gRPC otherwise.
    #[default]
    Auto,
    Grpc,
    Nccl,
}

#[derive(Clone)]
pub struct HandOffConfig {
    pub role: Role,
    pub transport: KvTransport,
    /// Connections to each prefill worker that carry pages.
    pub streams: usize,
    /// What one call reads, in whole pages and at least one.
    pub chunk_bytes: usize,
    pub dialer: Dialer,
    /// A generation worker dials only the prefill workers in it.
    pub roster: watch::Receiver<Roster>,
}

impl HandOffConfig {
    pub fn new(role: Role, roster: watch::Receiver<Roster>) -> Self {
        Self {
            role,
            transport: KvTransport::default(),
            streams: TRANSFER_STREAMS_DEFAULT,
            chunk_bytes: TRANSFER_CHUNK_BYTES_DEFAULT,
            dialer: Dialer::default(),
            roster,
        }
    }
}

/// Why a hand-off ends in local prefill. It never has any of a request's content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("the prefill worker is not registered")]
    Unregistered,
    #[error("this worker's KV pool has no room for the pages")]
    NoRoom,
    #[error("the other worker has made no progress in time")]
    Silent,
    #[error("a frame does not match its checksum")]
    Corrupt,
    #[error("the other worker broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("{0}")]
    Other(String),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Other(format!("the call failed with {:?}: {}", status.code(), status.message()))
    }
}

impl From<DeviceError> for Failure {
    fn from(DeviceError(cause): DeviceError) -> Self {
        Self::Other(cause)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        Self::aborted(failure.to_string())
    }
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(PROGRESS_TIMEOUT, work).await.map_err(|_| Failure::Silent)
}

/// Runs a copy off the async threads. It goes on to its end even if the future is dropped.
async fn blocking<T: Send + 'static>(
    copy: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let outcome = tokio::task::spawn_blocking(copy).await;
    outcome.unwrap_or_else(|_| Err(Failure::Other("a copy of pages panicked".into())))
}

/// What both roles know of their own worker.
struct Local {
    store: Arc<dyn PageStore>,
    header: v1::HandOffHeader,
    prefix_caching: bool,
    /// `Grpc` if the store cannot be paired.
    transport: KvTransport,
    streams: usize,
    chunk_pages: usize,
    /// One for each chunk that may be in host memory.
    copies: Arc<Semaphore>,
}

impl Local {
    fn new(
        store: Arc<dyn PageStore>,
        info: &EngineInfo,
        config: &HandOffConfig,
    ) -> Result<Self, DeviceError> {
        let pairing = || match info.placement.is_grouped() {
            true => Err(DeviceError("ranks of a group hand off over gRPC only".into())),
            false => store.pairing().map(drop),
        };
        let transport = match config.transport {
            KvTransport::Auto if pairing().is_err() => KvTransport::Grpc,
            KvTransport::Nccl => pairing().map(|()| KvTransport::Nccl).map_err(|why| {
                DeviceError(format!("cannot use --kv-transport nccl: {why}; use grpc"))
            })?,
            chosen => chosen,
        };
        let (layout, streams) = (store.layout(), config.streams.max(1));
        let chunk_pages = (config.chunk_bytes / layout.page_bytes()).max(1);
        store.prepare(streams * READS_PER_STREAM, chunk_pages)?;
        let header = v1::HandOffHeader {
            version: VERSION,
            numerics_class: info.numerics_class.clone(),
            page_tokens: PAGE_TOKENS as u32,
            layer_groups: vec![v1::LayerGroup {
                name: "target".into(),
                layers: layout.layers as u32,
                layer_bytes: layout.layer_bytes as u32,
            }],
        };
        let copies = Arc::new(Semaphore::new(streams * READS_PER_STREAM));
        let prefix_caching = info.scheduler.prefix_caching;
        Ok(Self { store, header, prefix_caching, transport, streams, chunk_pages, copies })
    }

    fn check(&self, theirs: Option<&v1::HandOffHeader>) -> Result<(), Status> {
        if theirs == Some(&self.header) {
            return Ok(());
        }
        let own = &self.header;
        let message = format!("the workers' pages differ: {own:?} here, and {theirs:?} there");
        Err(Status::failed_precondition(message))
    }

    /// Returns the names of the request's full pages. Where the prefix cache is off, they are made
    /// names that no other request has.
    fn name_pages(&self, request: &mut Request) -> Vec<PageHash> {
        if !self.prefix_caching {
            (request.always_cached, request.cache_key) = (true, CacheKey(rand::random()));
        }
        let root = PageHash::root(&self.header.numerics_class, request.cache_key);
        root.chain(&request.tokens).collect()
    }
}

/// What a worker does in hand-offs.
pub(crate) enum Part {
    Prefill(Arc<Exports>),
    Generation(Arc<Importer>),
}

impl Worker {
    /// At most once, and before any link is opened. Until then the role is `Both`.
    pub fn take_role(&self, config: HandOffConfig) -> Result<(), DeviceError> {
        let info = self.step_loop.info();
        let local = || {
            let none = || DeviceError(format!("{} cannot hand pages off", info.executor.device));
            Local::new(self.page_store.clone().ok_or_else(none)?, info, &config).map(Arc::new)
        };
        let part = match config.role {
            Role::Both => return Ok(()),
            Role::Prefill => Part::Prefill(Arc::new(Exports::new(local()?, info))),
            Role::Generation => Part::Generation(Arc::new(Importer::new(local()?, &config))),
        };
        assert!(self.part.set(part).is_ok(), "the worker has a role");
        Ok(())
    }

    pub fn role(&self) -> Role {
        match self.part.get() {
            None => Role::Both,
            Some(Part::Prefill(_)) => Role::Prefill,
            Some(Part::Generation(_)) => Role::Generation,
        }
    }

    pub(crate) fn link_role(&self) -> v1::WorkerRole {
        match self.role() {
            Role::Both => v1::WorkerRole::Both,
            Role::Prefill => v1::WorkerRole::Prefill,
            Role::Generation => v1::WorkerRole::Generation,
        }
    }

    pub(crate) fn importer(&self) -> Option<&Arc<Importer>> {
        match self.part.get()? {
            Part::Generation(importer) => Some(importer),
            Part::Prefill(_) => None,
        }
    }
}
