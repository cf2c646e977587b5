use baton_core::PAGE_TOKENS;

use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    layers::attention::HeadShape,
    rig::{BareAttention, Rig, row},
    runtime::Buffer,
    step::Limits,
};

/// Rows, each one's context, its new tokens, and how many decodes at [`BESIDE`] share the step.
type Step = (usize, usize, usize, usize);

const LLAMA_STEPS: &[Step] = &[
    (1, 256, 1, 0),
    (1, 1000, 1, 0),
    (1, 2000, 1, 0),
    (1, 10_000, 1, 0),
    (1, 100_000, 1, 0),
    (8, 640, 1, 0),
    (32, 1150, 1, 0),
    (128, 1500, 1, 0),
    (256, 190, 1, 0),
    (1, 128, 128, 0),
    (64, 128, 128, 0),
    (8, 1024, 1024, 0),
    (1, 8000, 8000, 0),
    (1, 32_000, 200, 0),
    (1, 32_000, 8000, 0),
    (1, 16_000, 512, 0),
    (1, 16_000, 508, 4),
];
/// For models that have windows, with more of the short contexts that those leave.
const WINDOW_STEPS: &[Step] = &[
    (1, 128, 1, 0),
    (1, 190, 1, 0),
    (1, 320, 1, 0),
    (1, 1000, 1, 0),
    (1, 2000, 1, 0),
    (1, 32_000, 1, 0),
    (8, 190, 1, 0),
    (8, 640, 1, 0),
    (8, 2000, 1, 0),
    (16, 1150, 1, 0),
    (32, 190, 1, 0),
    (32, 1150, 1, 0),
    (128, 1500, 1, 0),
    (256, 190, 1, 0),
    (1, 128, 128, 0),
    (1, 512, 512, 0),
    (64, 128, 128, 0),
    (8, 1024, 1024, 0),
    (1, 8000, 8000, 0),
    (1, 16_000, 512, 0),
];
const LAYERS: [(&str, HeadShape, Option<u32>, &[Step]); 7] = [
    ("Llama 3 8B", heads(32, 8, 128), None, LLAMA_STEPS),
    ("Gemma 4 26B-A4B, sliding", heads(16, 8, 256), Some(1024), WINDOW_STEPS),
    ("Gemma 4 26B-A4B, full", heads(16, 2, 512), None, WINDOW_STEPS),
    ("Gemma 4 31B, sliding", heads(32, 16, 256), Some(1024), WINDOW_STEPS),
    ("Gemma 4 31B, full", heads(32, 4, 512), None, WINDOW_STEPS),
    ("gpt-oss, sliding", GPT_OSS, Some(128), WINDOW_STEPS),
    ("gpt-oss, full", GPT_OSS, None, WINDOW_STEPS),
];
const GPT_OSS: HeadShape = HeadShape { has_sinks: true, ..heads(64, 8, 64) };
const BESIDE: usize = 32_000;
const TOKENS_MAX: usize = 8192;
/// Calls rotate through this much, as a model's layers would.
const POOL_BYTES: usize = 6 << 30;

const fn heads(heads: usize, kv_heads: usize, head_dim: usize) -> HeadShape {
    HeadShape { heads, kv_heads, head_dim, fp8_kv: false, has_sinks: false }
}

pub fn attention() -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    let pool = noisy(&rig.stream, POOL_BYTES, 1.0)?;
    for (name, shape, window, steps) in LAYERS {
        println!("{name}\nattention: rows  context  tokens  decodes  floor us        us");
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
    let attention = BareAttention::new(rig, shape, window, &limits)?;
    let query_bytes = TOKENS_MAX * shape.heads * shape.head_dim * 2;
    let queries = noisy(stream, query_bytes, 1.0)?;
    let out = Buffer::new(stream.gpu(), query_bytes)?;
    let seen_from =
        |position: usize| window.map_or(position + 1, |w| (position + 1).min(w as usize));

    for &(rows, context, tokens, decodes) in steps {
        let (mut plan, mut pages, mut keys, mut scores) = (Vec::new(), 0, 0, 0);
        for (context, tokens) in
            [vec![(BESIDE, 1); decodes], vec![(context, tokens); rows]].concat()
        {
            let (first, start) = (pages, context - tokens);
            pages += context.div_ceil(PAGE_TOKENS);
            keys += seen_from(start) + tokens - 1;
            scores += (start..context).map(seen_from).sum::<usize>();
            plan.push(row(plan.len(), start, tokens, first..pages));
        }
        attention.set_rows(stream, plan)?;
        let bytes_read = keys * shape.page_bytes() / PAGE_TOKENS;
        let floor = floor_us(bytes_read, scores * shape.heads * shape.head_dim * 4);
        let bytes = pages * shape.page_bytes();
        let layer = |call: usize| pool.address().offset(call % (POOL_BYTES / bytes) * bytes);
        let time =
            time_us(stream, floor, |call| attention.run(stream, &queries, layer(call), &out))?;
        println!("{rows:15} {context:8} {tokens:7} {decodes:8} {floor:9.1} {time:9.1}");
    }
    Ok(())
}
