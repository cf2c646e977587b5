//! From flags to a worker's part in hand-offs.

use baton_cluster::etcd::Etcd;
use baton_cluster::members::{Role, Roster, follow};
use baton_net::Dialer;
use baton_worker::{HandOffConfig, KvTransport, TRANSFER_STREAMS_DEFAULT};
use clap::{Args, ValueEnum, value_parser};
use tokio::sync::watch;

use crate::quantities::scaled;

const STREAMS_MAX: i64 = 32;
const CHUNK_BYTES_MAX: u64 = 64 << 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "Hand-off")]
pub struct HandOffArgs {
    /// What this worker does with long prompts
    #[arg(long, default_value = "both")]
    role: RoleName,

    /// How KV pages go from a prefill worker to a generation worker
    #[arg(long, default_value = "auto", value_name = "KIND")]
    kv_transport: TransportName,

    /// The number of connections that carry KV pages between two workers
    #[arg(long, default_value_t = TRANSFER_STREAMS_DEFAULT as u8, value_name = "COUNT")]
    #[arg(value_parser = value_parser!(u8).range(1..=STREAMS_MAX))]
    kv_transfer_streams: u8,

    /// The bytes of KV pages in one call, rounded to whole pages
    #[arg(long, default_value = "4M", value_name = "BYTES", value_parser = chunk_bytes)]
    kv_transfer_chunk_size: usize,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum RoleName {
    /// Computes them, and generates
    Both,
    /// Computes them for generation workers
    Prefill,
    /// Leaves them to a prefill worker when there is one
    Generation,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum TransportName {
    /// NCCL between GPUs where it connects, unless there is TLS; otherwise gRPC
    Auto,
    Grpc,
    Nccl,
}

impl HandOffArgs {
    pub fn role(&self) -> Role {
        match self.role {
            RoleName::Both => Role::Both,
            RoleName::Prefill => Role::Prefill,
            RoleName::Generation => Role::Generation,
        }
    }

    /// A generation worker follows the cluster's members from now on.
    pub fn config(&self, etcd: &Etcd, dialer: &Dialer) -> HandOffConfig {
        let (publish, roster) = watch::channel(Roster::default());
        if self.role() == Role::Generation {
            tokio::spawn(follow(etcd.clone(), publish));
        }
        let transport = match self.kv_transport {
            // NCCL encrypts nothing.
            TransportName::Auto if dialer.tls_config().is_some() => KvTransport::Grpc,
            TransportName::Auto => KvTransport::Auto,
            TransportName::Grpc => KvTransport::Grpc,
            TransportName::Nccl => KvTransport::Nccl,
        };
        HandOffConfig {
            role: self.role(),
            transport,
            streams: self.kv_transfer_streams.into(),
            chunk_bytes: self.kv_transfer_chunk_size,
            dialer: dialer.clone(),
            roster,
        }
    }
}

fn chunk_bytes(text: &str) -> Result<usize, &'static str> {
    let bytes = scaled(text, &[("K", 1 << 10), ("M", 1 << 20), ("", 1)]);
    let bytes = bytes.filter(|bytes| (1..=CHUNK_BYTES_MAX).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("expected a size of at most 64M, such as 512K or 4M")
}
