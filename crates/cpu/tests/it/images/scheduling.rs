//! Images through chunks, caches, preemption, speculation and shards.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering},
};

use baton_conformance::{
    ImageFixture, Limits, check_image_invariance, check_image_shards, engine, executor, greedy,
};
use baton_core::{
    BatchExecutionDescriptor, CacheKey, FinishReason, ImageFeatures, ImageSupport, Request,
    RequestId, StepOutput, StepPlan, Tile, TokenMask, page_names,
};
use baton_cpu::CpuExecutor;
use baton_engine::{
    Completion, DeviceError, EncodingSignals, Engine, Executor, ExecutorInfo, ImageEncoder,
};

use super::ask;
use crate::{Cpu, shards::Shards};

const CONTEXT: u32 = 512;

#[test]
fn a_request_gives_the_same_bits_however_it_is_scheduled() {
    for fixture in ImageFixture::all_tiny() {
        check_image_invariance(&Cpu::default(), &fixture);
        check_image_shards(&Cpu::default(), &Shards(2), &fixture);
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

fn watched(fixture: &ImageFixture, prefix_caching: bool) -> (Engine, Arc<WatchedTower>) {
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
    for fixture in ImageFixture::all_tiny() {
        let (case, (mut engine, _)) = (&fixture.cases[0], watched(&fixture, true));
        let text = case.text.clone() + &"A picture. ".repeat(3);
        let first = ask(&fixture, &text, &[[64, 48, 1]], 4);
        let follow_up = ask(&fixture, &(text.clone() + "And what else?"), &[[64, 48, 1]], 4);
        let other = ask(&fixture, &text, &[[64, 48, 2]], 4);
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
        let fixture = ImageFixture::tiny(name);
        let text = format!("Look at this picture, will you? {}", fixture.processor.marker());
        let (request, (mut engine, _)) =
            (ask(&fixture, &text, &[[64, 48, 1]], 4), watched(&fixture, true));
        let [cold, warm] = [(); 2].map(|()| answer(&mut engine, &request));
        assert_eq!(cold.tokens, warm.tokens, "{name}");
        let span = &request.images[0].span;
        assert!(warm.cached_tokens > 0 && warm.cached_tokens < span.end, "{name}: {span:?}");
        assert_eq!(warm.cached_tokens > span.start, ends_inside, "{name}");
    }
}

#[test]
fn an_image_is_encoded_once_for_each_cache_key() {
    let fixture = ImageFixture::tiny("qwen3-vl");
    let (mut engine, tower) = watched(&fixture, false);
    let twice = ask(&fixture, &fixture.cases[3].text, &[[64, 48, 1]; 2], 2);
    engine.complete(vec![twice.clone(); 6]).unwrap();
    assert_eq!(tower.images.load(Ordering::Relaxed), 1);
    answer(&mut engine, &Request { cache_key: CacheKey::new("other", ""), ..twice });
    assert_eq!(tower.images.load(Ordering::Relaxed), 2);
}

#[test]
fn streams_go_on_while_an_image_is_encoded_and_its_request_can_be_cancelled() {
    let fixture = ImageFixture::tiny("gemma3");
    let (case, (mut engine, tower)) = (&fixture.cases[0], watched(&fixture, true));
    let request = ask(&fixture, &case.text, &case.images, 4);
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
    let fixture = ImageFixture::tiny("gemma3");
    let request = ask(&fixture, &fixture.cases[0].text, &fixture.cases[0].images, 4);
    let refusal = |tokens, request| {
        let mut engine = engine(&Cpu::default(), &fixture.model, Limits::new(4, tokens, CONTEXT));
        engine.complete(vec![request]).unwrap_err().to_string()
    };
    assert!(refusal(38, request.clone()).ends_with("--max-num-batched-tokens of at least 39"));
    assert!(
        refusal(39, Request { prompt_logprobs: true, ..request }).starts_with("prompt_logprobs")
    );
}
