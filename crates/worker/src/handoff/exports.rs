//! The pages that a prefill worker has pinned, by transfer.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::PageId;
use baton_engine::{EngineInfo, HostPages};
use baton_proto::v1;
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::hold::{HeldPages, Hold};
use super::{Failure, LocalPages, blocking, frames, in_time};

/// Generation workers that are paired at once. Each pair takes memory on the device.
const PAIRS_MAX: usize = 16;

struct Export {
    hold: Arc<Hold>,
    /// From the request's first page.
    pages: Vec<PageId>,
    /// Pages that have been asked for.
    read: usize,
}

pub(crate) struct Exports {
    pub(super) local: Arc<LocalPages>,
    by_transfer: Mutex<HashMap<u64, Export>>,
    /// One for each page of the pool. A prompt takes its own, so that none ever waits for pages.
    pub(super) room: Arc<Semaphore>,
    pub(super) pairs: Semaphore,
}

/// Keeps a transfer's pages readable until it is dropped.
pub(super) struct Transfer {
    exports: Arc<Exports>,
    pub id: u64,
}

/// A chunk on its way out.
struct Copied {
    pages: HostPages,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Copied {
    fn as_ref(&self) -> &[u8] {
        (*self.pages).as_ref()
    }
}

impl Exports {
    pub(super) fn new(local: Arc<LocalPages>, info: &EngineInfo) -> Self {
        let room = Arc::new(Semaphore::new(info.executor.kv_pages as usize));
        Self { local, by_transfer: Mutex::default(), room, pairs: Semaphore::new(PAIRS_MAX) }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u64, Export>> {
        self.by_transfer.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ids are random, so that a late read finds nothing even after a restart.
    pub(super) fn open(self: &Arc<Self>, hold: Arc<Hold>) -> Transfer {
        let id = rand::random();
        self.lock().insert(id, Export { hold, pages: Vec::new(), read: 0 });
        Transfer { exports: self.clone(), id }
    }

    /// The pages of `range`, which may be up to `count_max`.
    pub(super) fn lend(&self, range: v1::PageRange, count_max: usize) -> Result<HeldPages, Status> {
        let (first, count) = (range.first as usize, range.count as usize);
        if !(1..=count_max).contains(&count) {
            return Err(Status::invalid_argument(format!("ask for 1 to {count_max} pages")));
        }
        let lend = |export: &mut Export| {
            let held = export.hold.lend(export.pages.get(first..)?.get(..count)?);
            export.read += count;
            Some(held)
        };
        let held = self.lock().get_mut(&range.transfer).and_then(lend);
        held.ok_or_else(|| Status::not_found("the pages are not pinned; their transfer has ended"))
    }

    pub(super) async fn read(&self, range: v1::PageRange) -> Result<v1::Sealed, Status> {
        let permit = in_time(self.local.copies.clone().acquire_owned()).await?;
        let _permit = permit.expect("it is never closed");
        let (held, store) = (self.lend(range, self.local.chunk_pages)?, self.local.store.clone());
        let copy = move || {
            let pages = store.export(held.pages())?;
            let bytes = Bytes::from_owner(Copied { pages, _permit });
            Ok::<_, Failure>(frames::seal(bytes, frames::seed_of(range)))
        };
        Ok(blocking(copy).await?)
    }
}

impl Transfer {
    /// Returns how many pages are ready now.
    pub fn extend(&self, pages: &[PageId]) -> usize {
        self.with(|export| {
            export.pages.extend(pages);
            export.pages.len()
        })
    }

    pub fn pages_read(&self) -> usize {
        self.with(|export| export.read)
    }

    fn with<T>(&self, visit: impl FnOnce(&mut Export) -> T) -> T {
        visit(self.exports.lock().get_mut(&self.id).expect("only drop removes it"))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.exports.lock().remove(&self.id);
    }
}
