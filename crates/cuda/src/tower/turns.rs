//! How a tower shares the GPU with the steps.
//!
//! Both fill every multiprocessor, so while they run together each of a step's hundreds of kernels waits
//! for one of the tower's. A long encoding therefore takes turns: it runs for a while, and then leaves
//! the GPU to the steps for as long.

use std::{
    thread,
    time::{Duration, Instant},
};

use baton_engine::EncodingSignals;

use crate::{
    error::Result,
    runtime::{Event, Gpu, Stream},
};

/// About one step of decoding. On Hopper, an image of a million pixels needs less.
const TURN: Duration = Duration::from_millis(20);

pub struct Turns<'a> {
    signals: &'a EncodingSignals,
    began: Instant,
    /// The ends of the last two blocks.
    ends: [Event; 2],
}

impl<'a> Turns<'a> {
    pub fn new(gpu: &Gpu, signals: &'a EncodingSignals) -> Result<Self> {
        Ok(Self { signals, began: Instant::now(), ends: [Event::new(gpu)?, Event::new(gpu)?] })
    }

    /// Follows the launches of each block. It waits for the block before, so the host stays one ahead of
    /// the device. If the encoding is cancelled, it waits for all and says no.
    pub fn may_go_on(&mut self, stream: &Stream) -> Result<bool> {
        self.ends.swap(0, 1);
        self.ends[1].record(stream)?;
        self.ends[0].wait()?;
        if self.signals.is_cancelled() {
            return stream.wait().map(|()| false);
        }
        if self.began.elapsed() > TURN {
            if self.signals.steps_are_running() {
                stream.wait()?;
                thread::sleep(self.began.elapsed());
            }
            self.began = Instant::now();
        }
        Ok(true)
    }
}
