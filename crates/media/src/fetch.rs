//! Downloads images, from the hosts that the operator allows and from no others.

use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, StatusCode, Url};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::FILE_BYTES_MAX;

/// For one image, with its redirects.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
const REDIRECTS_MAX: usize = 5;
/// Downloads that run at once. Others wait for their turn.
const DOWNLOADS_MAX: usize = 32;

/// A host's name or address, and its port if only that one is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    host: String,
    port: Option<u16>,
}

impl FromStr for Domain {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Read as a URL's host is, so that both have one spelling. Each scheme hides its own port.
        let urls = ["http", "https"].map(|scheme| Url::parse(&format!("{scheme}://{text}")));
        match urls {
            [Ok(http), Ok(https)] if !text.contains(['/', '\\', '@', '?', '#', '*']) => Ok(Self {
                host: http.host_str().unwrap_or_default().to_owned(),
                port: http.port().or(https.port()),
            }),
            _ => Err("expected a whole host name such as images.example.com, or HOST:PORT"),
        }
    }
}

impl Domain {
    fn has(&self, url: &Url) -> bool {
        url.host_str() == Some(&self.host)
            && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

/// Each message follows the words that say which image it is. None repeats the URL, whose path or
/// query may be a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FetchError {
    #[error("has a URL that is not valid: {0}")]
    Invalid(String),
    #[error(
        "is on {0:?}, which is not among the server's --allowed-media-domains; send it as a data: \
         URL"
    )]
    NotAllowed(String),
    #[error(
        "is redirected to a host that is not among the server's --allowed-media-domains; send it \
         as a data: URL"
    )]
    RedirectNotAllowed,
    #[error("is redirected more than {REDIRECTS_MAX} times")]
    TooManyRedirects,
    #[error("cannot be fetched: its server answered {0}")]
    Status(StatusCode),
    #[error("has more than the limit of {FILE_BYTES_MAX} bytes; compress it or scale it down")]
    TooLarge,
    #[error("was not fetched within {0:?}; send it as a data: URL")]
    TooSlow(Duration),
    #[error("cannot be fetched: {0}")]
    Failed(String),
}

impl From<reqwest::Error> for FetchError {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn Error), |&it| it.source());
        Self::Failed(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

pub struct Fetcher {
    domains: Vec<Domain>,
    /// Absent if no host is allowed.
    client: Option<Client>,
    timeout: Duration,
    downloads: Semaphore,
}

/// Allows no host.
impl Default for Fetcher {
    fn default() -> Self {
        let downloads = Semaphore::new(DOWNLOADS_MAX);
        Self { domains: Vec::new(), client: None, timeout: FETCH_TIMEOUT, downloads }
    }
}

impl Fetcher {
    /// It fails on a host that has no CA certificates, unless `domains` is empty.
    pub fn new(domains: Vec<Domain>, timeout: Duration) -> Result<Self, reqwest::Error> {
        let client = || {
            // An error only means that the process has a provider already.
            #[allow(deprecated)]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let agent = concat!("baton/", env!("CARGO_PKG_VERSION"));
            Client::builder().user_agent(agent).redirect(Policy::none()).build()
        };
        let client = (!domains.is_empty()).then(client).transpose()?;
        Ok(Self { domains, client, timeout, ..Self::default() })
    }

    pub async fn fetch(&self, url: &str) -> Result<Arc<[u8]>, FetchError> {
        let url = Url::parse(url).map_err(|error| FetchError::Invalid(error.to_string()))?;
        let Some(client) = self.client.as_ref().filter(|_| self.allows(&url)) else {
            return Err(FetchError::NotAllowed(url.host_str().unwrap_or_default().to_owned()));
        };
        let download = async {
            let _turn = self.downloads.acquire().await.expect("never closed");
            read(self.follow(client, url).await?).await
        };
        timeout(self.timeout, download).await.unwrap_or(Err(FetchError::TooSlow(self.timeout)))
    }

    fn allows(&self, url: &Url) -> bool {
        ["http", "https"].contains(&url.scheme()) && self.domains.iter().any(|it| it.has(url))
    }

    /// The first response that is no redirect.
    async fn follow(&self, client: &Client, mut url: Url) -> Result<Response, FetchError> {
        for _ in 0..=REDIRECTS_MAX {
            let response = client.get(url.clone()).send().await?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
            let next = location.and_then(|it| url.join(it.to_str().ok()?).ok());
            url = next.ok_or(FetchError::Status(status))?;
            if !self.allows(&url) {
                return Err(FetchError::RedirectNotAllowed);
            }
        }
        Err(FetchError::TooManyRedirects)
    }
}

async fn read(mut response: Response) -> Result<Arc<[u8]>, FetchError> {
    if response.content_length().is_some_and(|bytes| bytes > FILE_BYTES_MAX as u64) {
        return Err(FetchError::TooLarge);
    }
    let mut file = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if file.len() + chunk.len() > FILE_BYTES_MAX {
            return Err(FetchError::TooLarge);
        }
        file.extend_from_slice(&chunk);
    }
    Ok(file.into())
}
