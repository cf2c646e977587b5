//! The contract for replacing a device's weights, and for lending its memory to another program.

use std::any::Any;
use std::sync::{Arc, PoisonError, RwLock};

use crate::DeviceError;

/// Whole weights for an executor, one part for each shard, in a form that only its device knows.
///
/// Whatever can go wrong with their source has gone wrong while they were staged, beside the steps:
/// they have been checked and copied, and refer to no file or connection. So the source may be a
/// folder or a trainer. A device with no room for a second copy stages them in host memory.
pub struct StagedWeights(pub Vec<Box<dyn Any + Send>>);

pub type NcclId = [u8; 128];

/// A worker's place in the communicator of a trainer.
pub struct TrainerGroup {
    pub id: NcclId,
    pub rank: u32,
    pub size: u32,
}

/// What a trainer sends. After an error it is of no more use.
pub trait Broadcasts: Send {
    /// Blocks until the rank `root` has broadcast so many bytes.
    fn receive(&mut self, root: u32, bytes: usize) -> Result<&[u8], DeviceError>;
}

/// What becomes of the weights while a device sleeps. The KV pool's contents are lost either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SleepLevel {
    /// They wait in host memory.
    OffloadWeights,
    /// Only [`Executor::replace_weights`](crate::Executor::replace_weights) brings any back.
    DiscardWeights,
}

/// A part of a device's memory that can be taken back by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryPart {
    Weights,
    KvCache,
}

/// The fingerprint of the weights that an engine has now. Its clones follow it.
#[derive(Clone, Debug)]
pub(crate) struct Fingerprint(Arc<RwLock<String>>);

impl Fingerprint {
    pub fn new(fingerprint: String) -> Self {
        Self(Arc::new(fingerprint.into()))
    }

    pub fn get(&self) -> String {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set(&self, fingerprint: String) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = fingerprint;
    }
}
