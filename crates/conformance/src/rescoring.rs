//! What a trainer relies on when it sends a sample back as a prompt.

use baton_core::{LogprobsMode, Request, SamplingParams};

use crate::{Backend, Fixture, Limits, engine};

const PROMPT_TOKENS: usize = 37;
const OUTPUT_TOKENS: u32 = 20;

/// Scoring a sample gives the bits that sampling it gave, and the same experts. With neutral settings
/// that holds in every mode that the executor has.
pub fn check_rescoring(backend: &impl Backend, fixture: &Fixture) {
    use LogprobsMode::*;
    let limits = Limits { prefix_caching: true, ..Limits::new(8, 64, 64) };
    let mut engine = engine(backend, &fixture.model, limits);
    let reports = engine.info().executor.reports;
    let modes = [RawLogprobs, ProcessedLogprobs, RawLogits, ProcessedLogits];
    let modes = &modes[..if reports.logprobs_modes { modes.len() } else { 1 }];
    for (seed, &logprobs_mode) in (0..).zip(modes) {
        let mut request = Request {
            max_tokens: Some(OUTPUT_TOKENS),
            sampling: SamplingParams {
                seed,
                logprobs: Some(2),
                logprobs_mode,
                ..Default::default()
            },
            routed_experts_from: reports.routing.map(|_| 0),
            ..Request::new(fixture.excerpt(0, PROMPT_TOKENS))
        };
        let sampled = engine.complete(vec![request.clone()]).expect("sampling").remove(0);
        let label = format!("{} in {logprobs_mode:?}", fixture.name);
        assert_eq!(sampled.cached_tokens > 0, seed > 0, "{label}");

        request.tokens.extend(sampled.token_ids());
        let prompt_len = request.tokens.len() as u32;
        let request = Request { prompt_len, max_tokens: Some(0), prompt_logprobs: true, ..request };
        let scored = engine.complete(vec![request]).expect("scoring").remove(0);
        let want = Vec::from_iter(sampled.tokens.into_iter().filter_map(|token| token.logprobs));
        assert_eq!(scored.prompt_logprobs[PROMPT_TOKENS - 1..], want, "{label}");
        assert_eq!(scored.routed_experts, sampled.routed_experts, "{label}");
        let width = reports.routing.map_or(0, |shape| shape.position_bytes());
        assert_eq!(scored.routed_experts.len(), (prompt_len as usize - 1) * width, "{label}");
    }
}
