//! A relay in front of a prefill worker, which holds a hand-off at an exact point or damages it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use baton_proto::v1::hand_off_client::HandOffClient;
use baton_proto::v1::hand_off_server::{HandOff, HandOffServer};
use baton_proto::v1::worker_server::WorkerServer;
use baton_proto::v1::{self, prefill_event};
use baton_tests::handoff::Pools;
use baton_tests::{Port, Server, eventually};
use futures::stream::{BoxStream, Empty};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::failover::tap::Tap as LinkTap;

/// Reads of pages from this one on are the ones held or damaged.
pub const PAGES_PASSED: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// The call, before the prefill worker has it.
    Call,
    /// The first token, while earlier pages move.
    FirstToken,
    /// The later pages, while the first token passes.
    Pages,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Open,
    Hold(Point),
    Flip(Point),
}

#[derive(Default)]
struct Shared {
    mode: watch::Sender<Mode>,
    held: AtomicUsize,
    refused_reads: AtomicUsize,
}

#[derive(Clone)]
pub struct Tap {
    /// Under which the worker is registered.
    pub address: String,
    port: Arc<Port>,
    worker: HandOffClient<Channel>,
    shared: Arc<Shared>,
}

impl Tap {
    pub fn start() -> Self {
        let port = Port::reserve();
        let channel = Channel::from_shared(format!("http://{}", port.address())).unwrap();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let links = WorkerServer::new(LinkTap::to(port.address()));
        let tap = Self {
            address: incoming.local_addr().unwrap().to_string(),
            port: Arc::new(port),
            worker: HandOffClient::new(channel.connect_lazy()),
            shared: Arc::default(),
        };
        let server = tonic::transport::Server::builder().add_service(links);
        let server = server.add_service(HandOffServer::new(tap.clone()));
        tokio::spawn(server.serve_with_incoming(incoming.with_nodelay(Some(true))));
        tap
    }

    /// Starts the prefill worker behind it.
    pub async fn worker(&self, pools: &Pools, flags: &str) -> Server {
        let (port, address) = (self.port.address().port(), &self.address);
        pools
            .worker("prefill", &format!("--grpc-port {port} --advertise-host {address} {flags}"))
            .await
    }

    /// What was held goes on.
    pub fn set(&self, mode: Mode) {
        self.shared.held.store(0, SeqCst);
        self.shared.mode.send_replace(mode);
    }

    pub async fn until_holding(&self) {
        eventually("the tap holds", async || (self.shared.held.load(SeqCst) > 0).then_some(()))
            .await;
    }

    pub fn refused_reads(&self) -> usize {
        self.shared.refused_reads.load(SeqCst)
    }

    async fn wait(&self, point: Point) {
        let mut mode = self.shared.mode.subscribe();
        if *mode.borrow() == Mode::Hold(point) {
            self.shared.held.fetch_add(1, SeqCst);
            mode.wait_for(|&mode| mode != Mode::Hold(point)).await.unwrap();
        }
    }

    fn damage(&self, point: Point, frame: v1::Sealed) -> v1::Sealed {
        let mut payload = frame.payload.to_vec();
        let middle = payload.len() / 2;
        payload[middle] ^= u8::from(*self.shared.mode.borrow() == Mode::Flip(point));
        v1::Sealed { payload: payload.into(), ..frame }
    }
}

#[tonic::async_trait]
impl HandOff for Tap {
    type PrefillStream = BoxStream<'static, Result<v1::Sealed, Status>>;
    type PairStream = Empty<Result<v1::PairEvent, Status>>;

    async fn prefill(
        &self,
        call: Request<v1::Sealed>,
    ) -> Result<Response<Self::PrefillStream>, Status> {
        self.wait(Point::Call).await;
        let call = call.map(|call| self.damage(Point::Call, call));
        let (events, tap) = (self.worker.clone().prefill(call).await?.into_inner(), self.clone());
        let pass = move |frame: v1::Sealed| {
            let (tap, event) = (tap.clone(), v1::PrefillEvent::decode(&frame.payload[..]).unwrap());
            async move {
                if !matches!(event.kind, Some(prefill_event::Kind::Output(out)) if out.end.is_some())
                {
                    return Ok(frame);
                }
                tap.wait(Point::FirstToken).await;
                Ok(tap.damage(Point::FirstToken, frame))
            }
        };
        Ok(Response::new(events.and_then(pass).boxed()))
    }

    async fn read_pages(
        &self,
        call: Request<v1::PageRange>,
    ) -> Result<Response<v1::Sealed>, Status> {
        if call.get_ref().first < PAGES_PASSED {
            return self.worker.clone().read_pages(call).await;
        }
        self.wait(Point::Pages).await;
        let pages = self.worker.clone().read_pages(call).await;
        let is_refused = pages.as_ref().is_err_and(|status| status.code() == tonic::Code::NotFound);
        self.shared.refused_reads.fetch_add(is_refused.into(), SeqCst);
        Ok(pages?.map(|pages| self.damage(Point::Pages, pages)))
    }

    async fn pair(
        &self,
        _: Request<Streaming<v1::PairCommand>>,
    ) -> Result<Response<Self::PairStream>, Status> {
        Err(Status::unimplemented("CPU workers are never paired"))
    }
}
