//! Images through chunks, caches, preemption, speculation and shards.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use baton_conformance::{Limits, engine, executor, greedy};
use baton_core::{
    BatchExecutionDescriptor, CacheKey, FinishReason, ImageFeatures, ImageSupport, Request,
    RequestId, StepOutput, StepPlan, TenantId, Tile, TokenMask, page_names,
};
use baton_cpu::CpuExecutor;
use baton_engine::{
    Completion, DeviceError, DraftPolicy, Drafter, EncodingSignals, Engine, Executor, ExecutorInfo,
    ImageEncoder, Lookahead, LookaheadConfig, Ngram, Speculation,
};

use super::{Fixture, TINY_MODELS};
use crate::Cpu;

const CONTEXT: u32 = 512;

/// The fixture's cases, each also with other images of the same sizes, and one of plain text.
fn requests(fixture: &Fixture) -> Vec<Request> {
    let mut requests = vec![greedy(&[9; 40], 60)];
    for (case, shift) in fixture.cases.iter().flat_map(|case| [(case, 0), (case, 1)]) {
        let images = Vec::from_iter(case.images.iter().map(|&[x, y, seed]| [x, y, seed + shift]));
        requests.push(fixture.request(&case.text, &images, 60));
    }
    requests
}

/// Preempts one request after another, wherever each happens to be.
fn with_pauses(mut engine: Engine, requests: &[Request]) -> Vec<Completion> {
    let mut answers = vec![Completion::default(); requests.len()];
    for (id, request) in (0..).zip(requests) {
        engine.submit(RequestId(id), request.clone()).unwrap();
    }
    while answers.iter().any(|answer| answer.finish.is_none()) {
        let steps = engine.steps().total();
        let pauses = steps < 150 && steps % 5 < 2 && !engine.is_idle();
        let paused = pauses.then(|| RequestId(steps / 5 % requests.len() as u64));
        engine.scheduler_mut().set_paused(paused.into_iter().collect());
        for output in engine.step().unwrap().outputs {
            answers[output.id.0 as usize].extend(output);
        }
        engine.scheduler().assert_consistent();
    }
    assert!(engine.stats().yields > 5);
    answers
}

#[test]
fn a_request_gives_the_same_bits_however_it_is_scheduled() {
    for fixture in TINY_MODELS.map(Fixture::tiny) {
        let (cpu, model, requests) = (Cpu::default(), &fixture.model, requests(&fixture));
        let mut plain =
            engine(&cpu, model, Limits { overlap: false, ..Limits::new(1, CONTEXT, CONTEXT) });
        let want = plain.complete(requests.clone()).unwrap();
        assert!(want[1].tokens != want[2].tokens, "{} ignores its image", fixture.name);
        let check = |how: &str, engine: &mut Engine, requests: &[Request]| {
            let got = engine.complete(requests.to_vec()).unwrap();
            engine.scheduler().assert_consistent();
            for (index, (got, want)) in got.iter().zip(&want).enumerate() {
                let rest = &want.tokens[requests[index].output().len()..];
                assert!(got.tokens == rest, "{}: request {index} {how}", fixture.name);
            }
        };

        // The smallest steps that the model allows.
        let uncut = plain.info().images.unwrap().bidirectional_tokens;
        let small = Limits::new(6, uncut.unwrap_or(8) + 5, CONTEXT);
        check("in small chunks", &mut engine(&cpu, model, small), &requests);
        let tenants = requests.iter().zip(["a", "b", "c", "d"].iter().cycle());
        let shared = tenants.map(|(x, name)| Request { tenant: TenantId::new(name), ..x.clone() });
        check("among tenants", &mut engine(&cpu, model, small), &Vec::from_iter(shared));
        let cached = Limits { prefix_caching: true, ..small };
        let mut warm = engine(&cpu, model, cached);
        check("in a cold cache", &mut warm, &requests);
        check("in a warm cache", &mut warm, &requests);
        let resumed = requests.iter().zip(&want).map(|(request, answer)| Request {
            tokens: [&request.tokens, &answer.token_ids()[..17]].concat(),
            ..request.clone()
        });
        check("resumed elsewhere", &mut engine(&cpu, model, cached), &Vec::from_iter(resumed));

        let longest =
            requests.iter().map(|x| x.final_len(CONTEXT)).max().unwrap().next_multiple_of(16);
        for prefix_caching in [false, true] {
            let pool_tokens = longest;
            let mut tight =
                engine(&cpu, model, Limits { pool_tokens, prefix_caching, states: 3, ..small });
            // Encoded once, the images no longer space the requests out.
            (0..2).for_each(|_| check("in a small pool", &mut tight, &requests));
        }

        for limits in [small, cached] {
            let got = with_pauses(engine(&cpu, model, limits), &requests);
            assert!(got.iter().zip(&want).all(|(a, b)| a.tokens == b.tokens), "{}", fixture.name);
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
        let mut drafting = engine(&cpu, model, limits).with_speculation(speculation);
        check("with drafts", &mut drafting, &requests);
        assert!(drafting.speculation().accepted_tokens > 0, "{}", fixture.name);

        let shards =
            CpuExecutor::sharded(model, None, &small.executor_config(), &cpu.0, 2).unwrap();
        check("on two shards", &mut small.engine_over(shards, model), &requests);
    }
}

/// An executor whose tower counts its images, and waits while `gate` is locked.
struct Watched(CpuExecutor, Arc<WatchedTower>);

struct WatchedTower {
    tower: Arc<dyn ImageEncoder>,
    images: AtomicUsize,
    gate: Mutex<()>,
}

impl ImageEncoder for WatchedTower {
    fn support(&self) -> ImageSupport {
        self.tower.support()
    }

    fn encode(
        &self,
        tiles: &[Tile],
        signals: &EncodingSignals,
    ) -> Result<Option<ImageFeatures>, DeviceError> {
        drop(self.gate.lock());
        self.images.fetch_add(1, Ordering::Relaxed);
        self.tower.encode(tiles, signals)
    }
}

impl Executor for Watched {
    fn info(&self) -> &ExecutorInfo {
        self.0.info()
    }

    fn forward(
        &mut self,
        plan: &StepPlan,
        at: BatchExecutionDescriptor,
    ) -> Result<(), DeviceError> {
        self.0.forward(plan, at)
    }

    fn sample(&mut self, masks: &[TokenMask]) -> Result<(), DeviceError> {
        self.0.sample(masks)
    }

    fn collect(&mut self) -> Result<StepOutput, DeviceError> {
        self.0.collect()
    }

    fn image_encoder(&self) -> Option<Arc<dyn ImageEncoder>> {
        Some(self.1.clone())
    }
}

fn watched(fixture: &Fixture, prefix_caching: bool) -> (Engine, Arc<WatchedTower>) {
    let limits = Limits { prefix_caching, ..Limits::new(4, 128, CONTEXT) };
    let executor = executor(&Cpu::default(), &fixture.model, limits);
    let tower = executor.image_encoder().unwrap();
    let tower = Arc::new(WatchedTower { tower, images: 0.into(), gate: ().into() });
    (limits.engine_over(Watched(executor, tower.clone()), &fixture.model), tower)
}

fn answer(engine: &mut Engine, request: &Request) -> Completion {
    engine.complete(vec![request.clone()]).unwrap().remove(0)
}

#[test]
fn a_follow_up_hits_the_prefix_cache_and_another_image_of_the_same_size_does_not() {
    for fixture in TINY_MODELS.map(Fixture::tiny) {
        let (case, (mut engine, _)) = (&fixture.cases[0], watched(&fixture, true));
        let text = case.text.clone() + &"A picture. ".repeat(3);
        let first = fixture.request(&text, &[[64, 48, 1]], 4);
        let follow_up = fixture.request(&(text.clone() + "And what else?"), &[[64, 48, 1]], 4);
        let other = fixture.request(&text, &[[64, 48, 2]], 4);
        let span = first.images[0].span.clone();
        assert_eq!(answer(&mut engine, &first).cached_tokens, 0);
        assert!(answer(&mut engine, &follow_up).cached_tokens >= span.end, "{}", fixture.name);
        assert!(answer(&mut engine, &other).cached_tokens <= span.start, "{}", fixture.name);

        assert_eq!(first.tokens, other.tokens);
        let names = page_names("", &first).into_iter().zip(page_names("", &other));
        assert_eq!(names.filter(|(a, b)| a == b).count(), span.start as usize / 16);
    }
}

#[test]
fn a_hit_ends_inside_an_image_only_if_its_attention_is_causal() {
    for (name, ends_inside) in [("gemma4-small", true), ("gemma4", false), ("gemma3", false)] {
        let fixture = Fixture::tiny(name);
        let text = format!("Look at this picture, will you? {}", fixture.processor.marker());
        let (request, (mut engine, _)) =
            (fixture.request(&text, &[[64, 48, 1]], 4), watched(&fixture, true));
        let [cold, warm] = [(); 2].map(|()| answer(&mut engine, &request));
        assert_eq!(cold.tokens, warm.tokens, "{name}");
        let span = &request.images[0].span;
        assert!(warm.cached_tokens > 0 && warm.cached_tokens < span.end, "{name}: {span:?}");
        assert_eq!(warm.cached_tokens > span.start, ends_inside, "{name}");
    }
}

#[test]
fn an_image_is_encoded_once_for_each_cache_key() {
    let fixture = Fixture::tiny("qwen3-vl");
    let (mut engine, tower) = watched(&fixture, false);
    let twice = fixture.request(&fixture.cases[3].text, &[[64, 48, 1]; 2], 2);
    engine.complete(vec![twice.clone(); 6]).unwrap();
    assert_eq!(tower.images.load(Ordering::Relaxed), 1);
    answer(&mut engine, &Request { cache_key: CacheKey::new("other", ""), ..twice });
    assert_eq!(tower.images.load(Ordering::Relaxed), 2);
}

#[test]
fn streams_go_on_while_an_image_is_encoded_and_its_request_can_be_cancelled() {
    let fixture = Fixture::tiny("gemma3");
    let (case, (mut engine, tower)) = (&fixture.cases[0], watched(&fixture, true));
    let request = fixture.request(&case.text, &case.images, 4);
    let gate = tower.gate.lock().unwrap();
    // The text has the prefix of the other request, for which it must not wait.
    let text = greedy(&request.tokens[..request.images[0].span.start as usize], 30);
    engine.submit(RequestId(0), request.clone()).unwrap();
    engine.submit(RequestId(1), text).unwrap();
    let ends = |engine: &mut Engine| {
        let outputs = (0..40).flat_map(|_| engine.step().unwrap().outputs);
        Vec::from_iter(outputs.filter_map(|output| Some((output.id.0, output.finish?))))
    };
    assert_eq!(ends(&mut engine), [(1, FinishReason::Length)]);
    engine.cancel(RequestId(0));
    assert_eq!(ends(&mut engine), [(0, FinishReason::Cancelled)]);
    drop(gate);
    assert_eq!(answer(&mut engine, &request).tokens.len(), 4);
}

#[test]
fn what_would_split_a_bidirectional_image_is_refused() {
    let fixture = Fixture::tiny("gemma3");
    let request = fixture.request(&fixture.cases[0].text, &fixture.cases[0].images, 4);
    let refusal = |tokens, request| {
        let mut engine = engine(&Cpu::default(), &fixture.model, Limits::new(4, tokens, CONTEXT));
        engine.complete(vec![request]).unwrap_err().to_string()
    };
    assert!(refusal(38, request.clone()).ends_with("--max-num-batched-tokens of at least 39"));
    assert!(
        refusal(39, Request { prompt_logprobs: true, ..request }).starts_with("prompt_logprobs")
    );
}
