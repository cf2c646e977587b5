//! The memory of stored responses that have been read. Any number of small requests may name one
//! large response at the same time, so the budget of the store does not bound it.

use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Error;

/// What one store has read for the requests that are under way.
pub const LOADED_BYTES_MAX: usize = 512 << 20;

pub struct LoadBudget(Arc<Semaphore>);

impl LoadBudget {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Semaphore::new(bytes)))
    }

    /// Adds one chunk to `loaded`.
    pub fn append(&self, loaded: &mut Loaded, chunk: &[u8]) -> Result<(), Error> {
        let permit = self.0.clone().try_acquire_many_owned(chunk.len() as u32);
        loaded.permits.push(permit.or(Err(Error::TooMuchLoaded))?);
        loaded.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

/// Bytes that count against [`LOADED_BYTES_MAX`] until they are dropped.
#[derive(Debug, Default)]
pub struct Loaded {
    bytes: Vec<u8>,
    permits: Vec<OwnedSemaphorePermit>,
}

impl Deref for Loaded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_count_until_they_are_dropped() {
        let (budget, [mut one, mut other]) = (LoadBudget::new(4), <[Loaded; 2]>::default());
        budget.append(&mut one, b"ab").unwrap();
        budget.append(&mut one, b"c").unwrap();
        assert_eq!(budget.append(&mut other, b"de"), Err(Error::TooMuchLoaded));
        assert_eq!(&*one, b"abc");
        drop(one);
        assert_eq!(budget.append(&mut other, b"defg"), Ok(()));
    }
}
