//! Measures the memory that a piece of work takes.
//!
//! llguidance reports only a part of what it holds, so every program that links this crate gets an
//! allocator that counts for each thread. It is the system's allocator otherwise.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

thread_local! {
    /// Falls as this thread allocates and rises as it frees. An allocation beyond it fails.
    static BYTES_LEFT: Cell<isize> = const { Cell::new(isize::MAX / 2) };
}

/// The result of `work`, and how many more bytes it allocated than it freed on this thread.
pub(crate) fn measure<T>(work: impl FnOnce() -> T) -> (T, isize) {
    let before = BYTES_LEFT.get();
    let result = work();
    (result, before - BYTES_LEFT.get())
}

/// Makes the process abort if this thread ever holds `bytes` more than it does now.
pub(crate) fn abort_beyond(bytes: usize) {
    BYTES_LEFT.set(bytes as isize);
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[inline(always)]
fn counted(growth: isize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    BYTES_LEFT.with(|left| {
        let block = if growth <= left.get() { allocate() } else { ptr::null_mut() };
        if !block.is_null() {
            left.set(left.get() - growth);
        }
        block
    })
}

// SAFETY: every call goes to `System` unchanged, or reports a failure. The counter is initialised as
// a constant and has no destructor, so using it neither allocates nor panics.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantees are those that `System` needs.
        counted(layout.size() as isize, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        counted(layout.size() as isize, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let growth = size as isize - layout.size() as isize;
        // SAFETY: `block` came from `System`, with this layout.
        counted(growth, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES_LEFT.with(|left| left.set(left.get() + layout.size() as isize));
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
