//! Agreement with `transformers`.

use baton_core::{Adapter, Request};
use baton_engine::{Completion, Engine};
use serde::Deserialize;

use crate::{Backend, Case, Fixture, Limits, Precision, engine, greedy};

pub(crate) const FLOAT32_ERROR_MAX: f64 = 0.001;
/// An executor in bf16 may be this many times as far from float32 as `transformers` in bf16 is.
pub(crate) const BF16_ERROR_RATIO_MAX: f64 = 1.5;

/// The distance from the float32 reference, with the reference's tokens fed at every position.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Accuracy {
    /// Of the fed token's log-probability.
    pub mean_error: f64,
    pub max_error: f64,
    /// The share of positions with the same likeliest token.
    pub top_agreement: f64,
}

impl Accuracy {
    /// The worst that `precision` allows.
    pub(crate) fn bar(precision: Precision, fixture: &Fixture) -> Self {
        let bf16 = fixture.reference.bf16;
        match precision {
            // Inside a prompt two tokens may tie, so only the continuations must have the same top.
            Precision::Float32 => Self {
                mean_error: FLOAT32_ERROR_MAX,
                max_error: FLOAT32_ERROR_MAX,
                top_agreement: 1.0 - 2.0 * FLOAT32_ERROR_MAX,
            },
            Precision::Bf16 => Self {
                mean_error: bf16.mean_error * BF16_ERROR_RATIO_MAX,
                max_error: bf16.max_error * BF16_ERROR_RATIO_MAX,
                top_agreement: 1.0 - (1.0 - bf16.top_agreement) * BF16_ERROR_RATIO_MAX,
            },
        }
    }

    pub(crate) fn meets(self, bar: Self) -> bool {
        self.mean_error <= bar.mean_error
            && self.max_error <= bar.max_error
            && self.top_agreement >= bar.top_agreement
    }

    /// Scores every token of every case.
    pub(crate) fn measure(engine: &mut Engine, cases: &[Case]) -> Self {
        Self::measure_with(engine, cases, None)
    }

    fn measure_with(engine: &mut Engine, cases: &[Case], adapter: Option<&Adapter>) -> Self {
        let score = |case: &Case| Request {
            prompt_logprobs: true,
            adapter: adapter.cloned(),
            ..greedy(&case.tokens, 0)
        };
        let completions = engine.complete(cases.iter().map(score).collect()).expect("scoring");
        let (mut errors, mut agreements) = (Vec::new(), 0);
        for (case, completion) in cases.iter().zip(completions) {
            assert_eq!(completion.prompt_logprobs.len(), case.logprobs.len());
            for (position, got) in completion.prompt_logprobs.iter().enumerate() {
                errors.push(f64::from(got.chosen - case.logprobs[position]).abs());
                agreements += usize::from(got.top[0].0 == case.top_tokens[position]);
            }
        }
        Self {
            mean_error: errors.iter().sum::<f64>() / errors.len() as f64,
            max_error: errors.iter().copied().fold(0.0, f64::max),
            top_agreement: agreements as f64 / errors.len() as f64,
        }
    }
}

/// Room for all of a fixture's cases at once.
pub(crate) fn limits(fixture: &Fixture, seqs: u32, batched_tokens: u32) -> Limits {
    let context = fixture.text().len() as u32 + 1;
    let pool_tokens = Limits::new(fixture.reference.cases.len() as u32, 0, context).pool_tokens;
    Limits { pool_tokens, ..Limits::new(seqs, batched_tokens, context) }
}

/// Scores the reference's tokens, then generates from its prompts, and holds both to the bar of the
/// backend's precision. Returns what it measured.
pub fn check_reference(backend: &impl Backend, fixture: &Fixture) -> Accuracy {
    let mut engine = engine(backend, &fixture.model, limits(fixture, 128, 2048));
    let precision = backend.precision();
    check_engine(&mut engine, (precision, Accuracy::bar(precision, fixture)), fixture, None)
}

pub(crate) fn check_engine(
    engine: &mut Engine,
    (precision, bar): (Precision, Accuracy),
    fixture: &Fixture,
    adapter: Option<&Adapter>,
) -> Accuracy {
    let (name, cases) = (&fixture.name, &fixture.reference.cases);
    let accuracy = Accuracy::measure_with(engine, cases, adapter);
    assert!(accuracy.meets(bar), "{name}: {accuracy:?} misses {bar:?}");

    let cases: Vec<_> = cases.iter().filter(|case| !case.continuation().is_empty()).collect();
    let requests = cases.iter().map(|x| Request {
        adapter: adapter.cloned(),
        ..greedy(x.prompt(), x.continuation().len() as u32)
    });
    for (case, got) in cases.iter().zip(engine.complete(requests.collect()).expect("generating")) {
        let label = format!("{name}, prompt of {} tokens", case.prompt_len);
        if precision == Precision::Float32 {
            assert_eq!(got.token_ids(), case.continuation(), "{label}");
        }
        let error = continuation_error(case, &got);
        assert!(error <= bar.max_error, "{label}: a generated token is off by {error}");
    }
    accuracy
}

/// The largest error in the top log-probability, up to the first token that differs. Even that one
/// counts, since it can only have won by being about as likely.
fn continuation_error(case: &Case, got: &Completion) -> f64 {
    let mut worst = 0.0;
    for (position, token) in (case.prompt_len..).zip(&got.tokens) {
        let logprob = token.logprobs.as_ref().expect("log-probabilities were asked for").chosen;
        worst = f64::from(logprob - case.logprobs[position - 1]).abs().max(worst);
        if token.id != case.tokens[position] {
            break;
        }
    }
    worst
}

/// For arithmetic that is coarser than bf16, whose bar is the caller's to set.
pub fn measure_accuracy(backend: &impl Backend, fixture: &Fixture) -> Accuracy {
    let mut engine = engine(backend, &fixture.model, limits(fixture, 128, 2048));
    Accuracy::measure(&mut engine, &fixture.reference.cases)
}
