//! The KV pool's memory, which steps share with the threads that copy pages for a hand-off.

use std::{ops::Range, slice, sync::Arc};

use baton_core::PageId;
use baton_engine::{DeviceError, HostPages, PageLayout, PageStore};
use memmap2::{MmapMut, MmapRaw};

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

    pub fn store(&self, layout: PageLayout) -> Arc<dyn PageStore> {
        Arc::new(Store { memory: self.0.clone(), layout })
    }
}

fn locate(memory: &MmapRaw, start: usize, len: usize) -> *mut u8 {
    assert!(start <= memory.len() && len <= memory.len() - start, "beyond the KV pool");
    memory.as_mut_ptr().wrapping_add(start)
}

struct Store {
    memory: Arc<MmapRaw>,
    layout: PageLayout,
}

impl Store {
    fn locate(&self, page: PageId) -> *mut u8 {
        let len = self.layout.page_bytes();
        locate(&self.memory, page.0 as usize * len, len)
    }
}

impl PageStore for Store {
    fn layout(&self) -> PageLayout {
        self.layout
    }

    fn export(&self, pages: &[PageId]) -> Result<HostPages, DeviceError> {
        let len = self.layout.page_bytes();
        let mut bytes = Vec::with_capacity(pages.len() * len);
        for &page in pages {
            // SAFETY: the page is within the pool, and by the trait's contract nothing writes it.
            bytes.extend_from_slice(unsafe { slice::from_raw_parts(self.locate(page), len) });
        }
        Ok(Box::new(bytes))
    }

    fn import(&self, pages: &[PageId], bytes: &[u8]) -> Result<(), DeviceError> {
        let len = self.layout.page_bytes();
        assert_eq!(bytes.len(), pages.len() * len);
        for (&page, bytes) in pages.iter().zip(bytes.chunks_exact(len)) {
            // SAFETY: the page is within the pool, and by the trait's contract nothing else uses it.
            unsafe { self.locate(page).copy_from_nonoverlapping(bytes.as_ptr(), len) };
        }
        Ok(())
    }
}
