//! Times steps for admission control.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use baton_core::StepSample;

use crate::{Engine, StepReport};

/// A step may be launched in one turn of the loop and collected in a later one, and a rank takes
/// several turns for each. So a step's time runs from the end of the step before to its own.
#[derive(Default)]
pub(super) struct StepTimer {
    /// The prefill tokens of each step in flight.
    launched: VecDeque<u64>,
    /// The engine's count of them at the latest launch.
    prefill_tokens: u64,
    time: Duration,
}

impl StepTimer {
    /// Returns the step that has ended in this turn, if one has.
    pub fn after_turn(
        &mut self,
        engine: &Engine,
        report: &StepReport,
        turn_time: Duration,
    ) -> Option<StepSample> {
        let stats = engine.stats();
        self.time += turn_time;
        if report.launch.is_some() {
            let before = mem::replace(&mut self.prefill_tokens, stats.prefill_tokens);
            self.launched.push_back(stats.prefill_tokens - before);
        }
        let tokens = report.outputs.iter().map(|output| output.tokens.len() as u32);
        let sequences = tokens.clone().filter(|&tokens| tokens > 0).count() as u32;
        let collected = self.launched.len().saturating_sub(engine.scheduler().steps_in_flight());
        if collected == 0 || (sequences == 0 && report.launch.is_none()) {
            if self.launched.is_empty() {
                self.time = Duration::ZERO;
            }
            return None;
        }
        Some(StepSample {
            time: mem::take(&mut self.time),
            sequences,
            output_tokens: tokens.sum(),
            prefill_tokens: self.launched.drain(..collected).sum::<u64>() as u32,
            had_queue: stats.waiting.requests > 0,
            was_short_of_pages: stats.is_short_of_pages,
        })
    }
}
