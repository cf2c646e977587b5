use baton_core::PAGE_TOKENS;

use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    layers::attention::HeadShape,
    rig::{BareAttention, Rig},
    runtime::Buffer,
    step::{Limits, examples::SharedRows},
};

#[derive(Clone, Copy)]
struct Step {
    rows: usize,
    /// Of each row, with its new `tokens`.
    context: usize,
    tokens: usize,
    /// Each run of this many rows has the same pages for its first `prefix` tokens.
    sharers: usize,
    prefix: usize,
    /// The tokens of one more row, if it has any, and its context with them.
    chunk: usize,
    chunk_context: usize,
}

const fn step(rows: usize, context: usize, tokens: usize) -> Step {
    Step { rows, context, tokens, sharers: 1, prefix: 0, chunk: 0, chunk_context: 0 }
}

impl Step {
    const fn sharing(self, sharers: usize, prefix: usize) -> Self {
        Self { sharers, prefix, ..self }
    }

    const fn beside(self, chunk: usize, chunk_context: usize) -> Self {
        Self { chunk, chunk_context, ..self }
    }
}

const LLAMA_STEPS: &[Step] = &[
    step(1, 256, 1),
    step(1, 1000, 1),
    step(1, 2000, 1),
    step(1, 10_000, 1),
    step(1, 100_000, 1),
    step(8, 640, 1),
    step(32, 1150, 1),
    step(128, 1500, 1),
    step(256, 190, 1),
    step(1, 128, 128),
    step(64, 128, 128),
    step(8, 1024, 1024),
    step(1, 8000, 8000),
    step(1, 32_000, 200),
    step(1, 32_000, 8000),
    step(1, 16_000, 512),
    step(1, 32_000, 16),
    step(1, 32_000, 64),
    step(1, 8100, 100),
    step(40, 8160, 1),
    step(40, 8160, 1).sharing(40, 8000),
    step(40, 8160, 4).sharing(40, 8000),
    step(80, 4064, 1).sharing(8, 4000),
    step(80, 4120, 1).sharing(8, 4000),
    step(8, 4064, 1).sharing(8, 4000),
    step(128, 1100, 1).sharing(128, 500),
    step(256, 32_500, 1).sharing(64, 32_000),
    step(16, 900, 1).beside(112, 600),
    step(32, 1150, 1).beside(224, 1024),
    step(64, 800, 1).beside(192, 400),
    step(180, 800, 1).beside(330, 700),
    step(3, 12_000, 1).beside(508, 6000),
    step(3, 12_000, 1).beside(508, 12_000),
    step(4, 32_000, 1).beside(508, 16_000),
    step(80, 4064, 1).sharing(8, 4000).beside(432, 4000),
];
/// For models that have windows, with more of the short contexts that those leave.
const WINDOW_STEPS: &[Step] = &[
    step(1, 128, 1),
    step(1, 190, 1),
    step(1, 320, 1),
    step(1, 1000, 1),
    step(1, 2000, 1),
    step(1, 32_000, 1),
    step(8, 190, 1),
    step(8, 640, 1),
    step(8, 2000, 1),
    step(16, 1150, 1),
    step(32, 190, 1),
    step(32, 1150, 1),
    step(128, 1500, 1),
    step(256, 190, 1),
    step(1, 128, 128),
    step(1, 512, 512),
    step(64, 128, 128),
    step(8, 1024, 1024),
    step(1, 8000, 8000),
    step(1, 16_000, 512),
    step(40, 8160, 1).sharing(40, 8000),
    step(80, 4064, 1).sharing(8, 4000),
];
const LAYERS: [(&str, HeadShape, Option<u32>, &[Step]); 8] = [
    ("Llama 3 8B", HeadShape::plain(32, 8, 128), None, LLAMA_STEPS),
    ("Gemma 4 26B-A4B, sliding", HeadShape::plain(16, 8, 256), Some(1024), WINDOW_STEPS),
    ("Gemma 4 26B-A4B, sliding, with its tower", GEMMA_TWO_WAY, Some(1024), WINDOW_STEPS),
    ("Gemma 4 26B-A4B, full", HeadShape::plain(16, 2, 512), None, WINDOW_STEPS),
    ("Gemma 4 31B, sliding", HeadShape::plain(32, 16, 256), Some(1024), WINDOW_STEPS),
    ("Gemma 4 31B, full", HeadShape::plain(32, 4, 512), None, WINDOW_STEPS),
    ("gpt-oss, sliding", GPT_OSS, Some(128), WINDOW_STEPS),
    ("gpt-oss, full", GPT_OSS, None, WINDOW_STEPS),
];
const GEMMA_TWO_WAY: HeadShape = HeadShape { two_way: true, ..HeadShape::plain(16, 8, 256) };
const GPT_OSS: HeadShape = HeadShape { has_sinks: true, ..HeadShape::plain(64, 8, 64) };
const TOKENS_MAX: usize = 8192;
/// Calls rotate through this much, as a model's layers would.
const POOL_BYTES: usize = 6 << 30;

/// Times the layers whose names contain `pattern`.
pub fn attention(pattern: &str) -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    let pool = noisy(&rig.stream, POOL_BYTES, 1.0)?;
    for (name, shape, window, steps) in LAYERS.into_iter().filter(|layer| layer.0.contains(pattern))
    {
        println!("{name}");
        print!("attention: rows  context  tokens  sharers  prefix  chunk  context");
        println!("  floor us        us");
        time_layer(&rig, &pool, shape, window, steps)?;
    }
    Ok(())
}

fn time_layer(
    rig: &Rig,
    pool: &Buffer,
    shape: HeadShape,
    window: Option<u32>,
    steps: &[Step],
) -> Result<(), CudaError> {
    let (stream, limits) = (&rig.stream, Limits::plain(256, TOKENS_MAX, 8192, 256));
    let mut attention = BareAttention::new(rig, shape, window, &limits)?;
    let query_bytes = TOKENS_MAX * shape.heads * shape.head_dim * 2;
    let queries = noisy(stream, query_bytes, 1.0)?;
    let out = Buffer::new(stream.gpu(), query_bytes)?;
    let seen_from =
        |position: usize| window.map_or(position + 1, |w| (position + 1).min(w as usize));

    for &Step { rows, context, tokens, sharers, prefix, chunk, chunk_context } in steps {
        let mut step = SharedRows::alike(rows, sharers, prefix, context - tokens, tokens);
        if chunk > 0 {
            step.push(&[], chunk_context - chunk, chunk);
        }
        let (mut keys, mut scores, pages) = (0, 0, step.pages());
        for (index, row) in step.rows.iter().enumerate() {
            let (start, end) = (row.input.start_max() as usize, row.input.end_max() as usize);
            let shared = if index % sharers == 0 || index == rows { 0 } else { prefix };
            keys += (seen_from(start) + end - start - 1).min(end - shared);
            scores += (start..end).map(seen_from).sum::<usize>();
        }
        // Rows of up to four tokens stand for decoding, with or without drafts.
        attention.folds_apart = tokens > 4 || chunk > 0;
        attention.set_rows(stream, step.rows)?;
        let bytes_read = keys * shape.page_bytes() / PAGE_TOKENS;
        let floor = floor_us(stream.gpu(), bytes_read, scores * shape.heads * shape.head_dim * 4);
        let bytes = pages * shape.page_bytes();
        let layer = |call: usize| pool.address().offset(call % (POOL_BYTES / bytes) * bytes);
        let time =
            time_us(stream, floor, |call| attention.run(stream, &queries, layer(call), &out))?;
        print!("{rows:15} {context:8} {tokens:7} {sharers:8} {prefix:7}");
        println!(" {chunk:6} {chunk_context:8} {floor:9.1} {time:9.1}");
    }
    Ok(())
}
