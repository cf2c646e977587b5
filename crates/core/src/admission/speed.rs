//! What a step costs on this device, learnt from the steps that it runs.

use std::time::Duration;

/// A step counts for a third as much after this many seconds of later ones.
const MEMORY_SECONDS: f64 = 4.0;
/// Requests must have queued for this long before the costs count as those under load.
const LOADED_TIME_MIN: Duration = Duration::from_secs(1);
/// How long a shortage of pages is expected to go on after it was last seen.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(10);

/// One step that has been collected.
#[derive(Clone, Copy, Debug)]
pub struct StepSample {
    pub time: Duration,
    /// Requests that got tokens.
    pub sequences: u32,
    /// The tokens that they got, which with speculation are more than one each.
    pub output_tokens: u32,
    pub prefill_tokens: u32,
    /// Whether other requests waited meanwhile.
    pub had_queue: bool,
    /// Whether one of them had a slot to take, but too few pages.
    pub was_short_of_pages: bool,
}

/// The seconds that it takes to give each running request one more token.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepCost {
    pub base: f64,
    pub per_sequence: f64,
    pub per_prefill_token: f64,
}

/// A cost for each unit of work, which forgets old measurements.
#[derive(Debug, Default)]
struct UnitCost {
    seconds: f64,
    units: f64,
}

impl UnitCost {
    fn get(&self) -> Option<f64> {
        (self.units > 0.0).then(|| self.seconds / self.units)
    }

    fn add(&mut self, seconds: f64, units: f64, decay: f64) {
        if units > 0.0 {
            self.seconds = self.seconds * decay + seconds;
            self.units = self.units * decay + units;
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Speed {
    /// The time of a step with one token. Until there has been one, all time counts as that of tokens.
    base: Option<f64>,
    decode: UnitCost,
    prefill: UnitCost,
    loaded_for: Duration,
    /// How many sequences ran when the KV pool last held no more, and for how long that counts.
    pool_limit: Option<(u32, Duration)>,
}

impl Speed {
    pub fn cost(&self) -> StepCost {
        let (decode, prefill) = (self.decode.get(), self.prefill.get());
        StepCost {
            base: self.base.unwrap_or(0.0),
            per_sequence: decode.or(prefill).unwrap_or(0.0),
            per_prefill_token: prefill.or(decode).unwrap_or(0.0),
        }
    }

    /// How many requests can run at once.
    pub fn slots(&self, max_num_seqs: u32) -> usize {
        self.pool_limit.map_or(max_num_seqs, |(sequences, _)| sequences.min(max_num_seqs)) as usize
    }

    /// Small steps say little of what full ones cost, least of all on a GPU.
    pub fn is_measured_under_load(&self) -> bool {
        self.loaded_for >= LOADED_TIME_MIN
    }

    pub fn observe(&mut self, step: StepSample) {
        self.loaded_for = if step.had_queue { self.loaded_for + step.time } else { Duration::ZERO };
        self.pool_limit = match self.pool_limit {
            _ if step.was_short_of_pages && step.prefill_tokens == 0 => {
                Some((step.sequences.max(1), SHORTAGE_MEMORY))
            }
            Some((most, left)) => {
                left.checked_sub(step.time).map(|left| (most.max(step.sequences), left))
            }
            None => None,
        };
        let tokens_each = f64::from(step.output_tokens.max(1)) / f64::from(step.sequences.max(1));
        let seconds = step.time.as_secs_f64() / tokens_each;
        if (step.sequences, step.prefill_tokens) == (1, 0) {
            self.base = Some(self.base.map_or(seconds, |base| 0.9 * base + 0.1 * seconds));
            return;
        }
        let (sequences, prefill) = (step.sequences.into(), f64::from(step.prefill_tokens));
        if seconds == 0.0 || sequences + prefill == 0.0 {
            return;
        }
        self.base = self.base.map(|base| base.min(seconds));

        // The time beyond the base is split as the costs so far would split it. That keeps both
        // positive and their sum right, even if every step has the same mix.
        let (cost, prefill) = (self.cost(), prefill / tokens_each);
        let decoding = sequences * cost.per_sequence.max(f64::EPSILON);
        let prefilling = prefill * cost.per_prefill_token.max(f64::EPSILON);
        let scale = (seconds - cost.base).max(seconds / 100.0) / (decoding + prefilling);
        let decay = (-step.time.as_secs_f64() / MEMORY_SECONDS).exp();
        self.decode.add(decoding * scale, sequences, decay);
        self.prefill.add(prefilling * scale, prefill, decay);
    }
}
