//! Receives requests, within a limit on the time of each and on the memory of all.
//!
//! When the memory is used up, the upload that began first is given up. Waiting for room instead
//! would let clients that never finish lock out those that finish at once.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::response::Response;
use baton_net::InUse;
use futures::StreamExt;
use http_body_util::BodyExt;
use tokio::sync::oneshot;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

/// The unfinished uploads of all ports together.
const UPLOADS_BYTES_MAX: usize = 256 << 20;
/// What an upload counts beyond its data, for its task and headers.
const OVERHEAD_BYTES: usize = 8 << 10;
/// An upload has this long, and a second more for each [`BYTES_PER_SECOND_MIN`] that it has sent.
const GRACE_SECONDS: usize = 60;
const BYTES_PER_SECOND_MIN: usize = 64 << 10;

pub static UPLOADS: Uploads = Uploads::new(UPLOADS_BYTES_MAX);

#[derive(Debug, thiserror::Error)]
pub enum UploadError {
    #[error(
        "the requests that are being received are at their limit of {} MiB, and this one had taken \
         longest; send it again",
        UPLOADS_BYTES_MAX >> 20
    )]
    Evicted,
    #[error(
        "the request came too slowly; it may take {GRACE_SECONDS} s, and 1 s more for each {} KiB",
        BYTES_PER_SECOND_MIN >> 10
    )]
    TooSlow,
    #[error("the request broke off: {0}")]
    Broken(#[from] axum::Error),
}

pub struct Uploads {
    bytes_max: usize,
    state: Mutex<State>,
}

/// It owns the data, so that giving up an upload frees that even if its task is not running.
struct State {
    next_id: u64,
    bytes: usize,
    /// By id, and so the oldest first.
    parts: BTreeMap<u64, Part>,
}

struct Part {
    /// Empty while a chunk is being added, so that uploads do not wait for each other's copies.
    data: Vec<u8>,
    /// The capacity that has been counted.
    bytes: usize,
    /// Dropped to tell the upload that it has been given up.
    _eviction: oneshot::Sender<()>,
}

/// Takes its part out of the state when it is dropped.
struct Upload<'a> {
    uploads: &'a Uploads,
    id: u64,
}

impl Uploads {
    const fn new(bytes_max: usize) -> Self {
        let state = State { next_id: 0, bytes: 0, parts: BTreeMap::new() };
        Self { bytes_max, state: Mutex::new(state) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `start` and then more of `body`, until that ends or the data `is_enough`.
    pub async fn receive(
        &self,
        start: Bytes,
        body: &mut BodyDataStream,
        is_enough: impl Fn(&[u8]) -> bool,
    ) -> Result<Bytes, UploadError> {
        let (upload, mut evicted) = self.begin();
        // Missed ticks count once, so time in which the server was not reading is not held against
        // the client.
        let second = Duration::from_secs(1);
        let mut ticks = interval_at(Instant::now() + second, second);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut seconds, mut bytes) = (0, start.len());
        let mut is_done = upload.append(&start, &is_enough)?;
        drop(start);
        while !is_done {
            tokio::select! {
                chunk = body.next() => {
                    let Some(chunk) = chunk.transpose()? else { break };
                    bytes += chunk.len();
                    is_done = upload.append(&chunk, &is_enough)?;
                }
                _ = &mut evicted => return Err(UploadError::Evicted),
                _ = ticks.tick() => seconds += 1,
            }
            if seconds >= GRACE_SECONDS + bytes / BYTES_PER_SECOND_MIN {
                return Err(UploadError::TooSlow);
            }
        }
        let part = self.lock().remove(upload.id);
        part.map(|part| part.data.into()).ok_or(UploadError::Evicted)
    }

    fn begin(&self) -> (Upload<'_>, oneshot::Receiver<()>) {
        let (_eviction, evicted) = oneshot::channel();
        let mut state = self.lock();
        let id = state.next_id;
        state.next_id += 1;
        state.bytes += OVERHEAD_BYTES;
        state.parts.insert(id, Part { data: Vec::new(), bytes: 0, _eviction });
        (Upload { uploads: self, id }, evicted)
    }
}

impl State {
    fn remove(&mut self, id: u64) -> Option<Part> {
        self.parts.remove(&id).inspect(|part| self.bytes -= OVERHEAD_BYTES + part.bytes)
    }
}

impl Upload<'_> {
    /// Copies the chunk, which could otherwise keep a far larger buffer alive.
    fn append(&self, chunk: &[u8], is_enough: impl Fn(&[u8]) -> bool) -> Result<bool, UploadError> {
        let taken = self.uploads.lock().parts.get_mut(&self.id).map(|it| mem::take(&mut it.data));
        let mut data = taken.ok_or(UploadError::Evicted)?;
        if data.capacity() - data.len() < chunk.len() {
            data.reserve_exact(chunk.len() + data.len() / 4);
        }
        data.extend_from_slice(chunk);
        let is_done = is_enough(&data);

        let state = &mut *self.uploads.lock();
        let part = state.parts.get_mut(&self.id).ok_or(UploadError::Evicted)?;
        state.bytes += data.capacity() - part.bytes;
        (part.bytes, part.data) = (data.capacity(), data);
        while state.bytes > self.uploads.bytes_max {
            let oldest = *state.parts.keys().next().expect("the bytes are those of the parts");
            state.remove(oldest);
        }
        Ok(is_done)
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.uploads.lock().remove(self.id);
    }
}

/// Keeps the response's connection in use until the response has been sent.
pub fn holding(response: Response, in_use: Option<InUse>) -> Response {
    // Unlike the other adapters, this one passes on the body's length.
    response.map(|body| Body::new(body.map_err(move |error| (error, &in_use).0)))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;
    use std::task::Poll;

    use futures::{poll, stream};

    use super::*;

    const KIB: usize = 1 << 10;

    /// Receives `bytes`, of a body that then ends or stalls.
    async fn upload(uploads: &Uploads, bytes: usize, ends: bool) -> Result<usize, UploadError> {
        let data = stream::iter([Ok::<_, Infallible>(vec![0; bytes])]);
        let body = Body::from_stream(data.chain(stream::pending().take(usize::from(!ends))));
        Ok(uploads.receive(Bytes::new(), &mut body.into_data_stream(), |_| false).await?.len())
    }

    #[tokio::test]
    async fn the_oldest_upload_gives_way() {
        let uploads = Uploads::new(300 * KIB);
        let mut oldest = pin!(upload(&uploads, 100 * KIB, false));
        let mut newer = pin!(upload(&uploads, 150 * KIB, false));
        assert!(poll!(&mut oldest).is_pending() && poll!(&mut newer).is_pending());

        assert_eq!(upload(&uploads, 100 * KIB, true).await.unwrap(), 100 * KIB);
        assert_eq!(uploads.lock().bytes, 150 * KIB + OVERHEAD_BYTES);
        assert!(matches!(poll!(&mut oldest), Poll::Ready(Err(UploadError::Evicted))));
        assert!(poll!(&mut newer).is_pending());
    }

    #[tokio::test(start_paused = true)]
    async fn an_upload_has_time_in_proportion_to_its_size() {
        let uploads = Uploads::new(UPLOADS_BYTES_MAX);
        for (bytes, seconds) in [(1, 60), (640 * KIB, 70)] {
            let began = Instant::now();
            assert!(matches!(upload(&uploads, bytes, false).await, Err(UploadError::TooSlow)));
            assert_eq!((began.elapsed().as_secs(), uploads.lock().bytes), (seconds, 0));
        }
    }
}
