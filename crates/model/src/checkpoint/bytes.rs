//! Where a tensor's contents are: in a mapped file, or in memory.

use std::{
    collections::{HashMap, hash_map::Entry},
    fmt,
    ops::{Deref, Range},
    sync::{Arc, Mutex},
};

use super::mapped::MappedFile;

/// A part of a file, or of what was copied or computed from one. Cloning shares it.
#[derive(Clone)]
pub(crate) struct Bytes {
    whole: Whole,
    range: Range<usize>,
}

#[derive(Clone)]
enum Whole {
    /// With the copies that were made of its parts.
    File(Arc<MappedFile>, Arc<Mutex<HashMap<Range<usize>, Bytes>>>),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Bytes {
    pub fn new(whole: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..whole.as_ref().len(), whole: Whole::Memory(Arc::new(whole)) }
    }

    pub(super) fn of_file(file: Arc<MappedFile>) -> Self {
        Self { range: 0..file.bytes().len(), whole: Whole::File(file, Arc::default()) }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        let start = self.range.start;
        Self { whole: self.whole.clone(), range: start + range.start..start + range.end }
    }

    /// See [`MappedFile::copy`].
    pub(super) fn copy(&self) -> crate::Result<Self> {
        let Whole::File(file, _) = &self.whole else { return Ok(self.clone()) };
        file.copy(self.range.start, self.range.len()).map(Self::new)
    }

    pub(super) fn check_copy(&self, copy: &[u8]) -> crate::Result<()> {
        let Whole::File(file, _) = &self.whole else { return Ok(()) };
        file.check_copy(self.range.start, copy)
    }

    /// Calls `copy` only for a part of a file that has no copy yet.
    pub fn in_memory<E>(&self, copy: impl FnOnce(&[u8]) -> Result<Self, E>) -> Result<Self, E> {
        let Whole::File(_, copies) = &self.whole else { return Ok(self.clone()) };
        Ok(match copies.lock().expect("copying does not panic").entry(self.range.clone()) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(copy(self)?).clone(),
        })
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let whole = match &self.whole {
            Whole::File(file, _) => file.bytes(),
            Whole::Memory(memory) => (**memory).as_ref(),
        };
        &whole[self.range.clone()]
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}
