//! A chat's images, from their URLs to their placeholders. Only headers are read here: the worker
//! decodes the files.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use baton_core::Image;
use baton_media::{Fetcher, PIXELS_MAX};
use baton_proto::v1;
use baton_router::ImageProfile;
use baton_text::Placeholders;
use baton_vision::ImageProcessor;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use crate::dispatcher::within;
use crate::{Error, Gateway, GenerateRequest, Prompt};

/// No `--limit-mm-per-prompt` allows more.
pub const REQUEST_IMAGES_MAX: u32 = 999;
/// The files of one request's images, and their pixels.
const REQUEST_BYTES_MAX: usize = 64 << 20;
const REQUEST_PIXELS_MAX: u64 = 16 * PIXELS_MAX;
/// For the URLs of one request.
const FETCHES_AT_ONCE: usize = 4;
const FETCHES_TIMEOUT: Duration = Duration::from_secs(30);
const VERSION_DIGITS: usize = 16;

/// How a model's workers take images.
pub struct Vision {
    pub processor: ImageProcessor,
    pub profile: ImageProfile,
    /// A hash of the processor's settings, which name the tower's weights.
    pub version: String,
}

impl Vision {
    /// `None` for a processor that only a newer release knows.
    pub fn new(wire: v1::LinkImages) -> Option<Self> {
        let processor = ImageProcessor::from_json(&wire.processor)
            .inspect_err(|error| tracing::warn!(%error, "cannot use a worker's image processor"))
            .ok()?;
        let max_images = wire.max_images as usize;
        let version = blake3::hash(wire.processor.as_bytes()).to_hex()[..VERSION_DIGITS].to_owned();
        let profile = ImageProfile { processor: wire.processor, max_images };
        Some(Self { processor, profile, version })
    }

    /// The images of `files`, without their places. They may take `tokens_max` tokens together;
    /// beyond that, `too_long` makes the error from their count so far.
    pub fn read(
        &self,
        files: Vec<Arc<[u8]>>,
        tokens_max: u32,
        too_long: impl Fn(u64) -> Error,
    ) -> Result<(Vec<Image>, Placeholders), Error> {
        let (mut images, mut expansions) = (Vec::new(), Vec::new());
        let (mut pixels, mut tokens) = (0, 0);
        for (index, file) in files.into_iter().enumerate() {
            let size = baton_media::inspect(&file).map_err(|error| refusal(index, error))?;
            let (width, height) = (size.width, size.height);
            let unfit = |invalid: baton_core::InvalidRequest| refusal(index, invalid.problem);
            pixels += size.pixels();
            tokens += u64::from(self.processor.num_tokens(width, height).map_err(unfit)?);
            if pixels > REQUEST_PIXELS_MAX {
                return Err(too_many(format_args!("{REQUEST_PIXELS_MAX} pixels")));
            }
            if tokens > tokens_max.into() {
                return Err(too_long(tokens));
            }
            expansions.push(self.processor.expand(width, height).map_err(unfit)?);
            images.push(self.processor.image(file, width, height));
        }
        Ok((images, Placeholders { marker: self.processor.marker().to_owned(), expansions }))
    }
}

impl Prompt {
    pub(crate) fn images(&self) -> impl Iterator<Item = &baton_text::Image> {
        let chat = if let Self::Chat(chat) = self { Some(chat) } else { None };
        chat.into_iter().flat_map(|chat| chat.images())
    }

    /// Of the files that it has so far.
    pub(crate) fn image_bytes(&self) -> usize {
        self.images().filter_map(|image| Some(image.file.as_ref()?.len())).sum()
    }
}

impl Gateway {
    /// Lets requests give images by the URLs that `fetcher` allows. Only the first call counts.
    pub fn fetch_images_with(&self, fetcher: Fetcher) {
        self.fetcher.get_or_init(|| fetcher);
    }

    /// For a request that is to be copied or stored, so that each URL is read once.
    pub(crate) async fn fetch_early(&self, request: &mut GenerateRequest) -> Result<(), Error> {
        let fetched = within(request.deadline, self.fetch_images(&mut request.prompt)).await;
        fetched.inspect_err(|error| self.observe(Arc::default(), request).refused(error))
    }

    /// Gives every image of `prompt` its file, and checks their number and their bytes.
    pub(crate) async fn fetch_images(&self, prompt: &mut Prompt) -> Result<(), Error> {
        if prompt.images().count() > REQUEST_IMAGES_MAX as usize {
            return Err(too_many(format_args!("{REQUEST_IMAGES_MAX} files")));
        }
        let mut bytes = prompt.image_bytes();
        check_bytes(bytes)?;
        let unfetched = prompt.images().enumerate().filter(|(_, image)| image.file.is_none());
        let urls: Vec<_> = unfetched.map(|(index, image)| (index, image.url.clone())).collect();
        let (Prompt::Chat(chat), false) = (prompt, urls.is_empty()) else { return Ok(()) };

        let _permit = self.limits.acquire(&self.tenant)?;
        let fetcher = self.fetcher.get_or_init(Fetcher::default);
        let fetch = |(index, url): (usize, Option<String>)| async move {
            fetcher.fetch(&url.unwrap_or_default()).await.map_err(|error| refusal(index, error))
        };
        let files = stream::iter(urls).map(fetch).buffered(FETCHES_AT_ONCE).map(|file| {
            let file = file?;
            bytes += file.len();
            check_bytes(bytes).map(|()| file)
        });
        let files: Vec<_> = timeout(FETCHES_TIMEOUT, files.try_collect()).await.map_err(|_| {
            let message = format!(
                "the images were not all fetched within {FETCHES_TIMEOUT:?}; send them as data: URLs"
            );
            Error::invalid("messages", message)
        })??;
        let images = chat.messages.iter_mut().flat_map(|message| &mut message.images);
        for (image, file) in images.filter(|image| image.file.is_none()).zip(files) {
            image.file = Some(file);
        }
        Ok(())
    }
}

fn check_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > REQUEST_BYTES_MAX {
        return Err(too_many(format_args!("{} MiB", REQUEST_BYTES_MAX >> 20)));
    }
    Ok(())
}

fn too_many(limit: impl Display) -> Error {
    let message = format!(
        "the conversation's images exceed the limit of {limit}; send fewer or smaller ones"
    );
    Error::invalid("messages", message)
}

fn refusal(index: usize, problem: impl Display) -> Error {
    Error::invalid("messages", format!("image {} of the conversation {problem}", index + 1))
}
