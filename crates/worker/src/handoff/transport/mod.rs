//! The ways in which a generation worker gets pages that are ready.

mod grpc;
mod nccl;

use baton_net::Channel;
use baton_proto::v1;
use baton_proto::v1::hand_off_client::HandOffClient;

pub(super) use self::grpc::Grpc;
pub(super) use self::nccl::{Nccl, serve_pair};
use super::Failure;
use super::hold::HeldPages;

pub(super) type Client = HandOffClient<Channel>;

/// To one prefill worker.
#[tonic::async_trait]
pub(super) trait Transport: Send + Sync {
    fn name(&self) -> &'static str;

    /// How many fetches one hand-off keeps under way.
    fn lanes(&self) -> usize;

    /// The most pages in a fetch.
    fn pages_max(&self, terms: v1::PrefillAccepted) -> usize;

    /// Fills `into` with the pages of `range`, within a bounded time. After an error they hold
    /// anything. The future may be dropped; `into` then lives until nothing writes its pages.
    async fn fetch(&self, range: v1::PageRange, into: HeldPages) -> Result<(), Failure>;
}
