//! Copies between the pool, where a page is spread over the planes, and memory that has it in one piece.

use std::{ptr, sync::Arc};

use baton_core::PageId;
use baton_engine::PageLayout;
use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_UNIFIED};

use super::Pool;
use crate::{
    error::Result,
    runtime::{Address, Buffer, Stream},
};

/// The longest stride that the driver takes in a two-dimensional copy, on every supported GPU.
const PITCH_MAX: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

/// A pool, which this keeps alive.
#[derive(Clone)]
pub struct Pages {
    buffer: Arc<Buffer>,
    count: usize,
    pub layout: PageLayout,
}

impl Pages {
    pub fn of(pool: &Pool) -> Self {
        let layout = PageLayout { planes: pool.planes, plane_bytes: pool.plane_bytes };
        Self { buffer: pool.buffer.clone(), count: pool.pages, layout }
    }

    /// Starts copying `pages` out to `packed`, end to end, or in from there.
    ///
    /// # Safety
    /// `packed` is pinned or device memory with room for the pages. Until the stream has passed the
    /// copies, it and `self` stay alive, and the host leaves it alone.
    pub unsafe fn copy(
        &self,
        stream: &Stream,
        pages: &[PageId],
        packed: Address,
        direction: Direction,
    ) -> Result<()> {
        assert!(pages.iter().all(|page| (page.0 as usize) < self.count), "beyond the KV pool");
        let PageLayout { planes, plane_bytes: width } = self.layout;
        let stride = self.count * width;
        let (height, pitch) = if stride <= PITCH_MAX { (planes, stride) } else { (1, width) };
        for (at, page) in pages.iter().enumerate() {
            for plane in (0..planes).step_by(height) {
                let spread = self.buffer.address().offset(plane * stride + page.0 as usize * width);
                let sides =
                    [(spread, pitch), (packed.offset((at * planes + plane) * width), width)];
                let [from, to] =
                    if direction == Direction::Out { sides } else { [sides[1], sides[0]] };
                // SAFETY: the rows are within the pool, as checked, and within `packed`, as promised.
                unsafe { sys::cuMemcpy2DAsync_v2(&rows(from, to, width, height), stream.raw()) }
                    .result()?;
            }
        }
        Ok(())
    }
}

/// Each side is an address, of the host's or the device's, and a pitch.
fn rows(
    from: (Address, usize),
    to: (Address, usize),
    width: usize,
    height: usize,
) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: from.0.as_ptr() as u64,
        srcArray: ptr::null_mut(),
        srcPitch: from.1,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: to.0.as_ptr() as u64,
        dstArray: ptr::null_mut(),
        dstPitch: to.1,
        WidthInBytes: width,
        Height: height,
    }
}
