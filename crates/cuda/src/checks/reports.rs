//! What a trainer reads: log-probabilities in every mode, and routed experts.

use baton_conformance::{self as conformance, Fixture, Limits, engine, greedy};
use baton_core::Request;
use baton_cpu::{CpuExecutor, CpuOptions};
use baton_engine::{DraftPolicy, Drafter, Engine, Ngram, Speculation};

use super::{
    executor::{Cuda, check_each, deterministic},
    shards::Shards,
};
use crate::CudaOptions;

/// Some of their layers have no experts, and the last two choose by sigmoids.
const MODELS: [&str; 4] = ["qwen3-moe", "gemma4-moe", "nemotron-h", "deepseek-v3"];

fn reporting() -> Cuda {
    Cuda(CudaOptions { reports_experts: true, ..deterministic().0 })
}

fn routed(fixture: &Fixture, max_tokens: u32) -> Request {
    let tokens = fixture.excerpt(0, 20).repeat(2);
    Request { routed_experts_from: Some(0), ..greedy(&tokens, max_tokens) }
}

#[test]
fn tiny_samples_are_rescored_with_their_own_bits_and_experts() {
    let fixtures = MODELS.into_iter().chain(["llama"]).map(Fixture::tiny);
    check_each(fixtures, |fixture| conformance::check_rescoring(&reporting(), fixture));
}

#[test]
fn tiny_routed_experts_are_invariant() {
    conformance::check_invariance(&reporting(), &Fixture::tiny("qwen3-moe"));
}

/// Rounding may reorder experts whose scores nearly tie.
#[test]
fn tiny_models_report_the_experts_that_the_cpu_does() {
    check_each(MODELS.map(Fixture::tiny), |fixture| {
        let limits = Limits { states: 8, ..Limits::new(2, 32, 64) };
        let config = Limits { pool_tokens: 4096, ..limits }.executor_config();
        let cpu = CpuExecutor::new(&fixture.model, &config, &CpuOptions::default()).unwrap();
        let engines =
            [engine(&reporting(), &fixture.model, limits), limits.engine_over(cpu, &fixture.model)];
        let [got, want] = engines
            .map(|mut it| it.complete(vec![routed(fixture, 1)]).unwrap().remove(0).routed_experts);
        let same = got.iter().zip(&want).filter(|(got, want)| got == want).count();
        println!("{}: {same} of {} are the same", fixture.name, want.len());
        assert!(got.len() == want.len() && 100 * same > 90 * want.len());
    });
}

#[test]
fn tiny_routed_experts_are_the_same_with_drafts_and_in_shards() {
    let (fixture, limits) = (Fixture::tiny("qwen3-moe"), Limits::new(2, 32, 64));
    let answer = |mut engine: Engine| engine.complete(vec![routed(&fixture, 16)]).unwrap();
    let want = answer(engine(&reporting(), &fixture.model, limits));
    assert!(answer(engine(&Shards(reporting(), 2), &fixture.model, limits)) == want);

    let ngram = Ngram { drafts_max: 3, match_min: 1, match_max: 2 };
    let limits = Limits { speculation: Some(ngram.info()), ..limits };
    let logits_max = limits.executor_config().logits_max();
    let speculation = Speculation::new(Box::new(ngram), DraftPolicy::PINNED, logits_max);
    assert!(
        answer(engine(&reporting(), &fixture.model, limits).with_speculation(speculation)) == want
    );
}
