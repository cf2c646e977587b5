//! Keys, tenants, the cluster token and TLS.

mod admins;
mod connections;
mod fairness;
mod headers;
mod ports;
mod settings;
mod tenants;

use std::fs;
use std::net::SocketAddr;

use baton_net::{Channel, ClientTls, Dialer, Identity};
use baton_proto::v1::inference_client::InferenceClient;
use baton_proto::v1::{GenerateRequest, GenerateResponse};
use baton_tests::grpc::whole;
use baton_tests::models::tiny;
use baton_tests::{PATIENCE, Process, Server, eventually};
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Status;

/// Every key and token of these tests has it, so that one search of a log finds any of them.
const SECRET: &str = "s3cret";

/// A process, at which each caller needs a client of its own.
struct Node {
    process: Process,
    http: SocketAddr,
    grpc: SocketAddr,
}

impl Node {
    async fn listening(mut process: Process) -> Self {
        let (http, grpc) = Server::addresses(&mut process).await;
        Self { process, http, grpc }
    }

    /// A ready `baton serve`.
    async fn serve(flags: &str, probe: &Dialer) -> Self {
        let flags = format!("--port 0 --grpc-port 0 {flags}");
        let mut node = Self::listening(Server::spawn(tiny(), &flags)).await;
        node.wait_until_ready(probe).await;
        node
    }

    async fn wait_until_ready(&mut self, probe: &Dialer) {
        eventually("the server is ready", async || {
            assert_eq!(self.process.status(), None, "the server has exited");
            (self.status(probe, Method::GET, "/ready").await == Some(200)).then_some(())
        })
        .await;
    }

    fn request(&self, caller: &Dialer, method: Method, path: &str) -> RequestBuilder {
        baton_tests::http::install_crypto();
        let client = Client::builder().no_proxy().timeout(PATIENCE);
        let (client, scheme) = match caller.tls_config() {
            Some(tls) => (client.tls_backend_preconfigured(tls), "https"),
            None => (client.tls_certs_only([]), "http"),
        };
        let url = format!("{scheme}://{}{path}", self.http);
        client.build().unwrap().request(method, url).headers(caller.headers().clone())
    }

    /// `None` if there is no HTTP answer.
    async fn status(&self, caller: &Dialer, method: Method, path: &str) -> Option<u16> {
        Some(self.request(caller, method, path).send().await.ok()?.status().as_u16())
    }

    fn channel(&self, caller: &Dialer) -> Channel {
        caller.connect_lazy(&self.grpc.to_string()).unwrap()
    }

    async fn generate(
        &self,
        caller: &Dialer,
        request: GenerateRequest,
    ) -> Result<GenerateResponse, Status> {
        whole(InferenceClient::new(self.channel(caller)).generate(request)).await
    }

    #[track_caller]
    fn assert_no_secret_is_logged(&self) {
        assert!(!self.process.log().contains(SECRET));
    }
}

fn secret(name: &str) -> String {
    format!("{SECRET}-{name}")
}

/// `caller` with the key or token of that name.
fn showing(caller: &Dialer, name: &str) -> Dialer {
    caller.clone().with_secret(&secret(name).into()).unwrap()
}

/// Trusts the authority `ca`, and shows the certificate of the authority `certificate`.
fn over_tls(ca: &str, certificate: Option<&str>) -> Dialer {
    let identity = certificate.map(|stem| Identity {
        cert: format!("{stem}.crt").into(),
        key: format!("{stem}.key").into(),
    });
    let tls = ClientTls::watch(identity, Some(format!("{ca}.pem").into()), None);
    Dialer::default().with_tls(tls.unwrap())
}

fn tls_flags(ca: &str, certificate: &str) -> String {
    format!("--tls-ca {ca}.pem --tls-cert {certificate}.crt --tls-key {certificate}.key")
}

/// Replaces the keys file, giving each entry that has no key the one of its name. Returns the flag.
fn write_keys(folder: &TempDir, mut entries: Value) -> String {
    for entry in entries.as_array_mut().unwrap().iter_mut().filter(|it| it["key"].is_null()) {
        entry["key"] = secret(entry["name"].as_str().unwrap()).into();
    }
    let [draft, path] = ["draft", "keys.json"].map(|name| folder.path().join(name));
    fs::write(&draft, json!({"keys": entries}).to_string()).unwrap();
    fs::rename(draft, &path).unwrap();
    format!("--api-keys-file {}", path.display())
}
