use std::{error::Error, path::Path, time::Instant};

use baton_core::{BatchExecutionDescriptor, PAGE_TOKENS, SamplingParams, StepPlan, capture_list};
use baton_engine::{Executor, ExecutorConfig};
use baton_model::{ExpertsSpec, Model, ModelSpec};

use super::{fill_with_noise, floor_us};
use crate::{CudaExecutor, CudaOptions, rig::row};

/// Rows, each one's context, its new tokens, and its temperature.
const STEPS: [(usize, usize, usize, f32); 12] = [
    (1, 256, 1, 0.0),
    (8, 640, 1, 0.0),
    (32, 1150, 1, 0.0),
    (32, 1150, 1, 0.8),
    (64, 1000, 1, 0.0),
    (128, 1500, 1, 0.0),
    (256, 190, 1, 0.0),
    (1, 128, 128, 0.0),
    (1, 512, 512, 0.0),
    (8, 1024, 1024, 0.0),
    (1, 8000, 8000, 0.0),
    (1, 16_000, 512, 0.0),
];
const SECONDS_EACH: f64 = 0.15;

/// Times whole steps of the model in `folder`, with the host one step ahead as in a worker.
pub fn steps(folder: &Path, options: &CudaOptions) -> Result<(), Box<dyn Error>> {
    let Model { spec, weights, .. } = &Model::open(folder)?;
    let config = ExecutorConfig {
        max_num_seqs: 256,
        max_num_batched_tokens: 8192,
        max_model_len: 16_384,
        kv_cache_tokens: Some(200_000),
        capture: capture_list(256, 8192),
        speculation: None,
    };
    let began = Instant::now();
    let mut executor = CudaExecutor::new(spec, weights, &config, options)?;
    println!("start: {:.2?}", began.elapsed());
    let pool = &executor.pool;
    fill_with_noise(
        &executor.stream,
        &pool.buffer,
        pool.layers * pool.pages * pool.page_bytes,
        1.0,
    )?;

    println!("step: rows  context  tokens  temperature  floor us        us");
    for (rows, context, tokens, temperature) in STEPS {
        let pages = context.div_ceil(PAGE_TOKENS);
        let row = |slot| row(slot, context - tokens, tokens, (slot * pages..).take(pages));
        let mut plan = StepPlan { rows: (0..rows).map(row).collect(), ..StepPlan::default() };
        let sampling = SamplingParams { temperature, top_p: 0.95, ..SamplingParams::default() };
        plan.rows.iter().for_each(|row| plan.setups.push(row.slot, &sampling, &[], 0, &[], 0));
        let fits = |graph: &&BatchExecutionDescriptor| {
            graph.num_tokens == plan.num_tokens()
                && graph.uniform_token_count.is_some() == (tokens == 1)
        };
        let descriptor = config.capture.iter().find(fits).copied();
        let descriptor = descriptor.unwrap_or(BatchExecutionDescriptor::eager(plan.shape()));

        let floor = step_floor_us(spec, rows, context, tokens);
        let time = time_step_us(&mut executor, plan, descriptor)?;
        println!("{rows:10} {context:8} {tokens:7} {temperature:12} {floor:9.0} {time:9.0}");
    }
    Ok(())
}

/// Products, then attention. Every layer of an expert model counts as one with evenly used experts.
fn step_floor_us(spec: &ModelSpec, rows: usize, context: usize, tokens: usize) -> f64 {
    let (layers, head) = (spec.layers.len(), spec.vocab_size * spec.hidden_size);
    let [queries, keys] = [spec.num_heads, spec.num_kv_heads].map(|heads| heads * spec.head_dim);
    let (width_read, width_each) = match spec.experts {
        None => (spec.intermediate_size, spec.intermediate_size),
        Some(ExpertsSpec { count, top_k, intermediate_size, .. }) => {
            let unused = (1.0 - top_k as f64 / count as f64).powi((rows * tokens) as i32);
            (
                ((count * intermediate_size) as f64 * (1.0 - unused)) as usize,
                top_k * intermediate_size,
            )
        }
    };
    let body = |width| layers * spec.hidden_size * (2 * queries + 2 * keys + 3 * width);
    let seen = layers * rows * tokens * (context - tokens / 2);
    floor_us(2 * (body(width_read) + head), 2 * rows * (tokens * body(width_each) + head))
        + floor_us(4 * layers * rows * context * keys, 4 * seen * queries)
}

fn time_step_us(
    executor: &mut CudaExecutor,
    mut plan: StepPlan,
    descriptor: BatchExecutionDescriptor,
) -> Result<f64, Box<dyn Error>> {
    let mut launch = |executor: &mut CudaExecutor| {
        executor.forward(&plan, descriptor)?;
        plan.setups = Default::default();
        executor.sample(&[])
    };
    launch(executor)?;
    launch(executor)?;
    executor.collect()?;
    let (began, mut steps) = (Instant::now(), 0);
    while steps < 3 || began.elapsed().as_secs_f64() < SECONDS_EACH {
        launch(executor)?;
        executor.collect()?;
        steps += 1;
    }
    let elapsed = began.elapsed();
    executor.collect()?;
    Ok(elapsed.as_secs_f64() * 1e6 / f64::from(steps))
}
