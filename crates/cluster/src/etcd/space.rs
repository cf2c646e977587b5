//! How full etcd is.
//!
//! It is read from `/metrics` on the client port. The `Status` call has no quota before etcd 3.6,
//! and some releases answer it only for the root user.

use std::error::Error;
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, Identity, Url};
use tokio::net::lookup_host;
use tokio::time::timeout;

use super::error::causes;
use super::{Etcd, EtcdError};

/// Writes of sessions wait for the answer.
const METRICS_TIMEOUT: Duration = Duration::from_secs(2);

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The keys and their history. A compaction lowers it.
    pub in_use: u64,
    /// That and the free pages, which only a defragmentation gives back.
    pub file: u64,
    /// Once `file` reaches it, etcd refuses every write until an operator steps in.
    pub quota: u64,
}

impl Etcd {
    /// That of the member which this process is connected to.
    pub async fn space(&self) -> Result<Space, EtcdError> {
        let unavailable = |cause| EtcdError::Unavailable(format!("/metrics: {cause}"));
        let metrics = timeout(METRICS_TIMEOUT, self.metrics()).await;
        let metrics = metrics.map_err(|_| unavailable(format!("no answer in {METRICS_TIMEOUT:?}")));
        let metrics = metrics?.map_err(|error| unavailable(causes(&*error)))?;
        parse(&metrics).ok_or_else(|| unavailable("it has no size or no quota".into()))
    }

    async fn metrics(&self) -> Result<String, Box<dyn Error + Send + Sync>> {
        // An error only means that the process has a provider already.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let (connection, tls) = (self.connection().await?, &self.0.tls);
        let mut url = Url::parse(&connection.endpoint)?.join("/metrics")?;
        let mut client = Client::builder().no_proxy().redirect(Policy::none()).http1_only();
        client = match &tls.ca {
            Some(ca) => client.tls_certs_only(Certificate::from_pem_bundle(ca)?),
            None if url.scheme() == "https" => client,
            // The system may have no authorities to load.
            None => client.tls_certs_only([]),
        };
        if let Some((certificate, key)) = &tls.identity {
            client = client.identity(Identity::from_pem(&[&**certificate, key].concat())?);
        }
        if let Some(name) = &tls.server_name {
            let (_, address) = connection.endpoint.split_once("://").expect("a URL has a scheme");
            client = client.resolve_to_addrs(name, &Vec::from_iter(lookup_host(address).await?));
            url.set_host(Some(name))?;
        }
        Ok(client.build()?.get(url).send().await?.error_for_status()?.text().await?)
    }
}

fn parse(metrics: &str) -> Option<Space> {
    let gauge = |name: &str| {
        let value = metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
        value.parse::<f64>().ok()
    };
    let quota = gauge("etcd_server_quota_backend_bytes")?;
    Some(Space {
        in_use: gauge("etcd_mvcc_db_total_size_in_use_in_bytes")? as u64,
        file: gauge("etcd_mvcc_db_total_size_in_bytes")? as u64,
        // A negative quota turns the limit off.
        quota: if quota > 0.0 { quota as u64 } else { u64::MAX },
    })
}
