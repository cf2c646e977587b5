//! Clients behind a load balancer, which send the cases in batches and check every answer.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_tests::PATIENCE;
use baton_tests::grpc::{Grpc, append};
use tokio::sync::{RwLock, Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;

use crate::cases::Case;

/// Requests in flight.
const CLIENTS: usize = 48;
/// A batch is under way once this many of its requests have been accepted.
const UNDER_WAY: usize = 12;

struct Backend {
    grpc: Grpc,
    /// Only then may its streams fail.
    killed: AtomicBool,
    /// Read by each call until the gateway has taken it.
    calling: Arc<RwLock<()>>,
}

/// The gateways that take new requests.
#[derive(Clone, Default)]
pub struct Balancer(Arc<Mutex<BTreeMap<usize, Arc<Backend>>>>);

impl Balancer {
    pub fn add(&self, gateway: usize, grpc: Grpc) {
        let backend = Backend { grpc, killed: false.into(), calling: Arc::default() };
        self.0.lock().unwrap().insert(gateway, Arc::new(backend));
    }

    /// Returns once no request is on its way there.
    pub async fn remove(&self, gateway: usize) {
        drop(self.take(gateway).calling.write().await);
    }

    /// For a gateway that is about to be killed.
    pub fn condemn(&self, gateway: usize) {
        self.take(gateway).killed.store(true, Ordering::SeqCst);
    }

    fn take(&self, gateway: usize) -> Arc<Backend> {
        self.0.lock().unwrap().remove(&gateway).expect("it takes requests")
    }

    /// The call is on its way for as long as the guard lives.
    fn choose(&self, turn: usize) -> (Arc<Backend>, impl Send + use<>) {
        let backends = self.0.lock().unwrap();
        let backend = backends.values().nth(turn % backends.len()).unwrap();
        (backend.clone(), backend.calling.clone().try_read_owned().expect("it is still listed"))
    }
}

#[derive(Default)]
pub struct Figures {
    pub requests: u32,
    pub tokens: usize,
    /// Streams that broke with a killed gateway, and went on through the other.
    pub resumed: u32,
    /// What was amiss with each request that failed or differs from the plain run.
    pub wrong: Vec<String>,
    /// That any client waited for its next response.
    pub longest_pause: Duration,
}

impl Figures {
    pub fn add(&mut self, other: Self) {
        self.requests += other.requests;
        self.tokens += other.tokens;
        self.resumed += other.resumed;
        self.wrong.extend(other.wrong);
        self.longest_pause = self.longest_pause.max(other.longest_pause);
    }
}

pub struct Traffic {
    cases: Vec<Case>,
    batches_left: usize,
    balancer: Balancer,
    clients: Arc<Semaphore>,
    running: JoinSet<Figures>,
    figures: Figures,
}

impl Traffic {
    pub fn start(cases: Vec<Case>, batches: usize, balancer: Balancer) -> Self {
        let (clients, (running, figures)) = (Arc::new(Semaphore::new(CLIENTS)), Default::default());
        Self { cases, batches_left: batches, balancer, clients, running, figures }
    }

    /// Returns when the batch is under way, so that what happens next meets its streams.
    pub async fn start_batch(&mut self) {
        let size = self.cases.len() / self.batches_left;
        self.batches_left -= 1;
        let (accepted, mut count) = watch::channel(0);
        for (turn, case) in self.cases.drain(..size).enumerate() {
            let (clients, balancer) = (self.clients.clone(), self.balancer.clone());
            let client = Client::new(balancer, turn, accepted.clone());
            self.running.spawn(async move {
                let _permit = clients.acquire().await.unwrap();
                timeout(PATIENCE, client.run(&case)).await.expect("the answer ends")
            });
        }
        drop(accepted);
        // An error means that all have ended.
        count.wait_for(|&count| count >= UNDER_WAY.min(size)).await.ok();
    }

    pub async fn finish_batches(&mut self) {
        while let Some(figures) = self.running.join_next().await {
            self.figures.add(figures.unwrap());
        }
    }

    pub fn take_figures(&mut self) -> Figures {
        mem::take(&mut self.figures)
    }
}

/// Of one request.
struct Client {
    balancer: Balancer,
    turn: usize,
    accepted: watch::Sender<usize>,
    answer: GenerateResponse,
    figures: Figures,
}

impl Client {
    fn new(balancer: Balancer, turn: usize, accepted: watch::Sender<usize>) -> Self {
        let figures = Figures { requests: 1, ..Figures::default() };
        Self { balancer, turn, accepted, answer: GenerateResponse::default(), figures }
    }

    async fn run(mut self, case: &Case) -> Figures {
        let mut heard = Instant::now();
        let verdict = loop {
            let (backend, calling) = self.balancer.choose(self.turn);
            let resume_token_ids = self.answer.token_ids.clone();
            let request = GenerateRequest { resume_token_ids, ..case.request.clone() };
            match self.read(&backend.grpc, calling, request, &mut heard).await {
                Ok(()) => break case.check(&self.answer),
                Err(status) if !backend.killed.load(Ordering::SeqCst) => {
                    break Err(status.to_string());
                }
                Err(_) if self.answer.usage.is_some() => break case.check(&self.answer),
                Err(_) => self.figures.resumed += 1,
            }
        };
        self.figures.tokens = self.answer.token_ids.len();
        let id = &case.request.request_id;
        self.figures.wrong.extend(verdict.err().map(|cause| format!("{id}: {cause}")));
        self.figures
    }

    async fn read(
        &mut self,
        gateway: &Grpc,
        calling: impl Send,
        request: GenerateRequest,
        heard: &mut Instant,
    ) -> Result<(), Status> {
        let mut stream = gateway.inference().generate(request).await?.into_inner();
        drop(calling);
        self.accepted.send_modify(|count| *count += 1);
        while let Some(response) = stream.message().await? {
            let pause = mem::replace(heard, Instant::now()).elapsed();
            self.figures.longest_pause = self.figures.longest_pause.max(pause);
            append(&mut self.answer, response);
        }
        Ok(())
    }
}
