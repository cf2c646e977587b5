//! Notices a link that has gone silent.

use std::time::Duration;

pub const WATCHDOG_TICK: Duration = Duration::from_millis(500);
/// Five of a worker's heartbeats, which do not wait for its steps.
pub const SILENCE_MAX: Duration = Duration::from_secs(5);

/// Counts ticks instead of reading a clock. A gateway that was itself paused has seen one tick,
/// however long the pause, so it does not blame its workers.
#[derive(Debug, Default)]
pub struct Watchdog {
    silent_ticks: u32,
}

impl Watchdog {
    pub fn heard(&mut self) {
        self.silent_ticks = 0;
    }

    /// Call it every [`WATCHDOG_TICK`], and never make up for a missed call. True once the link is
    /// to be given up.
    pub fn tick(&mut self) -> bool {
        self.silent_ticks += 1;
        WATCHDOG_TICK * self.silent_ticks > SILENCE_MAX
    }
}
