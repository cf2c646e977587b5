//! A TCP relay that fails on request.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Nothing moves and nothing closes, as in a partition.
    Stalled,
    /// Only what the target sends is held back.
    RepliesStalled,
    /// Every connection is closed, new ones too. What was held back is lost.
    Cut,
}

pub struct Proxy {
    pub address: SocketAddr,
    flow: watch::Sender<Flow>,
    /// Aborted when dropped.
    _relay: JoinSet<()>,
}

impl Proxy {
    /// Relays from a free port, on the caller's runtime.
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let (flow, current) = watch::channel(Flow::Open);
        let mut accept = JoinSet::new();
        accept.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, current.clone()));
            }
        });
        Self { address, flow, _relay: accept }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set(&self, flow: Flow) {
        self.flow.send_replace(flow);
    }
}

async fn relay(
    mut client: TcpStream,
    target: SocketAddr,
    mut flow: watch::Receiver<Flow>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = copy(from_client, to_server, flow.clone(), &[Flow::Open, Flow::RepliesStalled]);
    let replies = copy(from_server, to_client, flow.clone(), &[Flow::Open]);
    tokio::select! {
        ended = requests => ended,
        ended = replies => ended,
        _ = flow.wait_for(|&flow| flow == Flow::Cut) => Ok(()),
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut flow: watch::Receiver<Flow>,
    moves_in: &[Flow],
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).await;
        // The end of a connection is held back like its bytes.
        flow.wait_for(|flow| moves_in.contains(flow)).await.map_err(io::Error::other)?;
        match read? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).await?,
        }
    }
}
