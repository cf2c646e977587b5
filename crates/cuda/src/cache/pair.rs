//! Pages from one GPU to another by NCCL, through a buffer on each. NCCL never touches a pool, so a
//! send or receive that is aborted or stuck cannot reach pages that have been given back.

use std::{sync::Arc, thread, time::Duration};

use baton_core::{PageId, Placement};
use baton_engine::{Abort, DeviceError, DevicePair, PageStore, Pairing, Side};

use super::{Checksum, Store, copier::Copier, strided::Direction};
use crate::{
    collective::{self, Communicator},
    runtime::{Buffer, Stream},
};

const POLL_INTERVAL: Duration = Duration::from_micros(50);
const SENDER: u32 = 0;
const RECEIVER: u32 = 1;

struct Pair {
    /// Between the pools and `staging`.
    copier: Copier,
    page_bytes: usize,
    side: Side,
    communicator: Arc<Communicator>,
    stream: Stream,
    staging: Buffer,
    checksum: Checksum,
    sum: Buffer,
    /// In pages.
    capacity: usize,
    abort: Abort,
}

impl Pairing for Store {
    fn ticket(&self) -> Result<Vec<u8>, DeviceError> {
        self.gpu.bind()?;
        Ok(collective::new_id()?.into())
    }

    fn pair(
        &self,
        ticket: &[u8],
        side: Side,
        capacity: usize,
        abort: &Abort,
    ) -> Result<Box<dyn DevicePair>, DeviceError> {
        let id = ticket.try_into().map_err(|_| DeviceError("the ticket is not NCCL's".into()))?;
        self.gpu.bind()?;
        let stream = Stream::new(&self.gpu)?;
        let direction = if side == Side::Sender { Direction::Out } else { Direction::In };
        let (copier, page_bytes) =
            (Copier::new(&self.shards, direction)?, self.layout().page_bytes());
        let staging = Buffer::zeroed(&stream, capacity * page_bytes)?;
        let (checksum, sum) = (self.checksum.clone(), Buffer::new(&self.gpu, size_of::<u64>())?);
        let rank = if side == Side::Sender { SENDER } else { RECEIVER };
        let placement = Placement { rank, size: 2, expert_parallel: false };
        let communicator = Arc::new(Communicator::connect(&self.gpu, placement, id)?);
        let to_abort = communicator.clone();
        abort.on_fire(move || to_abort.abort());

        let abort = abort.clone();
        let pair = Pair {
            copier,
            page_bytes,
            side,
            communicator,
            stream,
            staging,
            checksum,
            sum,
            capacity,
            abort,
        };
        // NCCL makes its connections on their first use.
        pair.exchange(capacity)?;
        Ok(Box::new(pair))
    }
}

impl Pair {
    /// Sends the start of the staging buffer, or receives into it.
    fn exchange(&self, pages: usize) -> Result<(), DeviceError> {
        let (at, bytes) = (self.staging.address(), pages * self.page_bytes);
        match self.side {
            Side::Sender => self.communicator.send(&self.stream, at, bytes, RECEIVER)?,
            Side::Receiver => self.communicator.receive(&self.stream, at, bytes, SENDER)?,
        }
        while !self.stream.is_idle()? {
            self.abort.check()?;
            thread::sleep(POLL_INTERVAL);
        }
        // An aborted kernel ends like any other.
        self.abort.check()
    }

    fn stage(&self, pages: &[PageId]) -> Result<(), DeviceError> {
        let places = self.copier.end_to_end(pages, self.staging.address());
        // SAFETY: `transfer` has checked that the pages fit.
        Ok(unsafe { self.copier.copy(&places) }?)
    }
}

impl DevicePair for Pair {
    fn transfer(&mut self, pages: &[PageId]) -> Result<u64, DeviceError> {
        assert!(pages.len() <= self.capacity, "the pages do not fit the staging buffer");
        self.abort.check()?;
        self.stream.gpu().bind()?;
        if self.side == Side::Sender {
            self.stage(pages)?;
        }
        self.exchange(pages.len())?;
        if self.side == Side::Receiver {
            self.stage(pages)?;
        }
        let bytes = pages.len() * self.page_bytes;
        Ok(self.checksum.of(&self.stream, &self.staging, bytes, &self.sum)?)
    }
}
