//! A request with images has the same bits however it is run, and plain text those that it had.

use baton_core::{Request, RequestId, TenantId};
use baton_engine::{
    Completion, DraftPolicy, Drafter, Engine, Lookahead, LookaheadConfig, Ngram, Speculation,
};

use super::{CONTEXT, ImageFixture};
use crate::{Backend, Limits, engine, greedy};

/// The cases, each also with other images of the same sizes, and one of plain text.
fn requests(fixture: &ImageFixture) -> Vec<Request> {
    let mut requests = vec![greedy(&[9; 40], 60)];
    for (case, shift) in fixture.cases.iter().flat_map(|case| [(case, 0), (case, 1)]) {
        let images = case.images.iter().map(|&[x, y, seed]| [x, y, seed + shift]);
        requests.push(fixture.request(&case.prompt, &Vec::from_iter(images), 60));
    }
    requests
}

/// Preempts one request after another, wherever each happens to be.
fn with_pauses(mut engine: Engine, requests: &[Request]) -> Vec<Completion> {
    let mut answers = vec![Completion::default(); requests.len()];
    for (id, request) in (0..).zip(requests) {
        engine.submit(RequestId(id), request.clone()).expect("the request is valid");
    }
    while answers.iter().any(|answer| answer.finish.is_none()) {
        let steps = engine.steps().total();
        let pauses = steps < 150 && steps % 5 < 2 && !engine.is_idle();
        let paused = pauses.then(|| RequestId(steps / 5 % requests.len() as u64));
        engine.scheduler_mut().set_paused(paused.into_iter().collect());
        for output in engine.step().expect("stepping").outputs {
            answers[output.id.0 as usize].extend(output);
        }
        engine.scheduler().assert_consistent();
    }
    assert!(engine.stats().yields > 5);
    answers
}

/// The smallest steps that the model allows.
fn small_steps(fixture: &ImageFixture) -> Limits {
    let vision = fixture.model.vision.as_ref().expect("the model takes images");
    Limits::new(6, vision.support().bidirectional_tokens.unwrap_or(8) + 5, CONTEXT)
}

/// A request with images has the same bits through chunks, caches, preemption and speculation.
pub fn check_image_invariance(backend: &impl Backend, fixture: &ImageFixture) {
    let (name, model, requests) = (&fixture.name, &fixture.model, requests(fixture));
    let alone = Limits { overlap: false, graphs: false, ..Limits::new(1, CONTEXT, CONTEXT) };
    let want = engine(backend, model, alone).complete(requests.clone()).expect("answering");
    assert!(want[1].tokens != want[2].tokens, "{name} ignores its image");
    let check = |how: &str, engine: &mut Engine, requests: &[Request]| {
        let got = engine.complete(requests.to_vec()).expect(how);
        engine.scheduler().assert_consistent();
        for (index, (got, want)) in got.iter().zip(&want).enumerate() {
            let rest = &want.tokens[requests[index].output().len()..];
            assert!(got.tokens == rest, "{name}: request {index} {how}");
        }
    };

    let small = small_steps(fixture);
    check("in small chunks", &mut engine(backend, model, small), &requests);
    let tenants = requests.iter().zip(["a", "b", "c", "d"].iter().cycle());
    let shared = tenants.map(|(x, name)| Request { tenant: TenantId::new(name), ..x.clone() });
    check("among tenants", &mut engine(backend, model, small), &Vec::from_iter(shared));
    let cached = Limits { prefix_caching: true, ..small };
    let mut warm = engine(backend, model, cached);
    check("in a cold cache", &mut warm, &requests);
    check("in a warm cache", &mut warm, &requests);
    drop(warm);
    let resumed = requests.iter().zip(&want).map(|(request, answer)| Request {
        tokens: [&request.tokens, &answer.token_ids()[..17]].concat(),
        ..request.clone()
    });
    check("resumed elsewhere", &mut engine(backend, model, cached), &Vec::from_iter(resumed));

    let longest = requests.iter().map(|x| x.final_len(CONTEXT)).fold(0, u32::max);
    for prefix_caching in [false, true] {
        let pool_tokens = longest.next_multiple_of(16);
        let mut tight =
            engine(backend, model, Limits { pool_tokens, prefix_caching, states: 3, ..small });
        // Encoded once, the images no longer space the requests out.
        (0..2).for_each(|_| check("in a small pool", &mut tight, &requests));
    }

    for limits in [small, cached] {
        let got = with_pauses(engine(backend, model, limits), &requests);
        assert!(got.iter().zip(&want).all(|(a, b)| a.tokens == b.tokens), "{name} with pauses");
    }

    let drafter: Box<dyn Drafter> = if model.decoder.recurrents().next().is_some() {
        Box::new(Ngram { drafts_max: 4, match_min: 1, match_max: 3 })
    } else {
        let config = LookaheadConfig { window: 2, ngram: 3, guesses: 2, pool_from_text: true };
        Box::new(Lookahead::new(config))
    };
    let limits = Limits { speculation: Some(drafter.info()), batched_tokens: 128, ..cached };
    let speculation =
        Speculation::new(drafter, DraftPolicy::PINNED, limits.executor_config().logits_max());
    let mut drafting = engine(backend, model, limits).with_speculation(speculation);
    check("with drafts", &mut drafting, &requests);
    assert!(drafting.speculation().accepted_tokens > 0, "{name}");
}

/// `sharded` must give the bits of `whole`.
pub fn check_image_shards(whole: &impl Backend, sharded: &impl Backend, fixture: &ImageFixture) {
    let tokens = |mut engine: Engine| {
        let answers = engine.complete(requests(fixture)).expect("answering");
        Vec::from_iter(answers.into_iter().map(|answer| answer.tokens))
    };
    let (model, limits) = (&fixture.model, small_steps(fixture));
    let want = tokens(engine(whole, model, limits));
    assert!(tokens(engine(sharded, model, limits)) == want, "{}: other bits", fixture.name);
}

/// Plain text must have the bits that it has without the tower.
pub fn check_text_ignores_the_tower(backend: &impl Backend, fixture: &ImageFixture) {
    let mut plain = fixture.model.clone();
    plain.vision = None;
    // Without images, placeholders are ordinary tokens.
    let requests = Vec::from_iter(fixture.cases.iter().map(|case| greedy(&case.prompt, 10)));
    let [with, without] = [&fixture.model, &plain].map(|model| {
        engine(backend, model, small_steps(fixture)).complete(requests.clone()).expect("answering")
    });
    assert!(with == without, "{}: the tower changes plain text", fixture.name);
}
