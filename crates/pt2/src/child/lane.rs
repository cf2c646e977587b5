//! The child's side of the memory that it shares with the server.

use std::fs::File;
use std::io;

use anyhow::Result;
use cudarc::driver::sys::{cuMemHostRegister_v2, cuMemHostUnregister};
use memmap2::MmapMut;

use super::torch::{Handle, Torch};
use crate::protocol::{Placed, map_lane};

/// Pinning takes time, so it starts with enough for a small model.
const PINNED_BYTES_MIN: usize = 1 << 20;

pub struct Lane {
    memory: MmapMut,
    /// How much of it a GPU can reach directly, which makes copies several times faster.
    /// `None` on the CPU, and once the driver has refused to pin it.
    pinned_bytes: Option<usize>,
}

impl Lane {
    pub fn map(memory: &File, index: usize, is_for_gpu: bool) -> io::Result<Self> {
        Ok(Self { memory: map_lane(memory, index)?, pinned_bytes: is_for_gpu.then_some(0) })
    }

    /// A tensor whose bytes are the lane's.
    pub fn view(&mut self, torch: &'static Torch, placed: &Placed) -> Result<Handle> {
        self.pin(placed.bytes.end)?;
        let data = self.memory[placed.bytes.clone()].as_mut_ptr();
        // SAFETY: `Placed::after` made the range fit the shape, and lanes stay mapped until the exit.
        unsafe { torch.view(data, placed.datatype, &placed.shape) }
    }

    fn pin(&mut self, bytes: usize) -> Result<()> {
        let Some(pinned) = self.pinned_bytes.as_mut().filter(|it| **it < bytes) else {
            return Ok(());
        };
        let start = self.memory.as_mut_ptr().cast();
        let bytes = bytes.next_power_of_two().max(PINNED_BYTES_MIN);
        // SAFETY: a lane's size is a power of two, so the range is mapped. No copy is under way,
        // because each one is waited for.
        let registered = unsafe {
            if std::mem::take(pinned) > 0 {
                cuMemHostUnregister(start).result()?;
            }
            cuMemHostRegister_v2(start, bytes, 0).result()
        };
        if let Err(error) = registered {
            eprintln!(
                "cannot pin {bytes} bytes, so copies to and from the GPU are slower: {error}"
            );
        }
        self.pinned_bytes = registered.ok().map(|()| bytes);
        Ok(())
    }
}
