use baton_core::PAGE_TOKENS;

use super::{floor_us, noisy, time_us};
use crate::{
    CudaError, CudaOptions,
    layers::latent::{HeadGemm, HeadProduct, Heads, IndexShape, LatentShape, Pages, Scoring},
    rig::{Rig, latent::BareLatent},
    runtime::Buffer,
    step::{Limits, examples::SharedRows},
};

/// DeepSeek's, as are the other sizes.
const INDEX: IndexShape = IndexShape { heads: 64, head_dim: 128, top_k: 2048 };
const LAYERS: [(&str, usize, Option<IndexShape>); 5] = [
    ("dense, 128 heads", 128, None),
    ("dense, 64 heads", 64, None),
    ("dense, 16 heads", 16, None),
    ("sparse, 128 heads", 128, Some(INDEX)),
    ("sparse, 16 heads", 16, Some(INDEX)),
];
/// Rows, their context, and how many of its tokens are new.
const STEPS: [(usize, usize, usize); 7] = [
    (1, 1000, 1),
    (1, 8000, 1),
    (1, 100_000, 1),
    (64, 8000, 1),
    (64, 8000, 2),
    (256, 1000, 1),
    (1, 8000, 8000),
];
const TOKENS_MAX: usize = 8192;
/// Calls rotate through this much, as a model's layers would.
const POOL_BYTES: usize = 3 << 30;

/// What the kernels read and write. All but `out` are noise.
struct Memory {
    pool: Buffer,
    queries: Buffer,
    out: Buffer,
}

/// Times the layers whose names contain `pattern`.
pub fn latent(pattern: &str) -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    let query_bytes = TOKENS_MAX * 128 * 576 * 2;
    let memory = Memory {
        pool: noisy(&rig.stream, POOL_BYTES, 1.0)?,
        queries: noisy(&rig.stream, query_bytes, 1.0)?,
        out: Buffer::new(rig.stream.gpu(), query_bytes)?,
    };
    for (name, heads, index) in LAYERS.into_iter().filter(|layer| layer.0.contains(pattern)) {
        println!("{name}");
        println!("latent: rows  context  tokens  floor us        us  head matmuls   indexer");
        let top_k = index.map(|index| index.top_k);
        time_layer(
            &rig,
            &memory,
            LatentShape { heads, latent_dim: 512, rope_dim: 64, top_k },
            index,
        )?;
    }
    Ok(())
}

fn time_layer(
    rig: &Rig,
    memory: &Memory,
    shape: LatentShape,
    index: Option<IndexShape>,
) -> Result<(), CudaError> {
    let (stream, limits) = (&rig.stream, Limits::plain(256, TOKENS_MAX, 8192, 256));
    let mut layer = BareLatent::new(rig, shape, index, &limits)?;
    let [queries, out] = [&memory.queries, &memory.out].map(Buffer::address);
    for (rows, context, tokens) in STEPS {
        let step = SharedRows::alike(rows, 1, 0, context - tokens, tokens);
        let (stride, layer_bytes) = (shape.page_bytes(), step.pages() * shape.page_bytes());
        let pages = |call: usize| {
            let offset = call % (POOL_BYTES / layer_bytes) * layer_bytes;
            Pages { first: memory.pool.address().offset(offset), stride }
        };
        layer.set_rows(stream, step.rows)?;

        let scores: usize = (context - tokens..context).map(|at| rows * shape.keys_at(at)).sum();
        let bytes = scores.min(rows * context) * stride / PAGE_TOKENS;
        let operations = scores * shape.heads * 2 * (shape.query_dim() + shape.latent_dim);
        let floor = floor_us(stream.gpu(), bytes, operations);
        // Two values of bf16 noise are noise in f32 too.
        let scoring =
            |call| Scoring { keys: pages(call), queries, weights: (queries, INDEX.heads) };
        let choosing = layer.chooser.as_ref().map(|chooser| {
            time_us(stream, floor, |call| {
                chooser.run(stream, &layer.slots, rows * tokens, scoring(call))
            })
        });
        let choosing = choosing.transpose()?.map_or(String::new(), |time| format!("{time:9.1}"));
        let chosen = layer.chooser.as_ref().map(|chooser| chooser.chosen.address());
        let time = time_us(stream, floor, |call| {
            layer.attend(stream, pages(call), chosen, [queries, out])
        })?;
        let matmuls = time_head_matmuls(rig, memory, shape, rows * tokens)?;
        println!(
            "{rows:12} {context:8} {tokens:7} {floor:9.1} {time:9.1} {matmuls:13.1} {choosing}"
        );
    }
    Ok(())
}

/// Those before and after attention, together.
fn time_head_matmuls(
    rig: &Rig,
    memory: &Memory,
    shape: LatentShape,
    tokens: usize,
) -> Result<f64, CudaError> {
    const HEAD_DIM: usize = 128;
    let (stream, LatentShape { heads, latent_dim, .. }) = (&rig.stream, shape);
    let [absorb, expand] = [(HEAD_DIM, latent_dim, true), (latent_dim, HEAD_DIM, false)].map(
        |(inputs, outputs, transposed)| {
            HeadGemm::new(&rig.loader, heads, HeadProduct { inputs, outputs, transposed })
        },
    );
    rig.loader.load_all()?;
    let of = |buffer: &Buffer, head_dim| Heads::packed(buffer.address(), heads, head_dim);
    let (head_values, wide) = (2 * HEAD_DIM * latent_dim, shape.query_dim());
    time_us(stream, (tokens * heads) as f64 / 1000.0, |call| {
        let w = memory.pool.address().offset(call * heads * head_values * 2);
        let values_w = w.offset(head_values);
        absorb.run(
            stream,
            tokens,
            of(&memory.queries, HEAD_DIM),
            (w, head_values),
            of(&memory.out, wide),
        )?;
        expand.run(
            stream,
            tokens,
            of(&memory.queries, wide),
            (values_w, head_values),
            of(&memory.out, HEAD_DIM),
        )
    })
}
