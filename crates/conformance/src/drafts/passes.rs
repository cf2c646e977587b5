//! A drafter's passes, with plans laid out by hand.

use baton_core::{DraftPlan, DraftRow, SamplingParams, TokenId, noise::Noise};
use baton_engine::Executor;
use serde::Deserialize;

use super::{DraftBackend, DraftFixture};
use crate::{
    Limits, Precision, Sequence, plan,
    reference::{BF16_ERROR_RATIO_MAX, FLOAT32_ERROR_MAX},
    run,
};

const PASSES: u32 = 4;
const PAGES_PER_CASE: u32 = 5;
/// Case `i` has every tenth logit, from column `i % 10` on.
const LOGIT_STRIDE: usize = 10;

/// The distance of logits from the float32 reference.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct LogitError {
    pub mean_error: f64,
    pub max_error: f64,
}

impl LogitError {
    pub fn meets(self, bar: Self) -> bool {
        self.mean_error <= bar.mean_error && self.max_error <= bar.max_error
    }
}

/// A poisoned executor that has run every case in one step, and a row for each that drafts nothing.
fn prefilled<B: DraftBackend>(
    backend: &B,
    fixture: &DraftFixture,
    sampling: &SamplingParams,
) -> (B::Executor, Vec<DraftRow>) {
    let cases = &fixture.reference.cases;
    let count = cases.len() as u32;
    let limits = Limits::new(count, 1024, 16 * PAGES_PER_CASE).drafting(PASSES);
    let mut executor = fixture.executor(backend, limits);
    backend.poison(&mut executor);
    let (mut sequences, mut rows, mut first) = (Vec::new(), Vec::new(), 0);
    for (slot, case) in (0..count).rev().zip(cases) {
        let pages = (0..PAGES_PER_CASE).rev().map(|page| page * count + slot);
        let mut sequence =
            Sequence::new(slot, pages, case.tokens[..case.tokens.len() - 1].to_vec());
        sequence.sampling = sampling.clone();
        rows.push(fixture.row(slot, &sequence.pages, &case.tokens, first));
        first += sequence.prompt.len() as u32;
        sequences.push(sequence);
    }
    run(&mut executor, &plan(&mut sequences), None, &[]);
    (executor, rows)
}

fn draft(executor: &mut impl Executor, rows: &[DraftRow], drafts: &[u32]) -> Vec<Vec<TokenId>> {
    let rows = rows.iter().zip(drafts.iter().cycle());
    let rows = rows.map(|(row, &drafts)| DraftRow { drafts, ..row.clone() }).collect();
    executor.draft(&DraftPlan { rows }).expect("draft")
}

/// Cuts each row down to its last token, as if the others had been fed before.
fn keep_last_tokens(rows: &mut [DraftRow]) {
    for row in rows {
        let fed = row.tokens.len() - 1;
        row.start += fed as u32;
        row.tokens.drain(..fed);
        row.states.drain(..fed.min(row.states.len()));
        row.first_new_page += row.new_pages.drain(..).count() as u32;
    }
}

fn greedy() -> SamplingParams {
    SamplingParams { temperature: 0.0, ..SamplingParams::default() }
}

/// The error over every pass of every case, and the worst that is allowed.
pub fn measure_draft_logits(
    backend: &impl DraftBackend,
    fixture: &DraftFixture,
) -> (LogitError, LogitError) {
    let (mut executor, mut rows) = prefilled(backend, fixture, &greedy());
    let mut errors = Vec::new();
    for pass in 0..PASSES as usize {
        draft(&mut executor, &rows, &[pass as u32 + 1]);
        let got = backend.draft_logits(&mut executor, rows.len());
        let by_case = got.chunks(fixture.drafter.head_size()).zip((0..LOGIT_STRIDE).cycle());
        let got = by_case.flat_map(|(row, first)| row[first..].iter().step_by(LOGIT_STRIDE));
        let got: Vec<f32> = got.copied().collect();
        let want: Vec<_> = fixture.reference.cases.iter().flat_map(|x| &x.logits[pass]).collect();
        assert_eq!(got.len(), want.len(), "{}", fixture.name);
        errors.extend(got.iter().zip(want).map(|(got, want)| f64::from(got - want).abs()));
        keep_last_tokens(&mut rows);
    }
    let error = LogitError {
        mean_error: errors.iter().sum::<f64>() / errors.len() as f64,
        max_error: errors.iter().copied().fold(0.0, f64::max),
    };
    let bf16 = fixture.reference.bf16;
    let [mean_error, max_error] = match backend.precision() {
        Precision::Float32 => [FLOAT32_ERROR_MAX; 2],
        Precision::Bf16 => [bf16.mean_error, bf16.max_error].map(|x| x * BF16_ERROR_RATIO_MAX),
    };
    (error, LogitError { mean_error, max_error })
}

/// Rows that ask for different numbers of drafts, or none, each get the reference's.
pub(super) fn check_uneven_rows(backend: &impl DraftBackend, fixture: &DraftFixture) {
    let (mut executor, mut rows) = prefilled(backend, fixture, &greedy());
    for counts in [[0, 0, 0], [4, 4, 4], [0, 4, 2], [1, 0, 3], [3, 1, 4]] {
        let cases = fixture.reference.cases.iter().zip(counts.into_iter().cycle());
        let want: Vec<_> = cases.map(|(case, count)| &case.drafts[..count as usize]).collect();
        assert_eq!(draft(&mut executor, &rows, &counts), want, "{}", fixture.name);
        keep_last_tokens(&mut rows);
    }
}

/// So hot that the noise alone decides, a draft is the head's token with the most noise at its real
/// position, which is what the target would choose.
pub(super) fn check_noise(backend: &impl DraftBackend, fixture: &DraftFixture) {
    let sampling = SamplingParams { temperature: 1e6, seed: 7, ..SamplingParams::default() };
    let (mut executor, mut rows) = prefilled(backend, fixture, &sampling);
    rows.iter_mut().for_each(|row| row.first_draft_at += 100);
    let all = || (0..fixture.drafter.head_size() as TokenId).collect();
    let tokens: Vec<_> = fixture.drafter.target_ids.clone().unwrap_or_else(all);
    let noisiest = |position| {
        let noise = Noise::new(sampling.seed, position);
        *tokens.iter().max_by(|&&a, &&b| noise.gumbel(a).total_cmp(&noise.gumbel(b))).expect("one")
    };
    for (row, got) in rows.iter().zip(draft(&mut executor, &rows, &[PASSES])) {
        let want: Vec<_> = (0..PASSES).map(|pass| noisiest(row.first_draft_at + pass)).collect();
        assert_eq!(got, want, "{}", fixture.name);
    }
}
