//! Steps that break the contract are refused, as a device with captured graphs would have to.

use baton_conformance::{Backend, Fixture, Limits, run};
use baton_core::{
    BatchExecutionDescriptor, BatchMode, PageId, Row, RowInput, SamplingParams, SlotId, StepPlan,
    TableUpdate, TokenMask, TokenTree,
};
use baton_cpu::CpuExecutor;
use baton_engine::{DeviceError, DrafterInfo, Executor};

use crate::Cpu;

fn executor() -> CpuExecutor {
    Cpu::default().build(&Fixture::tiny("llama").model, &Limits::new(4, 32, 64).executor_config())
}

/// Two rows of three tokens.
fn valid_plan() -> StepPlan {
    let mut plan = StepPlan::default();
    for slot in [0, 1] {
        plan.setups.push(SlotId(slot), &SamplingParams::default(), &[5, 6, 7], 3, &[], 0);
        plan.rows.push(Row {
            slot: SlotId(slot),
            input: chunk(0, 3),
            tables: vec![TableUpdate { first: 0, pages: vec![PageId(slot)] }],
            state: Default::default(),
            score: Vec::new(),
            sample: true,
        });
    }
    plan
}

fn chunk(start: u32, len: usize) -> RowInput {
    RowInput::Chunk { start, tokens: vec![5; len] }
}

fn graph(mode: BatchMode, num_tokens: u32, num_reqs: u32) -> Option<BatchExecutionDescriptor> {
    let uniform_token_count = (mode == BatchMode::Uniform).then_some(1);
    Some(BatchExecutionDescriptor { mode, num_tokens, num_reqs, uniform_token_count })
}

fn launch(
    executor: &mut CpuExecutor,
    plan: &StepPlan,
    graph: Option<BatchExecutionDescriptor>,
) -> Result<(), DeviceError> {
    executor.forward(plan, graph.unwrap_or(BatchExecutionDescriptor::eager(plan.shape())))?;
    executor.sample(&[])
}

#[track_caller]
fn check(graph: Option<BatchExecutionDescriptor>, change: impl FnOnce(&mut StepPlan), want: &str) {
    let (mut executor, mut plan) = (executor(), valid_plan());
    change(&mut plan);
    let error = launch(&mut executor, &plan, graph).and_then(|()| executor.collect()).unwrap_err();
    assert!(error.0.contains(want), "{error}");
}

#[test]
fn a_plan_must_fit_a_captured_descriptor() {
    let mixed = graph(BatchMode::Mixed, 16, 4);
    launch(&mut executor(), &valid_plan(), mixed).unwrap();
    check(graph(BatchMode::Mixed, 17, 4), |_| {}, "not captured");
    check(mixed, |plan| plan.rows[0].input = chunk(0, 14), "does not fit");
    check(mixed, |plan| plan.rows.iter_mut().for_each(|x| x.score = vec![1, 2]), "does not fit");
    check(graph(BatchMode::Uniform, 4, 4), |plan| plan.rows.truncate(1), "does not fit");
    check(graph(BatchMode::Eager, 5, 2), |_| {}, "does not fit");
}

#[test]
fn a_plan_must_stay_within_the_limits() {
    check(None, |plan| plan.rows.clear(), "no rows");
    check(None, |plan| plan.rows[0].input = chunk(0, 30), "too many tokens");
    check(None, |plan| plan.rows[0].input = chunk(0, 0), "empty");
    check(None, |plan| plan.rows[0].input = chunk(62, 3), "context");
    check(None, |plan| plan.rows[0].input = chunk(0, 17), "too few pages");
    check(None, |plan| plan.rows[0].input = RowInput::Pending { position_max: 0 }, "no pending");
    check(None, |plan| plan.rows[0].slot = SlotId(1), "two rows");
    check(None, |plan| plan.rows[0].slot = SlotId(4), "slot does not exist");
    check(None, |plan| plan.rows[0].slot = SlotId(3), "never set up");
    check(None, |plan| plan.rows[0].tables[0].pages = vec![PageId(16)], "page does not exist");
    check(None, |plan| plan.rows[0].tables[0].first = 1, "gap");
    check(None, |plan| plan.rows[0].score = vec![320], "vocabulary");
    check(None, |plan| plan.setups.logit_bias[0] = vec![(320, 1.0)], "vocabulary");
}

#[test]
fn a_tree_must_be_of_a_kind_that_the_executor_was_built_for() {
    let limits = Limits { speculation: Some(DrafterInfo::chain(2)), ..Limits::new(4, 32, 64) };
    let check_tree = |change: fn(&mut Row, &mut TokenTree), masks: &[TokenMask], want: &str| {
        let mut executor =
            Cpu::default().build(&Fixture::tiny("llama").model, &limits.executor_config());
        let pending = run(&mut executor, &valid_plan(), None, &[])[0].tokens[0].id;
        let (mut row, mut tree) = (valid_plan().rows.remove(0), TokenTree::chain(pending, &[5]));
        change(&mut row, &mut tree);
        row.input = RowInput::Tree { start: 3, tree };
        let plan = StepPlan { rows: vec![row], ..StepPlan::default() };
        let launched = executor.forward(&plan, BatchExecutionDescriptor::eager(plan.shape()));
        let error =
            launched.and_then(|()| executor.sample(masks)).and_then(|()| executor.collect());
        assert!(error.as_ref().is_err_and(|error| error.0.contains(want)), "{error:?}");
    };
    check_tree(|_, tree| _ = tree.push(0, 6), &[], "more than a chain");
    check_tree(|_, tree| _ = tree.push(1, 320), &[], "vocabulary");
    check_tree(|_, tree| *tree = TokenTree::chain(0, &[5; 12]), &[], "need logits");
    check_tree(|_, tree| *tree = TokenTree::new(tree.tokens()[0] ^ 1), &[], "pending token");
    check_tree(|row, _| row.sample = false, &[], "must sample");
    check_tree(|_, _| {}, &[TokenMask { row: 0, node: 2, allowed: vec![1] }], "no node");
    let tree = RowInput::Tree { start: 0, tree: TokenTree::new(5) };
    check(None, |plan| plan.rows[0].input = tree, "speculation is off");
}

#[test]
fn calls_must_come_in_order() {
    assert!(executor().collect().is_err());
    assert!(executor().sample(&[]).is_err());
    let mut executor = executor();
    launch(&mut executor, &valid_plan(), None).unwrap();
    launch(&mut executor, &valid_plan(), None).unwrap();
    assert!(launch(&mut executor, &valid_plan(), None).unwrap_err().0.contains("in flight"));
}
