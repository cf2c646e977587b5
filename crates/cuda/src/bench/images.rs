use std::{
    error::Error,
    path::Path,
    time::{Duration, Instant},
};

use baton_core::{Image, Request, RequestId, SchedulerConfig, capture_list};
use baton_engine::{EncodingSignals, Engine, EngineConfig, Executor, ExecutorConfig};
use baton_model::{ImageProcessor, Model};

use crate::{CudaExecutor, CudaOptions, rig::random_bytes};

/// Of square images, in pixels.
const SIDES: [u32; 4] = [500, 1000, 2000, 4000];
const CONTEXT: u32 = 16_384;
const STREAM: RequestId = RequestId(0);

/// Times the tower of the model in `folder` alone, then a request from its tiles to its first token, and
/// last what an encoding does to the steps of a stream.
pub fn images(folder: &Path) -> Result<(), Box<dyn Error>> {
    let model = Model::open(folder)?;
    let processor = model.image_processor().ok_or("the model takes no images")?;
    let (seqs, tokens) = (8, 8448);
    let config = ExecutorConfig {
        max_num_seqs: seqs,
        max_num_batched_tokens: tokens,
        max_model_len: CONTEXT,
        kv_cache_tokens: Some(60_000),
        capture: capture_list(seqs, tokens),
        speculation: None,
        adapters: None,
    };
    let began = Instant::now();
    let executor = CudaExecutor::new(&model, &config, &CudaOptions::default())?;
    println!("start: {:.2?}", began.elapsed());
    let tower = executor.image_encoder().ok_or("the GPU cannot run the tower")?;
    let config = EngineConfig {
        scheduler: SchedulerConfig::new(seqs, tokens, CONTEXT),
        capture: config.capture,
        vocab_size: model.decoder.vocab_size as u32,
        fingerprint: "bench".into(),
        overlap: true,
    };
    let mut engine = Engine::new(Box::new(executor), config)?;

    println!(
        "image: side  tokens  tower ms  first token ms  beside a stream: ms  steps  longest ms"
    );
    let mut seed = 0;
    for side in SIDES {
        let mut fresh = || {
            seed += 1;
            request(&processor, side, seed)
        };
        let (mut tower_time, mut first_token) = (Duration::MAX, Duration::MAX);
        for _ in 0..if side > 2000 { 1 } else { 3 } {
            let request = fresh()?;
            let (tiles, began) = (request.images[0].tiles.clone(), Instant::now());
            tower.encode(&tiles.expect("it has tiles"), &EncodingSignals::default())?;
            tower_time = tower_time.min(began.elapsed());
            let began = Instant::now();
            engine.complete(vec![request])?;
            first_token = first_token.min(began.elapsed());
        }
        let steps = steps_while_encoding(&mut engine, fresh()?)?;
        let [tower_ms, first_ms, all_ms, longest_ms] = [
            tower_time,
            first_token,
            steps.iter().sum(),
            steps.iter().copied().max().unwrap_or_default(),
        ]
        .map(|time| time.as_secs_f64() * 1e3);
        let (tokens, steps) = (processor.num_tokens(side, side)?, steps.len());
        println!(
            "{side:11} {tokens:7} {tower_ms:9.1} {first_ms:15.1} {all_ms:20.1} {steps:6} {longest_ms:11.1}"
        );
    }
    Ok(())
}

/// For one token after an image of noise and 32 tokens of text.
fn request(processor: &ImageProcessor, side: u32, seed: u64) -> Result<Request, Box<dyn Error>> {
    let rgb = random_bytes(seed, 3 * (side * side) as usize);
    let tiles = Some(processor.tiles(side, side, &rgb)?);
    let mut tokens = vec![processor.token_id; processor.num_tokens(side, side)? as usize];
    tokens.extend(10..42);
    let mut images =
        vec![Image { tiles, ..processor.image(seed.to_le_bytes().into(), side, side) }];
    processor.place(&tokens, &mut images)?;
    Ok(Request { images, max_tokens: Some(1), ..Request::new(tokens) })
}

/// The time of each step of a stream while the `request` waits for its image.
fn steps_while_encoding(
    engine: &mut Engine,
    request: Request,
) -> Result<Vec<Duration>, Box<dyn Error>> {
    engine.submit(STREAM, Request::new(vec![10; 32]))?;
    (0..10).try_for_each(|_| engine.step().map(drop))?;
    engine.submit(RequestId(1), request)?;
    let mut times = Vec::new();
    while times.is_empty() || engine.scheduler().awaited_images().next().is_some() {
        let began = Instant::now();
        engine.step()?;
        times.push(began.elapsed());
    }
    engine.cancel(STREAM);
    while !engine.is_idle() {
        engine.step()?;
    }
    Ok(times)
}
