//! Large allocations.

use std::ops::Range;

use baton_engine::DeviceError;
use memmap2::{MmapMut, MmapOptions};

use crate::SystemMemory;

/// Many huge pages, so that the one left partly used in each block is little waste.
const ARENA_BLOCK_BYTES: usize = 64 << 20;
const CACHE_LINE_BYTES: usize = 64;
const REMEDY: &str = "free some memory, raise the process's limit, or use a smaller model";

/// Zeroed and page-aligned. A page takes up memory only once it is touched.
pub(crate) fn allocate(bytes: usize, purpose: &str) -> Result<MmapMut, DeviceError> {
    MmapOptions::new().len(bytes).map_anon().map_err(|error| {
        DeviceError(format!("cannot reserve {} MiB for {purpose}: {error}; {REMEDY}", bytes >> 20))
    })
}

/// Holds the weights back to back in huge pages. Decoding streams through all of them for each
/// token, and with small pages spends much of its time translating addresses.
#[derive(Default)]
pub(crate) struct Arena {
    blocks: Vec<MmapMut>,
    /// Of the last block.
    used_bytes: usize,
}

/// A part of an [`Arena`].
pub(crate) struct Span {
    block: usize,
    bytes: Range<usize>,
}

impl Arena {
    /// Zeroed, and aligned to a cache line.
    pub fn reserve(&mut self, bytes: usize) -> Result<Span, DeviceError> {
        if self.blocks.last().is_none_or(|block| block.len() < self.used_bytes + bytes) {
            self.blocks.push(self.allocate_block(bytes.next_multiple_of(ARENA_BLOCK_BYTES))?);
            self.used_bytes = 0;
        }
        let start = self.used_bytes;
        self.used_bytes += bytes.next_multiple_of(CACHE_LINE_BYTES);
        Ok(Span { block: self.blocks.len() - 1, bytes: start..start + bytes })
    }

    /// Zeroed memory for weights, which the caller keeps.
    pub fn allocate_block(&self, bytes: usize) -> Result<MmapMut, DeviceError> {
        self.check_room(bytes)?;
        let block = allocate(bytes, "the weights")?;
        // Only a hint: a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = block.advise(memmap2::Advice::HugePage);
        Ok(block)
    }

    /// The system grants more than it has, and kills the process once that is written.
    fn check_room(&self, bytes: usize) -> Result<(), DeviceError> {
        let available = SystemMemory::now().available;
        if bytes as u64 <= available {
            return Ok(());
        }
        let held: usize = self.blocks.iter().map(|block| block.len()).sum();
        Err(DeviceError(format!(
            "the weights do not fit in memory: after {} MiB they need at least {} MiB more, and {} \
             MiB are free; {REMEDY}",
            held >> 20,
            bytes >> 20,
            available >> 20,
        )))
    }

    pub fn get(&self, span: &Span) -> &[u8] {
        &self.blocks[span.block][span.bytes.clone()]
    }

    pub fn get_mut(&mut self, span: &Span) -> &mut [u8] {
        &mut self.blocks[span.block][span.bytes.clone()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_little_memory_for_the_weights_is_refused_with_a_remedy() {
        let mut arena = Arena::default();
        arena.reserve(1).unwrap();
        let error = arena.reserve(1 << 46).err().unwrap().0;
        assert!(error.contains("do not fit in memory: after 64 MiB") && error.contains(REMEDY));
        assert!(allocate(1 << 62, "a test").unwrap_err().0.contains(REMEDY));
    }
}
