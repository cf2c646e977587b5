//! The same request gives the same bits, wherever and however it runs.

use std::ops::Range;

use baton_core::{
    CacheGroups, LogprobsMode, PAGE_TOKENS, Request, SamplingParams, UNCOMMITTED_TOKENS_MAX,
};
use baton_engine::{
    Completion, DraftPolicy, Drafter, Engine, Lookahead, LookaheadConfig, Ngram, Reports,
    Speculation,
};

use crate::{Backend, Fixture, Limits, engine};

const REQUESTS: usize = 32;
/// This request's prompt is the fixture's longest text. Those before it grow from one page to
/// three, which is more than the scheduler leaves room for, so in a tight pool they preempt it.
const LONG: usize = 4;
const OUTPUT_TOKENS_MAX: u32 = 28;
/// Around the edges of pages.
const PROMPT_LENGTHS: [usize; 8] = [33, 1, 16, 31, 5, 17, 15, 16];

/// Runs 32 requests with mixed settings one at a time, eagerly and with no overlap. Then expects
/// the same tokens and log-probabilities from them all together, from the prefix cache, in other
/// chunk sizes and under preemption. Some ask for each thing that the executor [`Reports`].
pub fn check_invariance(backend: &impl Backend, fixture: &Fixture) {
    check_schedules(backend, fixture, || None);
}

/// [`check_invariance`] with n-gram drafts and then with lookahead, against the same plain run.
/// Speculation is off while more than 24 requests run, so it switches in mid-prefill too.
/// Lookahead makes branches, so a backend that takes none gets only the n-grams.
pub fn check_speculation(backend: &impl Backend, fixture: &Fixture) {
    let ngram = Ngram { drafts_max: 4, match_min: 1, match_max: 3 };
    let lookahead = LookaheadConfig { window: 2, ngram: 3, guesses: 2, pool_from_text: true };
    let mut accepted = vec![check_schedules(backend, fixture, || Some(Box::new(ngram)))];
    if backend.takes_branches(fixture) {
        accepted
            .push(check_schedules(backend, fixture, || Some(Box::new(Lookahead::new(lookahead)))));
    }
    assert!(!accepted.contains(&0), "{}: drafts accepted: {accepted:?}", fixture.name);
}

/// Returns how many drafts were accepted.
fn check_schedules(
    backend: &impl Backend,
    fixture: &Fixture,
    drafter: impl Fn() -> Option<Box<dyn Drafter>>,
) -> u64 {
    let context = fixture.text().len() as u32 + OUTPUT_TOKENS_MAX;
    let pool_tokens = context + (REQUESTS * 6 * PAGE_TOKENS) as u32;
    let together = Limits { pool_tokens, ..Limits::new(REQUESTS as u32, 512, context) };
    let build = |limits| {
        let Some(drafter) = drafter() else { return engine(backend, &fixture.model, limits) };
        let limits = Limits { speculation: Some(drafter.info()), ..limits };
        let policy = DraftPolicy { running_max: Some(24), ..DraftPolicy::PINNED };
        let speculation = Speculation::new(drafter, policy, limits.executor_config().logits_max());
        engine(backend, &fixture.model, limits).with_speculation(speculation)
    };

    let plain = Limits { batched_tokens: context, graphs: false, overlap: false, ..together };
    let plain = engine(backend, &fixture.model, plain);
    let requests = requests(fixture, plain.info().executor.reports);
    let alone = one_by_one(plain, &requests);
    let mut accepted = 0;
    let mut check = |how: &str, engine: &mut Engine, which: Range<usize>| {
        let before = engine.speculation().accepted_tokens;
        let completions = engine.complete(requests[which.clone()].to_vec()).expect(how);
        accepted += engine.speculation().accepted_tokens - before;
        for (index, got) in which.zip(&completions) {
            assert_same(got, &alone[index], &format!("{}: request {index} {how}", fixture.name));
        }
        completions
    };

    let mut caching =
        build(Limits { prefix_caching: true, states: 4 * REQUESTS as u32, ..together });
    check("among the others", &mut caching, 0..REQUESTS);
    let cached = check("from the prefix cache", &mut caching, 0..REQUESTS);
    let before_snapshot = if fixture.has_state() { UNCOMMITTED_TOKENS_MAX } else { 0 };
    let reused = (cached[LONG].cached_tokens + before_snapshot) as usize;
    assert!(reused + PAGE_TOKENS >= fixture.text().len(), "{}: {reused} tokens", fixture.name);
    let groups = CacheGroups::new(&caching.info().executor.groups);
    drop(caching);

    for (seqs, batched_tokens) in [(7, 13), (20, 100)] {
        let how = format!("in steps of {batched_tokens} tokens");
        check(&how, &mut build(Limits { seqs, batched_tokens, ..together }), 0..REQUESTS);
    }

    // The long request resumes from what is left of it in the cache, and the others from nothing.
    let long_pages = groups.pages_needed(fixture.text().len()).div_ceil(groups.count());
    let beside_long = (long_pages + 2 * LONG + 1) * PAGE_TOKENS;
    // A pool with states preempts only if it has one for each request, and too little KV beside them.
    let (short, pages) = if fixture.has_state() { (0..LONG, 9) } else { (LONG + 1..REQUESTS, 14) };
    let tight = [(0..LONG + 1, beside_long, true), (short, pages * PAGE_TOKENS, false)];
    for (which, pool_tokens, prefix_caching) in tight {
        let (pool_tokens, states) = (pool_tokens as u32, which.len() as u32);
        let limits = Limits { pool_tokens, states, prefix_caching, ..together };
        let mut engine = build(limits);
        check("in a pool that forces preemption", &mut engine, which);
        // Accepted drafts may end the short requests before the pool runs out. A long request that
        // frees pages behind a window may make room for them in time.
        let may_escape = if prefix_caching { groups.has_window() } else { drafter().is_some() };
        assert!(
            engine.stats().preemptions > 0 || may_escape,
            "nothing was preempted under {limits:?}"
        );
    }
    accepted
}

fn one_by_one(mut engine: Engine, requests: &[Request]) -> Vec<Completion> {
    assert!(engine.info().executor.batch_invariant, "this check needs a batch-invariant executor");
    requests.iter().flat_map(|x| engine.complete(vec![x.clone()]).expect("alone")).collect()
}

#[track_caller]
fn assert_same(got: &Completion, want: &Completion, label: &str) {
    assert_eq!(got.prompt_logprobs, want.prompt_logprobs, "{label}");
    assert_eq!(got.token_ids(), want.token_ids(), "{label}");
    assert_eq!(got.routed_experts, want.routed_experts, "{label}");
    for (index, (got, want)) in got.tokens.iter().zip(&want.tokens).enumerate() {
        assert_eq!(got.logprobs, want.logprobs, "{label}, token {index}");
    }
}

fn requests(fixture: &Fixture, reports: Reports) -> Vec<Request> {
    let request = |index: usize| {
        let (prompt_len, max_tokens) = match index {
            ..LONG => (PAGE_TOKENS - 1, OUTPUT_TOKENS_MAX),
            LONG => (fixture.text().len(), OUTPUT_TOKENS_MAX),
            _ => (PROMPT_LENGTHS[index % 8], 18 + index as u32 % 3),
        };
        let prompt = fixture.excerpt(index, prompt_len);
        let stops = index % 7 == 5;
        let is_processed = reports.logprobs_modes && index.is_multiple_of(3);
        let logprobs_mode =
            if is_processed { LogprobsMode::ProcessedLogprobs } else { LogprobsMode::RawLogprobs };
        let is_routed = reports.routing.is_some() && index % 5 != 3;
        Request {
            max_tokens: Some(max_tokens),
            min_tokens: if stops { 6 } else { 0 },
            stop_tokens: if stops { prompt.clone() } else { Vec::new() },
            sampling: SamplingParams { logprobs_mode, ..settings(index, &prompt) },
            routed_experts_from: is_routed.then_some(index as u32 % 2),
            prompt_logprobs: index % 9 == 2,
            ..Request::new(prompt)
        }
    };
    (0..REQUESTS).map(request).collect()
}

fn settings(index: usize, prompt: &[u32]) -> SamplingParams {
    let logprobs = (index % 11 != 10).then_some(index as u32 % 4 * 3);
    let base = SamplingParams { seed: 1000 + index as u64, logprobs, ..SamplingParams::default() };
    match index % 7 {
        4 => SamplingParams { temperature: 0.8, top_p: 0.9, frequency_penalty: 0.4, ..base },
        1 => SamplingParams { temperature: 0.0, ..base },
        2 => base,
        3 => SamplingParams { temperature: 1.3, top_k: 20, ..base },
        // An answer of two tokens in a random order makes some drafts right, whatever the model is.
        0 if index >= 14 => SamplingParams { logit_bias: vec![(10, 50.0), (11, 50.0)], ..base },
        0 => SamplingParams { min_p: 0.05, logit_bias: vec![(prompt[0], 4.0)], ..base },
        5 => SamplingParams { temperature: 0.0, repetition_penalty: 1.3, ..base },
        _ => SamplingParams { top_k: 50, top_p: 0.8, min_p: 0.01, presence_penalty: 1.5, ..base },
    }
}
