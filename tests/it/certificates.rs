//! Authorities and certificates, made afresh for each test.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// A name that the certificates have beside 127.0.0.1.
pub const SERVER_NAME: &str = "workers.test";

/// Writes `NAME.pem`, and a certificate for loopback that it has signed, as `NAME.crt` and `NAME.key`.
pub fn make_authority(folder: &TempDir, name: &str) -> String {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let names = ["127.0.0.1".into(), SERVER_NAME.into()];
    let leaf = CertificateParams::new(names).unwrap().signed_by(&key, &authority);

    let stem = folder.path().join(name).display().to_string();
    let files =
        [("pem", authority.pem()), ("crt", leaf.unwrap().pem()), ("key", key.serialize_pem())];
    for (extension, text) in files {
        fs::write(format!("{stem}.{extension}"), text).unwrap();
    }
    stem
}
