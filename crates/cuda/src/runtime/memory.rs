//! Device memory and pinned host memory.

use std::{num::NonZeroU64, ops::Range, ptr::NonNull, slice, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{DriverError, result, sys};

use super::{Asleep, Gpu, Ledger, Stream, allocation::Allocation};
use crate::error::Result;

/// A place in memory that kernels can reach. The host never follows one. A kernel sees an
/// `Option<Address>` as a pointer that may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(NonZeroU64);

impl Address {
    pub(super) fn new(raw: u64) -> Self {
        Self(NonZeroU64::new(raw).expect("the driver allocates nothing at null"))
    }

    /// With unified addressing, which every supported GPU has, it is the host's own pointer.
    pub fn of_host(pointer: *const u8) -> Self {
        Self::new(pointer as u64)
    }

    pub fn raw(self) -> u64 {
        self.0.get()
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(bytes as u64))
    }

    pub fn as_ptr(self) -> *mut std::ffi::c_void {
        self.raw() as *mut _
    }
}

pub struct Buffer {
    gpu: Gpu,
    address: Address,
    bytes: usize,
    /// New weights take it over from the old.
    _memory: Option<Arc<Allocation>>,
}

/// Makes a copy or a fill, except in a rehearsal, where buffers have no memory.
fn transfer(call: impl FnOnce() -> Result<(), DriverError>) -> Result<()> {
    if Ledger::is_rehearsing() { Ok(()) } else { Ok(call()?) }
}

impl Buffer {
    /// The contents are arbitrary.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Self::sleeping_as(gpu, bytes, Asleep::Saved)
    }

    /// Only a buffer that a [`Ledger`] records can sleep.
    pub fn sleeping_as(gpu: &Gpu, bytes: usize, asleep: Asleep) -> Result<Self> {
        /// Aligned for any use, and never mapped.
        const NOWHERE: u64 = 1 << 12;
        let memory = Ledger::allocate(gpu, bytes, asleep)?;
        let address = memory.as_ref().map_or(Address::new(NOWHERE), |memory| memory.address);
        Ok(Self { gpu: gpu.clone(), address, bytes, _memory: memory })
    }

    pub fn zeroed(stream: &Stream, bytes: usize) -> Result<Self> {
        let buffer = Self::new(stream.gpu(), bytes)?;
        buffer.fill(stream, 0)?;
        Ok(buffer)
    }

    pub fn holding<T: Pod>(stream: &Stream, values: &[T]) -> Result<Self> {
        let buffer = Self::new(stream.gpu(), size_of_val(values))?;
        buffer.write(stream, values)?;
        Ok(buffer)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn fill(&self, stream: &Stream, byte: u8) -> Result<()> {
        // SAFETY: the range is this buffer, and freeing it waits for the device.
        transfer(|| unsafe {
            result::memset_d8_async(self.address.raw(), byte, self.bytes, stream.raw())
        })
    }

    /// Overwrites the first `bytes` with those of another buffer.
    pub fn copy_from(&self, stream: &Stream, from: &Self, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes.min(from.bytes));
        let (to, from) = (self.address.raw(), from.address.raw());
        // SAFETY: both ranges were checked, and freeing either buffer waits for the device.
        transfer(|| unsafe { result::memcpy_dtod_async(to, from, bytes, stream.raw()) })
    }

    /// Fills the buffer with copies of its first `bytes`.
    pub fn repeat_start(&self, stream: &Stream, mut bytes: usize) -> Result<()> {
        while bytes < self.bytes {
            let (to, count) = (self.address.offset(bytes).raw(), bytes.min(self.bytes - bytes));
            // SAFETY: both ranges are inside the buffer and apart, and freeing it waits for the device.
            transfer(|| unsafe {
                result::memcpy_dtod_async(to, self.address.raw(), count, stream.raw())
            })?;
            bytes += count;
        }
        Ok(())
    }

    /// Overwrites the start of the buffer, and waits for the stream.
    pub fn write<T: Pod>(&self, stream: &Stream, values: &[T]) -> Result<()> {
        assert!(size_of_val(values) <= self.bytes);
        // SAFETY: the values fit, and the copy is over before their borrow is.
        transfer(|| unsafe {
            result::memcpy_htod_async(self.address.raw(), values, stream.raw())
        })?;
        stream.wait()
    }

    /// Waits for the stream, and returns `count` values from byte `offset`.
    pub fn read<T: Pod>(&self, stream: &Stream, offset: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.read_into(stream, offset, &mut values).map(|()| values)
    }

    pub fn read_into<T: Pod>(
        &self,
        stream: &Stream,
        offset: usize,
        values: &mut [T],
    ) -> Result<()> {
        assert!(offset + size_of_val(values) <= self.bytes);
        let from = self.address.offset(offset).raw();
        // SAFETY: the range is inside the buffer, any bytes are a `T`, and the copy is over before
        // the borrow is.
        transfer(|| unsafe { result::memcpy_dtoh_async(values, from, stream.raw()) })?;
        stream.wait()
    }
}

/// Host memory that the device reads and writes in place. Its owner keeps an [`Event`] and does not
/// touch the words until the work that uses them is over.
///
/// [`Event`]: super::Event
pub struct Pinned {
    gpu: Gpu,
    start: NonNull<u32>,
    words: usize,
}

// SAFETY: the allocation has one owner and belongs to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(gpu: &Gpu, words: usize) -> Result<Self> {
        let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE;
        // SAFETY: the memory is zeroed below before anything reads it.
        let start = unsafe { result::malloc_host(4 * words.max(1), flags) }?;
        let start = NonNull::new(start.cast::<u32>()).expect("the driver reported success");
        // SAFETY: the allocation is page-aligned and has room for `words`.
        unsafe { start.write_bytes(0, words) };
        Ok(Self { gpu: gpu.clone(), start, words })
    }

    pub fn address(&self) -> Address {
        Address::of_host(self.start.as_ptr().cast())
    }

    pub fn words(&self) -> &[u32] {
        // SAFETY: the words are initialised and live as long as `self`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.words) }
    }

    pub fn words_mut(&mut self) -> &mut [u32] {
        // SAFETY: as in `words`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.words) }
    }

    /// Starts the memory with `words`. If they do not fit it grows, which waits for the device.
    pub fn store(&mut self, words: &[u32]) -> Result<()> {
        if words.len() > self.words {
            *self = Self::new(&self.gpu, words.len().next_power_of_two())?;
        }
        self.words_mut()[..words.len()].copy_from_slice(words);
        Ok(())
    }

    /// Starts copying some `bytes` to byte `offset` of a buffer.
    pub fn send(
        &self,
        stream: &Stream,
        bytes: Range<usize>,
        to: &Buffer,
        offset: usize,
    ) -> Result<()> {
        assert!(offset + bytes.len() <= to.bytes);
        let from = &bytemuck::cast_slice::<u32, u8>(self.words())[bytes];
        // SAFETY: both ranges were checked. The copy outlives the call, but dropping either side
        // waits for the device.
        transfer(|| unsafe {
            result::memcpy_htod_async(to.address.offset(offset).raw(), from, stream.raw())
        })
    }

    /// Starts copying the first `bytes` of a buffer to the start of this memory.
    pub fn receive(&mut self, stream: &Stream, from: &Buffer, bytes: usize) -> Result<()> {
        assert!(bytes <= from.bytes());
        let to = &mut bytemuck::cast_slice_mut::<u32, u8>(self.words_mut())[..bytes];
        // SAFETY: as in `send`.
        transfer(|| unsafe { result::memcpy_dtoh_async(to, from.address().raw(), stream.raw()) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's one owner, and the call waits for work that uses it.
        self.gpu.release(|| unsafe { result::free_host(self.start.as_ptr().cast()) });
    }
}
