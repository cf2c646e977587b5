//! From flags to a place in a cluster.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use baton_cluster::etcd::{Credentials, Etcd, EtcdConfig, EtcdError, Tls};
use baton_net::{Secret, read_pem};
use clap::Args;
use tonic::codegen::http::uri::Authority;

#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// Where etcd is, such as http://10.0.0.1:2379,http://10.0.0.2:2379
    #[arg(long, required = true, value_delimiter = ',', value_name = "URL")]
    pub etcd_endpoints: Vec<String>,

    #[command(flatten)]
    pub access: EtcdAccessArgs,
}

impl ClusterArgs {
    pub fn name(&self) -> &str {
        &self.access.cluster
    }

    pub fn config(&self) -> Result<EtcdConfig> {
        Ok(EtcdConfig { endpoints: self.etcd_endpoints.clone(), ..self.access.config()? })
    }
}

// `serve` has these too, for an etcd that it keeps sessions in.
#[derive(Debug, Args)]
#[command(next_help_heading = "Cluster")]
pub struct EtcdAccessArgs {
    /// The cluster's name; clusters with different names can share an etcd
    #[arg(long, default_value = "default", value_name = "NAME")]
    pub cluster: String,

    /// The authority that signed etcd's certificate, as PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub etcd_ca: Option<PathBuf>,

    /// A client certificate for etcd, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,

    /// The key of --etcd-cert, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,

    /// The name in etcd's certificate [default: the host of each endpoint]
    #[arg(long, value_name = "NAME")]
    pub etcd_server_name: Option<String>,

    /// A user in etcd, who may read and write the keys under /baton/NAME/
    #[arg(long, value_name = "NAME", requires = "etcd_password")]
    pub etcd_user: Option<Secret>,

    /// That user's password. Prefer the variable: anyone on the host can read a command line
    #[arg(long, value_name = "PASSWORD", requires = "etcd_user")]
    #[arg(hide_env_values = true, allow_hyphen_values = true)]
    pub etcd_password: Option<Secret>,
}

impl EtcdAccessArgs {
    /// It has no endpoints.
    pub fn config(&self) -> Result<EtcdConfig> {
        let read = |flag: &str, path: &Option<PathBuf>| {
            let read = |path: &Path| read_pem(path).context(format!("cannot read {flag}"));
            path.as_deref().map(read).transpose()
        };
        let identity =
            read("--etcd-cert", &self.etcd_cert)?.zip(read("--etcd-key", &self.etcd_key)?);
        let text = |secret: &Option<Secret>| Some(secret.as_ref()?.reveal().to_owned());
        let credentials = text(&self.etcd_user).zip(text(&self.etcd_password));
        let server_name = self.etcd_server_name.clone();
        Ok(EtcdConfig {
            endpoints: Vec::new(),
            cluster: self.cluster.clone(),
            tls: Tls { ca: read("--etcd-ca", &self.etcd_ca)?, identity, server_name },
            credentials: credentials.map(|(user, password)| Credentials { user, password }),
        })
    }
}

/// Fails on settings that waiting will not cure. An etcd that is away may well come back.
pub async fn connect(config: EtcdConfig) -> Result<Etcd> {
    let etcd = Etcd::new(config)?;
    match etcd.check().await {
        Err(denied @ EtcdError::Denied(_)) => Err(denied.into()),
        _ => Ok(etcd),
    }
}

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug)]
pub struct AdvertisedHost(Authority);

impl FromStr for AdvertisedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Kubernetes gives a pod's IPv6 address without brackets.
        let text = text.parse::<Ipv6Addr>().map_or(text.to_owned(), |ip| format!("[{ip}]"));
        let can_be_dialled = |given: &Authority| {
            let (host, port) = (given.host(), given.port_u16().filter(|&port| port > 0));
            let plain = port.map_or(host.to_owned(), |port| format!("{host}:{port}"));
            plain == text && !["", "0.0.0.0", "[::]"].contains(&host)
        };
        let authority = text.parse().ok().filter(can_be_dialled);
        authority.map(Self).ok_or("expected a name or an address that others can dial")
    }
}

/// The `HOST:PORT` at which gateways find a worker that listens on `bound`.
pub fn advertised_address(host: Option<&AdvertisedHost>, bound: SocketAddr) -> Result<String> {
    let Some(AdvertisedHost(given)) = host else {
        let ip = bound.ip();
        ensure!(
            !ip.is_unspecified(),
            "gateways cannot dial --host {ip}; give this machine's name or address as \
             --advertise-host"
        );
        return Ok(bound.to_string());
    };
    Ok(format!("{}:{}", given.host(), given.port_u16().unwrap_or(bound.port())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advertised(host: Option<&str>, bound: &str) -> Result<String> {
        advertised_address(host.map(|host| host.parse().unwrap()).as_ref(), bound.parse()?)
    }

    #[test]
    fn a_worker_advertises_an_address_that_can_be_dialled() {
        for (host, bound, want) in [
            (None, "10.0.0.1:7", "10.0.0.1:7"),
            (None, "[::1]:7", "[::1]:7"),
            (Some("worker-0.baton"), "0.0.0.0:7", "worker-0.baton:7"),
            (Some("10.0.0.2:9"), "0.0.0.0:7", "10.0.0.2:9"),
            (Some("fd00::1"), "[::]:7", "[fd00::1]:7"),
            (Some("[fd00::1]:9"), "[::]:7", "[fd00::1]:9"),
        ] {
            assert_eq!(advertised(host, bound).unwrap(), want);
        }
        let error = advertised(None, "0.0.0.0:7").unwrap_err().to_string();
        assert!(error.contains("--advertise-host"), "{error}");
        for host in ["", "0.0.0.0", "::", "http://a", "a/b", "a b", "me@a", "a:0", "a:x", "a:"] {
            assert!(host.parse::<AdvertisedHost>().is_err(), "{host}");
        }
    }
}
