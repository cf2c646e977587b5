//! Blocks as files, which outlive the process.
//!
//! A file is called by its block's name in hexadecimal. It has the block's pages, and then their
//! 64-bit XXH3, little-endian and seeded by the name. Nothing is synced: a file that a crash has torn
//! has the wrong length or checksum, like any other that is damaged.

mod tier;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use baton_core::PageHash;
use twox_hash::XxHash3_64;

pub(crate) use self::tier::DiskTier;
use crate::folder::{Folder, private};

const CHECKSUM_BYTES: usize = size_of::<u64>();

pub(crate) struct Disk {
    folder: Folder,
}

/// What a folder has at the start.
pub(crate) struct Found {
    /// Oldest first, with their pages.
    pub blocks: Vec<(PageHash, u32)>,
    /// What they take, and what is free beside them.
    pub room_bytes: u64,
}

impl Disk {
    /// Deletes the blocks that `owner` cannot use. It reads none, so a large folder opens quickly.
    pub fn open(parent: &Path, owner: &str, page_bytes: u64) -> io::Result<(Self, Found)> {
        let mut folder = Folder::claim(parent, owner)?;
        let is_own = folder.has_blocks_of(owner);
        let (mut blocks, mut used_bytes) = (Vec::new(), 0);
        for entry in fs::read_dir(&folder.path)? {
            let entry = entry?;
            let Ok(name) = blake3::Hash::from_hex(entry.file_name().as_encoded_bytes()) else {
                continue;
            };
            let metadata = entry.metadata()?;
            let bytes = metadata.len().saturating_sub(CHECKSUM_BYTES as u64);
            let pages = u32::try_from(bytes / page_bytes).unwrap_or(0);
            if is_own && pages > 0 && bytes.is_multiple_of(page_bytes) {
                blocks.push((metadata.modified()?, PageHash(name.into()), pages));
                used_bytes += bytes;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        if !is_own {
            folder.set_owner(owner)?;
        }
        blocks.sort_by_key(|&(written, ..)| written);
        let blocks = blocks.into_iter().map(|(_, name, pages)| (name, pages)).collect();
        let room_bytes = used_bytes + folder.free_bytes()?;
        Ok((Self { folder }, Found { blocks, room_bytes }))
    }

    fn path(&self, name: PageHash) -> PathBuf {
        self.folder.path.join(blake3::Hash::from(name.0).to_hex().as_str())
    }

    fn put(&self, name: PageHash, bytes: &[u8]) -> io::Result<()> {
        let mut file = private().write(true).truncate(true).open(self.path(name))?;
        let written = file.write_all(bytes).and_then(|()| file.write_all(&checksum(name, bytes)));
        written.inspect_err(|_| self.delete(name))
    }

    /// Fails unless the block is exactly as it was put, and of `len` bytes.
    fn get(&self, name: PageHash, len: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut stored) = (vec![0; len], [0; CHECKSUM_BYTES]);
        let mut file = File::open(self.path(name))?;
        file.read_exact(&mut bytes)?;
        file.read_exact(&mut stored)?;
        if stored != checksum(name, &bytes) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "its checksum is wrong"));
        }
        Ok(bytes)
    }

    /// A file that cannot be deleted is counted again at the next start.
    fn delete(&self, name: PageHash) {
        fs::remove_file(self.path(name)).ok();
    }
}

fn checksum(name: PageHash, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    XxHash3_64::oneshot_with_seed(name.prefix(), bytes).to_le_bytes()
}

#[cfg(test)]
mod tests;
