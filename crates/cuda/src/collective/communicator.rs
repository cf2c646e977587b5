//! One NCCL communicator, which any thread may abort.

use std::{
    ffi::CStr,
    ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
    time::Duration,
};

use baton_core::Placement;
use cudarc::nccl::sys::{self, ncclDataType_t::*, ncclRedOp_t::ncclSum, ncclResult_t};

use super::wait_until;
use crate::{
    CudaError,
    error::Result,
    runtime::{Address, Gpu, Stream, libraries::Nccl},
};

pub const ID_BYTES: usize = size_of::<sys::ncclUniqueId>();
/// A call only enqueues, so one that lasts this long is stuck behind a kernel that waits for a peer.
const CALL_PATIENCE: Duration = Duration::from_secs(1);

fn check(status: ncclResult_t) -> Result<()> {
    if status == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    let nccl = Nccl::get()?;
    // SAFETY: NCCL returns a static string for any status.
    let text = unsafe { CStr::from_ptr((nccl.ncclGetErrorString)(status)) };
    Err(CudaError::Nccl(text.to_string_lossy().into_owned()))
}

/// Starts listening for the ranks of a new communicator, and says where.
pub fn new_id() -> Result<[u8; ID_BYTES]> {
    let nccl = Nccl::get()?;
    let mut id = sys::ncclUniqueId { internal: [0; ID_BYTES] };
    // SAFETY: `id` outlives the call.
    check(unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
    Ok(bytemuck::cast(id.internal))
}

/// One thread at a time makes calls on it.
pub struct Communicator {
    gpu: Gpu,
    nccl: &'static Nccl,
    /// Null once it is aborted.
    raw: AtomicPtr<sys::ncclComm>,
    in_call: AtomicBool,
}

impl Communicator {
    /// Blocks until every rank has called it with the same `id`.
    pub fn connect(gpu: &Gpu, placement: Placement, id: [u8; ID_BYTES]) -> Result<Self> {
        let nccl = Nccl::get()?;
        let (mut raw, id) = (ptr::null_mut(), sys::ncclUniqueId { internal: bytemuck::cast(id) });
        // SAFETY: `raw` outlives the call.
        check(unsafe {
            (nccl.ncclCommInitRank)(&mut raw, placement.size as i32, id, placement.rank as i32)
        })?;
        Ok(Self {
            gpu: gpu.clone(),
            nccl,
            raw: AtomicPtr::new(raw),
            in_call: AtomicBool::new(false),
        })
    }

    /// Ends its running kernels at once, then blocks until every graph that uses it is dropped.
    pub fn abort(&self) {
        let raw = self.raw.swap(ptr::null_mut(), SeqCst);
        if raw.is_null() || self.gpu.bind().is_err() {
            return;
        }
        let _ = wait_until(CALL_PATIENCE, || Ok(!self.in_call.load(SeqCst)));
        // SAFETY: the swap made this the last use: no call starts after it, and one that had started
        // is over, or is blocked in the way that NCCL lets another thread's abort end.
        if let Err(error) = check(unsafe { (self.nccl.ncclCommAbort)(raw) }) {
            tracing::warn!(%error, "a communicator did not end cleanly");
        }
    }

    fn call(&self, call: impl FnOnce(sys::ncclComm_t) -> ncclResult_t) -> Result<()> {
        self.in_call.store(true, SeqCst);
        let raw = self.raw.load(SeqCst);
        let status = (!raw.is_null()).then(|| call(raw));
        self.in_call.store(false, SeqCst);
        check(status.ok_or_else(|| CudaError::Group("the group has been dissolved".into()))?)
    }

    /// For a call within a pass, whose results count for nothing after an abort. The pass must still be
    /// launched to its end, or the rank's other shards would wait for it.
    fn call_in_pass(&self, call: impl FnOnce(sys::ncclComm_t) -> ncclResult_t) -> Result<()> {
        self.call(call)
            .or_else(|error| if self.raw.load(SeqCst).is_null() { Ok(()) } else { Err(error) })
    }

    /// Fails if NCCL has lost a peer.
    pub fn check_connections(&self) -> Result<()> {
        let mut status = ncclResult_t::ncclSuccess;
        // SAFETY: the communicator is live during the call, and `status` outlives it.
        self.call(|raw| unsafe { (self.nccl.ncclCommGetAsyncError)(raw, &mut status) })?;
        check(status)
    }

    /// Replaces 64-bit `words` with their sums over the ranks.
    pub fn sum(&self, stream: &Stream, at: Address, words: usize) -> Result<()> {
        self.sum_of(ncclUint64, stream, at, words)
    }

    pub fn sum_float(&self, stream: &Stream, at: Address) -> Result<()> {
        self.sum_of(ncclFloat32, stream, at, 1)
    }

    fn sum_of(
        &self,
        kind: sys::ncclDataType_t,
        stream: &Stream,
        at: Address,
        count: usize,
    ) -> Result<()> {
        let (at, stream) = (at.as_ptr(), stream.raw().cast());
        // SAFETY: the communicator is live during the call, and only the device follows the address.
        self.call(|raw| unsafe {
            (self.nccl.ncclAllReduce)(at, at, count, kind, ncclSum, raw, stream)
        })
    }

    /// Takes what `root` broadcasts. NCCL sends any type as its bytes.
    pub fn listen(&self, stream: &Stream, to: Address, bytes: usize, root: u32) -> Result<()> {
        let (to, root, stream) = (to.as_ptr(), root as i32, stream.raw().cast());
        // SAFETY: as in `sum_of`.
        self.call(|raw| unsafe {
            (self.nccl.ncclBroadcast)(to, to, bytes, ncclUint8, root, raw, stream)
        })
    }

    /// `peer` must receive as many bytes.
    pub fn send(&self, stream: &Stream, from: Address, bytes: usize, peer: u32) -> Result<()> {
        // SAFETY: as in `sum_of`.
        self.call(|raw| unsafe {
            (self.nccl.ncclSend)(
                from.as_ptr(),
                bytes,
                ncclUint8,
                peer as i32,
                raw,
                stream.raw().cast(),
            )
        })
    }

    pub fn receive(&self, stream: &Stream, to: Address, bytes: usize, peer: u32) -> Result<()> {
        // SAFETY: as in `sum_of`.
        self.call(|raw| unsafe {
            (self.nccl.ncclRecv)(
                to.as_ptr(),
                bytes,
                ncclUint8,
                peer as i32,
                raw,
                stream.raw().cast(),
            )
        })
    }

    /// Gives every rank the `bytes` of each, in rank order.
    pub fn gather(&self, stream: &Stream, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: as in `sum_of`.
        self.call_in_pass(|raw| unsafe {
            (self.nccl.ncclAllGather)(
                from.as_ptr(),
                to.as_ptr(),
                bytes,
                ncclUint8,
                raw,
                stream.raw().cast(),
            )
        })
    }

    /// Gives rank `r` the sum over the ranks of their part `r`, of `bytes`. The sum is of integers, so
    /// any value added to zeros keeps its bits.
    pub fn sum_and_scatter(
        &self,
        stream: &Stream,
        from: Address,
        to: Address,
        bytes: usize,
    ) -> Result<()> {
        let (from, to) = (from.as_ptr(), to.as_ptr());
        // SAFETY: as in `sum_of`.
        self.call_in_pass(|raw| unsafe {
            (self.nccl.ncclReduceScatter)(
                from,
                to,
                bytes / 4,
                ncclUint32,
                ncclSum,
                raw,
                stream.raw().cast(),
            )
        })
    }
}
