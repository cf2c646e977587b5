//! Listening sockets.

use std::io;
use std::net::SocketAddr;

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use crate::cli::ListenArgs;

/// Connections that wait to be accepted. With the usual 128, a burst of clients loses packets and
/// waits a second for them to be sent again.
const BACKLOG: u32 = 4096;

pub struct Ports {
    pub http: TcpListener,
    pub grpc: TcpListener,
}

impl Ports {
    pub async fn bind(args: &ListenArgs) -> anyhow::Result<Self> {
        raise_open_file_limit();
        let http = bind(&args.host, args.port, "--port").await?;
        let grpc = bind(&args.host, args.grpc_port, "--grpc-port").await?;
        // Scripts read the ports from this line.
        tracing::info!("listening http={} grpc={}", http.local_addr()?, grpc.local_addr()?);
        Ok(Self { http, grpc })
    }
}

/// `flag` is the one that chose the port.
async fn bind(host: &str, port: u16, flag: &str) -> anyhow::Result<TcpListener> {
    let unknown = || format!("--host {host:?} is neither an address nor a known name");
    let address = lookup_host((host, port)).await.with_context(unknown)?.next();
    let address = address.with_context(unknown)?;
    listen(address).map_err(|error| {
        let culprit = if error.kind() == io::ErrorKind::AddrNotAvailable { "--host" } else { flag };
        anyhow::anyhow!("cannot listen on {address}: {error}; choose another {culprit}")
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Lets a restart have the port while the last run's connections linger.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Each client takes a file descriptor, and the default limit of 1024 is soon reached.
fn raise_open_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
