//! The number of shards changes no bit, and no page.

use baton_core::Request;
use baton_engine::{Completion, Engine};

use crate::{Backend, Fixture, Limits, engine, greedy, handoff::check_hand_off_between};

/// `sharded` must give the log-probabilities of `whole`, and each must go on from the other's pages.
pub fn check_shards(whole: &impl Backend, sharded: &impl Backend, fixture: &Fixture) {
    let want = mixed_answers(fixture, |limits| engine(whole, &fixture.model, limits));
    let got = mixed_answers(fixture, |limits| engine(sharded, &fixture.model, limits));
    assert!(got == want, "{}: the shards give other bits", fixture.name);
    check_hand_off_between(whole, sharded, fixture);
    check_hand_off_between(sharded, whole, fixture);
}

/// Answers prompts of several lengths together, so that steps have chunks, scores, decodes and in the end a
/// lone token.
pub fn mixed_answers(fixture: &Fixture, engine: impl FnOnce(Limits) -> Engine) -> Vec<Completion> {
    let request = |(len, answer): (usize, u32)| Request {
        prompt_logprobs: len < 10,
        ..greedy(&fixture.excerpt(len, len), answer)
    };
    let requests = [(1, 4), (7, 3), (150, 5), (30, 14)].map(request);
    engine(Limits::new(4, 96, 160)).complete(requests.into()).expect("the requests are valid")
}
