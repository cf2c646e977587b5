//! From PEM files to TLS settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::file::tidy_pem;
use crate::{FileError, Watched};

const HAS_DEFAULT_VERSIONS: &str = "ring has ciphers for TLS 1.2 and 1.3";

/// The files of a certificate chain and of its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// How a port answers handshakes.
#[derive(Clone)]
pub struct ServerTls {
    pub(crate) config: Watched<ServerConfig>,
    is_mutual: bool,
}

impl ServerTls {
    /// With `ca`, a client's certificate from any other authority fails the handshake. A client
    /// with none gets through, for the sake of probes, and its [`crate::Peer`] says so.
    pub fn watch(identity: Identity, ca: Option<PathBuf>) -> Result<Self, FileError> {
        let is_mutual = ca.is_some();
        let paths = [identity.cert.clone(), identity.key.clone()].into_iter().chain(ca.clone());
        let config = Watched::files("the TLS files for callers", paths.collect(), move |pem| {
            let verifier = match &ca {
                Some(ca) => {
                    let roots = Arc::new(roots(ca, &pem[2])?);
                    let builder = WebPkiClientVerifier::builder_with_provider(roots, provider());
                    let verifier = builder.allow_unauthenticated().build();
                    verifier.map_err(|error| FileError::new(ca, error))?
                }
                None => WebPkiClientVerifier::no_client_auth(),
            };
            Ok(ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .expect(HAS_DEFAULT_VERSIONS)
                .with_client_cert_verifier(verifier)
                .with_cert_resolver(identity.parse(pem)?))
        })?;
        Ok(Self { config, is_mutual })
    }

    pub fn is_mutual(&self) -> bool {
        self.is_mutual
    }
}

/// How a client starts handshakes.
#[derive(Clone)]
pub struct ClientTls {
    pub(crate) config: Watched<ClientConfig>,
    /// Looked for in a server's certificate, in place of the host that was dialled.
    pub(crate) server_name: Option<String>,
}

impl ClientTls {
    /// Without `ca`, the system's authorities are trusted.
    pub fn watch(
        identity: Option<Identity>,
        ca: Option<PathBuf>,
        server_name: Option<String>,
    ) -> Result<Self, FileError> {
        let own = identity.iter().flat_map(|it| [it.cert.clone(), it.key.clone()]);
        let paths = own.chain(ca.clone()).collect();
        let config = Watched::files("the TLS files for dialling", paths, move |pem| {
            let roots = match ca.as_ref().zip(pem.last()) {
                Some((ca, pem)) => roots(ca, pem)?,
                None => system_roots(),
            };
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .expect(HAS_DEFAULT_VERSIONS)
                .with_root_certificates(roots);
            Ok(match &identity {
                Some(identity) => builder.with_client_cert_resolver(identity.parse(pem)?),
                None => builder.with_no_client_auth(),
            })
        })?;
        Ok(Self { config, server_name })
    }
}

impl Identity {
    /// `pem` starts with the contents of the two files.
    fn parse(&self, pem: &[String]) -> Result<Arc<SingleCertAndKey>, FileError> {
        let chain = certificates(&self.cert, &pem[0])?;
        let key = PrivateKeyDer::from_pem_slice(&tidy_pem(&pem[1]))
            .map_err(|_| FileError::new(&self.key, "it holds no unencrypted PEM private key"))?;
        let certified = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| {
            FileError::new(&self.key, format!("it does not go with {:?} ({error})", self.cert))
        })?;
        Ok(Arc::new(certified.into()))
    }
}

/// The parser's own errors quote lines.
fn certificates(path: &Path, pem: &str) -> Result<Vec<CertificateDer<'static>>, FileError> {
    let all = CertificateDer::pem_slice_iter(&tidy_pem(pem)).collect::<Result<Vec<_>, _>>();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| FileError::new(path, "it holds no PEM certificate, or a damaged one"))
}

fn roots(path: &Path, pem: &str) -> Result<RootCertStore, FileError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path, pem)? {
        roots.add(certificate).map_err(|error| FileError::new(path, error))?;
    }
    Ok(roots)
}

fn system_roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
}

/// The other provider would need more than a C compiler to build.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
