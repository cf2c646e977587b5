use baton_repository::{ErrorKind, Request, Sequence, SequenceId};
use baton_testkit::eventually;
use futures::future::join_all;

use crate::harness::*;

/// More sequences than slots, each sent whole before any answer is read.
async fn check_sums_and_controls(model: &str) {
    let model = serve(model, &[TWO_INSTANCES]).await;
    let steps = (1..=5_u64).flat_map(|index| (1..=40_u64).map(move |id| (id, index)));
    let steps = Vec::from_iter(steps.filter(|(id, index)| *index <= 1 + id % 5));
    let flags = |id, index| (index == 1, index == 1 + id % 5);
    let answers = join_all(steps.iter().map(|&(id, index)| {
        let (start, end) = flags(id, index);
        let sequence = Sequence { owner: String::new(), id: SequenceId::Number(id), start, end };
        model.infer(Request { sequence: Some(sequence), ..step(id, "", id as f32) })
    }));
    for (answer, &(id, index)) in answers.await.into_iter().zip(&steps) {
        let (start, end) = flags(id, index);
        let controls = integers(&[1, 4], &[start.into(), end.into(), 1, id as i64]);
        assert_eq!(answer.as_ref().unwrap().outputs[1].1, controls);
        assert_sum(answer, (id * index) as f32);
    }
    let counts = model.statistics();
    assert!(counts.execution_count < counts.inference_count && counts.live_sequences == 0);
}

#[tokio::test]
async fn direct_sequences_keep_their_states_apart() {
    check_sums_and_controls("accumulator").await;
}

#[tokio::test]
async fn oldest_sequences_keep_their_states_apart() {
    check_sums_and_controls("accumulator_oldest").await;
}

#[tokio::test]
async fn a_refused_request_leaves_its_sequence_as_it_was() {
    let model = serve("accumulator", &[]).await;
    assert_sum(model.infer(step(1, "start", 1.0)).await, 1.0);
    let changed = |change: fn(&mut Sequence)| {
        let mut request = step(1, "", 9.0);
        change(request.sequence.as_mut().unwrap());
        request
    };
    let two_rows = vec![("INPUT__0".into(), floats(&[2, 4], &[9.0; 8]))];
    for (request, fragment) in [
        (Request { sequence: None, ..step(1, "", 9.0) }, "non-zero or non-empty correlation ID"),
        (step(0, "start", 9.0), "non-zero or non-empty correlation ID"),
        (step(2, "", 9.0), "must specify the START flag"),
        (changed(|it| it.owner = "another".into()), "must specify the START flag"),
        (changed(|it| it.id = SequenceId::Text("1".into())), "a number that fits INT64"),
        (step(u64::MAX, "start", 9.0), "a number that fits INT64"),
        (Request { inputs: two_rows, ..step(1, "", 9.0) }, "must specify batch-size 1"),
    ] {
        assert_fails(model.infer(request).await, ErrorKind::Invalid, fragment);
    }
    assert_sum(model.infer(step(1, "", 2.0)).await, 3.0);
    assert_sum(model.infer(step(1, "start", 5.0)).await, 5.0);
    assert_sum(model.infer(step(1, "end", 1.0)).await, 6.0);
    assert_fails(model.infer(step(1, "", 1.0)).await, ErrorKind::Invalid, "START flag");
}

#[tokio::test]
async fn an_idle_sequence_gives_its_slot_to_the_backlog() {
    let edits = [("max_batch_size: 8", "max_batch_size: 1"), ("60000000", "20000")];
    let model = serve("accumulator", &edits).await;
    assert_sum(model.infer(step(1, "start", 1.0)).await, 1.0);
    assert_sum(model.infer(step(2, "start", 2.0)).await, 2.0);
    assert_fails(
        model.infer(step(1, "", 1.0)).await,
        ErrorKind::Invalid,
        "idle for more than 20ms",
    );
    let is_empty = async || (model.statistics().live_sequences == 0).then_some(());
    eventually("the other is forgotten too", is_empty).await;
}

#[tokio::test]
async fn a_full_backlog_does_not_shut_out_the_sequence_that_holds_the_slot() {
    let model = serve("accumulator", &[("max_batch_size: 8", "max_batch_size: 1")]).await;
    assert_sum(model.infer(step(1, "start", 1.0)).await, 1.0);
    let backlog = Vec::from_iter((2..4098).map(|id| model.infer(step(id, "start end", 1.0))));
    assert_fails(model.infer(step(9999, "start", 1.0)).await, ErrorKind::Overloaded, "4096");
    assert_sum(model.infer(step(1, "end", 1.0)).await, 2.0);
    join_all(backlog).await.into_iter().for_each(|answer| assert_sum(answer, 1.0));
}
