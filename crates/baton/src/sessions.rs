//! From flags to a session store.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_cluster::etcd::EtcdConfig;
use baton_sessions::{Settings, Store};
use clap::Args;

use crate::cluster;
use crate::quantities::{duration, scaled};

/// The value of `--session-store` that is no URL.
const MEMORY: &str = "memory";
/// The cluster that `baton serve` shares sessions with, if it is given an etcd.
const DEFAULT_CLUSTER: &str = "default";

#[derive(Debug, Args)]
#[command(next_help_heading = "Sessions")]
pub struct SessionArgs {
    /// `memory`, or the endpoints of an etcd [default: the cluster's etcd; memory for `serve`]
    #[arg(long, value_delimiter = ',', value_name = "URL")]
    pub session_store: Vec<String>,

    /// The most that all sessions together may hold; keep it well below etcd's quota
    #[arg(long, default_value = "512MiB", value_name = "BYTES", value_parser = bytes)]
    pub session_budget: u64,

    /// How long a session is kept after its last turn
    #[arg(long, default_value = "24h", value_name = "TIME", value_parser = lifetime)]
    pub session_ttl: Duration,

    /// How long a KServe sequence is kept after its last request
    #[arg(long, default_value = "60s", value_name = "TIME", value_parser = lifetime)]
    sequence_idle_timeout: Duration,
}

impl SessionArgs {
    /// A sequence is a session, and cannot outlive it.
    pub fn sequence_idle_limit(&self) -> Duration {
        self.sequence_idle_timeout.min(self.session_ttl)
    }
}

/// Opens the store and keeps it swept. An etcd of its own is used with `cluster`'s name and secrets.
pub async fn open(args: &SessionArgs, cluster: Option<EtcdConfig>) -> Result<Arc<Store>> {
    let settings = Settings { budget: args.session_budget, ttl: args.session_ttl };
    let store = match etcd_config(args, cluster) {
        None => Store::in_memory(settings),
        Some(config) => {
            let etcd = cluster::connect(config).await.context("cannot use --session-store")?;
            let prefix = etcd.prefix(&["sessions"]);
            Store::new(Arc::new(etcd), &prefix, settings)
        }
    };
    tokio::spawn(store.clone().keep_swept());
    Ok(store)
}

fn etcd_config(args: &SessionArgs, cluster: Option<EtcdConfig>) -> Option<EtcdConfig> {
    let endpoints = args.session_store.clone();
    match (&endpoints[..], cluster) {
        ([], cluster) => cluster,
        ([only], _) if only == MEMORY => None,
        (_, Some(cluster)) => Some(EtcdConfig { endpoints, ..cluster }),
        (_, None) => Some(EtcdConfig::new(endpoints, DEFAULT_CLUSTER)),
    }
}

fn bytes(text: &str) -> Result<u64, &'static str> {
    let binary = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)];
    let kubernetes = [("Ki", 1 << 10), ("Mi", 1 << 20), ("Gi", 1 << 30)];
    let decimal = [("kB", 1000), ("MB", 1_000_000), ("GB", 1_000_000_000)];
    let units = [&binary[..], &kubernetes, &decimal, &[("", 1)]].concat();
    scaled(text, &units).ok_or("expected a size such as 100000, 64KiB, 500MB or 1GiB")
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    let time = duration(text)?;
    (!time.is_zero()).then_some(time).ok_or("expected a time above zero")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::tests::serve;

    #[test]
    fn sizes_and_times_take_units() {
        for (flags, budget, seconds) in [
            ("", Settings::default().budget, Settings::default().ttl.as_secs()),
            ("--session-budget 1GiB --session-ttl 7d", 1 << 30, 7 * 86_400),
            ("--session-budget 5MB --session-ttl 90", 5_000_000, 90),
        ] {
            let args = serve(flags).unwrap().sessions;
            assert_eq!((args.session_budget, args.session_ttl.as_secs()), (budget, seconds));
        }
        for flags in ["--session-budget 1.5GiB", "--session-budget lots", "--session-ttl 0"] {
            assert!(serve(flags).is_err(), "{flags}");
        }
    }

    #[test]
    fn the_store_is_the_clusters_unless_another_is_named() {
        for (flags, in_cluster, want) in [
            ("", false, None),
            ("", true, Some("a:1 in blue")),
            ("--session-store memory", true, None),
            ("--session-store b:1,c:1", true, Some("b:1,c:1 in blue")),
            ("--session-store b:1", false, Some("b:1 in default")),
        ] {
            let cluster = in_cluster.then(|| EtcdConfig::new(["a:1"], "blue"));
            let config = etcd_config(&serve(flags).unwrap().sessions, cluster);
            let got = config.map(|it| format!("{} in {}", it.endpoints.join(","), it.cluster));
            assert_eq!(got.as_deref(), want);
        }
    }
}
