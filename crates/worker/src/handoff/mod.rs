//! A prompt computed by a prefill worker, and its KV pages moved to a generation worker.
//! Invariant: pages are freed only by dropping a [`hold::Hold`], which every copy keeps alive.
//!
//! Only full pages move, so the generation worker computes at most 16 prompt tokens itself, or 32
//! with a drafter that reads hidden states. A drafter's KV does not move, and nothing moves for a
//! request that ends at its first token. Both workers keep the pages cached; with prefix caching
//! off, they have a name that no other request has. If the pool runs out while the request waits
//! for a slot, these pages are evicted last.
//!
//! The pages of window groups come last, so a hand-off that breaks off before them saves nothing.
//! The prefill worker counts such a prompt's pages twice against its pool: it pins cached pages at
//! once, but has to compute them again if their window is gone.
//!
//! Copies run beside the step loop, on their own threads and CUDA stream. NCCL cannot be
//! interrupted while it connects, so a failed connection leaves one thread behind.

mod exports;
mod failure;
mod fetcher;
pub mod frames;
mod hold;
mod import;
mod local;
mod metrics;
mod pair;
mod peers;
mod prefill;
mod replies;
mod service;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use baton_cluster::members::{Role, Roster};
use baton_engine::DeviceError;
use baton_net::Dialer;
use baton_proto::v1;
use tokio::sync::watch;

use self::exports::Exports;
use self::failure::{Failure, blocking, in_time};
pub(crate) use self::import::{Import, Importer};
use self::local::LocalPages;
pub(crate) use self::metrics::Metrics;
use crate::Worker;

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

/// What a worker does in hand-offs.
pub(crate) enum RoleState {
    Prefill(Arc<Exports>),
    Generation(Arc<Importer>),
}

impl Worker {
    /// At most once, and before any link is opened. Until then the role is `Both`.
    pub fn take_role(&self, config: HandOffConfig) -> Result<(), DeviceError> {
        let info = self.step_loop.info();
        let local = || {
            let none = || DeviceError(format!("{} cannot hand pages off", info.executor.device));
            LocalPages::new(self.page_store.clone().ok_or_else(none)?, info, &config).map(Arc::new)
        };
        let role_state = match config.role {
            Role::Both | Role::Repository => return Ok(()),
            Role::Prefill => RoleState::Prefill(Arc::new(Exports::new(local()?, info))),
            Role::Generation => RoleState::Generation(Arc::new(Importer::new(local()?, &config))),
        };
        assert!(self.role_state.set(role_state).is_ok(), "the worker has a role");
        Ok(())
    }

    pub fn role(&self) -> Role {
        match self.role_state.get() {
            None => Role::Both,
            Some(RoleState::Prefill(_)) => Role::Prefill,
            Some(RoleState::Generation(_)) => Role::Generation,
        }
    }

    pub(crate) fn link_role(&self) -> v1::WorkerRole {
        match self.role() {
            Role::Both | Role::Repository => v1::WorkerRole::Both,
            Role::Prefill => v1::WorkerRole::Prefill,
            Role::Generation => v1::WorkerRole::Generation,
        }
    }

    pub(crate) fn importer(&self) -> Option<&Arc<Importer>> {
        match self.role_state.get()? {
            RoleState::Generation(importer) => Some(importer),
            RoleState::Prefill(_) => None,
        }
    }
}
