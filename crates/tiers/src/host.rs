//! Blocks in the process's own memory, which is taken only as they come.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_core::PageHash;

use crate::BlockStore;

type Blocks = HashMap<PageHash, Arc<Vec<u8>>>;

#[derive(Default)]
pub(crate) struct Host(Mutex<Blocks>);

impl Host {
    fn lock(&self) -> MutexGuard<'_, Blocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BlockStore for Host {
    fn put(&self, name: PageHash, bytes: Vec<u8>) -> io::Result<()> {
        self.lock().insert(name, Arc::new(bytes));
        Ok(())
    }

    fn get(&self, name: PageHash, len: usize) -> io::Result<Arc<Vec<u8>>> {
        let block = self.lock().get(&name).filter(|bytes| bytes.len() == len).cloned();
        block.ok_or(io::ErrorKind::NotFound.into())
    }

    fn delete(&self, name: PageHash) {
        let block = self.lock().remove(&name);
        // Giving memory back takes time, so it is done outside the lock.
        drop(block);
    }
}
