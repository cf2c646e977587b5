//! Schedules pooling requests against an executor that only echoes.

use std::collections::HashMap;

use baton_core::{
    CacheGroups, DecodeFirstScheduler, PoolingParams, Request, RequestId, RequestLimits, RowInput,
    RowOutput, SchedulerConfig, StepOutput, StepPlan, TenantId,
};

const BUDGET: u32 = 64;

fn scheduler(context: u32) -> DecodeFirstScheduler {
    let config = SchedulerConfig::new(8, BUDGET, context);
    DecodeFirstScheduler::new(config, 64, CacheGroups::default(), String::new()).unwrap()
}

fn submit(scheduler: &mut DecodeFirstScheduler, id: u64, tenant: u64, tokens: u32) {
    let request = Request::pooled((0..tokens).collect(), PoolingParams::default());
    scheduler.submit(RequestId(id), Request { tenant: TenantId(tenant), ..request });
}

/// Runs a step in which each vector is its prompt's length. Returns the plan, and the vectors by id.
fn step(scheduler: &mut DecodeFirstScheduler) -> (StepPlan, HashMap<u64, f32>) {
    let plan = scheduler.schedule().unwrap();
    assert!(plan.num_tokens() <= BUDGET && plan.num_logits() == 0, "{plan:?}");
    let mut rows = vec![RowOutput::default(); plan.rows.len()];
    for pooled in &plan.pooled {
        rows[pooled.row].pooled = vec![plan.rows[pooled.row].input.end_max() as f32];
    }
    scheduler.commit(StepOutput { rows });
    scheduler.assert_consistent();
    let ended = scheduler.take_outputs().into_iter().filter(|output| output.finish.is_some());
    (plan, ended.map(|output| (output.id.0, output.pooled[0])).collect())
}

#[test]
fn a_causal_models_prompt_comes_in_chunks_and_then_from_the_cache() {
    let mut scheduler = scheduler(100);
    submit(&mut scheduler, 0, 0, 100);
    assert!(step(&mut scheduler).1.is_empty());
    assert_eq!(step(&mut scheduler).1, [(0, 100.0)].into());
    submit(&mut scheduler, 1, 0, 100);
    let (plan, ended) = step(&mut scheduler);
    assert_eq!((plan.num_tokens(), ended), (4, [(1, 100.0)].into()));
    assert!(scheduler.is_idle());
}

#[test]
fn whole_prompts_are_packed_and_short_ones_starve_no_long_one() {
    for long_tenant in 0..3 {
        let mut scheduler = scheduler(BUDGET);
        scheduler.keep_prompts_whole();
        let (mut ended, mut next) = (HashMap::new(), 1);
        for round in 0..8 {
            for tenant in [0, 1].repeat(3) {
                submit(&mut scheduler, next, tenant, 10);
                next += 1;
            }
            if round == 1 {
                submit(&mut scheduler, 0, long_tenant, BUDGET);
            }
            let (plan, vectors) = step(&mut scheduler);
            assert!(
                plan.rows.iter().all(|row| matches!(row.input, RowInput::Chunk { start: 0, .. }))
            );
            assert_eq!(vectors.len(), plan.rows.len());
            assert!(round > 0 || plan.num_tokens() == 60, "{plan:?}");
            ended.extend(vectors);
        }
        assert_eq!(ended.get(&0), Some(&(BUDGET as f32)), "for tenant {long_tenant}");
    }
}

#[test]
fn a_worker_takes_only_its_own_kind_of_request() {
    let (pooled, plain) =
        (Request::pooled(vec![1; 4], PoolingParams::default()), Request::new(vec![1]));
    let both = Request { max_tokens: Some(1), ..pooled.clone() };
    let takes = |pools| {
        let limits = RequestLimits { max_model_len: 4, vocab_size: 2, pools };
        [&pooled, &plain, &both].map(|request| request.validate(limits).is_ok())
    };
    assert_eq!((takes(true), takes(false)), ([true, false, false], [false, true, false]));
}
