//! A list that the host sends to the device for each pass, without waiting for the pass before.

use bytemuck::Pod;

use crate::{
    error::Result,
    runtime::{Address, Buffer, Event, Gpu, Pinned, Stream},
};

pub struct Outbox {
    host: Pinned,
    device: Buffer,
    sent: Event,
}

impl Outbox {
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let (host, device) = (Pinned::new(gpu, bytes.div_ceil(4))?, Buffer::new(gpu, bytes)?);
        Ok(Self { host, device, sent: Event::new(gpu)? })
    }

    /// Waits only until the device has taken the list before.
    pub fn send<T: Pod>(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        self.sent.wait()?;
        self.host.store(bytemuck::cast_slice(values))?;
        self.host.send(stream, 0..size_of_val(values), &self.device, 0)?;
        self.sent.record(stream)
    }

    pub fn address(&self) -> Address {
        self.device.address()
    }
}
