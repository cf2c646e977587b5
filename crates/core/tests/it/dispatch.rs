use baton_core::BatchMode::{self, Eager, Mixed, Uniform};
use baton_core::{
    BatchExecutionDescriptor, BatchShape, DispatchTable, Row, RowInput, SlotId, StepPlan,
    capture_list, capture_list_with_trees,
};

fn sizes(mode: BatchMode, max_num_seqs: u32, max_num_batched_tokens: u32) -> Vec<u32> {
    let list = capture_list(max_num_seqs, max_num_batched_tokens);
    list.iter().filter(|graph| graph.mode == mode).map(|graph| graph.num_tokens).collect()
}

/// The shape of rows with these lengths, each with `scores` tokens to score.
fn shape(lengths: &[u32], scores: usize) -> BatchShape {
    let rows = (0..).zip(lengths).map(|(slot, &len)| Row {
        slot: SlotId(slot),
        input: RowInput::Chunk { start: 0, tokens: vec![0; len as usize] },
        tables: Vec::new(),
        state: Default::default(),
        score: vec![0; scores],
        sample: true,
    });
    StepPlan { rows: rows.collect(), ..StepPlan::default() }.shape()
}

#[track_caller]
fn check(table: &DispatchTable, shape: BatchShape, want: (BatchMode, u32, u32)) {
    let got = table.dispatch(shape);
    assert_eq!((got.mode, got.num_tokens, got.num_reqs), want);
    assert_eq!(got.uniform_token_count.is_some(), got.mode == Uniform);
}

#[test]
fn decode_sizes_widen_and_end_at_the_sequence_limit() {
    assert_eq!(sizes(Uniform, 1, 64), [1]);
    assert_eq!(sizes(Uniform, 3, 64), [1, 2, 3]);
    assert_eq!(sizes(Uniform, 16, 64), [1, 2, 4, 8, 16]);
    assert_eq!(sizes(Uniform, 20, 64), [1, 2, 4, 8, 16, 20]);
    let want = [112, 120, 128, 144, 160, 176, 192, 208, 224, 240, 256, 288, 320, 330];
    assert_eq!(sizes(Uniform, 330, 8192)[16..], want);
}

#[test]
fn mixed_sizes_end_at_the_token_budget_or_the_graph_limit() {
    assert_eq!(sizes(Mixed, 4, 10), [10]);
    assert_eq!(sizes(Mixed, 4, 70), [16, 32, 48, 64, 70]);
    assert_eq!(sizes(Mixed, 4, 8192)[14..], [240, 256, 288, 320, 352, 384, 416, 448, 480, 512]);
}

#[test]
fn a_batch_is_uniform_when_its_rows_are_equally_long() {
    let counts = [&[1, 1][..], &[3, 3], &[5], &[1, 3, 1], &[]];
    let got = counts.map(|lengths| shape(lengths, 0).uniform_token_count);
    assert_eq!(got, [Some(1), Some(3), Some(5), None, None]);
}

#[test]
fn trees_in_every_slot_have_a_graph_of_exactly_their_size() {
    for (seqs, drafts) in [(1, 4), (7, 4), (10, 1), (255, 2), (256, 4)] {
        let (row, all) = (drafts + 1, seqs * (drafts + 1));
        let list = capture_list_with_trees(seqs, 8192, row, all);
        assert!(list.len() <= capture_list(seqs, 8192).len() + 10, "{} graphs", list.len());
        let table = DispatchTable::new(list);
        check(&table, shape(&vec![row; seqs as usize], drafts as usize), (Mixed, all, all));
        check(&table, shape(&[row], drafts as usize), (Mixed, row, row));
    }
}

#[test]
fn graphs_for_trees_make_no_plain_step_larger() {
    let plain = DispatchTable::new(capture_list(256, 8192));
    let table = DispatchTable::new(capture_list_with_trees(256, 8192, 5, 1280));
    for tokens in (9..1249).chain([1281]) {
        let shape = shape(&[1, tokens - 1], 0);
        assert_eq!(table.dispatch(shape), plain.dispatch(shape));
    }
}

#[test]
fn a_step_pads_to_the_smallest_graph_that_fits() {
    let table = DispatchTable::new(capture_list(20, 8192));
    check(&table, shape(&[1], 0), (Uniform, 1, 1));
    check(&table, shape(&[1; 3], 0), (Uniform, 4, 4));
    check(&table, shape(&[1; 16], 0), (Uniform, 16, 16)); // uniform before mixed
    check(&table, shape(&[1; 17], 0), (Uniform, 20, 20));
    check(&table, shape(&[1, 2], 0), (Mixed, 16, 16)); // past the uniform graphs of 4 and 8
    check(&table, shape(&[2, 2], 0), (Mixed, 16, 16));
    check(&table, shape(&[17], 0), (Mixed, 32, 20));
    check(&table, shape(&[512], 0), (Mixed, 512, 20));
    check(&table, shape(&[1, 512], 0), (Eager, 513, 2));
    check(&table, shape(&[600], 9), (Eager, 600, 10)); // logits count as requests
    check(&table, shape(&[], 0), (Eager, 0, 0));
    check(&DispatchTable::new(Vec::new()), shape(&[1; 3], 0), (Eager, 3, 3));
}

#[test]
fn a_filled_step_of_few_rows_computes_few_logits() {
    let table = DispatchTable::new(capture_list(256, 8192));
    let beside = |decodes, chunk| shape(&[vec![1; decodes], vec![chunk]].concat(), 0);
    check(&table, beside(63, 193), (Mixed, 256, 64));
    check(&table, beside(64, 192), (Mixed, 256, 256));
    check(&table, beside(8, 504), (Mixed, 512, 64));
    check(&table, beside(8, 200), (Mixed, 208, 208));
}

#[test]
fn a_graph_needs_enough_requests_and_the_same_row_length() {
    let graph = |mode, num_tokens, num_reqs, uniform_token_count| BatchExecutionDescriptor {
        mode,
        num_tokens,
        num_reqs,
        uniform_token_count,
    };
    let graphs = [(Mixed, 12, 4, None), (Mixed, 8, 2, None), (Uniform, 6, 2, Some(3))];
    let table = DispatchTable::new(graphs.map(|(m, t, r, u)| graph(m, t, r, u)).to_vec());
    check(&table, shape(&[3, 3], 0), (Uniform, 6, 2));
    check(&table, shape(&[2, 3], 0), (Mixed, 8, 2));
    check(&table, shape(&[3], 2), (Mixed, 12, 4));
    check(&table, shape(&[1; 3], 0), (Mixed, 12, 4));
    check(&table, shape(&[1; 5], 0), (Eager, 5, 5));
}

#[test]
fn every_decode_step_has_a_uniform_graph() {
    for max_num_seqs in [1, 7, 130, 257, 1024] {
        let table = DispatchTable::new(capture_list(max_num_seqs, 8192));
        for rows in 1..=max_num_seqs {
            let shape =
                BatchShape { num_tokens: rows, num_reqs: rows, uniform_token_count: Some(1) };
            let got = table.dispatch(shape);
            assert!(got.mode == Uniform && (rows..rows + 32).contains(&got.num_tokens), "{got:?}");
        }
    }
}
