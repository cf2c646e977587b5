//! From flags to keys, tokens and TLS.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use baton_api::access::{AllowedOrigins, FlagKeys, Guard, Keys};
use baton_net::{ClientTls, Dialer, Digest, Identity, Secret, ServerTls};
use clap::{Args, value_parser};

/// Python's `ssl.CERT_REQUIRED`.
const CERT_REQUIRED: u8 = 2;

/// No secret is checked while the line is parsed, since the parser's errors repeat the value.
#[derive(Debug, Args)]
#[command(next_help_heading = "Security")]
pub struct SecurityArgs {
    /// Clients must send one of these keys. Prefer the variable: anyone on the host can read a
    /// command line
    #[arg(long, num_args = 1.., value_name = "KEY", hide_env_values = true)]
    api_key: Vec<Secret>,

    /// Keys that may also update, pause and drain workers, list and cancel requests, and close a
    /// tenant's sessions. Prefer the variable
    #[arg(long, num_args = 1.., value_name = "KEY", hide_env_values = true)]
    admin_key: Vec<Secret>,

    /// A JSON file of named keys, where each name is a tenant; it is reloaded when it changes
    #[arg(long, value_name = "FILE")]
    api_keys_file: Option<PathBuf>,

    /// Let pages from these origins call the HTTP port: a JSON list, or origins with commas between them; * allows all [default: none]
    #[arg(long, value_name = "ORIGINS")]
    pub allowed_origins: Option<AllowedOrigins>,

    /// The secret that gateways and workers share; a worker refuses calls without it. Prefer the variable
    #[arg(long, value_name = "TOKEN", hide_env_values = true)]
    cluster_token: Option<Secret>,

    /// A second token that a worker accepts, for use while you change the token
    #[arg(long, value_name = "TOKEN", hide_env_values = true, requires = "cluster_token")]
    other_cluster_token: Option<Secret>,

    /// Let a worker listen beyond loopback with neither --cluster-token nor mutual TLS
    #[arg(long)]
    pub no_cluster_token: bool,

    /// Serve both ports over TLS with this certificate chain, as PEM
    #[arg(long, alias = "ssl-certfile", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The key of --tls-cert, as PEM
    #[arg(long, alias = "ssl-keyfile", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Mutual TLS: callers and workers must show a certificate from this authority, as PEM
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// Check workers against --tls-ca, but ask this process's own callers for no certificate
    #[arg(long)]
    no_tls_client_auth: bool,

    /// The name in the workers' certificates [default: the address that each advertises]
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<String>,

    /// vLLM's authority for callers, which counts only with --ssl-cert-reqs 2
    #[arg(long, hide = true, conflicts_with = "tls_ca")]
    ssl_ca_certs: Option<PathBuf>,

    #[arg(long, hide = true, value_parser = value_parser!(u8).range(..=i64::from(CERT_REQUIRED)))]
    ssl_cert_reqs: Option<u8>,
}

impl SecurityArgs {
    /// For the ports that clients use.
    pub fn client_guard(&self, is_loopback: bool) -> Result<Guard> {
        // Passing over it would leave a server open that vLLM kept closed.
        let vllm_key = env::var_os("VLLM_API_KEY").filter(|key| !key.is_empty());
        let vllm_key = vllm_key.map(|key| Secret::from(key.to_string_lossy().into_owned()));
        let api = match &*self.api_key {
            [] => digests("VLLM_API_KEY", &vllm_key)?,
            keys => digests("--api-key", keys)?,
        };
        let admin = digests("--admin-key", &self.admin_key)?;
        if is_loopback && api.is_empty() && admin.is_empty() && self.api_keys_file.is_none() {
            return Ok(Guard::Open);
        }
        let keys = Keys::watch(FlagKeys { api, admin }, self.api_keys_file.clone());
        Ok(Guard::Keys(keys.context("invalid --api-keys-file")?))
    }

    /// Only named keys have tenants of their own, and the file may gain names at any time.
    pub fn has_tenants(&self) -> bool {
        self.api_keys_file.is_some()
    }

    /// For a worker's ports.
    pub fn worker_guard(&self, cluster: &str) -> Result<Guard> {
        let mut tokens = digests("--cluster-token", &self.cluster_token)?;
        tokens.extend(digests("--other-cluster-token", &self.other_cluster_token)?);
        Ok(Guard::Cluster { name: cluster.to_owned(), tokens })
    }

    pub fn server_tls(&self) -> Result<Option<ServerTls>> {
        let callers_ca = match (self.ssl_cert_reqs, &self.tls_ca) {
            (Some(CERT_REQUIRED), ca) => {
                let ca = self.ssl_ca_certs.clone().or(ca.clone());
                Some(ca.context("--ssl-cert-reqs 2 needs --ssl-ca-certs")?)
            }
            (_, ca) => ca.clone().filter(|_| !self.no_tls_client_auth),
        };
        match (identity(&self.tls_cert, &self.tls_key), callers_ca) {
            (Some(identity), ca) => Ok(Some(ServerTls::watch(identity, ca)?)),
            (None, None) => Ok(None),
            (None, Some(_)) => bail!(
                "callers' certificates can be checked only with --tls-cert and --tls-key; add \
                 them, or --no-tls-client-auth to use --tls-ca for workers alone"
            ),
        }
    }

    /// A gateway's certificate alone may be for its clients, and says nothing about its workers.
    pub fn gateway_dialer(&self, cluster: &str) -> Result<Dialer> {
        self.dialer(cluster, self.tls_ca.is_some())
    }

    /// A worker takes the others to be like itself.
    pub fn worker_dialer(&self, cluster: &str) -> Result<Dialer> {
        self.dialer(cluster, self.tls_ca.is_some() || self.tls_cert.is_some())
    }

    fn dialer(&self, cluster: &str, has_tls: bool) -> Result<Dialer> {
        let mut dialer = Dialer::default().with_cluster(cluster);
        if let Some(token) = &self.cluster_token {
            dialer = dialer.with_secret(token).context("invalid --cluster-token")?;
        }
        if !has_tls {
            ensure!(self.tls_server_name.is_none(), "--tls-server-name needs --tls-ca");
            return Ok(dialer);
        }
        let (identity, ca) = (identity(&self.tls_cert, &self.tls_key), self.tls_ca.clone());
        Ok(dialer.with_tls(ClientTls::watch(identity, ca, self.tls_server_name.clone())?))
    }
}

pub fn identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Identity> {
    Some(Identity { cert: cert.clone()?, key: key.clone()? })
}

fn digests<'a>(flag: &str, secrets: impl IntoIterator<Item = &'a Secret>) -> Result<Vec<Digest>> {
    let digests = secrets.into_iter().map(Secret::digest);
    digests.collect::<Result<_, _>>().with_context(|| format!("invalid {flag}"))
}
