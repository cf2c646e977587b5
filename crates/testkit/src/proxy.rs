//! A TCP relay that fails on request.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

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
    control: Arc<Control>,
    /// Aborted when dropped.
    _relay: JoinSet<()>,
}

struct Control {
    flow: watch::Sender<Flow>,
    /// Stalls the replies when a client sends it.
    marker: Mutex<Option<&'static str>>,
}

impl Control {
    fn inspect_request(&self, bytes: &[u8]) {
        let is_sent =
            |marker: &mut &str| bytes.windows(marker.len()).any(|w| w == marker.as_bytes());
        if self.marker.lock().unwrap().take_if(is_sent).is_some() {
            self.flow.send_replace(Flow::RepliesStalled);
        }
    }
}

impl Proxy {
    /// Relays from a free port, on the caller's runtime.
    pub async fn to(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let flow = watch::Sender::new(Flow::Open);
        let control = Arc::new(Control { flow, marker: Mutex::default() });
        let current = control.clone();
        let mut accept = JoinSet::new();
        accept.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, current.clone()));
            }
        });
        Self { address, control, _relay: accept }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set(&self, flow: Flow) {
        self.control.flow.send_replace(flow);
    }

    /// Goes to [`Flow::RepliesStalled`] with the next small request that contains `marker`.
    pub fn stall_replies_after(&self, marker: &'static str) {
        *self.control.marker.lock().unwrap() = Some(marker);
    }
}

async fn relay(mut client: TcpStream, target: SocketAddr, control: Arc<Control>) -> io::Result<()> {
    let mut flow = control.flow.subscribe();
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let (open, inspect) =
        ([Flow::Open, Flow::RepliesStalled], |it: &_| control.inspect_request(it));
    let requests = copy(from_client, to_server, flow.clone(), &open, inspect);
    let replies = copy(from_server, to_client, flow.clone(), &[Flow::Open], |_| {});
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
    inspect: impl Fn(&[u8]),
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let read = from.read(&mut buffer).await;
        // The end of a connection is held back like its bytes.
        flow.wait_for(|flow| moves_in.contains(flow)).await.map_err(io::Error::other)?;
        match read? {
            0 => return Ok(()),
            count => {
                inspect(&buffer[..count]);
                to.write_all(&buffer[..count]).await?;
            }
        }
    }
}
