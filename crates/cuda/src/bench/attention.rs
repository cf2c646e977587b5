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
/// Rows, each one's context, and its new tokens.
const STEPS: [(usize, usize, usize); 13] = [
    (1, 256, 1),
    (1, 1000, 1),
    (1, 10_000, 1),
    (1, 100_000, 1),
    (8, 640, 1),
    (32, 1150, 1),
    (128, 1500, 1),
    (256, 190, 1),
    (1, 128, 128),
    (64, 128, 128),
    (8, 1024, 1024),
    (1, 8000, 8000),
    (1, 32_000, 200),
];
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

    println!("attention: rows  context  tokens  floor us        us");
    for (rows, context, tokens) in STEPS {
        let pages = context.div_ceil(PAGE_TOKENS);
        let row = |slot| row(slot, context - tokens, tokens, (slot * pages..).take(pages));
        attention.set_rows(stream, (0..rows).map(row).collect())?;
        let bytes = rows * pages * PAGE_TOKENS * kv_heads * head_dim * 4;
        let floor = floor_us(bytes, rows * tokens * (context - tokens / 2) * heads * head_dim * 4);
        let layer = |call: usize| pool.address().offset(call % (POOL_BYTES / bytes) * bytes);
        let time = time_us(stream, floor, |call| {
            attention.run(stream, &queries, layer(call), &out, None)
        })?;
        println!("{rows:15} {context:8} {tokens:7} {floor:9.1} {time:9.1}");
    }
    Ok(())
}
