//! The KV pool's memory, which steps share with the threads that copy pages for a hand-off.

use std::{ops::Range, slice, sync::Arc};

use baton_core::{CacheLayout, PageId, PlaneSlice};
use baton_engine::{DeviceError, HostPages, PageLayout, PageStore, ShardLink};
use memmap2::{MmapMut, MmapRaw, UncheckedAdvice};

/// The steps' view of the pool. They must borrow only within the pages of their own sequences.
pub(crate) struct PageMemory(Arc<MmapRaw>);

impl PageMemory {
    pub fn new(memory: MmapMut) -> Self {
        Self(Arc::new(memory.into()))
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn get(&self, start: usize, len: usize) -> &[u8] {
        // SAFETY: the range is checked and initialised. By the contract of `PageStore` no copy
        // writes a page that a step uses, and the steps' own writes need `&mut self`.
        unsafe { slice::from_raw_parts(locate(&self.0, start, len), len) }
    }

    pub fn get_mut(&mut self, start: usize, len: usize) -> &mut [u8] {
        // SAFETY: as in `get`; nor does a copy read a page that a step still writes.
        unsafe { slice::from_raw_parts_mut(locate(&self.0, start, len), len) }
    }

    pub fn copy_within(&mut self, from: Range<usize>, to: usize) {
        let (source, len) = (locate(&self.0, from.start, from.len()), from.len());
        // SAFETY: as in `get_mut`, for both ranges. They may overlap.
        unsafe { source.copy_to(locate(&self.0, to, len), len) }
    }

    /// The addresses stay valid.
    pub fn discard(&mut self) -> Result<(), DeviceError> {
        // SAFETY: this zeroes the pool, which nothing borrows: the steps would need `self`, and no
        // copy is under way when an executor goes to sleep.
        let outcome = unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) };
        outcome.map_err(|error| DeviceError(format!("cannot free the KV cache: {error}")))
    }

    pub fn store(
        &self,
        layout: &CacheLayout,
        link: &ShardLink,
    ) -> Result<Arc<dyn PageStore>, DeviceError> {
        let shards = link.all_gather((self.0.clone(), layout.slice.clone()))?;
        let layout = PageLayout { planes: layout.planes, plane_bytes: layout.slice.whole_bytes };
        Ok(Arc::new(Store { shards, layout }))
    }
}

fn locate(memory: &MmapRaw, start: usize, len: usize) -> *mut u8 {
    assert!(start <= memory.len() && len <= memory.len() - start, "beyond the KV pool");
    memory.as_mut_ptr().wrapping_add(start)
}

struct Store {
    /// Each one's pool, and what that has of a plane.
    shards: Vec<Arc<(Arc<MmapRaw>, PlaneSlice)>>,
    layout: PageLayout,
}

impl Store {
    /// Gives `copy` each shard's `part` of every plane of `pages`: where it is in the pool, and where
    /// among the pages' bytes.
    fn each_part(
        &self,
        pages: &[PageId],
        part: fn(&PlaneSlice) -> &Range<usize>,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) {
        let PageLayout { planes, plane_bytes } = self.layout;
        let all = pages.iter().flat_map(|page| (page.0 as usize * planes..).take(planes));
        for (plane, packed) in all.zip((0..).step_by(plane_bytes)) {
            for (memory, slice) in self.shards.iter().map(|shard| &**shard) {
                let (part, held) = (part(slice), &slice.held);
                let start = plane * held.len() + part.start - held.start;
                copy(locate(memory, start, part.len()), packed + part.start..packed + part.end);
            }
        }
    }
}

impl PageStore for Store {
    fn layout(&self) -> PageLayout {
        self.layout
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError> {
        let mut bytes = Vec::with_capacity(pages.len() * self.layout.page_bytes());
        // The parts that shards own follow each other.
        self.each_part(
            pages,
            |slice| &slice.owned,
            |from, to| {
                // SAFETY: the part is within the pool, and by the trait's contract nothing writes it.
                bytes.extend_from_slice(unsafe { slice::from_raw_parts(from, to.len()) });
            },
        );
        Ok(Box::new(bytes))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        assert_eq!(bytes.len(), pages.len() * self.layout.page_bytes());
        self.each_part(
            pages,
            |slice| &slice.held,
            |to, from| {
                let bytes = &bytes[from];
                // SAFETY: the part is within the pool, and by the trait's contract nothing else uses it.
                unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            },
        );
        Ok(())
    }
}
