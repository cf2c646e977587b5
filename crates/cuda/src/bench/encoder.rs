use std::{error::Error, path::Path, time::Instant};

use baton_core::{BatchExecutionDescriptor, PooledRow, Row, StepPlan};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::{self as model, Activation, AnyModel, Op, Overrides, Tensor};

use super::{floor_us, noisy, time_us};
use crate::{
    CudaEncoderExecutor, CudaError, CudaOptions,
    encoder::{Dense, Heads, Pass, RowNorm, Sequences, Term, TwoWayAttention},
    layers::Builder,
    linear::room_for,
    rig::{Rig, noise, row},
    runtime::Gpu,
    step::Limits,
};

const CONTEXT: usize = 512;
const STEP_TOKENS: [usize; 6] = [16, 512, 2048, 4224, 8448, 16_896];
const SECONDS_EACH: f64 = 0.4;

/// About the lengths of `baton bench --workload embed`, with that many `tokens` in all.
fn mixed_lengths(mut tokens: usize) -> Vec<usize> {
    let lengths = noise(0, tokens, 0.8).into_iter().map(|x| (62.0 * x.to_f32().exp()) as usize);
    let fitted = lengths.map(|length| {
        let length = length.clamp(1, CONTEXT - 16).min(tokens);
        tokens -= length;
        length
    });
    fitted.take_while(|&length| length > 0).collect()
}

fn pairs(lengths: &[usize]) -> usize {
    lengths.iter().map(|length| length * length).sum()
}

/// Times whole steps of the encoder in `folder`, with the host one step ahead as in a worker.
pub fn encoder(folder: &Path) -> Result<(), Box<dyn Error>> {
    let AnyModel::Encoder(model) = AnyModel::open(folder, &Overrides::default())? else {
        return Err("the model is no encoder".into());
    };
    let config = ExecutorConfig {
        max_num_seqs: 1024,
        max_num_batched_tokens: STEP_TOKENS[STEP_TOKENS.len() - 1] as u32,
        max_model_len: CONTEXT as u32,
        kv_cache_tokens: None,
        capture: Vec::new(),
        speculation: None,
        adapters: None,
    };
    let (began, options) = (Instant::now(), CudaOptions::default());
    let mut executor = CudaEncoderExecutor::new(&model, &config, &options)?;
    println!("start: {:.2?}", began.elapsed());
    let ops = || model.encoder.encoder.blocks.iter().map(|block| &block.op);
    let weights: usize = ops().flat_map(Op::linears).map(|x| x.inputs() * x.outputs()).sum();
    let query_width = |op: &Op| if let Op::Attention(x) = op { x.q.outputs() } else { 0 };
    let (gpu, queries) = (Gpu::open(options.ordinal)?, ops().map(query_width).sum::<usize>());

    println!("step: prompts  tokens  floor us        us  of the host  tokens a second");
    for tokens in STEP_TOKENS {
        let lengths = mixed_lengths(tokens);
        let whole =
            |(slot, &length)| Row { tables: Vec::new(), sample: false, ..row(slot, 0, length, []) };
        let plan = StepPlan {
            rows: lengths.iter().enumerate().map(whole).collect(),
            pooled: (0..lengths.len())
                .map(|row| PooledRow { row, params: Default::default() })
                .collect(),
            ..StepPlan::default()
        };
        let descriptor = BatchExecutionDescriptor::eager(plan.shape());
        let (began, mut steps, mut host) = (Instant::now(), 1.0, 0.0);
        executor.forward(&plan, descriptor)?;
        while began.elapsed().as_secs_f64() < SECONDS_EACH {
            let launched = Instant::now();
            executor.forward(&plan, descriptor)?;
            (steps, host) = (steps + 1.0, host + launched.elapsed().as_secs_f64());
            executor.collect()?;
        }
        executor.collect()?;
        let [us, host] = [began.elapsed().as_secs_f64(), host].map(|seconds| seconds * 1e6 / steps);
        let floor =
            floor_us(&gpu, 2 * weights, 2 * weights * tokens + 4 * queries * pairs(&lengths));
        let (prompts, rate) = (lengths.len(), tokens as f64 / us * 1e6);
        println!("{prompts:13} {tokens:7} {floor:9.0} {us:9.0} {host:12.0} {rate:16.0}");
    }
    Ok(())
}

/// Times each kernel of a layer, for BERT-large's texts and for the patches of one image.
pub fn encoder_kernels() -> Result<(), CudaError> {
    let rig = Rig::new(CudaOptions::default())?;
    println!("rows  heads  kernel          floor us        us");
    layer(&rig, 64, 4096, &mixed_lengths(8448))?;
    layer(&rig, 64, 4096, &[CONTEXT; 16])?;
    layer(&rig, 72, 4304, &[3844])
}

fn layer(rig: &Rig, dim: usize, inner: usize, lengths: &[usize]) -> Result<(), CudaError> {
    let (Rig { stream, loader }, heads) = (rig, Heads { count: 16, dim, scale: 0.125 });
    let (hidden, rows) = (heads.width(), lengths.iter().sum());
    let mut builder = Builder::new(loader, stream, Limits::plain(1, rows, 0, 0), hidden);
    let tensor = |shape: &[usize]| {
        let values = noise(0, 1 << 16, 0.03).into_iter().map(f32::from).cycle();
        Tensor::from_f32(&Vec::from_iter(values.take(shape.iter().product())), shape)
    };
    let mut dense =
        |n, k, activation| Dense::new(&mut builder, &tensor(&[n, k]).into(), activation);
    let matmuls = [
        ("qkv", dense(3 * hidden, hidden, None)?),
        ("o", dense(hidden, hidden, None)?),
        ("up", dense(inner, hidden, None)?),
        ("up with GELU", dense(inner, hidden, Some(Activation::Gelu))?),
        ("down", dense(hidden, inner, None)?),
    ];
    let norm = model::LayerNorm { weight: tensor(&[hidden]), bias: tensor(&[hidden]), eps: 1e-6 };
    let (norm, attention) =
        (RowNorm::layer(&builder, &norm)?, TwoWayAttention::new(loader, heads)?);
    let (gemm, _) = builder.finish(true)?;
    let mut sequences = Sequences::new(stream.gpu(), rows, lengths.len())?;
    sequences.send(stream, lengths)?;
    let pass = &Pass { stream, gemm: &gemm, sequences: &sequences };
    let bytes = 2 * room_for(rows) * inner;
    let buffers = [noisy(stream, bytes, 1.0)?, noisy(stream, bytes, 1.0)?];
    let [x, out] = buffers.each_ref().map(|buffer| buffer.address());

    let report = |name, values, operations, launch: &dyn Fn() -> Result<(), CudaError>| {
        let floor = floor_us(stream.gpu(), 2 * rows * values, operations);
        let us = time_us(stream, floor, |_| launch())?;
        println!("{rows:4} {dim:6}  {name:14} {floor:9.1} {us:9.1}");
        Ok::<_, CudaError>(())
    };
    for (name, dense) in &matmuls {
        let (n, k) = (dense.outputs(), dense.inputs());
        report(*name, n + k, 2 * rows * n * k, &|| dense.run(pass, rows, x, out))?;
    }
    let attend = || attention.run(pass, x, [None; 2], out);
    report("attention", 4 * hidden, 4 * hidden * pairs(lengths), &attend)?;
    let term = Term { values: x, bias: None, norm: None };
    report("sum and norm", 3 * hidden, 0, &|| norm.add_and_run(stream, rows, out, term, None, out))
}
