//! Encodes the images that sequences wait for, one at a time and beside the steps, and keeps the
//! latest features.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use baton_core::{CacheKey, DecodeFirstScheduler, ImageDigest, ImageFeatures, ImageSupport, Tile};
use lru::LruCache;

use crate::DeviceError;

/// About 16,000 tokens in float32 of a model whose hidden size is 4,096.
const CACHED_BYTES_MAX: usize = 256 << 20;

/// A model's vision tower. It runs on a thread of its own while the executor steps.
pub trait ImageEncoder: Send + Sync {
    fn support(&self) -> ImageSupport;

    /// The features' bits depend on `tiles` alone. It may give up, with `None`, once it is cancelled.
    fn encode(
        &self,
        tiles: &[Tile],
        signals: &EncodingSignals,
    ) -> Result<Option<ImageFeatures>, DeviceError>;
}

/// What the engine tells an encoding that is under way.
#[derive(Default)]
pub struct EncodingSignals {
    is_cancelled: AtomicBool,
    steps_are_running: AtomicBool,
}

impl EncodingSignals {
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// While they are, a tower that holds up their device must leave them time on it.
    pub fn steps_are_running(&self) -> bool {
        self.steps_are_running.load(Ordering::Relaxed)
    }
}

/// Like pages, features are shared only under one cache key, so their timing tells others nothing.
type Key = (CacheKey, ImageDigest);

struct Job {
    key: Key,
    signals: Arc<EncodingSignals>,
    result: Receiver<Result<Option<ImageFeatures>, DeviceError>>,
}

pub(crate) struct Encodings {
    encoder: Arc<dyn ImageEncoder>,
    job: Option<Job>,
    cache: FeatureCache,
}

impl Encodings {
    pub fn new(encoder: Arc<dyn ImageEncoder>) -> Self {
        Self { encoder, job: None, cache: FeatureCache::new(CACHED_BYTES_MAX) }
    }

    /// Gives the scheduler the features that are ready, and starts on the next image. If one is
    /// awaited, this waits up to `patience` for it.
    pub fn serve(
        &mut self,
        scheduler: &mut DecodeFirstScheduler,
        patience: Duration,
    ) -> Result<(), DeviceError> {
        self.supply(scheduler, None);
        let is_awaited = scheduler.awaited_images().next().is_some();
        if let Some(job) = &self.job {
            job.signals.steps_are_running.store(scheduler.steps_in_flight() > 0, Ordering::Relaxed);
            match job.result.recv_timeout(if is_awaited { patience } else { Duration::ZERO }) {
                Ok(features) => {
                    let fresh = features?.map(|features| (job.key, features));
                    self.job = None;
                    self.supply(scheduler, fresh.as_ref());
                    fresh.into_iter().for_each(|(key, features)| self.cache.insert(key, features));
                }
                Err(RecvTimeoutError::Timeout) => {
                    let is_wanted =
                        scheduler.awaited_images().any(|(key, x)| (key, x.digest) == job.key);
                    job.signals.is_cancelled.store(!is_wanted, Ordering::Relaxed);
                    return Ok(());
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(DeviceError("the image encoder panicked".into()));
                }
            }
        }
        if let Some((key, image)) = scheduler.awaited_images().next() {
            let tiles = image.tiles.clone().expect("a valid request's images have tiles");
            self.job = Some(self.start((key, image.digest), tiles)?);
        }
        Ok(())
    }

    /// Calls off the image that is being encoded, and waits for its thread.
    pub fn end(self) {
        if let Some(job) = &self.job {
            job.signals.is_cancelled.store(true, Ordering::Relaxed);
            job.result.recv().ok();
        }
    }

    fn supply(
        &mut self,
        scheduler: &mut DecodeFirstScheduler,
        fresh: Option<&(Key, ImageFeatures)>,
    ) {
        scheduler.supply_images(|key, image| match fresh {
            Some((done, features)) if *done == (key, image.digest) => Some(features.clone()),
            _ => self.cache.entries.get(&(key, image.digest)).cloned(),
        });
    }

    fn start(&self, key: Key, tiles: Arc<[Tile]>) -> Result<Job, DeviceError> {
        let (reply, result) = mpsc::sync_channel(1);
        let job = Job { key, signals: Arc::default(), result };
        let (encoder, signals) = (self.encoder.clone(), job.signals.clone());
        thread::Builder::new()
            .name("baton-images".into())
            .spawn(move || reply.send(encoder.encode(&tiles, &signals)))
            .map_err(|error| DeviceError(format!("cannot start a thread for an image: {error}")))?;
        Ok(job)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.signals.is_cancelled.store(true, Ordering::Relaxed);
    }
}

struct FeatureCache {
    entries: LruCache<Key, ImageFeatures>,
    bytes: usize,
    bytes_max: usize,
}

impl FeatureCache {
    fn new(bytes_max: usize) -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0, bytes_max }
    }

    /// `key` must be new.
    fn insert(&mut self, key: Key, features: ImageFeatures) {
        if features.size_bytes() > self.bytes_max {
            return;
        }
        self.bytes += features.size_bytes();
        self.entries.put(key, features);
        while self.bytes > self.bytes_max
            && let Some((_, oldest)) = self.entries.pop_lru()
        {
            self.bytes -= oldest.size_bytes();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_the_latest_features_that_fit() {
        let mut cache = FeatureCache::new(40);
        for (name, values) in [(1, 4), (2, 4), (3, 11), (4, 6)] {
            let key = (CacheKey::default(), ImageDigest([name; 32]));
            cache.insert(key, ImageFeatures::F32(vec![0.0; values].into()));
        }
        let names = Vec::from_iter(cache.entries.iter().map(|((_, digest), _)| digest.0[0]));
        assert_eq!((names, cache.bytes), (vec![4, 2], 40));
    }
}
