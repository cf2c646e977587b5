//! From an image's URL to its file, and from the file to its size and its pixels.
//!
//! Invariant: nothing here knows a model, and no file or server can take more memory or time than
//! the limits below allow.

mod decode;
mod fetch;
mod jpeg;
mod url;

pub use decode::{ImageError, Rgb, Size, decode, inspect};
pub use fetch::{Domain, FETCH_TIMEOUT, FetchError, Fetcher};
pub use url::{Source, UrlError, from_base64};

/// The file of one image.
pub const FILE_BYTES_MAX: usize = 20 << 20;
/// The pixels of one image. A phone's camera gives 50 million.
pub const PIXELS_MAX: u64 = 64_000_000;
