//! Keeps a read of a mapped file from killing the process.
//!
//! The system raises SIGBUS at a page that it cannot read, as after the file was cut short. The
//! handler here puts zeros in place of that mapping and records the fault. The read then goes on,
//! and the load ends with an ordinary error.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    mem, ptr,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

/// The guarded mappings, by their first address.
static REGIONS: Mutex<BTreeMap<usize, Region>> = Mutex::new(BTreeMap::new());
/// What handled the signal before.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

struct Region {
    len: usize,
    faulted: bool,
}

/// Guards one mapping until it is dropped.
pub(super) struct FaultGuard {
    start: usize,
}

impl FaultGuard {
    /// # Safety
    /// `mapping` must be the whole of a read-only mapping, which outlives the guard.
    pub unsafe fn new(mapping: &[u8]) -> Self {
        PREVIOUS.get_or_init(install_handler);
        let start = mapping.as_ptr().addr();
        regions().insert(start, Region { len: mapping.len(), faulted: false });
        Self { start }
    }

    /// If so, the mapping now holds zeros.
    pub fn has_faulted(&self) -> bool {
        regions()[&self.start].faulted
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        regions().remove(&self.start);
    }
}

/// The handler may take this lock too: a fault interrupts the thread that reads the mapping, and no
/// thread does that while it holds the lock.
fn regions() -> MutexGuard<'static, BTreeMap<usize, Region>> {
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the action that it replaces.
fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = mem::zeroed();
        action.sa_sigaction = handle as *const () as libc::sighandler_t;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        assert_eq!(libc::sigaction(libc::SIGBUS, &action, &mut previous), 0);
        previous
    }
}

/// When it returns, the thread repeats the read.
extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the system passes a valid `siginfo_t`, which for a fault holds its address.
    let address = unsafe { (*info).si_addr() }.addr();
    if !replace_with_zeros(address)
        && let Some(previous) = PREVIOUS.get()
    {
        // SAFETY: this puts back what the system gave us, which then gets the repeated fault.
        unsafe { libc::sigaction(signal, previous, ptr::null_mut()) };
    }
}

/// Returns false if no guarded mapping has `address`.
fn replace_with_zeros(address: usize) -> bool {
    let mut regions = regions();
    let nearest = regions.range_mut(..=address).next_back();
    let Some((&start, region)) = nearest.filter(|(start, region)| address < **start + region.len)
    else {
        return false;
    };
    region.faulted = true;
    let (start, flags) =
        (start as *mut c_void, libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED);
    // SAFETY: the range is one read-only mapping, which cannot end while its region is listed. It
    // stays readable throughout, and its owner unmaps it as before.
    unsafe { libc::mmap(start, region.len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}
