use std::time::{Duration, Instant};

use baton_repository::{ErrorKind, Request, Tensor};
use futures::future::join_all;

use crate::harness::*;

#[tokio::test]
async fn each_request_gets_its_own_rows_of_a_batch() {
    let model = serve("affine", &[NO_HURRY]).await;
    // Row `n` of the batch is `n` times the weight's second row, `[3, 4, 5]`, plus `[1, 1, 1]`.
    let sizes = [0..2, 2..3, 3..8].map(|rows| Vec::from_iter(rows.map(|row| row as f32)));
    let tensor = |rows: &[f32], row: fn(f32) -> Vec<f32>| {
        floats(&[rows.len(), row(0.0).len()], &Vec::from_iter(rows.iter().flat_map(|&n| row(n))))
    };
    let answers = join_all(sizes.iter().map(|rows| {
        let (x, bias) = (tensor(rows, |n| vec![0.0, n, 0.0, 0.0]), tensor(rows, |_| vec![1.0; 3]));
        let outputs = vec!["RESULT[sums]".into(), "RESULT[y]".into()];
        model.infer(Request { outputs, ..request([("KWARGS[bias]", bias), ("ARGS[0]", x)]) })
    }));
    for (answer, rows) in answers.await.into_iter().zip(&sizes) {
        let y = tensor(rows, |n| vec![3.0 * n + 1.0, 4.0 * n + 1.0, 5.0 * n + 1.0]);
        let sums = tensor(rows, |n| vec![3.0 * n + 1.0, 7.0 * n + 2.0, 12.0 * n + 3.0]);
        assert_eq!(
            answer.unwrap().outputs,
            [("RESULT[sums]".into(), sums), ("RESULT[y]".into(), y)]
        );
    }
    let counts = model.statistics();
    assert_eq!((counts.execution_count, counts.inference_count, counts.success.count), (1, 8, 3));
    assert_eq!((counts.batches[&8].infer.count, counts.pending_requests), (1, 0));
}

#[tokio::test]
async fn two_instances_answer_requests_of_many_shapes() {
    let folder = Folder::new("lookup", &[TWO_INSTANCES]);
    let model = folder.serve().await;
    assert_eq!(children(model.name()).len(), 2);
    let all = Vec::from_iter((0..500).map(|n| Vec::from_iter((0..=n % 3).map(|at| (n + at) % 10))));
    let answers = join_all(all.iter().map(|ids| model.infer(lookup(ids)))).await;
    for (ids, answer) in all.iter().zip(answers) {
        assert_eq!(answer.unwrap().outputs[0].1, looked_up(ids));
    }
    assert!(model.statistics().execution_count < 500);
}

#[tokio::test]
async fn without_a_batch_dimension_a_tensor_is_passed_as_it_is() {
    let dims = ("dims: [ -1 ]", "dims: [ -1, -1 ]");
    let unbatched = [
        ("max_batch_size: 8", ""),
        dims,
        dims,
        ("[ 2, -1 ]", "[ -1, 2, -1 ]"),
        ("preferred_batch_size: [ 4 ]", ""),
    ];
    let model = serve("lookup", &unbatched).await;
    let inputs =
        [("INPUT__0", integers(&[2, 1], &[1, 2])), ("INPUT__1", floats(&[2, 1], &[1.0, 10.0]))];
    let answer = model.infer(request(inputs)).await.unwrap();
    assert_eq!(answer.outputs[0].1, floats(&[2, 2, 1], &[2.0, 3.0, 40.0, 50.0]));
}

#[tokio::test]
async fn a_request_that_does_not_fit_never_reaches_the_package() {
    let model = serve("lookup", &[]).await;
    let ids = |shape: &[usize]| ("INPUT__0", integers(shape, &vec![0; shape.iter().product()]));
    let scales = |shape: &[usize]| ("INPUT__1", floats(shape, &vec![0.0; shape.iter().product()]));
    let claims = |shape: &[usize]| ("INPUT__0", Tensor { shape: shape.into(), ..ids(&[1, 1]).1 });
    for (request, fragment) in [
        (request([ids(&[9, 2]), scales(&[9, 2])]), "batch-size must be <= 8"),
        (request([ids(&[8, 2]), scales(&[2, 2])]), "batch size does not match other inputs"),
        (request([ids(&[1, 17]), scales(&[1, 17])]), "is 17, and the model takes 1 to 16"),
        (request([ids(&[1, 9]), scales(&[1, 2])]), "is 2, and must equal dimension 1 of INPUT__0"),
        (request([ids(&[0, 2]), scales(&[0, 2])]), "has the shape [0, 2]"),
        (request([ids(&[2]), scales(&[2])]), "has the shape [2], and the model takes [-1, -1]"),
        (request([claims(&[1, 2]), scales(&[1, 2])]), "has 8 bytes"),
        (request([claims(&[1 << 61, 8]), scales(&[1, 2])]), "has 8 bytes"),
        (request([("INPUT__0", scales(&[1, 2]).1)]), "is FP32, and the model takes INT64"),
        (request([ids(&[1, 2])]), "INPUT__1 is missing"),
        (request([ids(&[1, 2]), ids(&[1, 2])]), "given twice"),
        (
            request([("ARGS[0]", ids(&[1, 2]).1)]),
            "no input ARGS[0]; its inputs are INPUT__0, INPUT__1",
        ),
        (Request { outputs: vec!["y".into()], ..lookup(&[1]) }, "no output y"),
    ] {
        assert_fails(model.infer(request).await, ErrorKind::Invalid, fragment);
    }
    let counts = model.statistics();
    assert_eq!((counts.execution_count, counts.fail.count, counts.crashes), (0, 13, 0));
}

#[tokio::test]
async fn the_queue_is_bounded_and_is_left_by_timeouts_and_cancellations() {
    let policy = "dynamic_batching { default_queue_policy { max_queue_size: 3 allow_timeout_override: true }";
    let model = serve("lookup", &[NO_HURRY, ("dynamic_batching {", policy)]).await;
    let soon = Duration::from_millis(10);
    let late = model.infer(Request { deadline: Some(Instant::now() + soon), ..lookup(&[1]) });
    let impatient = model.infer(Request { timeout: Some(soon), ..lookup(&[1]) });
    let cancelled = model.infer(lookup(&[1]));
    assert_fails(model.infer(lookup(&[1])).await, ErrorKind::Overloaded, "holds 3 requests");
    assert_fails(late.await, ErrorKind::DeadlineExceeded, "timeout expired");
    assert_fails(impatient.await, ErrorKind::DeadlineExceeded, "timeout expired");
    drop(cancelled);

    let four = [("INPUT__0", integers(&[4, 1], &[1; 4])), ("INPUT__1", floats(&[4, 1], &[1.0; 4]))];
    assert_eq!(model.infer(request(four)).await.unwrap().batch_size, 4);
    assert_eq!((model.statistics().fail.count, model.statistics().pending_requests), (4, 0));
}

#[tokio::test]
async fn a_bad_value_fails_only_its_own_request() {
    let model = serve("lookup", &[NO_HURRY]).await;
    let mut answers = join_all([1, 2, 3, 10].map(|id| model.infer(lookup(&[id])))).await;
    assert_fails(answers.pop().unwrap(), ErrorKind::Failed, "index out of bounds");
    for (answer, id) in answers.into_iter().zip(1..) {
        assert_eq!(answer.unwrap().outputs[0].1, looked_up(&[id]));
    }
    assert_eq!(model.statistics().crashes, 0);
}

#[tokio::test]
async fn an_output_that_is_not_as_configured_is_an_error() {
    let model = serve("lookup", &[("[ 2, -1 ]", "[ 3, -1 ]")]).await;
    assert_fails(model.infer(lookup(&[1])).await, ErrorKind::Failed, "RESULT as FP32 [1, 2, 1]");
}
