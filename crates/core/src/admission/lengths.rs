//! How much work a request will be, judged by its tenant's recent ones.

use std::collections::VecDeque;

use super::job::Job;

const ANSWERS_KEPT: usize = 64;
const PROMPTS_KEPT: usize = 16;
/// An answer is taken to be at least this long until one has stopped by itself.
const FIRST_GUESS_TOKENS: f64 = 256.0;
/// About nine answers in ten are within this many standard deviations above the mean.
const LONG_ANSWER_DEVIATIONS: f64 = 1.3;

/// What is left of a request, in tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub prefill: f64,
    pub output: f64,
    /// The output if the answer turns out short, or long.
    pub short_output: f64,
    pub long_output: f64,
}

#[derive(Debug, Default)]
pub(super) struct History {
    /// The length of each, and whether it stopped by itself.
    answers: VecDeque<(u32, bool)>,
    /// The share of each that the cache had.
    prompts: VecDeque<f64>,
}

impl History {
    pub fn answers(&self) -> usize {
        self.answers.len()
    }

    pub fn add_answer(&mut self, tokens: u32, stopped: bool) {
        self.answers.truncate(ANSWERS_KEPT - 1);
        self.answers.push_front((tokens, stopped));
    }

    pub fn add_prompt(&mut self, tokens: u32, cached_tokens: u32) {
        self.prompts.truncate(PROMPTS_KEPT - 1);
        self.prompts.push_front((f64::from(cached_tokens) / f64::from(tokens)).min(1.0));
    }

    /// `longest` is the most tokens that an unfinished answer has.
    pub fn lengths(&self, longest: u32) -> Lengths {
        let stopped = self.answers.iter().filter(|(_, stopped)| *stopped);
        let stopped: Vec<_> = stopped.map(|&(tokens, _)| f64::from(tokens)).collect();
        let stopped_mean = mean(stopped.iter().copied());
        let variance = mean(stopped.iter().map(|tokens| (tokens - stopped_mean).powi(2)));
        // Tokens for each stop, so that an answer which was cut short counts as longer than it got.
        let tokens: f64 = self.answers.iter().map(|&(tokens, _)| f64::from(tokens)).sum();
        let answer = match stopped.len() {
            0 => FIRST_GUESS_TOKENS + tokens + 2.0 * f64::from(longest),
            stops => tokens / stops as f64,
        };
        Lengths { answer, deviation: variance.sqrt(), cached: mean(self.prompts.iter().copied()) }
    }
}

/// Zero for no values.
pub(super) fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / f64::max(count, 1.0)
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Lengths {
    /// The mean and the standard deviation of answers that nothing cuts short.
    answer: f64,
    deviation: f64,
    /// The share of a prompt that the cache has.
    cached: f64,
}

impl Lengths {
    /// From its arrival to its end.
    pub fn whole(self, job: &Job) -> Work {
        self.after(job, 0)
    }

    pub fn left(self, job: &Job) -> Work {
        let work = self.after(job, job.generated);
        // How far a prefill has come is not reported, so it counts as half done.
        let undone = match job.generated {
            0 if job.has_started() => 0.5,
            0 => 1.0,
            _ => 0.0,
        };
        Work { prefill: work.prefill * undone, ..work }
    }

    fn after(self, job: &Job, generated: u32) -> Work {
        let prompt = f64::from(job.prompt_tokens);
        let cached = job.cached_tokens.map_or(prompt * self.cached, f64::from);
        let most = f64::from(job.max_tokens.saturating_sub(generated));
        let usual = (self.answer - f64::from(generated)).max(self.deviation).max(self.answer / 8.0);
        let (output, deviation) = if job.may_stop { (usual, self.deviation) } else { (most, 0.0) };
        Work {
            prefill: (prompt - cached).max(0.0),
            output: output.min(most),
            short_output: (output - deviation).clamp(0.0, most),
            long_output: (output + LONG_ANSWER_DEVIATIONS * deviation).min(most),
        }
    }
}
