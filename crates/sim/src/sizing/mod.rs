//! Which loads are served better by separate pools: the real router and schedulers, on a clock that
//! an H100's step times drive.

mod cost;
mod run;

pub use self::cost::step_ms;

/// How long requests arrive for.
const DURATION_MS: f64 = 20_000.0;
/// By when a request has its second token, so that a transfer counts against it.
const START_MS_MAX: f64 = 1000.0;
/// The share of requests that may miss the goal.
const MISSES_MAX: f64 = 0.1;

/// Mean lengths. Each request's are drawn evenly from half of these to one and a half times.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub prompt_tokens: u32,
    pub output_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Workers of the role `Both`, with this `--max-num-batched-tokens`.
    Mixed { workers: usize, budget: u32 },
    /// With default settings.
    Pools { prefill: usize, generation: usize },
}

/// Whether nine requests in ten start within a second and then never pause for over `gap_ms`, when
/// they arrive at random, `rate` a second.
pub fn meets_goal(layout: Layout, load: Load, rate: f64, gap_ms: f64) -> bool {
    run::Run::new(layout, load, rate, gap_ms).meets_goal()
}
