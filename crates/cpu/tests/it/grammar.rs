//! An engine's masks, with overlap and without, alone and in a group.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use baton_conformance::{Fixture, Limits, engine, greedy};
use baton_core::{FinishReason, Request, RequestId, RequestOutput, TokenId};
use baton_engine::{
    Completion, DraftPolicy, Drafter, Engine, Event, Lookahead, LookaheadConfig, Ngram,
    STALL_LIMIT_DEFAULT, Speculation, StepLoop,
};
use baton_grammar::{Compiler, Constraint, Matcher, TokenTexts};

use crate::Cpu;
use crate::group::{executor, join_contexts, sharing};

const STOP: TokenId = 0;
const PAIRS: usize = 20;

/// Token `n` is the byte `n`, as far as there are bytes.
fn texts(fixture: &Fixture) -> TokenTexts {
    (0..fixture.model.decoder.vocab_size).map(|id| Vec::from_iter(u8::try_from(id))).collect()
}

fn with_grammars(engine: Engine, fixture: &Fixture) -> Engine {
    let texts = texts(fixture);
    engine.with_compiler(Compiler::new(move || Ok(texts)))
}

fn matching(regex: &str, request: Request) -> Request {
    let grammar = Constraint::Regex(regex.into()).grammar().unwrap().into();
    Request { grammar: Some(grammar), stop_tokens: vec![STOP], ..request }
}

/// Every other one has a grammar, under which a mask that is one token late allows nothing right.
fn requests(fixture: &Fixture) -> Vec<Request> {
    let request = |index: usize| {
        let free = greedy(&fixture.excerpt(index, 5 + 4 * index), 50);
        if index % 2 == 1 { free } else { matching(&format!("([a-z][0-9]){{{PAIRS}}}"), free) }
    };
    (0..6).map(request).collect()
}

fn outcome(completion: &Completion) -> (Vec<TokenId>, Option<FinishReason>) {
    (completion.token_ids(), completion.finish)
}

/// What each request gives by itself, without overlap.
fn one_by_one(fixture: &Fixture) -> Vec<(Vec<TokenId>, Option<FinishReason>)> {
    let limits = Limits { overlap: false, ..Limits::new(1, 32, 96) };
    let mut engine = with_grammars(engine(&Cpu::default(), &fixture.model, limits), fixture);
    let alone = |request| outcome(&engine.complete(vec![request]).unwrap()[0]);
    requests(fixture).into_iter().map(alone).collect()
}

#[test]
fn overlap_neighbours_and_preemption_change_no_answer() {
    let fixture = Fixture::tiny("llama");
    let want = one_by_one(&fixture);
    for (tokens, finish) in want.iter().step_by(2) {
        let (pairs, stop) = tokens.as_chunks::<2>();
        assert_eq!((pairs.len(), stop, *finish), (PAIRS, &[STOP][..], Some(FinishReason::Stop)));
        let fits = |&[letter, digit]: &[TokenId; 2]| {
            (letter as u8).is_ascii_lowercase() && (digit as u8).is_ascii_digit()
        };
        assert!(pairs.iter().all(fits), "{tokens:?}");
    }
    for overlap in [false, true] {
        let limits = Limits { overlap, pool_tokens: 160, ..Limits::new(6, 16, 96) };
        let mut engine = with_grammars(engine(&Cpu::default(), &fixture.model, limits), &fixture);
        let got = engine.complete(requests(&fixture)).unwrap();
        assert_eq!(Vec::from_iter(got.iter().map(outcome)), want);
        assert!(engine.stats().preemptions > 0);
    }
}

/// The prompts have what the grammars allow and what they forbid, so that drafts are of both kinds.
#[test]
fn constrained_requests_get_drafts_and_the_same_answers() {
    let fixture = Fixture::tiny("llama");
    let prompt = b"a1b2a1-b2b1a2,a2a1".map(TokenId::from);
    let sampled = |seed| {
        let mut request = greedy(&prompt, 50);
        (request.sampling.temperature, request.sampling.seed) = (1.0, seed);
        request
    };
    let mut suppressing = matching("([ab][12]){20}", sampled(3));
    suppressing.sampling.suppress_tokens = vec![b'b'.into()];
    let requests = vec![
        matching("([ab][12]){20}", greedy(&prompt, 50)),
        matching("([ab][12]){20}", sampled(1)),
        matching("(a1|b2b){3,9}", sampled(2)),
        suppressing,
    ];
    let build = |limits| with_grammars(engine(&Cpu::default(), &fixture.model, limits), &fixture);
    let want = build(Limits::new(4, 64, 96)).complete(requests.clone()).unwrap();

    let lookahead = LookaheadConfig { window: 2, ngram: 3, guesses: 2, pool_from_text: true };
    let ngram = Ngram { drafts_max: 3, match_min: 1, match_max: 3 };
    for drafter in [Box::new(ngram) as Box<dyn Drafter>, Box::new(Lookahead::new(lookahead))] {
        let limits = Limits { speculation: Some(drafter.info()), ..Limits::new(4, 64, 96) };
        let logits_max = limits.executor_config().logits_max();
        let speculation = Speculation::new(drafter, DraftPolicy::PINNED, logits_max);
        let mut engine = build(limits).with_speculation(speculation);
        assert_eq!(engine.complete(requests.clone()).unwrap(), want);
        let stats = engine.speculation();
        assert!((1..stats.draft_tokens).contains(&stats.accepted_tokens), "{stats:?}");

        // The grammar leaves no choice here, so every draft that it lets through is accepted.
        engine.complete(vec![matching("(a1b2a1b1){5}", sampled(0))]).unwrap();
        let after = engine.speculation();
        let drafted = after.draft_tokens - stats.draft_tokens;
        assert_eq!(after.accepted_tokens - stats.accepted_tokens, drafted);
        assert!(drafted > 0);
    }
}

#[test]
fn a_request_whose_mask_is_late_stands_aside_and_then_gives_the_same_answer() {
    let fixture = Fixture::tiny("llama");
    let want = one_by_one(&fixture);
    for overlap in [false, true] {
        let limits = Limits { overlap, ..Limits::new(6, 256, 96) };
        let mut engine = with_grammars(engine(&Cpu::default(), &fixture.model, limits), &fixture);
        let submit = |engine: &mut Engine, is_constrained: bool| {
            let requests = requests(&fixture).into_iter().zip(0..);
            for (request, id) in requests.filter(|(it, _)| it.grammar.is_some() == is_constrained) {
                engine.submit(RequestId(id), Request { prompt_logprobs: true, ..request }).unwrap();
            }
        };
        let (mut got, mut starts) = (vec![Completion::default(); want.len()], 0);
        let mut step_until = |engine: &mut Engine, is_done: &dyn Fn(&[Completion]) -> bool| {
            while !is_done(&got) {
                for output in engine.step().unwrap().outputs {
                    starts += usize::from(output.cached_tokens.is_some());
                    got[output.id.0 as usize].extend(output);
                }
            }
            engine.stats().waiting.requests
        };
        submit(&mut engine, true);
        step_until(&mut engine, &|got| got[0].tokens.len() > 3);

        // These take every thread that could make a mask, until their vocabulary comes.
        let (release, released) = mpsc::channel();
        let stuck = Arc::new(Compiler::new(move || released.recv().map_err(|e| e.to_string())));
        let start =
            |n: u32| Matcher::new(&stuck, &n.to_string().into(), &[]).start_masks(&[], &[], || ());
        let _jobs = Vec::from_iter((0..64).map(start));
        submit(&mut engine, false);
        let waiting = step_until(&mut engine, &|got| {
            got.iter().skip(1).step_by(2).all(|it| it.finish.is_some())
        });
        assert!(waiting > 0, "no request was suspended");

        drop(release);
        step_until(&mut engine, &|got| got.iter().all(|it| it.finish.is_some()));
        assert_eq!((Vec::from_iter(got.iter().map(outcome)), starts), (want.clone(), want.len()));
        for (completion, request) in got.iter().zip(requests(&fixture)) {
            assert_eq!(completion.prompt_logprobs.len(), request.tokens.len() - 1);
        }
    }
}

#[test]
fn suppressed_tokens_are_not_chosen_unless_the_grammar_allows_no_other() {
    let fixture = Fixture::tiny("llama");
    let limits = Limits::new(1, 32, 96);
    let mut engine = with_grammars(engine(&Cpu::default(), &fixture.model, limits), &fixture);
    let [a, b, c] = b"abc".map(TokenId::from);
    let free = greedy(&fixture.excerpt(0, 8), 3);
    for (mut request, always, at_first, want) in [
        (free.clone(), vec![], vec![], [a, a, a]),
        (free.clone(), vec![a], vec![], [b, b, b]),
        (free.clone(), vec![a], vec![b], [c, b, b]),
        (matching("[ab][ac]a", free.clone()), vec![a], vec![b], [a, c, a]),
    ] {
        request.sampling.logit_bias = vec![(a, 100.0), (b, 70.0), (c, 40.0)];
        (request.sampling.suppress_tokens, request.sampling.begin_suppress_tokens) =
            (always, at_first);
        assert_eq!(engine.complete(vec![request]).unwrap()[0].token_ids(), want);
    }
}

/// Rank 1 samples each step before it collects the one before, and rank 0 after.
#[test]
fn overlapped_ranks_stay_in_step_when_only_one_has_masks() {
    let fixture = &Fixture::tiny("mixtral");
    let want = &one_by_one(fixture);
    thread::scope(|scope| {
        for (rank, context) in join_contexts(2).into_iter().enumerate() {
            scope.spawn(move || {
                let executor = executor(&fixture.model, sharing(rank as u32, 2));
                let engine = Limits::new(16, 256, 256).engine_over(executor, &fixture.model);
                let mut engine = with_grammars(engine, fixture);
                engine.join(&context, Box::new(|_| ())).unwrap();
                let own = requests(fixture).into_iter().skip(rank).step_by(2).collect();
                let got = Vec::from_iter(engine.complete(own).unwrap().iter().map(outcome));
                assert!(got.iter().eq(want.iter().skip(rank).step_by(2)), "rank {rank}");
            });
        }
    });
}

#[test]
fn a_grammar_that_is_slow_cancelled_or_failing_holds_up_no_other_request() {
    let fixture = Fixture::tiny("llama");
    let (texts, (release, released)) = (texts(&fixture), mpsc::channel::<()>());
    let compiler =
        Compiler::new(move || released.recv().map(|()| texts).map_err(|e| e.to_string()));
    let engine = engine(&Cpu::default(), &fixture.model, Limits::new(4, 32, 96));
    let (sender, outputs) = mpsc::channel();
    let listener = move |event| {
        if let Event::Step { report, .. } = event {
            report.outputs.into_iter().for_each(|output| drop(sender.send(output)));
        }
    };
    let step_loop = StepLoop::spawn(engine.with_compiler(compiler), STALL_LIMIT_DEFAULT, listener);
    let step_loop = step_loop.unwrap();
    let ends = |count| -> HashMap<RequestId, RequestOutput> {
        let outputs = std::iter::repeat_with(|| outputs.recv_timeout(Duration::from_secs(300)));
        let last = outputs.map(Result::unwrap).filter(|output| output.finish.is_some());
        last.take(count).map(|output| (output.id, output)).collect()
    };
    let free = || greedy(&fixture.excerpt(0, 8), 20);
    let dead_end = Request { stop_tokens: vec![b','.into()], ..matching("aaa,", free()) };
    let [slow, failing, cancelled, other] =
        [matching("a{9}", free()), dead_end, matching("a", free()), free()]
            .map(|request| step_loop.submit(request).unwrap());

    step_loop.cancel(cancelled);
    let early = ends(2);
    assert_eq!(early[&cancelled], RequestOutput::finished(cancelled, FinishReason::Cancelled));
    assert_eq!(early[&other].finish, Some(FinishReason::Length));
    assert_eq!(step_loop.status().stats.waiting.requests, 2);

    release.send(()).unwrap();
    let late = ends(2);
    assert_eq!(late[&slow].finish, Some(FinishReason::Stop));
    assert!(late[&failing].failure.as_ref().unwrap().contains("only a stop token"));
}
