//! A rank's NCCL communicators for one epoch of its group: one that agrees on each step, on a stream
//! of its own, and one for the exchange of expert parallelism, which is captured in the graphs.
//!
//! Two communicators deadlock if ranks start them in different orders, or if one connects while the
//! other runs. So both are connected before the first step, and only the step thread launches.

pub mod all_gather;
mod communicator;
mod trainer;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

pub use all_gather::{AllGather, PartialRows, Transport};
use baton_core::{PROPOSAL_WORDS, Placement, Shard};
use baton_engine::{Abort, Collective, DeviceError, JoinContext};
use communicator::ID_BYTES;
pub use communicator::{Communicator, new_id};
pub use trainer::TrainerLink;

use crate::{
    CudaError,
    error::Result,
    runtime::{Buffer, Gpu, Pinned, Stream},
};

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long aborted kernels, and the steps behind them, may take to end.
const DRAIN_PATIENCE: Duration = Duration::from_secs(20);

/// The ids of both communicators, for each of a rank's `shards`. A shard talks to the shards that have
/// its index in the other ranks.
pub fn ticket(shards: usize) -> Result<Vec<u8>> {
    Ok((0..2 * shards).map(|_| new_id()).collect::<Result<Vec<_>>>()?.concat())
}

/// Waits for what was launched before an abort.
pub fn drain(stream: &Stream) -> Result<()> {
    match wait_until(DRAIN_PATIENCE, || stream.is_idle())? {
        true => Ok(()),
        false => Err(CudaError::Group("the GPU is still stuck after its group's abort".into())),
    }
}

fn wait_until(patience: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !done()? {
        if began.elapsed() > patience {
            return Ok(false);
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(true)
}

/// The communicators end when the epoch's abort fires, as it does at the end of every epoch.
pub struct Membership {
    exchange: Option<Arc<Communicator>>,
}

impl Membership {
    /// `exchanged` is the most bytes in one exchange of experts, if there are any.
    ///
    /// NCCL cannot be interrupted while it waits for a rank to turn up, so that is left to a thread
    /// which an abort abandons.
    pub fn join(
        gpu: &Gpu,
        placement: Placement,
        shard: Shard,
        exchanged: Option<usize>,
        context: &JoinContext,
    ) -> Result<(Self, Agreement), DeviceError> {
        let ids = context.ticket.as_chunks::<ID_BYTES>().0.as_chunks().0;
        if context.ticket.len() != shard.count * 2 * ID_BYTES {
            return Err(DeviceError(format!(
                "rank 0 runs on {} GPU shards and this rank on {}; give every rank the same \
                 --tensor-parallel-size and kind of --device",
                ids.len(),
                shard.count
            )));
        }
        let [for_agreement, for_exchange] = ids[shard.index];
        let (gpu, abort, (sender, joined)) =
            (gpu.clone(), context.abort.clone(), mpsc::sync_channel(1));
        let connect_both = move || {
            gpu.bind()?;
            let connect = |id| {
                let communicator = Arc::new(Communicator::connect(&gpu, placement, id)?);
                let to_abort = communicator.clone();
                abort.on_fire(move || to_abort.abort());
                Ok::<_, CudaError>(communicator)
            };
            let agreement =
                Agreement::new(&gpu, connect(for_agreement)?, placement, abort.clone())?;
            let exchange = exchanged.map(|bytes| {
                let exchange = connect(for_exchange)?;
                rehearse(&gpu, &exchange, placement, bytes).map(|()| exchange)
            });
            Ok::<_, DeviceError>((Self { exchange: exchange.transpose()? }, agreement))
        };
        thread::spawn(move || drop(sender.send(connect_both())));
        loop {
            match joined.recv_timeout(POLL_INTERVAL) {
                Ok(joined) => return joined,
                Err(mpsc::RecvTimeoutError::Timeout) => context.abort.check()?,
                Err(_) => return Err(DeviceError("connecting to the group panicked".into())),
            }
        }
    }

    pub fn exchange(&self) -> Option<&Communicator> {
        self.exchange.as_deref()
    }
}

/// NCCL picks an algorithm by size, and connects each on its first use.
fn rehearse(
    gpu: &Gpu,
    exchange: &Communicator,
    placement: Placement,
    bytes_max: usize,
) -> Result<()> {
    /// Larger exchanges are done in the same way as this one.
    const BYTES_MAX: usize = 16 << 20;
    let (stream, largest) = (Stream::new(gpu)?, bytes_max.min(BYTES_MAX));
    let own = Buffer::zeroed(&stream, largest)?;
    let all = Buffer::zeroed(&stream, largest * placement.size as usize)?;
    for bytes in
        std::iter::successors(Some(largest), |&bytes| (bytes >= 1024).then_some(bytes / 64 * 4))
    {
        exchange.gather(&stream, own.address(), all.address(), bytes)?;
        exchange.sum_and_scatter(&stream, all.address(), own.address(), bytes)?;
    }
    stream.wait()
}

/// Sums the ranks' proposals in pinned memory, beside the step in flight.
pub struct Agreement {
    communicator: Arc<Communicator>,
    stream: Stream,
    table: Pinned,
    abort: Abort,
}

impl Agreement {
    fn new(
        gpu: &Gpu,
        communicator: Arc<Communicator>,
        placement: Placement,
        abort: Abort,
    ) -> Result<Self, DeviceError> {
        let words = placement.size as usize * PROPOSAL_WORDS;
        let (stream, table) = (Stream::new(gpu)?, Pinned::new(gpu, 2 * words)?);
        let mut agreement = Self { communicator, stream, table, abort };
        agreement.sum(&mut vec![0; words])?;
        Ok(agreement)
    }
}

impl Collective for Agreement {
    fn sum(&mut self, table: &mut [u64]) -> Result<(), DeviceError> {
        self.stream.gpu().bind()?;
        bytemuck::cast_slice_mut(self.table.words_mut()).copy_from_slice(table);
        self.communicator.sum(&self.stream, self.table.address(), table.len())?;
        while !self.stream.is_idle()? {
            self.abort.check()?;
            thread::yield_now();
        }
        table.copy_from_slice(bytemuck::cast_slice(self.table.words()));
        Ok(())
    }
}
