//! Keys, tokens and passwords.

use std::fmt;

use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderMap, HeaderValue};

use crate::file::BYTE_ORDER_MARK;

/// Text that `Debug` does not show.
#[derive(Clone)]
pub struct Secret(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it must be ASCII letters, digits and punctuation, with no space, and not be empty")]
pub struct Unsendable;

impl Secret {
    /// Without the byte order mark and the line end that come along from a file. Spaces stay, since
    /// a password may have them anywhere.
    pub fn reveal(&self) -> &str {
        self.0.trim_start_matches(BYTE_ORDER_MARK).trim_end_matches(['\r', '\n'])
    }

    /// What a server keeps of it.
    pub fn digest(&self) -> Result<Digest, Unsendable> {
        self.token().map(Digest::of)
    }

    /// As the value of an `authorization` header.
    pub(crate) fn bearer(&self) -> Result<HeaderValue, Unsendable> {
        let value = HeaderValue::try_from(format!("Bearer {}", self.token()?));
        let mut value = value.map_err(|_| Unsendable)?;
        value.set_sensitive(true);
        Ok(value)
    }

    fn token(&self) -> Result<&str, Unsendable> {
        let token = self.reveal().trim();
        let fits = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        fits.then_some(token).ok_or(Unsendable)
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// A secret's hash. Digests compare in constant time, and the time that a look-up by digest takes
/// says nothing about how near a guess was.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest(blake3::Hash);

impl Digest {
    /// Of the token in `authorization: Bearer TOKEN`.
    pub fn of_bearer(headers: &HeaderMap) -> Option<Self> {
        let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| Self::of(token))
    }

    /// Of the key in `x-api-key: KEY`.
    pub fn of_api_key(headers: &HeaderMap) -> Option<Self> {
        headers.get("x-api-key")?.to_str().ok().map(Self::of)
    }

    fn of(token: &str) -> Self {
        Self(blake3::hash(token.trim_ascii().as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_secret_as_a_bearer_token_matches() {
        let secret = Secret::from("\u{feff}s3cret \r\n".to_owned());
        let matches = |value: HeaderValue| {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, value)]);
            Digest::of_bearer(&headers) == Some(secret.digest().unwrap())
        };
        assert!(matches(secret.bearer().unwrap()));
        assert!(matches(HeaderValue::from_static("bearer  s3cret")));
        for wrong in ["", "Bearer ", "s3cret", "Basic s3cret", "Bearer s3cre", "Bearer s3crets"] {
            assert!(!matches(HeaderValue::from_static(wrong)), "{wrong}");
        }
        assert!(!format!("{secret:?} {:?}", secret.bearer()).contains("s3cret"));
    }

    #[test]
    fn a_password_loses_only_what_its_file_added() {
        assert_eq!(Secret::from("\u{feff} pass wörd \r\n".to_owned()).reveal(), " pass wörd ");
    }

    #[test]
    fn a_secret_has_to_fit_in_a_header() {
        for text in ["", " \n", "a b", "a\nb", "é"] {
            assert_eq!(Secret::from(text.to_owned()).digest().err(), Some(Unsendable));
        }
    }
}
