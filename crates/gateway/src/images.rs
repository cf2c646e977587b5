//! Gets the files of a chat's images, within the limits on their number and their bytes.

use std::sync::Arc;
use std::time::Duration;

use baton_media::Fetcher;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::timeout;

use crate::dispatcher::within;
use crate::vision::{refusal, too_many};
use crate::{Error, Gateway, GenerateRequest, Prompt};

/// No `--limit-mm-per-prompt` allows more.
pub const REQUEST_IMAGES_MAX: u32 = 999;
/// The files of one request's images.
const REQUEST_BYTES_MAX: usize = 64 << 20;
/// For the URLs of one request.
const FETCHES_AT_ONCE: usize = 4;
const FETCHES_TIMEOUT: Duration = Duration::from_secs(30);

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
