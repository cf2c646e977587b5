//! From flags to a session store.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use baton_cluster::etcd::EtcdConfig;
use baton_sessions::kv::{EtcdKv, FileKv};
use baton_sessions::{Error, Settings, Store};
use clap::Args;

use crate::cluster;
use crate::listen::ListenArgs;
use crate::quantities::{duration, scaled};

/// The value of `--session-store` that is neither a path nor a URL.
const MEMORY: &str = "memory";

#[derive(Debug, Args)]
#[command(next_help_heading = "Sessions")]
pub struct SessionArgs {
    /// `memory`, a file or a folder for one, or the endpoints of an etcd [default: the cluster's
    /// etcd; for `serve`, a file in $XDG_STATE_HOME/baton]
    #[arg(long, value_delimiter = ',', value_name = "STORE")]
    pub session_store: Vec<String>,

    /// The most that all sessions together may hold; with named keys, one tenant gets at most half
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

/// Where sessions are kept.
enum Location {
    Memory,
    File(PathBuf),
    /// It has a file for each gRPC port.
    Folder(PathBuf),
    Etcd(EtcdConfig),
}

/// Opens the store and keeps it swept. An etcd of its own is used with `cluster`'s name and secrets.
/// Under `serve`, `cluster` has no endpoints.
pub async fn open(
    args: &SessionArgs,
    listen: &ListenArgs,
    cluster: EtcdConfig,
) -> Result<Arc<Store>> {
    let is_shared = listen.security.has_tenants();
    let settings = Settings { budget: args.session_budget, is_shared, ttl: args.session_ttl };
    let in_file = |file| Store::new(Arc::new(file), "", settings);
    let store = match locate(&args.session_store, cluster) {
        Location::Memory => Store::in_memory(settings),
        Location::File(path) => in_file(open_first_free([path]).await),
        Location::Folder(folder) => {
            in_file(open_first_free(files(&folder, listen.grpc_port)).await)
        }
        Location::Etcd(config) => {
            let etcd = cluster::connect(config).await.context("cannot use --session-store")?;
            let prefix = etcd.prefix(&["sessions"]);
            Store::new(Arc::new(EtcdKv::new(etcd)), &prefix, settings)
        }
    };
    tokio::spawn(store.clone().keep_swept());
    Ok(store)
}

fn locate(given: &[String], cluster: EtcdConfig) -> Location {
    // A path may have commas in it.
    let path = given.join(",");
    match given {
        [] if cluster.endpoints.is_empty() => Location::Folder(state_folder()),
        [] => Location::Etcd(cluster),
        _ if path == MEMORY => Location::Memory,
        _ if given.iter().any(|text| is_endpoint(text.trim())) => {
            Location::Etcd(EtcdConfig { endpoints: given.to_vec(), ..cluster })
        }
        _ if path.ends_with('/') || Path::new(&path).is_dir() => Location::Folder(path.into()),
        _ => Location::File(path.into()),
    }
}

/// A URL, or `HOST:PORT`. A mistyped port is an endpoint's mistake too, and makes no file.
fn is_endpoint(text: &str) -> bool {
    text.contains("://") || (text.contains(':') && !text.contains('/'))
}

/// As the XDG Base Directory Specification has it.
fn state_folder() -> PathBuf {
    let given = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let home = || env::home_dir().filter(|path| path.is_absolute()).unwrap_or_else(|| "/".into());
    given.unwrap_or_else(|| home().join(".local/state")).join("baton")
}

/// A fixed port has one file. Its server waits for that if it is held, as by a predecessor that is
/// still draining, since with another file its sessions would seem lost.
fn files(folder: &Path, grpc_port: u16) -> impl Iterator<Item = PathBuf> {
    let others = (2..).map(|number| format!("sessions-0-{number}.redb"));
    let others = others.take_while(move |_| grpc_port == 0);
    [format!("sessions-{grpc_port}.redb")].into_iter().chain(others).map(|name| folder.join(name))
}

/// The first of `paths` that no other process holds, or else the last. A file that cannot be opened
/// fails the calls on sessions, and nothing else.
async fn open_first_free(paths: impl IntoIterator<Item = PathBuf>) -> FileKv {
    let mut paths = paths.into_iter().peekable();
    loop {
        let path = paths.next().expect("there is a path");
        let file = FileKv::new(path.clone());
        match file.check().await {
            Ok(()) => tracing::info!(?path, "keeping sessions in a file"),
            Err(Error::FileInUse(_)) if paths.peek().is_some() => continue,
            Err(error) => tracing::warn!(%error, "sessions are unavailable for now"),
        }
        return file;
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
        let default = format!("folder {}", state_folder().display());
        for (flags, in_cluster, want) in [
            ("", false, &*default),
            ("", true, "a:1 in blue"),
            ("--session-store memory", true, "memory"),
            ("--session-store b:1,c:1", true, "b:1,c:1 in blue"),
            ("--session-store http://b:1", false, "http://b:1 in default"),
            ("--session-store b:1 --cluster green", false, "b:1 in green"),
            ("--session-store b:port", false, "b:port in default"),
            ("--session-store sessions.db", false, "file sessions.db"),
            ("--session-store ./b:1", true, "file ./b:1"),
            ("--session-store /a,b/c", false, "file /a,b/c"),
            ("--session-store new/", false, "folder new/"),
            ("--session-store .", false, "folder ."),
        ] {
            let args = serve(flags).unwrap();
            let cluster = in_cluster.then(|| EtcdConfig::new(["a:1"], "blue"));
            let cluster = cluster.unwrap_or_else(|| args.etcd.config().unwrap());
            let got = match locate(&args.sessions.session_store, cluster) {
                Location::Memory => "memory".to_owned(),
                Location::File(path) => format!("file {}", path.display()),
                Location::Folder(path) => format!("folder {}", path.display()),
                Location::Etcd(it) => format!("{} in {}", it.endpoints.join(","), it.cluster),
            };
            assert_eq!(got, want);
        }
    }
}
