//! The host tier's memory.

use std::{
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
};

use baton_engine::HostPage;

use crate::{
    error::Result,
    runtime::{Gpu, Slab},
};

/// The only way to its part of a slab.
struct Part {
    slab: Arc<Slab>,
    start: usize,
    len: usize,
}

pub(super) fn allocate(gpu: &Gpu, pages: usize, len: usize) -> Result<Vec<HostPage>> {
    let slab = Arc::new(Slab::new(gpu, pages * len)?);
    let part = |page| Box::new(Part { slab: slab.clone(), start: page * len, len }) as HostPage;
    Ok((0..pages).map(part).collect())
}

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is within the slab, which this keeps alive, and no other part has it.
        unsafe { slice::from_raw_parts(self.slab.as_mut_ptr().add(self.start), self.len) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = self.slab.as_mut_ptr();
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(start.add(self.start), self.len) }
    }
}
