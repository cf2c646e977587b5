use baton_core::BatchMode::{self, Eager, Mixed, Uniform};
use baton_core::{
    BatchExecutionDescriptor, BatchShape, Disagreement, DispatchTable, GroupStep, PROPOSAL_WORDS,
    Placement, Proposal, agree, capture_list,
};
use proptest::collection::vec;
use proptest::prelude::*;

const AT: GroupStep = GroupStep { epoch: 3, step: 7 };
const IDLE: BatchShape = BatchShape { num_tokens: 0, num_reqs: 0, uniform_token_count: None };

fn decodes(rows: u32) -> BatchShape {
    BatchShape { num_tokens: rows, num_reqs: rows, uniform_token_count: Some(1) }
}

fn prefill(tokens: u32) -> BatchShape {
    BatchShape { num_tokens: tokens, num_reqs: 1, uniform_token_count: Some(tokens) }
}

fn proposals(graphs: &DispatchTable, shapes: &[BatchShape]) -> Vec<Proposal> {
    shapes
        .iter()
        .map(|&shape| Proposal { at: AT, shape, mode: graphs.dispatch(shape).mode, drafts: false })
        .collect()
}

/// What the all-reduce gives.
fn sum(proposals: &[Proposal]) -> Vec<u64> {
    let size = proposals.len() as u32;
    let mut sum = vec![0; proposals.len() * PROPOSAL_WORDS];
    for (rank, proposal) in (0..).zip(proposals) {
        let term = proposal.table(Placement { rank, size, expert_parallel: true });
        sum.iter_mut().zip(term).for_each(|(sum, word)| *sum += word);
    }
    sum
}

fn agreed(graphs: &DispatchTable, shapes: &[BatchShape]) -> Option<BatchExecutionDescriptor> {
    agree(&sum(&proposals(graphs, shapes)), AT, graphs).unwrap()
}

#[track_caller]
fn check(graphs: &DispatchTable, shapes: &[BatchShape], want: Option<(BatchMode, u32)>) {
    assert_eq!(agreed(graphs, shapes).map(|got| (got.mode, got.num_tokens)), want);
}

#[test]
fn the_largest_step_sets_the_size_and_the_least_regular_sets_the_mode() {
    let both = |size| {
        [(Uniform, Some(1)), (Mixed, None)].map(|(mode, uniform_token_count)| {
            BatchExecutionDescriptor { mode, num_tokens: size, num_reqs: size, uniform_token_count }
        })
    };
    let graphs = DispatchTable::new([1, 2, 4, 8].into_iter().flat_map(both).collect());
    check(&graphs, &[decodes(3), IDLE], Some((Uniform, 4)));
    check(&graphs, &[decodes(3), prefill(6)], Some((Mixed, 8)));
    check(&graphs, &[decodes(3), prefill(20)], Some((Eager, 20)));
    check(&graphs, &[IDLE, IDLE], None);
}

#[test]
fn ranks_that_would_each_pick_another_graph_pick_one() {
    let graphs = DispatchTable::new(capture_list(1024, 8192));
    check(&graphs, &[decodes(1), decodes(9)], Some((Uniform, 16)));
    check(&graphs, &[decodes(1), prefill(200)], Some((Mixed, 208)));
    // Each has a graph, and none holds both.
    check(&graphs, &[decodes(600), prefill(20)], Some((Eager, 600)));
}

#[test]
fn one_rank_that_wants_no_graph_has_its_way() {
    let graphs = DispatchTable::new(capture_list(8, 64));
    let mut proposals = proposals(&graphs, &[decodes(3), decodes(2)]);
    proposals[1].mode = Eager;
    let eager = BatchExecutionDescriptor::eager(decodes(3));
    assert_eq!(agree(&sum(&proposals), AT, &graphs), Ok(Some(eager)));
}

#[test]
fn a_row_that_is_empty_or_out_of_range_is_an_error() {
    let graphs = DispatchTable::new(capture_list(8, 64));
    let table = sum(&proposals(&graphs, &[decodes(3), decodes(2)]));
    for (words, value) in [(0..PROPOSAL_WORDS, 0), (2..3, 1 << 32), (5..6, 4)] {
        let mut table = table.clone();
        table[PROPOSAL_WORDS..][words].fill(value);
        assert_eq!(agree(&table, AT, &graphs), Err(Disagreement::Garbled { rank: 1 }));
    }
}

fn graphs() -> impl Strategy<Value = DispatchTable> {
    let captured = (1..40u32, 0..700u32).prop_map(|(seqs, more)| capture_list(seqs, seqs + more));
    prop_oneof![9 => captured, 1 => Just(Vec::new())].prop_map(DispatchTable::new)
}

fn shapes() -> impl Strategy<Value = Vec<BatchShape>> {
    let ragged = (2..40u32, 1..600u32).prop_map(|(num_reqs, more)| BatchShape {
        num_tokens: num_reqs + more,
        num_reqs,
        uniform_token_count: None,
    });
    let regular =
        prop_oneof![3 => (1..40u32).prop_map(decodes), 1 => (1..600u32).prop_map(prefill)];
    vec(prop_oneof![2 => Just(IDLE), 4 => regular, 1 => ragged], 1..6)
}

proptest! {
    #[test]
    fn the_descriptor_is_the_smallest_that_fits_every_rank(graphs in graphs(), shapes in shapes()) {
        let Some(got) = agreed(&graphs, &shapes) else {
            prop_assert!(shapes.iter().all(|&shape| shape == IDLE));
            return Ok(());
        };
        let fits_all = |descriptor: &_| shapes.iter().all(|&shape| BatchExecutionDescriptor::fits(descriptor, shape));
        prop_assert!(fits_all(&got));
        match graphs.captured().iter().copied().find(fits_all) {
            Some(smallest) => prop_assert_eq!(got, smallest),
            None => {
                prop_assert_eq!(got.mode, Eager);
                prop_assert!(shapes.iter().any(|shape| shape.num_tokens == got.num_tokens));
            }
        }
    }

    #[test]
    fn neither_the_order_of_ranks_nor_idle_ones_matter(
        graphs in graphs(),
        (shapes, shuffled) in shapes().prop_flat_map(|all| (Just(all.clone()), Just(all).prop_shuffle())),
    ) {
        prop_assert_eq!(agreed(&graphs, &shapes), agreed(&graphs, &[&[IDLE], &shuffled[..]].concat()));
    }

    #[test]
    fn a_rank_at_another_step_is_an_error_on_every_rank(
        graphs in graphs(),
        shapes in shapes(),
        stray in (1..5u64, 5..9u64).prop_map(|(epoch, step)| GroupStep { epoch, step }),
    ) {
        prop_assume!(stray != AT);
        let mut proposals = proposals(&graphs, &shapes);
        proposals.insert(shapes.len() / 2, Proposal { at: stray, ..proposals[0] });
        for own in &proposals {
            let outcome = agree(&sum(&proposals), own.at, &graphs);
            prop_assert!(matches!(outcome, Err(Disagreement::OutOfStep { .. })), "{outcome:?}");
        }
    }

    #[test]
    fn every_expert_has_one_rank_and_shares_are_even(size in 1..10u32, count in 0..40usize) {
        let share = |rank| Placement { rank, size, expert_parallel: true }.experts(count);
        prop_assert!((0..size).flat_map(share).eq(0..count));
        prop_assert!((0..size).all(|rank| share(rank).len().abs_diff(count / size as usize) <= 1));
    }
}
