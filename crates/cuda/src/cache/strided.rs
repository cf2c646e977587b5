//! Copies between the pool, where a page is spread over the planes, and memory that has it in one piece.

use std::{mem, ptr, sync::Arc};

use baton_core::{PageId, PlaneSlice};
use baton_engine::PageLayout;
use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_UNIFIED};

use super::Pool;
use crate::{
    error::Result,
    runtime::{Address, Buffer, Gpu, Stream},
};

/// The longest stride that the driver takes in a two-dimensional copy, on every supported GPU.
const PITCH_MAX: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

/// One shard's pool, which this keeps alive.
#[derive(Clone)]
pub struct Pages {
    buffer: Arc<Buffer>,
    count: usize,
    slice: PlaneSlice,
    /// Of a whole page.
    pub layout: PageLayout,
}

impl Pages {
    pub fn of(pool: &Pool) -> Self {
        let layout = PageLayout { planes: pool.planes, plane_bytes: pool.slice.whole_bytes };
        Self { buffer: pool.buffer.clone(), count: pool.pages, slice: pool.slice.clone(), layout }
    }

    pub fn gpu(&self) -> &Gpu {
        self.buffer.gpu()
    }

    /// Starts copying the shard's slice of each page out to its address, or in from there.
    ///
    /// # Safety
    /// Each address has room for a page. Until the stream has passed the copies, that memory and
    /// `self` stay alive, and the host leaves it alone.
    pub unsafe fn copy(
        &self,
        stream: &Stream,
        places: impl Iterator<Item = (PageId, Address)>,
        direction: Direction,
    ) -> Result<()> {
        let (planes, PlaneSlice { whole_bytes, held, owned }) = (self.layout.planes, &self.slice);
        let copied = if direction == Direction::Out { owned } else { held };
        let (width, stride) = (copied.len(), self.count * held.len());
        let sides = places.map(|(PageId(page), packed)| {
            assert!((page as usize) < self.count, "beyond the KV pool");
            let start = page as usize * held.len() + copied.start - held.start;
            let spread = (self.buffer.address().offset(start), stride);
            let packed = (packed.offset(copied.start), *whole_bytes);
            match direction {
                Direction::Out => [spread, packed],
                Direction::In => [packed, spread],
            }
        });
        if stride <= PITCH_MAX {
            for [from, to] in sides {
                // SAFETY: the rows are within the pool, as checked, and within a page, as promised.
                unsafe { sys::cuMemcpy2DAsync_v2(&rows(from, to, width, planes), stream.raw()) }
                    .result()?;
            }
            return Ok(());
        }
        let row = |sides: [(Address, usize); 2], plane: usize| -> (u64, u64) {
            sides.map(|(start, pitch)| start.offset(plane * pitch).raw()).into()
        };
        let rows = sides.flat_map(|sides| (0..planes).map(move |plane| row(sides, plane)));
        // SAFETY: as above.
        unsafe { copy_batch(stream, rows.unzip(), width) }
    }
}

/// Starts a copy of `width` bytes between each pair of addresses. A call for each would take longer
/// than the copies do.
///
/// # Safety
/// The memory is as [`Pages::copy`] needs it.
unsafe fn copy_batch(
    stream: &Stream,
    (mut from, mut to): (Vec<u64>, Vec<u64>),
    width: usize,
) -> Result<()> {
    let mut sizes = vec![width; from.len()];
    // SAFETY: all zeros are valid attributes, which give no hints.
    let mut attributes: sys::CUmemcpyAttributes = unsafe { mem::zeroed() };
    attributes.srcAccessOrder = sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    attributes.flags = sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32;
    let (count, from, to) = (from.len(), from.as_mut_ptr(), to.as_mut_ptr());
    let (sizes, stream) = (sizes.as_mut_ptr(), stream.raw());
    // SAFETY: the three lists have `count` entries, and the driver reads them before it returns.
    let status = unsafe {
        sys::cuMemcpyBatchAsync_v2(to, from, sizes, count, &mut attributes, &mut 0, 1, stream)
    };
    Ok(status.result()?)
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
        srcDevice: from.0.raw(),
        srcArray: ptr::null_mut(),
        srcPitch: from.1,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: to.0.raw(),
        dstArray: ptr::null_mut(),
        dstPitch: to.1,
        WidthInBytes: width,
        Height: height,
    }
}
