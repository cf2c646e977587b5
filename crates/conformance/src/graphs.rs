//! Padding, and memory that a sequence has not written, leave no trace.

use baton_core::{
    BatchExecutionDescriptor, BatchMode, LOGPROB_FLOOR, PAGE_TOKENS, PageId, RowOutput,
};
use baton_engine::Executor;

use crate::{
    Backend, Fixture, Limits,
    harness::{Sequence, executor, plan, run},
};

const PAGE: u32 = PAGE_TOKENS as u32;
/// The longest prompt of a row that is there to decode: it reaches into a second page.
const SHORT_PROMPT_MAX: usize = 19;

/// Runs a step that fills each graph captured for these limits, and one that is a token smaller,
/// and expects the bits of the same step run eagerly, then and in the step after it.
pub fn check_graphs_match_eager(
    backend: &impl Backend,
    fixture: &Fixture,
    max_num_seqs: u32,
    max_num_batched_tokens: u32,
) {
    let context = max_num_batched_tokens + 2 * PAGE;
    let pool_tokens = context + max_num_seqs * 2 * PAGE;
    let limits =
        Limits { pool_tokens, ..Limits::new(max_num_seqs, max_num_batched_tokens, context) };
    let config = limits.executor_config();
    let mut executor = executor(backend, &fixture.model, limits);
    for &graph in &config.capture {
        for tokens in (graph.num_tokens - 1).max(1)..=graph.num_tokens {
            let step = Step::filling(fixture, graph, tokens);
            let [padded, eager] = [Some(graph), None].map(|graph| {
                backend.poison(&mut executor);
                step.clone().run(&mut executor, graph, max_num_batched_tokens)
            });
            assert_real(&eager);
            for (row, (padded, eager)) in padded.iter().zip(&eager).enumerate() {
                assert_eq!(
                    padded, eager,
                    "{}: row {row}, {tokens} tokens in {graph:?}",
                    fixture.name
                );
            }
        }
    }
}

/// Rows that decode, then rows that feed their prompts.
#[derive(Clone)]
struct Step {
    sequences: Vec<Sequence>,
    decoding: usize,
}

impl Step {
    fn filling(fixture: &Fixture, graph: BatchExecutionDescriptor, tokens: u32) -> Self {
        let decoding = match graph.mode {
            BatchMode::Uniform => tokens,
            _ => (tokens / 3).min(graph.num_reqs - 1),
        };
        let short = |slot: u32| {
            let prompt = fixture.excerpt(slot as usize, 1 + slot as usize * 7 % SHORT_PROMPT_MAX);
            Sequence::new(slot, [2 * slot + 1, 2 * slot], prompt)
        };
        let mut sequences: Vec<_> = (0..decoding).map(short).collect();
        if let rest @ 1.. = tokens - decoding {
            let pages = (2 * decoding..).take(rest as usize / PAGE_TOKENS + 1);
            sequences.push(Sequence::new(decoding, pages, fixture.excerpt(0, rest as usize)));
        }
        Self { sequences, decoding: decoding as usize }
    }

    /// The outputs of the step, then those of an eager step that reads what it wrote.
    fn run(
        mut self,
        executor: &mut impl Executor,
        graph: Option<BatchExecutionDescriptor>,
        batched_tokens: u32,
    ) -> Vec<RowOutput> {
        let prompts_at_once = batched_tokens as usize / SHORT_PROMPT_MAX;
        for sequences in self.sequences[..self.decoding].chunks_mut(prompts_at_once) {
            run(executor, &plan(sequences), None, &[]);
        }
        let mut outputs = run(executor, &plan(&mut self.sequences), graph, &[]);
        outputs.extend(run(executor, &plan(&mut self.sequences), None, &[]));
        outputs
    }
}

/// With NaN in every page, runs prompts that leave their last page partly unused, and expects what
/// a fresh executor gives.
pub fn check_unwritten_kv_is_ignored(backend: &impl Backend, fixture: &Fixture) {
    let mut executor = executor(backend, &fixture.model, Limits::new(4, 128, 128));
    let sequences = [(0, 17), (1, 1), (2, 31), (3, 70)].map(|(slot, len)| {
        Sequence::new(slot, (0..6).map(|page| 4 * page + slot), fixture.excerpt(slot as usize, len))
    });
    let fresh = sequences.clone().map(|sequence| solo(&mut executor, sequence, PAGE_TOKENS + 2));
    backend.poison(&mut executor);
    let poisoned = sequences.map(|sequence| solo(&mut executor, sequence, PAGE_TOKENS + 2));
    assert_real(&poisoned.concat());
    assert_eq!(poisoned, fresh, "{}", fixture.name);
}

/// Replays a graph with four live rows and then with three, while other sequences hold the first
/// and the last page and the page for padding holds NaN. Only the live rows' pages may change, and
/// every sequence must go on as it would alone.
pub fn check_padding_is_inert(backend: &impl Backend, fixture: &Fixture) {
    const PAGES: u32 = 12;
    let limits = Limits { pool_tokens: PAGES * PAGE, states: 8, ..Limits::new(8, 64, 2 * PAGE) };
    let config = limits.executor_config();
    let mut executor = executor(backend, &fixture.model, limits);
    let groups = executor.info().groups.len() as u32;
    assert!(executor.info().kv_pages == PAGES * groups || fixture.has_state());
    // The bystanders have the first and the last slot too, where padding would also point.
    let places = [(1, 2), (2, 4), (3, 6), (4, 8), (0, 0), (7, PAGES - 1)];
    let start = places.map(|(slot, page)| {
        Sequence::new(slot, [page], fixture.excerpt(slot as usize, 3 + slot as usize))
    });
    let alone = start.clone().map(|sequence| solo(&mut executor, sequence, 4));

    for mode in [BatchMode::Uniform, BatchMode::Mixed] {
        let graph = config.capture.iter().copied().find(|x| x.mode == mode && x.num_reqs >= 4);
        assert!(graph.is_some());
        backend.poison(&mut executor);
        let mut sequences = start.clone();
        let mut steps_done = [0; 6];
        for (live, graph) in [(6, None), (4, graph), (3, graph), (6, None)] {
            let before = read_pool(backend, &mut executor);
            let outputs = run(&mut executor, &plan(&mut sequences[..live]), graph, &[]);
            let after = read_pool(backend, &mut executor);
            let label = format!("{}: {live} rows in {graph:?}", fixture.name);
            for (page, (before, after)) in (0..).map(PageId).zip(before.iter().zip(&after)) {
                let written =
                    sequences[..live].iter().any(|x| x.pages.contains(&PageId(page.0 / groups)));
                assert_eq!(before != after, written, "{label}: whether {page:?} changed");
            }
            assert_real(&outputs);
            for (row, output) in outputs.iter().enumerate() {
                assert_eq!(*output, alone[row][steps_done[row]], "{label}: row {row}");
                steps_done[row] += 1;
            }
        }
    }
}

fn read_pool<B: Backend>(backend: &B, executor: &mut B::Executor) -> Vec<Vec<u8>> {
    (0..executor.info().kv_pages).map(|page| backend.read_page(executor, PageId(page))).collect()
}

fn solo(executor: &mut impl Executor, sequence: Sequence, steps: usize) -> Vec<RowOutput> {
    let mut sequences = [sequence];
    (0..steps).flat_map(|_| run(executor, &plan(&mut sequences), None, &[])).collect()
}

/// A NaN logit is reported as the floor, which would compare equal to itself.
#[track_caller]
fn assert_real(outputs: &[RowOutput]) {
    for output in outputs {
        let logprobs = output.tokens[0].logprobs.as_ref().expect("they were asked for");
        assert!(logprobs.chosen > LOGPROB_FLOOR, "the logits are not finite: {output:?}");
    }
}
