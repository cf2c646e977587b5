//! Weights files, which are mapped while a model loads, and the check that none changed meanwhile.

use std::{
    fmt,
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use memmap2::Mmap;
use rayon::prelude::*;

use super::{memory::Memory, sigbus::FaultGuard};
use crate::{ModelError, Result};

/// Some file systems keep times in steps of two seconds, and a write takes time after its stamp. So
/// a file that was written this recently can change again under the same times.
const RECENT_WRITE: Duration = Duration::from_secs(3);
const HASH_CHUNK_BYTES: usize = 4 << 20;
/// Several huge pages, so that threads seldom fault in the same one.
const COPY_CHUNK_BYTES: usize = 16 << 20;
/// It stays in a core's cache from the read to the comparison.
const COMPARED_BYTES: usize = 256 << 10;
const STILL_WRITTEN: &str =
    "the file was still being written when the model was opened; start again";

/// The files that a model's tensors are views of.
#[derive(Clone, Default)]
pub struct MappedFiles(pub(super) Vec<Arc<MappedFile>>);

impl MappedFiles {
    /// Succeeds if every read of the tensors so far saw the same contents. Call it once the weights
    /// have been copied and hashed, and before anything relies on either.
    pub fn check_unchanged(&self) -> Result<()> {
        self.0.iter().try_for_each(|file| file.check_unchanged())
    }
}

impl fmt::Debug for MappedFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("MappedFiles").finish_non_exhaustive()
    }
}

pub(super) struct MappedFile {
    path: PathBuf,
    file: File,
    opened: Stamp,
    /// Whether its stamp may miss a change.
    is_recent: bool,
    /// Only of a recent file whose tensors are read through the map.
    hashes: Option<Vec<blake3::Hash>>,
    /// Declared before `map`, since it must end before those addresses can be used again.
    guard: FaultGuard,
    map: Mmap,
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = Self::open_to_copy(path)?;
        file.hashes = file.is_recent.then(|| hash_chunks(&file.map));
        Ok(file)
    }

    /// Each [`Self::copy`] must then pass [`Self::check_copy`], which is faster than hashing twice.
    pub fn open_to_copy(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(ModelError::io("read", path))?;
        let opened = Stamp::of(&file, path)?;
        // SAFETY: another process can change these bytes, and no mapping can prevent that. They stay
        // readable, by the guard; no index into them comes from them unchecked; and whatever was
        // read from a file that changed is thrown away when `check_unchanged` fails.
        let map = unsafe { Mmap::map(&file) }.map_err(ModelError::io("map", path))?;
        // SAFETY: the map is read-only, and is dropped after the guard.
        let guard = unsafe { FaultGuard::new(&map) };
        let is_recent = opened.is_recent();
        Ok(Self { path: path.into(), file, opened, is_recent, hashes: None, guard, map })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// It reads the file, since the map's small pages take longer to fault in than to copy.
    pub fn copy(&self, start: usize, bytes: usize) -> Result<Memory> {
        let mut memory = Memory::new(bytes).map_err(ModelError::io("copy", &self.path))?;
        let chunks = memory.as_mut().par_chunks_mut(COPY_CHUNK_BYTES).enumerate();
        chunks.try_for_each(|(index, to)| self.read(start + index * COPY_CHUNK_BYTES, to))?;
        Ok(memory)
    }

    /// Reads a recent file once more. Call it when all copies have been made.
    pub fn check_copy(&self, start: usize, copy: &[u8]) -> Result<()> {
        let compare = |now: &mut Vec<u8>, (index, then): (usize, &[u8])| {
            now.resize(then.len(), 0);
            self.read(start + index * COMPARED_BYTES, now)?;
            (now == then)
                .then_some(())
                .ok_or_else(|| ModelError::invalid(&self.path, STILL_WRITTEN))
        };
        let doubted = if self.is_recent { copy } else { &[] };
        doubted.par_chunks(COMPARED_BYTES).enumerate().try_for_each_init(Vec::new, compare)
    }

    fn read(&self, start: usize, to: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(to, start as u64).map_err(ModelError::io("read", &self.path))
    }

    fn check_unchanged(&self) -> Result<()> {
        let differs = self.hashes.as_ref().is_some_and(|then| *then != hash_chunks(&self.map));
        let problem = if Stamp::of(&self.file, &self.path)?.shows_write_since(&self.opened) {
            "the file changed while the model was loading; start again once it is complete"
        } else if self.guard.has_faulted() {
            "a part of the file could not be read; check the disk or the mount that holds it"
        } else if differs {
            STILL_WRITTEN
        } else {
            return Ok(());
        };
        Err(ModelError::invalid(&self.path, problem))
    }
}

fn hash_chunks(bytes: &[u8]) -> Vec<blake3::Hash> {
    bytes.par_chunks(HASH_CHUNK_BYTES).map(blake3::hash).collect()
}

/// What the file system says about an open file. Times are seconds and nanoseconds.
struct Stamp {
    len: u64,
    links: u64,
    mtime: (i64, i64),
    /// Unlike `mtime`, a program cannot set it back.
    ctime: (i64, i64),
}

impl Stamp {
    fn of(file: &File, path: &Path) -> Result<Self> {
        let metadata = file.metadata().map_err(ModelError::io("read", path))?;
        Ok(Self {
            len: metadata.len(),
            links: metadata.nlink(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    fn is_recent(&self) -> bool {
        let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(self.ctime.0.max(0) as u64);
        !changed.elapsed().is_ok_and(|age| age > RECENT_WRITE)
    }

    /// Deleting a file, or renaming another over it, moves its `ctime` but leaves its contents.
    fn shows_write_since(&self, earlier: &Self) -> bool {
        (self.len, self.mtime) != (earlier.len, earlier.mtime)
            || (self.ctime != earlier.ctime && self.links == earlier.links)
    }
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    /// Makes `change` on a file system whose times are too coarse to show it.
    #[track_caller]
    fn check(change: impl FnOnce(&File, &MappedFile), want: &str) {
        let file = NamedTempFile::new().unwrap();
        file.as_file().write_all_at(&[1; 1 << 17], 0).unwrap();
        let mut mapped = MappedFile::open(file.path()).unwrap();
        change(file.as_file(), &mapped);
        mapped.opened = Stamp::of(&mapped.file, file.path()).unwrap();
        let error = mapped.check_unchanged().unwrap_err().to_string();
        assert!(error.contains(want), "{error}");
    }

    #[test]
    fn a_copy_of_a_recent_file_must_still_be_what_the_file_has() {
        let (file, bytes) = (NamedTempFile::new().unwrap(), 2 * COPY_CHUNK_BYTES + 3);
        let contents = Vec::from_iter((0..bytes).map(|at| (at % 251) as u8));
        file.as_file().write_all_at(&contents, 0).unwrap();
        let mapped =
            MappedFile { is_recent: true, ..MappedFile::open_to_copy(file.path()).unwrap() };
        let copy = mapped.copy(2, bytes - 2).unwrap();
        assert!(copy.as_ref() == &contents[2..]);
        mapped.check_copy(2, copy.as_ref()).unwrap();
        file.as_file().write_all_at(&[255], bytes as u64 - 1).unwrap();
        let error = mapped.check_copy(2, copy.as_ref()).unwrap_err().to_string();
        assert!(error.contains("still being written"), "{error}");
    }

    #[test]
    fn a_change_that_leaves_the_stamp_is_noticed() {
        check(|file, _| file.write_all_at(&[2], 5).unwrap(), "still being written");
        let read_past_the_end = |file: &File, mapped: &MappedFile| {
            file.set_len(0).unwrap();
            assert_eq!(mapped.bytes().last(), Some(&0));
        };
        check(read_past_the_end, "could not be read");
    }
}
