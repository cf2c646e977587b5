//! How the contents of a weights file are held. Nothing else knows that they are mapped.

use std::{
    fs::File,
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use memmap2::Mmap;

use crate::ModelError;

/// A part of a file. Cloning shares it.
#[derive(Clone, Debug)]
pub(crate) struct Bytes {
    file: Arc<Mmap>,
    range: Range<usize>,
}

impl Bytes {
    /// The whole of a file.
    #[allow(unsafe_code)]
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let file = File::open(path).map_err(ModelError::io("read", path))?;
        // SAFETY: the mapping is read-only and stays valid for as long as nobody rewrites the file
        // in place. Downloads only ever rename a finished file, and the manual asks the same of users.
        let file = unsafe { Mmap::map(&file) }.map_err(ModelError::io("map", path))?;
        Ok(Self { range: 0..file.len(), file: Arc::new(file) })
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.range.len());
        let start = self.range.start;
        Self { file: self.file.clone(), range: start + range.start..start + range.end }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }
}
