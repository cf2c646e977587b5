//! The checksum of pages that never pass through the host.

use crate::{
    error::Result,
    runtime::{Buffer, Kernel, Launch, Loader, Source, Stream, kernels::checksum},
};

const THREADS: usize = 256;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const CHUNK_BYTES: usize = 16;

#[derive(Clone)]
pub struct Checksum(Kernel);

impl Checksum {
    pub fn new(loader: &Loader) -> Self {
        Self(loader.ordered(Source::new(checksum::FILE)))
    }

    /// Of the first `bytes` of `buffer`. It works in `sum`, and waits for the stream.
    pub fn of(&self, stream: &Stream, buffer: &Buffer, bytes: usize, sum: &Buffer) -> Result<u64> {
        assert!(bytes <= buffer.bytes() && bytes.is_multiple_of(CHUNK_BYTES));
        let chunks = (bytes / CHUNK_BYTES) as u64;
        let args = checksum::Args { bytes: buffer.address(), sum: sum.address(), chunks };
        let blocks = BLOCKS_PER_MULTIPROCESSOR * stream.gpu().multiprocessors;
        sum.fill(stream, 0)?;
        self.0.launch(stream, Launch::new(blocks, THREADS), &args)?;
        // The driver may keep the steps from launching while a read waits.
        stream.wait()?;
        Ok(sum.read(stream, 0, 1)?[0])
    }
}
