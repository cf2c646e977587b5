//! A worker's rank in the NCCL communicator through which a trainer broadcasts its weights.

use std::{sync::Arc, thread, time::Duration};

use baton_core::Placement;
use baton_engine::{Abort, Broadcasts, DeviceError, TrainerGroup};

use super::Communicator;
use crate::{
    error::Result,
    runtime::{Gpu, Pinned, Stream, libraries::Nccl},
};

const POLL_INTERVAL: Duration = Duration::from_micros(50);

pub struct TrainerLink {
    communicator: Arc<Communicator>,
    stream: Stream,
    /// NCCL writes straight to the host, so a transfer needs no room on the GPU.
    landing: Pinned,
    abort: Abort,
}

impl TrainerLink {
    pub fn check_library() -> Result<()> {
        Nccl::get().map(drop)
    }

    /// Blocks until every rank has joined. Only from then on does `abort` end a wait.
    pub fn join(ordinal: usize, group: &TrainerGroup, abort: &Abort) -> Result<Self, DeviceError> {
        let gpu = Gpu::open(ordinal)?;
        let (stream, landing) = (Stream::new(&gpu)?, Pinned::new(&gpu, 1)?);
        let place = Placement { rank: group.rank, size: group.size, expert_parallel: false };
        let version = Nccl::get()?.version();
        let communicator = Communicator::connect(&gpu, place, group.id).map_err(|error| {
            DeviceError(format!(
                "{error}. The trainer needs this worker's version of NCCL, {version}, and on the \
                 same GPU another NCCL_HOSTID"
            ))
        });
        let communicator = Arc::new(communicator?);
        let to_abort = communicator.clone();
        abort.on_fire(move || to_abort.abort());
        let link = Self { communicator, stream, landing, abort: abort.clone() };
        // The protocol starts with this sum of zeros.
        link.communicator.sum_float(&link.stream, link.landing.address())?;
        link.wait().map(|()| link)
    }

    fn wait(&self) -> Result<(), DeviceError> {
        while !self.stream.is_idle()? {
            self.abort.check()?;
            self.communicator.check_connections()?;
            thread::sleep(POLL_INTERVAL);
        }
        // A kernel that was aborted or lost its peer ends like any other.
        self.abort.check()?;
        Ok(self.communicator.check_connections()?)
    }
}

impl Broadcasts for TrainerLink {
    fn receive(&mut self, root: u32, bytes: usize) -> Result<&[u8], DeviceError> {
        let (gpu, words) = (self.stream.gpu(), bytes.div_ceil(size_of::<u32>()));
        gpu.bind()?;
        if self.landing.words().len() < words {
            self.landing = Pinned::new(gpu, words)?;
        }
        let started = self.communicator.listen(&self.stream, self.landing.address(), bytes, root);
        self.abort.check()?;
        started?;
        self.wait()?;
        Ok(&bytemuck::cast_slice(self.landing.words())[..bytes])
    }
}

impl Drop for TrainerLink {
    /// Freeing `landing` waits for the kernel that writes to it.
    fn drop(&mut self) {
        self.communicator.abort();
    }
}
