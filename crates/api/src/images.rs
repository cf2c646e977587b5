//! The images of requests, as every front reads them.

use baton_media::{Source, UrlError};
use baton_text::Image;

/// At the start of its message. The gateway fetches it, unless `url` holds the file.
pub fn from_url(url: &str) -> Result<Image, UrlError> {
    Ok(match Source::parse(url)? {
        Source::File(file) => Image { file: Some(file), ..Image::default() },
        Source::Remote(url) => Image { url: Some(url), ..Image::default() },
    })
}
