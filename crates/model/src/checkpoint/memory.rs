//! Host memory for one tensor.
//!
//! Fresh memory takes longer to fault in than to fill, and each update needs the same sizes again. So
//! large tensors' memory is kept for the next, and the system is told that it may take it back meanwhile.

use std::{
    collections::BTreeMap,
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

use memmap2::{MmapMut, UncheckedAdvice};

const MAPPED_BYTES_MIN: usize = 1 << 20;

/// By their bytes.
static SPARES: Mutex<BTreeMap<usize, Vec<MmapMut>>> = Mutex::new(BTreeMap::new());

fn spares() -> MutexGuard<'static, BTreeMap<usize, Vec<MmapMut>>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It must be written whole before it is read.
pub(super) struct Memory {
    small: Vec<u8>,
    mapped: Option<MmapMut>,
}

impl Memory {
    pub fn new(bytes: usize) -> io::Result<Self> {
        if bytes < MAPPED_BYTES_MIN {
            return Ok(Self { small: vec![0; bytes], mapped: None });
        }
        let mapped = take_spare(bytes).map_or_else(|| map(bytes), Ok)?;
        Ok(Self { small: Vec::new(), mapped: Some(mapped) })
    }
}

/// If none has that size another goes, so there are never more than were once in use together.
fn take_spare(bytes: usize) -> Option<MmapMut> {
    let mut spares = spares();
    let size = if spares.contains_key(&bytes) { bytes } else { *spares.keys().next_back()? };
    let alike = spares.get_mut(&size)?;
    let spare = alike.pop();
    if alike.is_empty() {
        spares.remove(&size);
    }
    spare.filter(|_| size == bytes)
}

fn map(bytes: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes)?;
    // Only a hint. Small pages take several times as long to fault in.
    #[cfg(target_os = "linux")]
    memory.advise(memmap2::Advice::HugePage).ok();
    Ok(memory)
}

impl Drop for Memory {
    fn drop(&mut self) {
        let Some(mapped) = self.mapped.take() else { return };
        // SAFETY: a page may turn to zeros until it is next written. Nothing borrows it now, and its
        // next owner writes before it reads.
        if unsafe { mapped.unchecked_advise(UncheckedAdvice::Free) }.is_ok() {
            spares().entry(mapped.len()).or_default().push(mapped);
        }
    }
}

impl AsRef<[u8]> for Memory {
    fn as_ref(&self) -> &[u8] {
        self.mapped.as_deref().unwrap_or(&self.small)
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        self.mapped.as_deref_mut().unwrap_or(&mut self.small)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spares_of_other_sizes_do_not_pile_up() {
        let sizes = 100 * MAPPED_BYTES_MIN..100 * MAPPED_BYTES_MIN + 20;
        sizes
            .clone()
            .for_each(|bytes| assert_eq!(Memory::new(bytes).unwrap().as_ref().len(), bytes));
        assert!(spares().range(sizes).count() <= 1);
    }
}
