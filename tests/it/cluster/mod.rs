//! `baton worker` and `baton gateway` around a real etcd.

mod access;
mod debug;
mod membership;
mod outage;
mod stopping;

use std::collections::BTreeSet;

use baton_proto::v1::{GenerateRequest, GenerateResponse, MemberState};
use baton_tests::grpc::{append, greedy};
use baton_tests::{Server, eventually};
use tonic::{Status, Streaming};

/// Waits until `gateway` follows etcd and knows exactly `workers`, each registered and ready.
async fn wait_for_members(gateway: &Server, workers: &[&Server]) {
    let want: BTreeSet<_> = workers.iter().map(|w| (w.name(), true, MemberState::Ready)).collect();
    eventually(&format!("the gateway has {want:?}"), async || {
        let cluster = gateway.grpc.describe_cluster().await;
        let got = cluster.workers.iter().map(|w| (w.name.clone(), w.registered, w.state()));
        (cluster.registry_problem.is_empty() && got.collect::<BTreeSet<_>>() == want).then_some(())
    })
    .await;
}

async fn check_serves(gateway: &Server) {
    assert_eq!(gateway.grpc.generate(greedy("abc", 3)).await.unwrap().token_ids.len(), 3);
}

/// An answer whose first response has arrived.
struct Begun(GenerateResponse, Streaming<GenerateResponse>);

impl Begun {
    async fn on(gateway: &Server, request: GenerateRequest) -> Self {
        let mut stream = gateway.grpc.inference().generate(request).await.unwrap().into_inner();
        Self(stream.message().await.unwrap().unwrap(), stream)
    }

    async fn finish(mut self) -> Result<GenerateResponse, Status> {
        while let Some(next) = self.1.message().await? {
            append(&mut self.0, next);
        }
        Ok(self.0)
    }
}
