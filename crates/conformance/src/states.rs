//! A recurrent state gives the same bits however its sequence is cut into rows, and from a snapshot.

use std::ops::Range;

use baton_core::{
    DispatchTable, PAGE_TOKENS, PageId, Row, RowInput, RowOutput, SamplingParams, SlotId,
    StatePages, StateUpdate, StepPlan, TableUpdate, TokenId, UNCOMMITTED_TOKENS_MAX,
};
use baton_engine::Executor;

use crate::{Accuracy, Backend, Fixture, Limits, executor, harness::state_pages, run};

const SLOTS: u32 = 3;
const PAGES: u32 = 6;
const TOKENS: usize = PAGES as usize * PAGE_TOKENS - 3;
/// The position of the snapshot.
const SHARED_TOKENS: usize = 2 * PAGE_TOKENS;

/// Where each row ends, and how many of its tokens it leaves uncommitted.
type Cuts<'a> = &'a [(usize, u32)];

/// Scores a text in one row, and expects the same bits from other rows, padded and over poisoned
/// memory: rows shorter than the convolution, rows that end at and around boundaries, and rows that
/// cross one with uncommitted tokens. Then it leaves a snapshot behind, from which two other
/// sequences go on in one step, and which must not change.
pub fn check_states(backend: &impl Backend, fixture: &Fixture) {
    // A step has as many logits as it may have sequences.
    let context = PAGES * PAGE_TOKENS as u32;
    let limits = Limits { seqs: context, ..Limits::new(SLOTS, context, context) };
    let mut executor = executor(backend, &fixture.model, limits);
    let case = fixture.reference.cases.iter().find(|case| case.tokens.len() > TOKENS);
    let (name, case) = (&fixture.name, case.expect("a case is long enough"));
    let graphs = DispatchTable::new(limits.executor_config().capture);
    let text = Text { tokens: &case.tokens[..=TOKENS], graphs };

    let want = text.score(&mut executor, 0, 0, &[(TOKENS, 0)], StateUpdate::default());
    let bar = Accuracy::bar(backend.precision(), fixture).max_error;
    for (got, reference) in want.iter().zip(&case.logprobs) {
        assert!(f64::from(got - reference).abs() <= bar, "{name}: {got} is not {reference}");
    }

    let most = UNCOMMITTED_TOKENS_MAX;
    let one_by_one: Vec<_> = (1..=TOKENS).map(|end| (end, 0)).collect();
    let cuts: [Cuts; 4] = [
        &one_by_one,
        &[(2, 0), (15, 0), (16, 0), (18, 0), (33, 0), (64, 0), (80, 0), (TOKENS, 0)],
        &[(17, 2), (18, 0), (39, most), (50, 3), (82, 2), (TOKENS, most)],
        &[(23, most), (70, most), (TOKENS, 0)],
    ];
    for cuts in cuts {
        backend.poison(&mut executor);
        let got = text.score(&mut executor, 1, 0, cuts, StateUpdate::default());
        assert_eq!(got, want, "{name}: in rows that end at {cuts:?}");
    }

    backend.poison(&mut executor);
    let snapshot = state_pages(executor.info(), SLOTS);
    let read = |executor: &mut _, pages: &StatePages| -> Vec<_> {
        pages.iter().map(|&page| backend.read_page(executor, page)).collect()
    };
    let (into_snapshot, left_at) = (Some(snapshot.clone()), SHARED_TOKENS + PAGE_TOKENS + 2);
    let first = StateUpdate { write: into_snapshot, ..StateUpdate::default() };
    text.score(&mut executor, 0, 0, &[(left_at, 3)], first);
    let stored = read(&mut executor, &snapshot);
    let own = StateUpdate { write: Some(state_pages(executor.info(), 0)), ..Default::default() };
    let got = text.score(&mut executor, 0, left_at, &[(left_at + 1, 0), (TOKENS, 0)], own);
    assert_eq!(got, want[left_at..], "{name}: after leaving a snapshot behind");

    // The second sequence reads the snapshot again in its next row, having written no state yet.
    let from_snapshot = StateUpdate { read: Some(snapshot.clone()), ..StateUpdate::default() };
    let ends = [(1, TOKENS), (2, SHARED_TOKENS + 2)];
    let rows = ends.map(|(slot, end)| text.row(slot, SHARED_TOKENS..end, from_snapshot.clone()));
    let mut got = text.step(&mut executor, rows.into());
    got[1].extend(text.score(&mut executor, 2, ends[1].1, &[(TOKENS, 0)], StateUpdate::default()));
    assert_eq!(got, [&want[SHARED_TOKENS..]; 2], "{name}: from a snapshot");
    assert!(read(&mut executor, &snapshot) == stored, "{name}: the snapshot has changed");
}

struct Text<'a> {
    tokens: &'a [TokenId],
    graphs: DispatchTable,
}

impl Text<'_> {
    /// The log-probabilities from a row for each of `cuts`. The first has `state`.
    fn score(
        &self,
        executor: &mut impl Executor,
        slot: u32,
        mut start: usize,
        cuts: Cuts,
        mut state: StateUpdate,
    ) -> Vec<f32> {
        let mut scores = Vec::new();
        for &(end, uncommitted) in cuts {
            let state = StateUpdate { uncommitted, ..std::mem::take(&mut state) };
            scores.extend(self.step(executor, vec![self.row(slot, start..end, state)]).concat());
            start = end;
        }
        scores
    }

    /// All slots share the pages of KV before the snapshot.
    fn row(&self, slot: u32, positions: Range<usize>, state: StateUpdate) -> Row {
        let is_shared = |page| (page as usize) < SHARED_TOKENS / PAGE_TOKENS;
        let page = |page| PageId(if is_shared(page) { page } else { slot * PAGES + page });
        let Range { start, end } = positions;
        Row {
            slot: SlotId(slot),
            input: RowInput::Chunk { start: start as u32, tokens: self.tokens[start..end].into() },
            tables: vec![TableUpdate { first: 0, pages: (0..PAGES).map(page).collect() }],
            state,
            score: self.tokens[start + 1..=end].into(),
            sample: false,
        }
    }

    fn step(&self, executor: &mut impl Executor, rows: Vec<Row>) -> Vec<Vec<f32>> {
        let (mut plan, len) = (StepPlan::default(), self.tokens.len() as u32);
        for row in &rows {
            plan.setups.push(row.slot, &SamplingParams::default(), self.tokens, len, &[], 0);
        }
        plan.rows = rows;
        let outputs = run(executor, &plan, Some(self.graphs.dispatch(plan.shape())), &[]);
        let scores = |output: RowOutput| output.scores.iter().map(|score| score.chosen).collect();
        outputs.into_iter().map(scores).collect()
    }
}
