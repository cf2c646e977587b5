//! Blocks between the pool and their files. A disk may hang, so neither a read nor a write touches
//! the pool: they have memory of their own.

use std::sync::Arc;

use anyhow::Result;
use baton_core::{BlockPages, PageHash, PageId};
use baton_engine::PageStore;

use super::Disk;
use crate::{BlockStore, Import, pages_in};

/// One thread copies memory more slowly than a disk array gives it.
const LOAD_THREADS: usize = 6;
/// The device moves a large block, such as a recurrent state, in chunks of about this size.
const CHUNK_BYTES: usize = 4 << 20;

pub(crate) struct DiskTier {
    disk: Disk,
    pool: Arc<dyn PageStore>,
    page_bytes: usize,
    chunk_pages: usize,
}

impl DiskTier {
    pub fn new(disk: Disk, pool: Arc<dyn PageStore>) -> Result<Self> {
        let (page_bytes, chunk_pages) = (pool.layout().page_bytes(), pages_in(CHUNK_BYTES, &*pool));
        pool.prepare(1 + LOAD_THREADS, chunk_pages)?;
        Ok(Self { disk, pool, page_bytes, chunk_pages })
    }

    fn export(&self, pages: &[PageId]) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(pages.len() * self.page_bytes);
        for chunk in pages.chunks(self.chunk_pages) {
            bytes.extend_from_slice((*self.pool.export(chunk)?).as_ref());
        }
        Ok(bytes)
    }
}

impl BlockStore for DiskTier {
    fn load_threads(&self) -> usize {
        LOAD_THREADS
    }

    /// So a damaged file fails no other block.
    fn piece_pages(&self) -> usize {
        1
    }

    fn save(
        &self,
        evicted: Vec<PageHash>,
        blocks: &[BlockPages],
        exported: &dyn Fn(),
    ) -> (usize, Result<()>) {
        let exports: Vec<_> = blocks.iter().map(|block| self.export(&block.pages)).collect();
        exported();
        evicted.into_iter().for_each(|name| self.disk.delete(name));
        for (stored, (block, bytes)) in blocks.iter().zip(exports).enumerate() {
            if let Err(error) = bytes.and_then(|bytes| Ok(self.disk.put(block.name, &bytes)?)) {
                return (stored, Err(error));
            }
        }
        (blocks.len(), Ok(()))
    }

    fn find<'a>(&'a self, blocks: &'a [BlockPages]) -> Result<Import<'a>> {
        let [BlockPages { name, pages }] = blocks else { unreachable!("a piece is one block") };
        let bytes = self.disk.get(*name, pages.len() * self.page_bytes)?;
        Ok(Box::new(move || {
            let chunk_bytes = self.chunk_pages * self.page_bytes;
            let mut chunks = pages.chunks(self.chunk_pages).zip(bytes.chunks(chunk_bytes));
            Ok(chunks.try_for_each(|(pages, bytes)| self.pool.import(pages, bytes))?)
        }))
    }
}
