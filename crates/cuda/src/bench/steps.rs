use std::{collections::HashMap, error::Error, path::Path, sync::Arc, time::Instant};

use baton_core::{
    AdapterLimits, AdapterSlot, AdapterWeights, BatchExecutionDescriptor, LowRank, PAGE_TOKENS,
    Row, RowInput, SamplingParams, Shard, StatePages, StateUpdate, StepPlan, capture_list,
};
use baton_engine::{Executor, ExecutorConfig, ShardLink};
use baton_model::{AdapterTargets, Decoder, Linear, Model, Op};

use super::{fill_with_noise, floor_us};
use crate::{
    CudaExecutor, CudaOptions,
    collective::Transport,
    executor::Seat,
    rig::{noise, row, table},
    runtime::{Gpu, Stream},
};

/// Rows, each one's context, its new tokens, and its temperature.
const STEPS: [(usize, usize, usize, f32); 14] = [
    (1, 256, 1, 0.0),
    (1, 260, 4, 0.0),
    (8, 640, 1, 0.0),
    (16, 900, 1, 0.0),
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
const ADAPTER_RANK: u32 = 16;

/// Times whole steps of the model in `folder`, with the host one step ahead as in a worker.
///
/// With several `shards` it runs the first alone, whose gathers store to its own GPU in place of the others.
/// Rows take any `adapters` in turn, which change every linear layer and are left out of the floor.
pub fn steps(
    folder: &Path,
    options: &CudaOptions,
    shards: usize,
    adapters: u32,
) -> Result<(), Box<dyn Error>> {
    let model = Model::open(folder)?;
    let config = ExecutorConfig {
        max_num_seqs: 256,
        max_num_batched_tokens: 8192,
        max_model_len: 16_384,
        kv_cache_tokens: model.decoder.recurrents().next().is_none().then_some(200_000),
        capture: capture_list(256, 8192),
        speculation: None,
        adapters: (adapters > 0)
            .then_some(AdapterLimits { slots: adapters, max_rank: ADAPTER_RANK }),
    };
    let began = Instant::now();
    let seat = Seat {
        link: ShardLink::alone(Shard { index: 0, count: shards }),
        transport: Transport::PeerMemory,
        ordinals: vec![options.ordinal],
        stream: Stream::new(&Gpu::open(options.ordinal)?)?,
    };
    let mut executor = CudaExecutor::in_seat(&model, None, &config, options, seat)?;
    println!("start: {:.2?}", began.elapsed());
    let pool = &executor.pool;
    fill_with_noise(
        &executor.stream,
        &pool.buffer,
        pool.planes * pool.pages * pool.plane_bytes,
        1.0,
    )?;

    let weights = (adapters > 0).then(|| Arc::new(noisy_adapter(&model.decoder)));
    let mut loads =
        Vec::from_iter((0..adapters).map(AdapterSlot).zip(weights.iter().cycle().cloned()));

    println!("step: rows  context  tokens  temperature  floor us        us");
    for (rows, context, tokens, temperature) in STEPS {
        let pages = context.div_ceil(PAGE_TOKENS);
        let groups = executor.info().groups.len();
        let row = |slot| {
            let table = |group| table(((slot * groups + group) * pages..).take(pages));
            Row {
                tables: (0..groups).map(table).collect(),
                ..row(slot, context - tokens, tokens, [])
            }
        };
        let mut plan = StepPlan { rows: (0..rows).map(row).collect(), ..StepPlan::default() };
        let sampling = SamplingParams { temperature, top_p: 0.95, ..SamplingParams::default() };
        plan.rows.iter().for_each(|row| plan.setups.push(row.slot, &sampling, &[], 0, &[], 0));
        give_states(&mut executor, &mut plan, rows * groups * pages)?;
        plan.adapters.loads = std::mem::take(&mut loads);
        plan.adapters.rows = (0..adapters).cycle().take(rows).map(AdapterSlot).map(Some).collect();
        let fits = |graph: &&BatchExecutionDescriptor| {
            graph.num_tokens == plan.num_tokens()
                && graph.uniform_token_count.is_some() == (tokens == 1)
        };
        let descriptor = config.capture.iter().find(fits).copied();
        let descriptor = descriptor.unwrap_or(BatchExecutionDescriptor::eager(plan.shape()));

        let gpu = executor.stream.gpu();
        let floor = step_floor_us(gpu, &model.decoder, rows, context, tokens) / shards as f64;
        let time = time_step_us(&mut executor, plan, descriptor)?;
        println!("{rows:10} {context:8} {tokens:7} {temperature:12} {floor:9.0} {time:9.0}");
    }
    Ok(())
}

fn noisy_adapter(decoder: &Decoder) -> AdapterWeights {
    let (rank, mut by_size) = (ADAPTER_RANK as usize, HashMap::<_, Arc<[f32]>>::new());
    let mut values = |width: usize| {
        let new = || noise(1, rank * width, 0.02).into_iter().map(f32::from).collect();
        by_size.entry(width).or_insert_with(new).clone()
    };
    let targets = AdapterTargets::new(decoder, ADAPTER_RANK, false);
    let updates = targets.modules().map(|(module, [outputs, inputs])| {
        (module.into(), LowRank { rank, scale: 1.0, a: values(inputs), b: values(outputs) })
    });
    AdapterWeights(updates.collect())
}

/// For a model with recurrent layers, gives each row a state in the pages from `first_page`. A lone token
/// is moved to the middle of its page, behind as many pending tokens as a decoding step has on average.
fn give_states(
    executor: &mut CudaExecutor,
    plan: &mut StepPlan,
    first_page: usize,
) -> Result<(), Box<dyn Error>> {
    let width = executor.info().state_pages;
    if width == 0 {
        return Ok(());
    }
    let mut earlier = StepPlan::default();
    for (index, row) in plan.rows.iter_mut().enumerate() {
        let pages: StatePages = table((first_page + index * width..).take(width)).pages.into();
        let RowInput::Chunk { start, tokens } = &mut row.input else {
            unreachable!("rows are chunks")
        };
        let boundary = *start - *start % PAGE_TOKENS as u32;
        let state = StateUpdate {
            read: (boundary > 0).then(|| pages.clone()),
            write: Some(pages),
            uncommitted: 0,
        };
        if tokens.len() > 1 {
            row.state = state;
            continue;
        }
        *start = boundary + PAGE_TOKENS as u32 / 2;
        let input = RowInput::Chunk { start: boundary, tokens: vec![0; PAGE_TOKENS / 2] };
        earlier.rows.push(Row { input, state, sample: false, ..row.clone() });
    }
    if earlier.rows.is_empty() {
        return Ok(());
    }
    executor.forward(&earlier, BatchExecutionDescriptor::eager(earlier.shape()))?;
    executor.sample(&[])?;
    Ok(executor.collect().map(drop)?)
}

/// The matmuls on the checkpoint's own bytes, and then attention. Recurrent states are left out. Tokens are taken to use the experts evenly.
fn step_floor_us(gpu: &Gpu, decoder: &Decoder, rows: usize, context: usize, tokens: usize) -> f64 {
    let head = decoder.vocab_size * decoder.hidden_size;
    // The bytes that the step reads, and the weights that each token is multiplied by.
    let (mut read, mut multiplied) = (2.0 * head as f64, 0.0);
    for op in decoder.ops() {
        let size = |linear: &Linear| linear.inputs() * linear.outputs();
        let weights = op.linears().into_iter().map(size).sum::<usize>() as f64;
        let bytes =
            op.linears().iter().map(|linear| linear.weight.size_bytes()).sum::<usize>() as f64;
        let chance = match op {
            Op::Moe(moe) => moe.router.top_k as f64 / moe.experts.len() as f64,
            _ => 1.0,
        };
        read += bytes * (1.0 - (1.0 - chance).powi((rows * tokens) as i32));
        multiplied += weights * chance;
    }
    let matmuls = floor_us(gpu, read as usize, 2 * rows * (tokens * multiplied as usize + head));
    let attention = decoder.attentions().map(|attention| {
        let seen =
            |position: usize| (position + 1).min(attention.window.unwrap_or(u32::MAX) as usize);
        let keys = seen(context - tokens) + tokens - 1;
        let scores: usize = (context - tokens..context).map(seen).sum();
        let each = 4 * rows * attention.head_dim;
        floor_us(gpu, each * keys * attention.kv_heads, each * scores * attention.heads)
    });
    matmuls + attention.sum::<f64>()
}

fn time_step_us(
    executor: &mut CudaExecutor,
    mut plan: StepPlan,
    descriptor: BatchExecutionDescriptor,
) -> Result<f64, Box<dyn Error>> {
    let mut launch = |executor: &mut CudaExecutor| {
        executor.forward(&plan, descriptor)?;
        plan.setups = Default::default();
        plan.adapters.loads.clear();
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
