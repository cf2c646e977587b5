//! Copies adapters into their slots, and tells the device which rows have which.

use std::{iter, time::Instant};

use baton_core::{AdapterSlot, AdapterWeights, StepAdapters, StepPlan};
use baton_engine::{DeviceError, STEPS_IN_FLIGHT_MAX};
use rayon::prelude::*;

use super::{
    Sites, SlotMemory,
    image::{Block, chunks},
    tiles,
};
use crate::{
    CudaError,
    error::Result,
    runtime::{Asleep, Buffer, Event, Gpu, Pinned, Stream},
    step::logit_rows,
};

/// Enough blocks for all cores to round at once.
const STAGE_BYTES: usize = 16 << 20;

struct Stage {
    pinned: Pinned,
    sent: Event,
}

pub struct Adapters {
    sites: Sites,
    /// For each slot that has an adapter, the chunks of its highest rank.
    held: Vec<Option<usize>>,
    /// Loads pass the step in flight, which uses none of their slots.
    copies: Stream,
    /// One is filled while the other is on its way.
    stages: [Stage; 2],
    /// The lists of each step in flight.
    flights: Vec<Pinned>,
    words: Vec<u32>,
}

impl Adapters {
    /// Allocates the slots for all `sites`.
    pub fn new(gpu: &Gpu, sites: Sites) -> Result<Self> {
        let (slots, slot_bytes) = (sites.limits.slots as usize, sites.layout.slot_bytes());
        let buffer = Buffer::sleeping_as(gpu, slots * slot_bytes, Asleep::Zeroed);
        let buffer = buffer.map_err(|error| match error {
            CudaError::OutOfMemory { needed_mib, free_mib } => CudaError::DoesNotFit(format!(
                "{slots} adapters of rank {} need {needed_mib} MiB on the GPU, and {free_mib} MiB are \
                 free; lower --max-loras or --max-lora-rank",
                sites.limits.max_rank
            )),
            other => other,
        })?;
        tracing::info!("{slots} slots for adapters take {} MiB", buffer.bytes().div_ceil(1 << 20));
        let is_first = sites.memory.set(SlotMemory { buffer, slot_bytes }).is_ok();
        assert!(is_first, "the slots are allocated once");

        let stage_bytes = STAGE_BYTES.min(slot_bytes).max(sites.layout.block_bytes_max());
        let stage = || -> Result<_> {
            Ok(Stage { pinned: Pinned::new(gpu, stage_bytes / 4)?, sent: Event::new(gpu)? })
        };
        let list_bytes: usize = sites.lists.iter().map(|list| list.buffer().bytes()).sum();
        let flight = |_| Pinned::new(gpu, list_bytes / 4);
        Ok(Self {
            held: vec![None; slots],
            copies: Stream::new(gpu)?,
            stages: [stage()?, stage()?],
            flights: (0..STEPS_IN_FLIGHT_MAX).map(flight).collect::<Result<_>>()?,
            words: Vec::new(),
            sites,
        })
    }

    /// Takes in the plan's loads, and starts copying its tiles. The pass has room for `tokens` and `logits`.
    pub fn send(
        &mut self,
        stream: &Stream,
        plan: &StepPlan,
        [tokens, logits]: [usize; 2],
        flight: usize,
    ) -> Result<()> {
        let StepAdapters { loads, unloads, rows } = &plan.adapters;
        unloads.iter().for_each(|slot| self.held[slot.0 as usize] = None);
        loads.iter().try_for_each(|(slot, weights)| self.load(*slot, weights))?;
        let mut held = rows.iter().flatten().map(|slot| self.held[slot.0 as usize]);
        let chunks = held.try_fold(0, |most, chunks| Some(most.max(chunks?)));
        let chunks = chunks.ok_or(DeviceError("an adapter's slot is empty".into()))?;

        let of_row = |row: usize| rows.get(row).copied().flatten();
        let of_tokens = (plan.rows.iter().enumerate())
            .flat_map(|(at, row)| iter::repeat_n(of_row(at), row.input.num_tokens() as usize));
        self.words.clear();
        tiles::encode(of_tokens, chunks, tokens, &mut self.words);
        let first_end = size_of_val(&self.words[..]);
        if logits < tokens {
            let of_logits = logit_rows(plan).map(|logits| of_row(logits.row));
            tiles::encode(of_logits, chunks, logits, &mut self.words);
        }
        let pinned = &mut self.flights[flight];
        pinned.store(&self.words)?;
        let ranges = [0..first_end, first_end..size_of_val(&self.words[..])];
        let mut lists = ranges.into_iter().zip(&self.sites.lists).filter(|it| !it.0.is_empty());
        lists.try_for_each(|(bytes, list)| pinned.send(stream, bytes, list.buffer(), 0))
    }

    fn load(&mut self, AdapterSlot(slot): AdapterSlot, weights: &AdapterWeights) -> Result<()> {
        let (began, blocks) = (Instant::now(), self.sites.layout.blocks(weights));
        let SlotMemory { buffer, slot_bytes } = self.sites.memory.get().expect("it is allocated");
        let (mut left, mut offset) = (&blocks[..], slot as usize * slot_bytes);
        while !left.is_empty() {
            self.stages.swap(0, 1);
            let Stage { pinned, sent } = &mut self.stages[0];
            sent.wait()?;
            let bytes = fill(bytemuck::cast_slice_mut(pinned.words_mut()), &mut left);
            pinned.send(&self.copies, 0..bytes, buffer, offset)?;
            sent.record(&self.copies)?;
            offset += bytes;
        }
        self.copies.wait()?;
        self.held[slot as usize] = Some(chunks(weights.max_rank() as usize));
        tracing::debug!(slot, elapsed = ?began.elapsed(), "an adapter is on the GPU");
        Ok(())
    }
}

/// Writes as many of the first `blocks` as fit, on all cores, and takes them off. Returns their bytes.
fn fill(mut room: &mut [u8], blocks: &mut &[Block]) -> usize {
    let (whole, mut jobs) = (room.len(), Vec::new());
    while let Some(block) = blocks.first()
        && let Some(to) = room.split_off_mut(..block.bytes())
    {
        jobs.push((block, to));
        *blocks = &blocks[1..];
    }
    jobs.into_par_iter().for_each(|(block, to)| block.write(to));
    whole - room.len()
}
