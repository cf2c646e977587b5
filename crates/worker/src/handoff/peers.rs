//! A generation worker's connections to prefill workers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_cluster::members::{Role, Roster};
use baton_net::Dialer;
use baton_proto::link::MESSAGE_BYTES_MAX;
use tokio::sync::watch;

use super::transport::{Client, Grpc, Nccl, Transport};
use super::{Failure, HandOffConfig, KvTransport, LocalPages};

/// Under `Auto`, the least time to an attempt at a pair, from the one before or from a silence.
const PAIR_RETRY_INTERVAL: Duration = Duration::from_secs(300);

pub(super) struct Peer {
    local: Arc<LocalPages>,
    /// On a connection that carries no pages, so that a first token never waits behind them.
    pub control: Client,
    grpc: Arc<Grpc>,
    nccl: Mutex<Option<Arc<Nccl>>>,
    /// When the connections before these were given up.
    fell_silent: Option<Instant>,
}

impl Peer {
    /// Only under `Nccl` does it wait for a pair.
    pub async fn transport(&self) -> Result<Arc<dyn Transport>, Failure> {
        // The silence may have been a pair's, and the next would connect and hang too.
        let is_wary = self.fell_silent.is_some_and(|since| since.elapsed() < PAIR_RETRY_INTERVAL);
        let nccl = match self.local.transport {
            KvTransport::Grpc => None,
            KvTransport::Auto if is_wary => None,
            KvTransport::Auto => {
                Some(self.pair(PAIR_RETRY_INTERVAL)).filter(|nccl| nccl.is_up() == Some(true))
            }
            KvTransport::Nccl => {
                let nccl = self.pair(Duration::ZERO);
                nccl.connected().await?;
                Some(nccl)
            }
        };
        Ok(nccl.map_or(self.grpc.clone(), |nccl| nccl as Arc<dyn Transport>))
    }

    fn pair(&self, retry_after: Duration) -> Arc<Nccl> {
        let mut nccl = lock(&self.nccl);
        nccl.take_if(|nccl| nccl.is_up() == Some(false) && nccl.began.elapsed() >= retry_after);
        let start = || Arc::new(Nccl::start(self.local.clone(), self.control.clone()));
        nccl.get_or_insert_with(start).clone()
    }
}

pub(super) struct Peers {
    local: Arc<LocalPages>,
    dialer: Dialer,
    roster: watch::Receiver<Roster>,
    by_address: Mutex<HashMap<String, Arc<Peer>>>,
}

impl Peers {
    pub fn new(local: Arc<LocalPages>, config: &HandOffConfig) -> Self {
        let (dialer, roster) = (config.dialer.clone().for_bulk(), config.roster.clone());
        Self { local, dialer, roster, by_address: Mutex::default() }
    }

    /// Only a registered prefill worker is ever dialled. Those that have left are let go here.
    pub fn get(&self, address: &str) -> Result<Arc<Peer>, Failure> {
        let (roster, mut peers) = (self.roster.borrow(), lock(&self.by_address));
        let is_listed = |address: &str| {
            roster.members().any(|member| member.role == Role::Prefill && member.address == address)
        };
        if let Some(peer) = peers.get(address).filter(|_| is_listed(address)) {
            return Ok(peer.clone());
        }
        peers.retain(|address, _| is_listed(address));
        if !is_listed(address) {
            return Err(Failure::Unregistered);
        }
        let peer = Arc::new(self.dial(address, None)?);
        peers.insert(address.to_owned(), peer.clone());
        Ok(peer)
    }

    /// The next hand-off dials anew, since a connection that has gone dark never says so.
    pub fn give_up_on(&self, address: &str) {
        let mut peers = lock(&self.by_address);
        if peers.remove(address).is_some()
            && let Ok(peer) = self.dial(address, Some(Instant::now()))
        {
            peers.insert(address.to_owned(), Arc::new(peer));
        }
    }

    /// Connections are made on their first use.
    fn dial(&self, address: &str, fell_silent: Option<Instant>) -> Result<Peer, Failure> {
        let client = || {
            let channel = self.dialer.connect_lazy(address);
            let channel = channel.map_err(|error| Failure::Other(error.to_string()))?;
            Ok(Client::new(channel).max_decoding_message_size(MESSAGE_BYTES_MAX))
        };
        let clients = (0..self.local.streams).map(|_| client()).collect::<Result<_, Failure>>()?;
        let grpc = Arc::new(Grpc::new(self.local.clone(), clients));
        let (local, control) = (self.local.clone(), client()?);
        Ok(Peer { local, control, grpc, nccl: Mutex::default(), fell_silent })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
