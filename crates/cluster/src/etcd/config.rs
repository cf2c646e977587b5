//! Where etcd is, and how to be let in.

use std::time::Duration;

use etcd_client::ConnectOptions;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Uri};

use super::error::causes;

/// etcd hangs up on a client that pings more often than every 5 s.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CLUSTER_NAME_BYTES_MAX: usize = 128;

/// Not `Debug`, since it holds secrets.
#[derive(Clone)]
pub struct EtcdConfig {
    /// `http://HOST:PORT`, `https://HOST:PORT` or `HOST:PORT`.
    pub endpoints: Vec<String>,
    pub cluster: String,
    pub tls: Tls,
    pub credentials: Option<Credentials>,
}

/// Certificates and keys are PEM text.
#[derive(Clone, Default)]
pub struct Tls {
    /// Trusted in place of the system's authorities.
    pub ca: Option<Vec<u8>>,
    /// This client's certificate and key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    /// Looked for in etcd's certificate, in place of the host that was dialled.
    pub server_name: Option<String>,
}

#[derive(Clone)]
pub struct Credentials {
    pub user: String,
    pub password: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("no etcd endpoint is given; name one, such as http://127.0.0.1:2379")]
    NoEndpoint,
    #[error("the etcd endpoint {0:?} is not http://HOST:PORT, https://HOST:PORT or HOST:PORT")]
    Endpoint(String),
    #[error("an etcd endpoint has a user in it; use --etcd-user and --etcd-password")]
    UserInEndpoint,
    #[error("the etcd endpoint {0:?} is plain http beside TLS settings or endpoints; use https")]
    PlainEndpoint(String),
    #[error("cannot use the TLS settings for etcd: {0}")]
    Tls(String),
    #[error("a cluster's name must have 1 to {CLUSTER_NAME_BYTES_MAX} bytes")]
    ClusterName,
}

impl EtcdConfig {
    /// With neither TLS settings nor a user.
    pub fn new(endpoints: impl IntoIterator<Item = impl Into<String>>, cluster: &str) -> Self {
        let endpoints = endpoints.into_iter().map(Into::into).collect();
        Self { endpoints, cluster: cluster.to_owned(), tls: Tls::default(), credentials: None }
    }

    /// The endpoints as whole URLs, and the client's options for each.
    pub(super) fn resolve(&self) -> Result<(Vec<String>, ConnectOptions), ConfigError> {
        if !(1..=CLUSTER_NAME_BYTES_MAX).contains(&self.cluster.len()) {
            return Err(ConfigError::ClusterName);
        }
        let given = || self.endpoints.iter().map(|text| text.trim()).filter(|t| !t.is_empty());
        let secure = self.tls.ca.is_some()
            || self.tls.identity.is_some()
            || self.tls.server_name.is_some()
            || given().any(|endpoint| endpoint.starts_with("https://"));
        let urls = given().map(|endpoint| url(endpoint, secure)).collect::<Result<Vec<_>, _>>()?;
        let first = urls.first().ok_or(ConfigError::NoEndpoint)?;

        let mut options = ConnectOptions::new()
            .with_connect_timeout(super::CALL_TIMEOUT)
            .with_keep_alive(PING_INTERVAL, PING_TIMEOUT)
            .with_keep_alive_while_idle(false)
            // A member that is cut off from the rest fails its watches, which would go quiet.
            .with_require_leader(true);
        if secure {
            options = options.with_tls(self.tls.checked(first)?);
        }
        if let Some(Credentials { user, password }) = &self.credentials {
            options = options.with_user(user, password).with_auto_token_refresh(true);
        }
        Ok((urls, options))
    }
}

impl Tls {
    /// Reads the PEM text now, so that a bad file stops the start and not each connection.
    fn checked(&self, url: &str) -> Result<ClientTlsConfig, ConfigError> {
        let mut config = match &self.ca {
            // The library takes text with no certificate in it for an empty list.
            Some(ca) if !String::from_utf8_lossy(ca).contains("-----BEGIN CERTIFICATE-----") => {
                return Err(ConfigError::Tls("the CA file holds no PEM certificate".into()));
            }
            Some(ca) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &self.identity {
            config = config.identity(Identity::from_pem(certificate, key));
        }
        if let Some(name) = &self.server_name {
            config = config.domain_name(name);
        }
        let endpoint = Endpoint::from_shared(url.to_owned());
        let checked = endpoint.and_then(|endpoint| endpoint.tls_config(config.clone()));
        checked.map(|_| config).map_err(|error| ConfigError::Tls(causes(&error)))
    }
}

fn url(endpoint: &str, secure: bool) -> Result<String, ConfigError> {
    // First, since the other errors repeat the endpoint.
    if endpoint.contains('@') {
        return Err(ConfigError::UserInEndpoint);
    }
    let malformed = || ConfigError::Endpoint(endpoint.to_owned());
    let uri: Uri = endpoint.parse().map_err(|_| malformed())?;
    let bare = uri.path_and_query().is_none_or(|path| path == "/");
    let authority = uri.authority().filter(|at| bare && at.port().is_some() && at.host() != "");
    let authority = authority.ok_or_else(malformed)?;
    match (uri.scheme_str(), secure) {
        (Some("http"), true) => Err(ConfigError::PlainEndpoint(endpoint.to_owned())),
        (Some("https") | None, true) => Ok(format!("https://{authority}")),
        (Some("http") | None, false) => Ok(format!("http://{authority}")),
        _ => Err(malformed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(endpoints: &str) -> Result<String, ConfigError> {
        EtcdConfig::new(endpoints.split(','), "c").resolve().map(|(urls, _)| urls.join(","))
    }

    #[test]
    fn endpoints_become_whole_urls() {
        assert_eq!(resolve("a:1, http://[::1]:2/,").unwrap(), "http://a:1,http://[::1]:2");
        assert_eq!(url("a:1", true).unwrap(), "https://a:1");
    }

    #[test]
    fn bad_settings_are_refused_without_repeating_a_secret() {
        for endpoint in ["a", "http://a", "a:99999", ":1", "ftp://a:1", "http://a:1/v3", "a b:1"] {
            assert_eq!(resolve(endpoint), Err(ConfigError::Endpoint(endpoint.into())));
        }
        assert_eq!(resolve(" "), Err(ConfigError::NoEndpoint));
        assert_eq!(resolve("http://me:secret@a:1"), Err(ConfigError::UserInEndpoint));
        let mixed = resolve("https://a:1,http://b:1");
        assert_eq!(mixed, Err(ConfigError::PlainEndpoint("http://b:1".into())));
        assert_eq!(EtcdConfig::new(["a:1"], "").resolve().err(), Some(ConfigError::ClusterName));

        let tls = Tls { ca: Some(b"text".to_vec()), ..Tls::default() };
        let config = EtcdConfig { tls, ..EtcdConfig::new(["a:1"], "c") };
        assert!(matches!(config.resolve(), Err(ConfigError::Tls(_))));
    }
}
