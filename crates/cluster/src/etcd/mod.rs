//! The connection to etcd, and a cluster's place among its keys.

mod config;
mod error;
mod space;

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, GetOptions};
use futures::future::select_ok;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::{Mutex, SetOnce};
use tokio::time::timeout;

pub use self::config::{ConfigError, Credentials, EtcdConfig, Tls};
pub use self::error::EtcdError;
pub use self::space::Space;

/// The longest that a call takes, connecting included.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// What is percent-encoded in a part of a key: all but the characters of a host and port.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// One cluster's handle on etcd. Clones share a connection.
///
/// It stays with one endpoint until a call fails there, then takes the first of them all to answer.
/// The client library would spread calls over all endpoints, the dead ones too.
#[derive(Clone)]
pub struct Etcd(Arc<Shared>);

struct Shared {
    cluster: String,
    endpoints: Vec<String>,
    options: ConnectOptions,
    tls: Tls,
    /// Locked while connecting, so that a crowd of callers makes one connection.
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
}

struct Connection {
    endpoint: String,
    client: Client,
    /// Set by the first call that blames the endpoint.
    broken: SetOnce<()>,
}

impl Etcd {
    /// Checks the settings. The first call connects.
    pub fn new(config: EtcdConfig) -> Result<Self, ConfigError> {
        let (endpoints, options) = config.resolve()?;
        let (EtcdConfig { cluster, tls, .. }, connection) = (config, Arc::default());
        Ok(Self(Arc::new(Shared { cluster, endpoints, options, tls, connection })))
    }

    pub fn cluster(&self) -> &str {
        &self.0.cluster
    }

    /// `/baton/CLUSTER/PART/PART`. Any text may be a part: none can reach into another's keys.
    pub fn key(&self, parts: &[&str]) -> String {
        let parts = ["baton", self.cluster()].into_iter().chain(parts.iter().copied());
        parts.map(|part| format!("/{}", utf8_percent_encode(part, ESCAPED))).collect()
    }

    /// What every key below `parts` starts with.
    pub fn prefix(&self, parts: &[&str]) -> String {
        self.key(parts) + "/"
    }

    /// Runs `request` once, within [`CALL_TIMEOUT`]. After [`EtcdError::Unavailable`], a write may
    /// or may not have happened.
    pub async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T, EtcdError>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let mut used = None;
        let attempt = async {
            let client = used.insert(self.connection().await?).client.clone();
            Ok(request(client).await?)
        };
        let result = timeout(CALL_TIMEOUT, attempt).await.unwrap_or(Err(EtcdError::silence()));
        if let (Err(EtcdError::Unavailable(_) | EtcdError::Denied(_)), Some(used)) = (&result, used)
        {
            // Another call may have been the first.
            used.broken.set(()).ok();
        }
        result
    }

    /// Whether etcd answers, and lets this user read the cluster's keys.
    pub async fn check(&self) -> Result<(), EtcdError> {
        self.call(|client| self.probe(client)).await.map(drop)
    }

    /// Makes the next call choose an endpoint anew, for when a stream has failed at this one.
    pub(crate) async fn disconnect(&self) {
        self.0.connection.lock().await.take();
    }

    async fn connection(&self) -> Result<Arc<Connection>, EtcdError> {
        let mut current = self.0.connection.clone().lock_owned().await;
        if let Some(connection) = current.as_ref().filter(|known| !known.broken.initialized()) {
            return Ok(connection.clone());
        }
        // A task, so that the attempt outlives its caller. One that has queued behind a silence has
        // almost no time left, and under steady traffic neither has any that follows it.
        let etcd = self.clone();
        let attempt = tokio::spawn(async move {
            Ok(current.insert(Arc::new(etcd.connect_to_any().await?)).clone())
        });
        attempt.await.map_err(|error| EtcdError::Unavailable(error.to_string()))?
    }

    async fn connect_to_any(&self) -> Result<Connection, EtcdError> {
        let attempts = self.0.endpoints.iter().map(|endpoint| Box::pin(self.connect(endpoint)));
        let first = timeout(CALL_TIMEOUT, select_ok(attempts)).await;
        Ok(first.map_err(|_| EtcdError::silence())??.0)
    }

    async fn connect(&self, endpoint: &str) -> Result<Connection, EtcdError> {
        let connect = async {
            self.probe(Client::connect([endpoint], Some(self.0.options.clone())).await?).await
        };
        let client = connect.await.map_err(|error| EtcdError::from(error).at(endpoint))?;
        Ok(Connection { endpoint: endpoint.to_owned(), client, broken: SetOnce::new() })
    }

    /// A linearizable read, which only an endpoint that is part of a quorum can answer.
    pub(crate) async fn probe(&self, mut client: Client) -> Result<Client, etcd_client::Error> {
        client.get(self.prefix(&[]), Some(GetOptions::new().with_count_only())).await?;
        Ok(client)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn user_text_stays_within_its_part_of_a_key() {
        for (cluster, part, want) in [
            ("default", "10.0.0.1:8101", "/baton/default/members/10.0.0.1:8101"),
            ("a/members", "x/y", "/baton/a%2Fmembers/members/x%2Fy"),
            ("a%2Fmembers", "", "/baton/a%252Fmembers/members/"),
            ("é\n", "\0 ", "/baton/%C3%A9%0A/members/%00%20"),
        ] {
            let etcd = Etcd::new(EtcdConfig::new(["etcd:2379"], cluster)).unwrap();
            assert_eq!(etcd.key(&["members", part]), want);
        }
    }
}
