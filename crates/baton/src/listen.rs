//! Listening sockets, and their flags.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, ensure};
use baton_api::Refusals;
use baton_api::access::{Port, RootPath, Terms};
use baton_media::Domain;
use clap::Args;
use tokio::net::{TcpListener, TcpSocket, lookup_host};

use crate::monitor::ProcessMonitor;
use crate::quantities::duration;
use crate::security::SecurityArgs;

/// Connections that wait to be accepted. With the usual 128, a burst of clients loses packets and
/// waits a second for them to be sent again.
const BACKLOG: u32 = 4096;

#[derive(Debug, Args)]
#[command(next_help_heading = "Network")]
pub struct ListenArgs {
    /// The address to listen on; 0.0.0.0 lets other machines connect
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// The HTTP port; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,

    /// The gRPC port; 0 takes a free one
    #[arg(long, default_value_t = 8001, value_name = "PORT")]
    pub grpc_port: u16,

    /// The path under which a proxy offers the HTTP port; routes answer with and without it
    #[arg(long, value_name = "PATH")]
    root_path: Option<RootPath>,

    /// Do not serve /openapi.json
    #[arg(long)]
    disable_fastapi_docs: bool,

    /// Ask clients to reconnect after this long, so that new gateways get traffic; 0 turns it off
    #[arg(long, default_value = "0", value_name = "TIME", value_parser = duration)]
    pub max_connection_age: Duration,

    /// Ping a silent gRPC client after this long, and drop it if it is silent as long again; 0 turns it off
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = duration)]
    pub keepalive_interval: Duration,

    /// How long a request waits for a model that an admin has paused, put to sleep or is updating, before it gets 503
    #[arg(long, default_value = "5m", value_name = "TIME", value_parser = duration)]
    pub max_pause_wait: Duration,

    /// Fetch images by URL from these hosts, each a name or HOST:PORT [default: only data: URLs]
    #[arg(long, num_args = 0.., value_delimiter = ',', value_name = "HOST", help_heading = "Images")]
    pub allowed_media_domains: Vec<Domain>,

    #[command(flatten)]
    pub security: SecurityArgs,
}

pub struct Ports {
    pub http: Port,
    pub grpc: Port,
}

impl Ports {
    pub async fn for_clients(args: &ListenArgs, monitor: &ProcessMonitor) -> anyhow::Result<Self> {
        let host = resolve(&args.host).await?;
        let unless_zero = |time: Duration| (!time.is_zero()).then_some(time);
        let terms = Terms {
            tls: args.security.server_tls()?,
            guard: args.security.client_guard(is_loopback(host))?,
            refusals: Refusals::register(&mut monitor.registry()),
            allowed_origins: args.security.allowed_origins.clone(),
            root_path: args.root_path.clone(),
            hides_openapi: args.disable_fastapi_docs,
            max_connection_age: unless_zero(args.max_connection_age),
            keepalive_interval: unless_zero(args.keepalive_interval),
        };
        Self::bind(host, args, terms, "--api-key or --api-keys-file")
    }

    pub async fn of_worker(
        args: &ListenArgs,
        cluster: &str,
        monitor: &ProcessMonitor,
    ) -> anyhow::Result<Self> {
        let (tls, guard) = (args.security.server_tls()?, args.security.worker_guard(cluster)?);
        let refusals = Refusals::register_callers(&mut monitor.registry());
        let root_path = args.root_path.clone();
        let terms = Terms { tls, guard, refusals, root_path, ..Terms::default() };
        let host = resolve(&args.host).await?;
        ensure!(
            is_loopback(host) || !terms.admit_anyone() || args.security.no_cluster_token,
            "anyone who can reach --host {} could use and drain this worker; give it and the \
             gateways a --cluster-token or mutual TLS, or pass --no-cluster-token",
            host.ip()
        );
        Self::bind(host, args, terms, "--cluster-token")
    }

    /// `remedy` names the flags that would close the ports to strangers.
    fn bind(
        host: SocketAddr,
        args: &ListenArgs,
        terms: Terms,
        remedy: &str,
    ) -> anyhow::Result<Self> {
        raise_open_file_limit();
        let http = bind(host, args.port, "--port")?;
        let grpc = bind(host, args.grpc_port, "--grpc-port")?;
        // Scripts read the ports from this line.
        tracing::info!("listening http={} grpc={}", http.local_addr()?, grpc.local_addr()?);
        if !is_loopback(host) && terms.admit_anyone() {
            let ip = host.ip();
            tracing::warn!("anyone who can reach --host {ip} can use this process; set {remedy}");
        }
        let port = |listener| Port { listener, terms: terms.clone() };
        Ok(Self { http: port(http), grpc: port(grpc) })
    }
}

/// Gives a socket address with no port, since that can hold the zone of an IPv6 address.
async fn resolve(host: &str) -> anyhow::Result<SocketAddr> {
    let unknown = || format!("--host {host:?} is neither an address nor a known name");
    lookup_host((host, 0)).await.with_context(unknown)?.next().with_context(unknown)
}

fn is_loopback(host: SocketAddr) -> bool {
    host.ip().to_canonical().is_loopback()
}

/// `flag` is the one that chose the port.
fn bind(mut address: SocketAddr, port: u16, flag: &str) -> anyhow::Result<TcpListener> {
    address.set_port(port);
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
pub fn raise_open_file_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
