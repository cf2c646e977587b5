//! How the shards of one model give each other their columns, within a step's graph.

use std::{array, cell::Cell, sync::Arc};

use baton_core::{Placement, SHARDS_MAX, Shard};
use baton_engine::ShardLink;
use baton_model::Columns;

use super::{Communicator, communicator::ID_BYTES, rehearse};
use crate::{
    error::Result,
    runtime::{Address, Buffer, Kernel, Launch, Loader, Source, Stream, kernels::all_gather},
};

const CHUNK_BYTES: usize = 16;
/// The most that a shard sends in one launch. More rows take several.
const SLOT_BYTES: usize = 4 << 20;
/// A shard can be one launch ahead of another, so launches take turns between two inboxes. A pass
/// cannot know which of them the pass before ended with, so its first launch has a third.
const INBOXES: usize = 3;
const THREADS: usize = 512;
/// Few rows are spread over more blocks, which leaves room for the next kernel beside each.
const THREADS_FOR_FEW_ROWS: usize = 128;
/// Blocks that wait must leave most of a shared GPU to the shards that they wait for.
const BLOCKS_ON_SHARED_GPU: usize = 4;
/// Shards run the same launches, so one that is this far behind is lost.
const PATIENCE_NS: u64 = 20_000_000_000;

#[derive(Clone, Copy)]
pub enum Transport {
    /// Each shard stores straight into the others' memory.
    PeerMemory,
    /// The same, with some shards on one GPU.
    SharedGpu,
    Nccl([u8; ID_BYTES]),
}

/// Some rows, of which this shard has computed its part of the columns.
pub struct PartialRows {
    pub part: Address,
    /// Values from one row of `part` to the next.
    pub stride: usize,
    pub whole: Address,
    pub columns: Columns,
    pub value_bytes: usize,
    pub rows: usize,
    /// If the rows are sorted by expert, the choices that they belong to.
    pub choices: Option<Address>,
}

pub struct AllGather {
    link: ShardLink,
    transport: Transport,
    /// Those of every shard, in their order.
    inboxes: Vec<Arc<Buffer>>,
    communicator: Option<Communicator>,
    kernel: Kernel,
    /// In this pass so far.
    launches: Cell<usize>,
}

pub fn source(shards: usize) -> Source {
    Source::new(all_gather::FILE).with("SHARDS", shards)
}

impl AllGather {
    /// Blocks until every shard has called it.
    pub fn connect(
        loader: &Loader,
        stream: &Stream,
        link: &ShardLink,
        transport: Transport,
    ) -> Result<Self> {
        let (gpu, Shard { index, count }) = (stream.gpu(), link.shard);
        let own = Buffer::new(gpu, INBOXES * count * SLOT_BYTES)?;
        own.fill(stream, u8::MAX)?;
        stream.wait()?;
        let inboxes = link.all_gather(own)?;
        let communicator = if let Transport::Nccl(id) = transport {
            let place =
                Placement { rank: index as u32, size: count as u32, expert_parallel: false };
            let communicator = Communicator::connect(gpu, place, id)?;
            rehearse(gpu, &communicator, place, SLOT_BYTES)?;
            Some(communicator)
        } else {
            inboxes.iter().try_for_each(|inbox| gpu.enable_access_to(inbox.gpu()))?;
            None
        };
        let (link, kernel) = (link.clone(), loader.overlapping(source(count)));
        Ok(Self { link, transport, inboxes, communicator, kernel, launches: Cell::new(0) })
    }

    pub fn shard(&self) -> Shard {
        self.link.shard
    }

    pub fn begin_pass(&self) {
        self.launches.set(0);
    }

    /// Fills `rows.whole`. Every shard makes the same calls.
    pub fn run(&self, stream: &Stream, rows: PartialRows) -> Result<()> {
        let PartialRows { columns, value_bytes, .. } = rows;
        let (shard, chunks) =
            (self.link.shard, |values| (values * value_bytes / CHUNK_BYTES) as u32);
        let start = |index: usize| columns.owned(Shard { index, ..shard }).start;
        let width = chunks(columns.part(shard).len());
        let rows_each = SLOT_BYTES / CHUNK_BYTES / width as usize;
        for first_row in (0..rows.rows).step_by(rows_each) {
            let args = all_gather::Args {
                part: rows.part,
                whole: rows.whole,
                choices: rows.choices,
                outboxes: [None; SHARDS_MAX],
                inbox: None,
                patience_ns: PATIENCE_NS,
                starts: array::from_fn(|index| chunks(start(index))),
                slot_chunks: (SLOT_BYTES / CHUNK_BYTES) as u32,
                first_row: first_row as u32,
                rows: rows_each.min(rows.rows - first_row) as u32,
                width,
                part_stride: chunks(rows.stride),
            };
            match &self.communicator {
                Some(communicator) => self.by_nccl(stream, communicator, args)?,
                None => self.by_peer_memory(stream, args)?,
            }
        }
        Ok(())
    }

    fn by_peer_memory(&self, stream: &Stream, mut args: all_gather::Args) -> Result<()> {
        let Shard { index, count } = self.link.shard;
        let turn = match self.launches.replace(self.launches.get() + 1) {
            0 => INBOXES - 1,
            launches => launches % 2,
        };
        let slot = |of: &Buffer, slot| of.address().offset((turn * count + slot) * SLOT_BYTES);
        let own = &self.inboxes[index];
        for (other, (outbox, inbox)) in args.outboxes.iter_mut().zip(&self.inboxes).enumerate() {
            // A shard that runs alone fills every slot of its own inbox.
            *outbox = Some(slot(inbox, if Arc::ptr_eq(inbox, own) { other } else { index }));
        }
        self.launch(stream, all_gather::Args { inbox: Some(slot(own, 0)), ..args })?;
        if matches!(self.transport, Transport::SharedGpu) {
            // A thread that ran ahead could fill the driver's queue, and keep the others from launching.
            self.link.barrier()?;
        }
        Ok(())
    }

    fn by_nccl(
        &self,
        stream: &Stream,
        communicator: &Communicator,
        args: all_gather::Args,
    ) -> Result<()> {
        let (index, slot_chunks) = (self.link.shard.index, args.rows * args.width);
        let (inbox, bytes) = (self.inboxes[index].address(), slot_chunks as usize * CHUNK_BYTES);
        let (own, mut sending) = (inbox.offset(index * bytes), args);
        sending.outboxes[index] = Some(own);
        self.launch(stream, sending)?;
        communicator.gather(stream, own, inbox, bytes)?;
        self.launch(stream, all_gather::Args { inbox: Some(inbox), slot_chunks, ..args })
    }

    fn launch(&self, stream: &Stream, args: all_gather::Args) -> Result<()> {
        let blocks_max = match self.transport {
            Transport::SharedGpu => BLOCKS_ON_SHARED_GPU,
            Transport::PeerMemory | Transport::Nccl(_) => stream.gpu().multiprocessors,
        };
        let chunks = (args.rows * args.width) as usize;
        let is_few = chunks <= blocks_max * THREADS_FOR_FEW_ROWS;
        let threads = if is_few { THREADS_FOR_FEW_ROWS } else { THREADS };
        let launch = Launch::new(chunks.div_ceil(threads).min(blocks_max), threads);
        self.kernel.launch(stream, launch, &args)
    }
}

impl Drop for AllGather {
    /// The graphs that use it must be gone.
    fn drop(&mut self) {
        self.communicator.iter().for_each(Communicator::abort);
    }
}
