//! The hub's `resolve` route, which mirrors and caches serve even when they have no listing API.

use std::time::{Duration, SystemTime};

use reqwest::{
    Method, StatusCode, Url,
    blocking::{Client, RequestBuilder, Response},
    header,
    redirect::Policy,
};

use crate::{
    Hub,
    cache::{Commit, is_hex},
    error::FetchError,
    retry::{WAIT_DEFAULT, requested_wait},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, since a cached model waits this long for a hub that does not answer.
const REVISION_TIMEOUT: Duration = Duration::from_secs(20);
/// For each read. A mirror may fetch a whole file before it sends the first byte.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const REDIRECTS_MAX: usize = 10;
const ETAG_CHARS_MAX: usize = 128;

pub(crate) enum Entry {
    File(RemoteFile),
    /// The hub says that the commit has no such file, which will never change.
    Absent,
    /// A bare 404, which from a mirror may only mean not yet.
    NotServed,
}

pub(crate) struct RemoteFile {
    /// The blob's name: hexadecimal digits and dashes, so safe as a file name.
    pub etag: String,
    pub size: u64,
}

pub(crate) struct Remote<'a> {
    client: Client,
    endpoint: Url,
    name: &'a str,
    /// A file that the repository must have.
    config: &'a str,
    token: Option<&'a str>,
}

impl<'a> Remote<'a> {
    pub fn new(hub: &'a Hub, name: &'a str, config: &'a str) -> Result<Self, String> {
        let endpoint = Url::parse(&hub.endpoint).ok();
        let endpoint = endpoint
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or_else(|| format!("HF_ENDPOINT {:?} is not an http(s) URL", hub.endpoint))?;
        // An error only means that the process has a provider already.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .user_agent(concat!("baton/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(READ_TIMEOUT)
            .build()
            .map_err(|error| format!("cannot set up HTTPS ({error:?}); install CA certificates"))?;
        Ok(Self { client, endpoint, name, config, token: hub.token.as_deref() })
    }

    /// The commit that a branch or tag points at now.
    pub fn commit(&self, revision: &str) -> Result<Commit, FetchError> {
        if let Some(commit) = Commit::parse(revision) {
            return Ok(commit);
        }
        let url = self.url(revision, self.config);
        let response = self.send(Method::HEAD, url, |request| request.timeout(REVISION_TIMEOUT))?;
        self.check(&response)?;
        text(&response, "x-repo-commit").and_then(Commit::parse).ok_or_else(|| self.not_a_hub())
    }

    pub fn describe(&self, commit: &Commit, file: &str) -> Result<Entry, FetchError> {
        let response =
            self.send(Method::HEAD, self.url(commit.as_str(), file), |request| request)?;
        match (response.status(), text(&response, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => return Ok(Entry::Absent),
            (StatusCode::NOT_FOUND, None) => return Ok(Entry::NotServed),
            _ => {}
        }
        self.check(&response)?;
        // A large file is a redirect to storage, and these headers describe its target.
        let either = |linked, own| text(&response, linked).or_else(|| text(&response, own));
        let etag = either("x-linked-etag", "etag")
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|etag| {
                (1..=ETAG_CHARS_MAX).contains(&etag.len()) && etag.split('-').all(is_hex)
            });
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let (etag, size) = etag.zip(size).ok_or_else(|| self.not_a_hub())?;
        Ok(Entry::File(RemoteFile { etag, size }))
    }

    /// The file from byte `offset` on; a server that answers 200 and not 206 sends all of it.
    pub fn get(&self, commit: &Commit, file: &str, offset: u64) -> Result<Response, FetchError> {
        let response = self.send(Method::GET, self.url(commit.as_str(), file), |request| {
            if offset == 0 {
                request
            } else {
                request.header(header::RANGE, format!("bytes={offset}-"))
            }
        })?;
        self.check(&response)?;
        Ok(response)
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an http URL has a path")
            .pop_if_empty()
            .extend(self.name.split('/'))
            .extend(["resolve", revision])
            .extend(file.split('/'));
        url
    }

    /// Follows redirects, except that `HEAD` stops at one that describes a large file. The token
    /// goes to the hub alone, never to the storage that it redirects to.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        prepare: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, FetchError> {
        let mut commit = None;
        for _ in 0..=REDIRECTS_MAX {
            let mut request = self.client.request(method.clone(), url.clone());
            if let Some(token) = self.token.filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            let request = prepare(request.header(header::ACCEPT_ENCODING, "identity"));
            let mut response = request.send().map_err(|error| {
                let host = url.origin().ascii_serialization();
                FetchError::interrupted(&format!("cannot reach {host}"), &error)
            })?;
            commit = commit.or_else(|| response.headers().get("x-repo-commit").cloned());
            if let Some(commit) = &commit {
                response.headers_mut().insert("x-repo-commit", commit.clone());
            }
            let described = method == Method::HEAD && text(&response, "x-linked-size").is_some();
            if described || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = text(&response, "location").and_then(|location| url.join(location).ok());
            url = next.ok_or_else(|| self.not_a_hub())?;
        }
        Err(self.not_a_hub())
    }

    fn check(&self, response: &Response) -> Result<(), FetchError> {
        let status = response.status();
        match (status, requested_wait(response.headers(), SystemTime::now())) {
            (StatusCode::TOO_MANY_REQUESTS, wait)
            | (StatusCode::SERVICE_UNAVAILABLE, wait @ Some(_)) => {
                return Err(FetchError::Busy { status, wait: wait.unwrap_or(WAIT_DEFAULT) });
            }
            _ => {}
        }
        if status.is_server_error() {
            return Err(FetchError::Interrupted(format!("the hub answered {status}; try later")));
        }
        if !status.is_client_error() {
            return Ok(());
        }
        let credentials = match self.token {
            Some(_) => "check that HF_TOKEN is valid and has access",
            None => "set HF_TOKEN to a token that has access",
        };
        Err(FetchError::Refused(match text(response, "x-error-code") {
            Some("GatedRepo") => format!(
                "it is gated; accept its terms at {}/{} and {credentials}",
                self.endpoint.origin().ascii_serialization(),
                self.name
            ),
            Some("RevisionNotFound") => "it has no such revision; check --revision".into(),
            Some("EntryNotFound") => format!("its repository has no {}", self.config),
            _ => format!(
                "there is no such folder, and the hub answered {status}; check the name, and if \
                 the model is private or gated, {credentials}"
            ),
        }))
    }

    fn not_a_hub(&self) -> FetchError {
        let host = self.endpoint.origin().ascii_serialization();
        FetchError::Refused(format!("{host} does not answer like a model hub; check HF_ENDPOINT"))
    }
}

fn text<'r>(response: &'r Response, header: &str) -> Option<&'r str> {
    response.headers().get(header)?.to_str().ok()
}
