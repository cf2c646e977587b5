//! Streams, events and captured graphs.

use std::{mem, ptr};

use cudarc::driver::{result, sys};

use super::Gpu;
use crate::error::Result;

pub struct Stream {
    gpu: Gpu,
    raw: sys::CUstream,
}

// SAFETY: a stream belongs to its context, not to a thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Self { gpu: gpu.clone(), raw })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { result::stream::synchronize(self.raw) }?)
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(self.raw) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }

    /// The milliseconds that the device takes for what `enqueue` puts on this stream.
    pub fn time(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<f32> {
        let event = || Event::with_flags(&self.gpu, sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (event()?, event()?);
        start.record(self)?;
        enqueue()?;
        end.record(self)?;
        end.wait()?;
        // SAFETY: both events are live, and have been reached.
        Ok(unsafe { result::event::elapsed(start.raw, end.raw) }?)
    }

    #[cfg(feature = "gpu-tests")]
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.capture_over(None, enqueue)
    }

    /// Records what `enqueue` puts on this stream, without running it. An `earlier` graph of the same
    /// shape is kept, and only takes the new launches' parameters.
    pub fn capture_over(
        &self,
        earlier: Option<Graph>,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, and the capture is ended whatever `enqueue` returns. The
        // template is destroyed once, after the executable graph has copied it.
        unsafe {
            result::stream::begin_capture(self.raw, mode)?;
            let enqueued = enqueue();
            let template = result::stream::end_capture(self.raw);
            enqueued?;
            let (template, mut raw) = (template?, ptr::null_mut());
            let is_updated = |graph: &Graph| {
                let status = sys::cuGraphExecUpdate_v2(graph.raw, template, &mut mem::zeroed());
                status
                    .result()
                    .inspect_err(|why| tracing::debug!(?why, "a graph is made anew"))
                    .is_ok()
            };
            let graph = earlier.filter(is_updated).map(Ok).unwrap_or_else(|| {
                let made = sys::cuGraphInstantiateWithFlags(&mut raw, template, 0).result();
                made.map(|()| Graph { gpu: self.gpu.clone(), raw })
            });
            result::graph::destroy(template)?;
            let graph = graph?;
            result::graph::upload(graph.raw, self.raw)?;
            Ok(graph)
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is the stream's one owner; the driver lets queued work finish.
        self.gpu.release(|| unsafe { result::stream::destroy(self.raw) });
    }
}

pub struct Event {
    gpu: Gpu,
    raw: sys::CUevent,
}

// SAFETY: an event belongs to its context, not to a thread.
unsafe impl Send for Event {}

impl Event {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Self::with_flags(gpu, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with_flags(gpu: &Gpu, flags: sys::CUevent_flags) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), raw: result::event::create(flags)? })
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        Ok(unsafe { result::event::record(self.raw, stream.raw) }?)
    }

    /// Waits for the work before the latest `record`, if there was one.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        Ok(unsafe { result::event::synchronize(self.raw) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's one owner.
        self.gpu.release(|| unsafe { result::event::destroy(self.raw) });
    }
}

/// Holds addresses, so it must not be replayed once a buffer or kernel in it has been dropped.
pub struct Graph {
    gpu: Gpu,
    raw: sys::CUgraphExec,
}

// SAFETY: any thread may use a graph so long as only one does at a time, and it is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the graph and the stream are live.
        Ok(unsafe { result::graph::launch(self.raw, stream.raw) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the graph's one owner; the driver lets a running replay finish.
        self.gpu.release(|| unsafe { result::graph::exec_destroy(self.raw) });
    }
}
