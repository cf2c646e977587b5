//! A relay for a worker's link that withholds tokens, so that a stream can be broken at an exact one.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_proto::link::MESSAGE_BYTES_MAX;
use baton_proto::v1::worker_client::WorkerClient;
use baton_proto::v1::worker_server::{Worker, WorkerServer};
use baton_proto::v1::{self, worker_frame};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status, Streaming};

/// Heartbeats, drains, silence and the end of the link pass as they are.
#[derive(Clone)]
pub struct Tap {
    pub address: SocketAddr,
    worker: WorkerClient<Channel>,
    tokens_max: Arc<AtomicUsize>,
}

impl Tap {
    pub fn to(worker: SocketAddr) -> Self {
        let endpoint = Channel::from_shared(format!("http://{worker}")).unwrap();
        let channel = baton_net::widened(endpoint).connect_lazy();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let tap = Self {
            address: incoming.local_addr().unwrap(),
            worker: WorkerClient::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX),
            tokens_max: Arc::new(AtomicUsize::new(usize::MAX)),
        };
        let server = Server::builder().add_service(WorkerServer::new(tap.clone()));
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        tap
    }

    /// From now on, nothing of a request passes beyond this many tokens.
    pub fn cut_after(&self, tokens: usize) {
        self.tokens_max.store(tokens, Ordering::Relaxed);
    }
}

#[tonic::async_trait]
impl Worker for Tap {
    type LinkStream = BoxStream<'static, Result<v1::WorkerFrame, Status>>;

    async fn link(
        &self,
        call: Request<Streaming<v1::GatewayFrame>>,
    ) -> Result<Response<Self::LinkStream>, Status> {
        let requests = call.into_inner().filter_map(|frame| std::future::ready(frame.ok()));
        let frames = self.worker.clone().link(requests).await?.into_inner();
        let (tokens_max, mut passed) = (self.tokens_max.clone(), HashMap::<u64, usize>::new());
        let frames = frames.map_ok(move |mut frame| {
            if let Some(worker_frame::Kind::Update(update)) = &mut frame.kind {
                update.outputs.retain(|output| {
                    let passed = passed.entry(output.id).or_default();
                    *passed += output.tokens.len();
                    *passed <= tokens_max.load(Ordering::Relaxed)
                });
            }
            frame
        });
        Ok(Response::new(frames.boxed()))
    }

    async fn get_text_files(
        &self,
        call: Request<v1::GetTextFilesRequest>,
    ) -> Result<Response<v1::GetTextFilesResponse>, Status> {
        self.worker.clone().get_text_files(call.into_inner()).await
    }
}
