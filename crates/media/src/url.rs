//! The URLs by which requests give images.

use std::sync::Arc;

use data_url::{DataUrl, DataUrlError, forgiving_base64};

/// A URL that is to be fetched. Signed URLs of object stores have up to 2 KiB.
const URL_BYTES_MAX: usize = 8 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The contents of a `data:` URL.
    File(Arc<[u8]>),
    /// A URL for a [`Fetcher`](crate::Fetcher).
    Remote(String),
}

/// Each message follows the name of the field that has the URL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UrlError {
    #[error(
        "is not a data:, http: or https: URL; send a file as data:image/png;base64,... with its \
         own type"
    )]
    Scheme,
    #[error("is a data: URL with no comma before its data")]
    NoComma,
    #[error("is not valid base64")]
    Base64,
    #[error("is longer than {URL_BYTES_MAX} bytes; only a data: URL may be")]
    TooLong,
}

impl Source {
    /// The media type of a `data:` URL is ignored, since clients often give the wrong one.
    pub fn parse(url: &str) -> Result<Self, UrlError> {
        match DataUrl::process(url) {
            Ok(data) => Ok(Self::File(data.decode_to_vec().or(Err(UrlError::Base64))?.0.into())),
            Err(DataUrlError::NoComma) => Err(UrlError::NoComma),
            Err(DataUrlError::NotADataUrl) => {
                let scheme = url.split_once(':').map_or("", |(scheme, _)| scheme.trim_start());
                if !["http", "https"].iter().any(|it| it.eq_ignore_ascii_case(scheme)) {
                    return Err(UrlError::Scheme);
                }
                let fits = url.len() <= URL_BYTES_MAX;
                fits.then(|| Self::Remote(url.to_owned())).ok_or(UrlError::TooLong)
            }
        }
    }
}

/// The text may have line breaks, and may lack its padding.
pub fn from_base64(text: &str) -> Result<Arc<[u8]>, UrlError> {
    forgiving_base64::decode_to_vec(text.as_bytes()).map(Arc::from).or(Err(UrlError::Base64))
}
