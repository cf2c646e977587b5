use baton_core::PAGE_TOKENS;

use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    driver::Buffer,
    kernels::Shape,
    rig::{BareAttention, Rig, row},
    step::Limits,
};

const LLAMA_8B: Shape =
    Shape { hidden: 4096, heads: 32, kv_heads: 8, head_dim: 128, fp8_kv: false };
/// Rows, each one's context, its new tokens, and how many decodes at [`BESIDE`] share the step.
const STEPS: [(usize, usize, usize, usize); 16] = [
    (1, 256, 1, 0),
    (1, 1000, 1, 0),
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
const BESIDE: usize = 32_000;
/// Calls rotate through this much, as a model's layers would.
const POOL_BYTES: usize = 2 << 30;

pub fn attention() -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    let (stream, Shape { heads, kv_heads, head_dim, .. }) = (&rig.stream, LLAMA_8B);
    let limits = Limits::plain(256, 8192, 8192, 256);
    let attention = BareAttention::new(&rig, LLAMA_8B, &limits)?;
    let query_bytes = limits.tokens * heads * head_dim * 2;
    let (pool, queries) = (noisy(stream, POOL_BYTES, 1.0)?, noisy(stream, query_bytes, 1.0)?);
    let out = Buffer::new(stream.gpu(), query_bytes)?;

    println!("attention: rows  context  tokens  decodes  floor us        us");
    for (rows, context, tokens, decodes) in STEPS {
        let (mut plan, mut pages, mut seen) = (Vec::new(), 0, 0);
        for (context, tokens) in
            [vec![(BESIDE, 1); decodes], vec![(context, tokens); rows]].concat()
        {
            let first = pages;
            pages += context.div_ceil(PAGE_TOKENS);
            seen += tokens * (context - tokens / 2);
            plan.push(row(plan.len(), context - tokens, tokens, first..pages));
        }
        attention.set_rows(stream, plan)?;
        let bytes = pages * PAGE_TOKENS * kv_heads * head_dim * 4;
        let floor = floor_us(bytes, seen * heads * head_dim * 4);
        let layer = |call: usize| pool.address().offset(call % (POOL_BYTES / bytes) * bytes);
        let time = time_us(stream, floor, |call| {
            attention.run(stream, &queries, layer(call), &out, None)
        })?;
        println!("{rows:15} {context:8} {tokens:7} {decodes:8} {floor:9.1} {time:9.1}");
    }
    Ok(())
}
