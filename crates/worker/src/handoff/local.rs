//! A worker's own pages, as its hand-offs see them.

use std::sync::Arc;

use baton_core::{CacheKey, CacheKind, PAGE_TOKENS, PageHash, Request, page_names};
use baton_engine::{DeviceError, EngineInfo, PageStore};
use baton_proto::v1;
use tokio::sync::Semaphore;
use tonic::Status;

use super::{HandOffConfig, KvTransport, READS_PER_STREAM};

/// Of the frames, and of what a header says about a page's bytes.
const VERSION: u32 = 1;

/// What both roles know of their own worker.
pub(super) struct LocalPages {
    pub store: Arc<dyn PageStore>,
    layer_groups: Vec<v1::LayerGroup>,
    info: EngineInfo,
    /// `Grpc` if the store cannot be paired.
    pub transport: KvTransport,
    pub streams: usize,
    pub chunk_pages: usize,
    /// One for each chunk that may be in host memory.
    pub copies: Arc<Semaphore>,
}

impl LocalPages {
    pub fn new(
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
        let groups = &info.groups;
        let names = info.executor.groups.iter().map(|kind| match kind {
            CacheKind::Full => "target".into(),
            CacheKind::Window(tokens) => format!("window-{tokens}"),
        });
        let state = (groups.state_pages() > 0).then(|| format!("state-{}", groups.state_pages()));
        let layer_group = |name| v1::LayerGroup {
            name,
            layers: layout.planes as u32,
            layer_bytes: layout.plane_bytes as u32,
        };
        let layer_groups = names.chain(state).map(layer_group).collect();
        let copies = Arc::new(Semaphore::new(streams * READS_PER_STREAM));
        let info = info.clone();
        Ok(Self { store, layer_groups, info, transport, streams, chunk_pages, copies })
    }

    /// For the weights that the worker has now.
    pub fn header(&self) -> v1::HandOffHeader {
        v1::HandOffHeader {
            version: VERSION,
            numerics_class: self.info.numerics_class(),
            page_tokens: PAGE_TOKENS as u32,
            layer_groups: self.layer_groups.clone(),
        }
    }

    pub fn check(&self, theirs: Option<&v1::HandOffHeader>) -> Result<(), Status> {
        let own = self.header();
        if theirs == Some(&own) {
            return Ok(());
        }
        let message = format!("the workers' pages differ: {own:?} here, and {theirs:?} there");
        Err(Status::failed_precondition(message))
    }

    /// Returns the names of the pages that are handed off. Where the prefix cache is off, they are made
    /// names that no other request has.
    pub fn name_pages(&self, request: &mut Request) -> Vec<PageHash> {
        if !self.info.scheduler.prefix_caching {
            (request.always_cached, request.cache_key) = (true, CacheKey(rand::random()));
        }
        let mut names = page_names(&self.info.numerics_class(), request);
        names.truncate(self.info.groups.blocks_handed_off(request.tokens.len()));
        names
    }
}
