//! Deals out the exchanges, breaks some of them off, and checks the others.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::{Duration, Instant};

use baton_net::{Channel, Dialer};
use baton_tests::http::Http;
use baton_tests::{PATIENCE, Proxy, Server};
use futures::future::join_all;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::sync::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tonic::{Code, Status};

use crate::features::{Ask, Feature};
use crate::fronts::{Client, Front};
use crate::{Options, STRETCHES};

/// A run goes through the deck at least this often, however short it is.
const ROUNDS_MIN: usize = 2;
const EXTRA_STRETCHES_MAX: usize = 50;
/// Of the exchanges after the first round, which is left alone and gives the answers to compare.
const REPEATED: f64 = 0.2;
const BROKEN_OFF: f64 = 0.3;
/// Of those that are broken off.
const CUT: f64 = 0.4;

/// The first exchange of its kind.
struct First {
    answer: String,
    /// Of the latest one that was left alone.
    time: Duration,
}

pub struct Traffic<'a> {
    options: &'a Options,
    http: SocketAddr,
    grpc: SocketAddr,
    /// One for the whole run, as a real client keeps it.
    channel: Channel,
    /// Each feature on each front that has it.
    deck: Vec<(Front, Feature)>,
    firsts: RefCell<HashMap<usize, First>>,
    begun: Cell<usize>,
    compared: Cell<u64>,
    cancelled: Cell<u64>,
    cut: Cell<u64>,
}

impl<'a> Traffic<'a> {
    pub async fn new(gateway: &Server, options: &'a Options) -> Self {
        let pairs = Front::ALL.into_iter().flat_map(|front| Feature::ALL.map(|f| (front, f)));
        let mut deck: Vec<_> = pairs.filter(|(front, feature)| front.has(*feature)).collect();
        deck.shuffle(&mut ChaCha8Rng::seed_from_u64(options.seed));
        Self {
            options,
            http: gateway.http.address,
            grpc: gateway.grpc.address,
            channel: connect(gateway.grpc.address).await,
            deck,
            firsts: RefCell::default(),
            begun: Cell::default(),
            compared: Cell::default(),
            cancelled: Cell::default(),
            cut: Cell::default(),
        }
    }

    pub fn begun(&self) -> usize {
        self.begun.get()
    }

    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        vec![
            ("exchanges repeated, with the same answer", self.compared.get()),
            ("calls cancelled", self.cancelled.get()),
            ("connections dropped", self.cut.get()),
        ]
    }

    /// Returns once every exchange has ended, and every HTTP connection is closed.
    pub async fn run_until(&self, end: Instant) {
        let at_least = self.begun() + (ROUNDS_MIN * self.deck.len()).div_ceil(STRETCHES as usize);
        let client = Client { http: Http::new(self.http), channel: self.channel.clone() };
        let mut pace = interval(Duration::from_secs(1) / self.options.rate);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let pace = Mutex::new(pace);
        let one_client = async || {
            loop {
                pace.lock().await.tick().await;
                if Instant::now() >= end && self.begun() >= at_least {
                    return;
                }
                self.exchange(&client, self.begun.replace(self.begun() + 1)).await;
            }
        };
        join_all((0..self.options.clients).map(|_| one_client())).await;
    }

    /// In a short run, every exchange may happen to end before it could be broken off.
    pub async fn run_until_all_has_happened(&self) {
        for _ in 0..EXTRA_STRETCHES_MAX {
            if self.counts().iter().any(|(_, count)| *count == 0) {
                self.run_until(Instant::now()).await;
            }
        }
    }

    async fn exchange(&self, client: &Client, number: usize) {
        let card = number % self.deck.len();
        let (front, feature) = self.deck[card];
        let usual = self.firsts.borrow().get(&card).map(|first| first.time);
        let mut fate = self.rng(2 * number + 1);
        let is_repeat = fate.random_bool(REPEATED) && usual.is_some();
        let mut rng = self.rng(2 * if is_repeat { card } else { number });
        let (ask, id) = (Ask::draw(feature, self.options.clients, &mut rng), number.to_string());
        let name = format!("exchange {number} ({feature:?} over {front:?}: {})", ask.http);

        if let Some(usual) = usual.filter(|_| fate.random_bool(BROKEN_OFF)) {
            let (after, cut) = (usual.mul_f64(fate.random()), fate.random_bool(CUT));
            if let Some(outcome) = self.break_off(client, front, ask, &id, after, cut).await {
                expect(&name, feature, outcome);
            }
            return;
        }
        let begun = Instant::now();
        let outcome = timeout(PATIENCE, front.send(client, ask, &id)).await;
        let answer = expect(&name, feature, outcome.unwrap_or_else(|_| panic!("{name} hangs")));
        let mut firsts = self.firsts.borrow_mut();
        if number == card {
            firsts.insert(card, First { answer, time: begun.elapsed() });
        } else if let Some(first) = firsts.get_mut(&card) {
            first.time = begun.elapsed();
            if is_repeat {
                assert_eq!(answer, first.answer, "{name} repeats exchange {card}");
                self.compared.set(self.compared.get() + 1);
            }
        }
    }

    /// Cancels the exchange or cuts its connection, unless it ends before.
    async fn break_off(
        &self,
        client: &Client,
        front: Front,
        ask: Ask,
        id: &str,
        after: Duration,
        cut: bool,
    ) -> Option<Result<String, Status>> {
        // Over HTTP, dropping a request closes its connection.
        let is_http = matches!(front, Front::Http | Front::HttpStream);
        let (mut client, mut proxy) = (client.clone(), None);
        if cut && !is_http {
            client.channel = connect(proxy.insert(Proxy::to(self.grpc).await).address).await;
        }
        let mut exchange = pin!(front.send(&client, ask, id));
        if let Ok(outcome) = timeout(after, &mut exchange).await {
            return Some(outcome);
        }
        let count = if cut || is_http { &self.cut } else { &self.cancelled };
        count.set(count.get() + 1);
        // Before the call is dropped, so that the gateway gets no word of it.
        drop(proxy);
        None
    }

    fn rng(&self, stream: usize) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(self.options.seed);
        rng.set_stream(stream as u64);
        rng
    }
}

/// An invalid request is refused, and nothing else fails.
fn expect(name: &str, feature: Feature, outcome: Result<String, Status>) -> String {
    match (feature == Feature::Invalid, outcome) {
        (false, Ok(answer)) => answer,
        (true, Err(status)) if status.code() == Code::InvalidArgument => String::new(),
        (_, outcome) => panic!("{name} ended with {outcome:?}"),
    }
}

async fn connect(address: SocketAddr) -> Channel {
    Dialer::default().resending().connect(&address.to_string()).await.unwrap()
}
