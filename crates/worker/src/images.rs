//! Decodes and resizes the images of requests, away from the links and the step loop.

use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::thread::available_parallelism;

use baton_core::{CacheKey, Image, ImageDigest, InvalidRequest, Request};
use baton_proto::v1;
use baton_vision::ImageProcessor;
use bytes::Bytes;
use lru::LruCache;
use tokio::sync::Semaphore;
use tonic::Status;

/// One decoder may hold several hundred megabytes.
const THREADS_MAX: usize = 4;
/// The files that wait to be decoded.
const WAITING_BYTES_MAX: usize = 512 << 20;
/// The files and tiles that unfinished requests hold. An image that they share counts once.
const HELD_BYTES_MAX: usize = 2 << 30;
/// Those that are kept beyond that, since a conversation sends its images again with each turn.
const IDLE_BYTES_MAX: usize = 256 << 20;

/// How a worker takes images.
#[derive(Clone, Debug)]
pub struct ImageSettings {
    pub processor: ImageProcessor,
    /// In one request.
    pub max_images: u32,
}

/// Keeps a request's images counted against [`HELD_BYTES_MAX`].
pub(crate) type Held = Vec<Arc<Image>>;

pub(crate) struct Images {
    settings: ImageSettings,
    threads: Arc<Semaphore>,
    waiting_bytes: Semaphore,
    cache: Mutex<Cache>,
}

impl Images {
    pub fn new(settings: ImageSettings) -> Self {
        let threads = available_parallelism().map_or(1, NonZero::get).min(THREADS_MAX);
        Self {
            settings,
            threads: Arc::new(Semaphore::new(threads)),
            waiting_bytes: Semaphore::new(WAITING_BYTES_MAX),
            cache: Mutex::new(Cache::new(HELD_BYTES_MAX, IDLE_BYTES_MAX)),
        }
    }

    pub fn to_wire(&self) -> v1::LinkImages {
        let ImageSettings { processor, max_images } = &self.settings;
        v1::LinkImages { processor: processor.to_json(), max_images: *max_images }
    }

    /// Gives `request` the images of `files`, with their tiles and their places.
    pub async fn add(
        self: &Arc<Self>,
        request: &mut Request,
        files: &[Bytes],
    ) -> Result<Held, Status> {
        let limit = self.settings.max_images;
        if files.len() > limit as usize {
            let message =
                format!("the request has {} images, but the limit is {limit}", files.len());
            return Err(Status::invalid_argument(message));
        }
        let bytes = files.iter().map(Bytes::len).sum::<usize>().min(WAITING_BYTES_MAX);
        let _waiting = (self.waiting_bytes.try_acquire_many(bytes as u32))
            .map_err(|_| full("wait to be decoded", WAITING_BYTES_MAX))?;
        let mut held = Held::new();
        for (index, file) in files.iter().enumerate() {
            // The permit goes with the job, which runs on if its request is cancelled.
            let thread = self.threads.clone().acquire_owned().await.expect("never closed");
            let (images, file, key) = (self.clone(), file.clone(), request.cache_key);
            let job = move || (images.prepare(&file, key), thread).0;
            let prepared = tokio::task::spawn_blocking(job).await;
            let prepared = prepared.map_err(|error| Status::internal(error.to_string()))?;
            held.push(prepared.map_err(|refusal| refusal.into_status(index))?);
            // Waiting would not help a request that exceeds the limit by itself.
            if held.iter().map(|image| size(image)).sum::<usize>() > HELD_BYTES_MAX / 2 {
                return Err(Status::invalid_argument(format!(
                    "the request's images take over {} MiB once they are resized; send fewer",
                    HELD_BYTES_MAX >> 21
                )));
            }
        }
        request.images = held.iter().map(|image| Image::clone(image)).collect();
        let prompt = request.tokens.get(..request.prompt_len as usize).unwrap_or_default();
        let placed = self.settings.processor.place(prompt, &mut request.images);
        placed.map(|()| held).map_err(|invalid| Status::invalid_argument(invalid.to_string()))
    }

    /// Only requests with the same `key` share an image, so that its speed tells others nothing.
    fn prepare(&self, file: &[u8], key: CacheKey) -> Result<Arc<Image>, Refusal> {
        let (processor, size) = (&self.settings.processor, baton_media::inspect(file)?);
        let mut image = processor.image(file.into(), size.width, size.height);
        let cache = || self.cache.lock().expect("not poisoned");
        if let Some(known) = cache().get(key, image.digest) {
            return Ok(known);
        }
        let rgb = baton_media::decode(file)?;
        image.tiles = Some(processor.tiles(size.width, size.height, &rgb.bytes)?);
        cache().insert(key, image).ok_or(Refusal::NoRoom)
    }
}

enum Refusal {
    /// What follows the words that say which image it is.
    Invalid(String),
    NoRoom,
}

impl From<baton_media::ImageError> for Refusal {
    fn from(error: baton_media::ImageError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<InvalidRequest> for Refusal {
    fn from(invalid: InvalidRequest) -> Self {
        Self::Invalid(invalid.problem)
    }
}

impl Refusal {
    fn into_status(self, index: usize) -> Status {
        match self {
            Self::Invalid(problem) => Status::invalid_argument(format!(
                "image {} of the conversation {problem}",
                index + 1
            )),
            Self::NoRoom => full("its requests hold", HELD_BYTES_MAX),
        }
    }
}

fn full(which: &str, bytes: usize) -> Status {
    Status::resource_exhausted(format!(
        "the worker's images that {which} are at their limit of {} MiB; try again shortly",
        bytes >> 20
    ))
}

/// With what an entry of the cache takes, so that tiny images do not pile up.
fn size(image: &Image) -> usize {
    const ENTRY_BYTES: usize = 64 << 10;
    let tiles = image.tiles.iter().flat_map(|tiles| tiles.iter());
    ENTRY_BYTES + image.file.len() + tiles.map(|tile| tile.rgb.len()).sum::<usize>()
}

/// Every prepared image. One that a request holds has a second reference, and is never evicted.
struct Cache {
    entries: LruCache<([u8; 32], ImageDigest), Arc<Image>>,
    held_bytes_max: usize,
    idle_bytes_max: usize,
}

impl Cache {
    fn new(held_bytes_max: usize, idle_bytes_max: usize) -> Self {
        Self { entries: LruCache::unbounded(), held_bytes_max, idle_bytes_max }
    }

    fn get(&mut self, key: CacheKey, digest: ImageDigest) -> Option<Arc<Image>> {
        self.entries.get(&(key.0, digest)).cloned()
    }

    /// `None` if requests hold too much already.
    fn insert(&mut self, key: CacheKey, image: Image) -> Option<Arc<Image>> {
        let (mut held_bytes, mut idle_bytes, mut evicted) = (size(&image), 0, Vec::new());
        // The most recently used come first.
        for (name, entry) in &self.entries {
            if Arc::strong_count(entry) > 1 {
                held_bytes += size(entry);
            } else {
                idle_bytes += size(entry);
                evicted.extend((idle_bytes > self.idle_bytes_max).then_some(*name));
            }
        }
        evicted.iter().for_each(|name| drop(self.entries.pop(name)));
        let name = (key.0, image.digest);
        (held_bytes <= self.held_bytes_max)
            .then(|| self.entries.get_or_insert(name, || Arc::new(image)).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_images_are_limited_and_only_idle_ones_are_evicted() {
        let image = |n| {
            let (digest, file) = (ImageDigest([n; 32]), Arc::default());
            Image { digest, file, width: 1, height: 1, span: 0..0, tiles: None }
        };
        let (key, one) = (CacheKey::default(), size(&image(0)));
        let mut cache = Cache::new(3 * one, one);
        let [first, second, third] = [1, 2, 3].map(|n| cache.insert(key, image(n)).unwrap());
        assert_eq!(cache.insert(key, image(4)), None);

        drop((second, third));
        cache.insert(key, image(4)).unwrap();
        let known = [1, 2, 3, 4].map(|n| cache.get(key, image(n).digest).is_some());
        assert_eq!(known, [true, false, true, true]);
        assert_eq!(cache.get(CacheKey::new("other", ""), first.digest), None);
    }
}
