//! Pages through host memory, in calls that go round several connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_proto::v1;

use super::{Client, Transport};
use crate::handoff::hold::HeldPages;
use crate::handoff::{Failure, LocalPages, READS_PER_STREAM, blocking, frames, in_time};

pub(in crate::handoff) struct Grpc {
    local: Arc<LocalPages>,
    clients: Vec<Client>,
    calls: AtomicUsize,
}

impl Grpc {
    /// Each of `clients` has a connection of its own.
    pub fn new(local: Arc<LocalPages>, clients: Vec<Client>) -> Self {
        Self { local, clients, calls: AtomicUsize::new(0) }
    }
}

#[tonic::async_trait]
impl Transport for Grpc {
    fn name(&self) -> &'static str {
        "grpc"
    }

    fn lanes(&self) -> usize {
        self.clients.len() * READS_PER_STREAM
    }

    fn pages_max(&self, terms: v1::PrefillAccepted) -> usize {
        self.local.chunk_pages.min(terms.read_pages_max as usize)
    }

    async fn fetch(&self, range: v1::PageRange, into: HeldPages) -> Result<(), Failure> {
        // Whoever has the permits gives them back in time.
        let permit = self.local.copies.clone().acquire_owned().await;
        let turn = self.calls.fetch_add(1, Ordering::Relaxed) % self.clients.len();
        let frame = in_time(self.clients[turn].clone().read_pages(range)).await??.into_inner();
        let store = self.local.store.clone();
        let copy = move || {
            let _permit = permit;
            let bytes = frames::open_pages(frame, range, store.layout().page_bytes())?;
            Ok(store.import(into.pages(), &bytes)?)
        };
        in_time(blocking(copy)).await?
    }
}
