//! The same request gives the same bits, wherever and however it runs.

use baton_core::{PAGE_TOKENS, Request, SamplingParams};
use baton_engine::{Completion, Engine};

use crate::{Backend, Fixture, Limits, engine};

const REQUESTS: usize = 32;
/// More than a page, so that every request needs a new one while it decodes.
const OUTPUT_TOKENS: u32 = 18;
/// Around the edges of pages.
const PROMPT_LENGTHS: [usize; 8] = [33, 1, 16, 47, 5, 17, 15, 32];

/// Runs 32 requests with mixed settings one at a time, eagerly and with no overlap. Then expects
/// the same tokens and log-probabilities from them all together, from the prefix cache, in other
/// chunk sizes and under preemption.
pub fn check_invariance(backend: &impl Backend, fixture: &Fixture) {
    let requests = requests(fixture);
    let context = fixture.text().len() as u32 + OUTPUT_TOKENS;
    let pool_tokens = context + (REQUESTS * 6 * PAGE_TOKENS) as u32;
    let together = Limits { pool_tokens, ..Limits::new(REQUESTS as u32, 512, context) };
    let build = |limits| engine(backend, &fixture.model, limits);

    let plain = Limits { batched_tokens: context, graphs: false, overlap: false, ..together };
    let alone = one_by_one(build(plain), &requests);
    let check = |how: &str, engine: &mut Engine| {
        let completions = engine.complete(requests.clone()).expect(how);
        for (index, (got, want)) in completions.iter().zip(&alone).enumerate() {
            assert_same(got, want, &format!("{}: request {index} {how}", fixture.name));
        }
        completions
    };

    let mut caching = build(Limits { prefix_caching: true, ..together });
    check("among the others", &mut caching);
    let cached = check("from the prefix cache", &mut caching);
    assert!(cached[0].cached_tokens as usize + PAGE_TOKENS >= fixture.text().len());
    drop(caching);

    for (seqs, batched_tokens) in [(7, 13), (20, 100)] {
        let how = format!("in steps of {batched_tokens} tokens");
        check(&how, &mut build(Limits { seqs, batched_tokens, ..together }));
    }

    // A preempted request recomputes everything, or with the cache only what was evicted.
    for prefix_caching in [false, true] {
        let pool_tokens = context + 2 * PAGE_TOKENS as u32;
        let mut tight = build(Limits { pool_tokens, prefix_caching, ..together });
        check("in a pool that forces preemption", &mut tight);
        assert!(tight.stats().preemptions > 0, "the pool was large enough after all");
    }
}

fn one_by_one(mut engine: Engine, requests: &[Request]) -> Vec<Completion> {
    assert!(engine.info().executor.batch_invariant, "this check needs a batch-invariant executor");
    requests.iter().flat_map(|x| engine.complete(vec![x.clone()]).expect("alone")).collect()
}

#[track_caller]
fn assert_same(got: &Completion, want: &Completion, label: &str) {
    assert_eq!(got.prompt_logprobs, want.prompt_logprobs, "{label}");
    assert_eq!(got.token_ids(), want.token_ids(), "{label}");
    for (index, (got, want)) in got.tokens.iter().zip(&want.tokens).enumerate() {
        assert_eq!(got.logprobs, want.logprobs, "{label}, token {index}");
    }
}

/// The first has the fixture's longest text as its prompt.
fn requests(fixture: &Fixture) -> Vec<Request> {
    let request = |index: usize| {
        let len = if index == 0 { fixture.text().len() } else { PROMPT_LENGTHS[index % 8] };
        let prompt = fixture.excerpt(index, len);
        Request {
            max_tokens: Some(OUTPUT_TOKENS - index as u32 % 3),
            min_tokens: if index % 5 == 4 { 6 } else { 0 },
            stop_tokens: if index % 5 == 4 { prompt.clone() } else { Vec::new() },
            sampling: settings(index, &prompt),
            prompt_logprobs: index % 9 == 3,
            ..Request::new(prompt)
        }
    };
    (0..REQUESTS).map(request).collect()
}

fn settings(index: usize, prompt: &[u32]) -> SamplingParams {
    let logprobs = (index % 11 != 10).then_some(index as u32 % 4 * 3);
    let base = SamplingParams { seed: 1000 + index as u64, logprobs, ..SamplingParams::default() };
    match index % 7 {
        0 => SamplingParams { temperature: 0.8, top_p: 0.9, frequency_penalty: 0.4, ..base },
        1 => SamplingParams { temperature: 0.0, ..base },
        2 => base,
        3 => SamplingParams { temperature: 1.3, top_k: 20, ..base },
        4 => SamplingParams { min_p: 0.05, logit_bias: vec![(prompt[0], 4.0)], ..base },
        5 => SamplingParams { temperature: 0.0, repetition_penalty: 1.3, ..base },
        _ => SamplingParams { top_k: 50, top_p: 0.8, min_p: 0.01, presence_penalty: 1.5, ..base },
    }
}
