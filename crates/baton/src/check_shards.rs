//! `baton check-shards`: runs the same requests at several tensor-parallel sizes, compares their bits,
//! and times them.

use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_core::{Placement, QUEUED_TOKENS_DEFAULT, Request, SamplingParams};
use baton_engine::{Completion, Engine};
use baton_hub::HubSettings;
use baton_loader::{EngineSettings, Loader};
use baton_model::Model;
use clap::Args;

use crate::engine_flags::DeviceChoice;

const PROMPT_TOKENS: u32 = 2048;
const SHORT_PROMPT_TOKENS: u32 = 4;
const ANSWER_TOKENS: u32 = 64;
const CROWD: u32 = 32;

#[derive(Debug, Args)]
pub struct CheckShardsArgs {
    /// A folder in the Hugging Face format, or a model's name on the Hugging Face Hub
    model: String,

    /// The largest size; the others are those that divide it
    #[arg(long, value_name = "COUNT")]
    tensor_parallel_size: NonZeroUsize,

    /// The devices of the largest size, as for `serve`
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
}

/// What one size gave.
struct Outcome {
    device: String,
    /// Tokens a second: of a prompt, of one answer, and of a crowd's answers.
    speeds: Vec<f64>,
    answers: Vec<Completion>,
}

/// The largest size must load. A smaller one may be too small for the model, and is then left out.
pub fn run(args: &CheckShardsArgs) -> Result<()> {
    let (largest, mut out) = (args.tensor_parallel_size.get(), io::stdout());
    // A mistake in the flags is refused before any download.
    Loader::new(settings(args, largest, false), &[Placement::default()])?;
    let model = Model::open(&HubSettings::default().locate(&args.model, None)?)?;
    let first = measure(load(&model, settings(args, largest, false))?)?;

    let sizes = (1..=largest).rev().filter(|&size| largest.is_multiple_of(size));
    let has_nccl =
        |&(size, nccl): &(usize, bool)| !nccl || (size > 1 && first.device.starts_with("cuda"));
    let others = sizes.flat_map(|size| [(size, false), (size, true)]).filter(has_nccl).skip(1);
    let (mut compared, mut differing) = (0, 0);
    writeln!(
        out,
        "size  exchange  prompt tokens/s  1 answer tokens/s  {CROWD} answers tokens/s  bits"
    )?;
    writeln!(out, "{largest:4}  default   {}", row(&first, "the reference"))?;
    for (size, nccl) in others {
        let result = match load(&model, settings(args, size, nccl)) {
            Ok(engine) => {
                let outcome = measure(engine)?;
                let is_same = outcome.answers == first.answers;
                (compared, differing) = (compared + 1, differing + usize::from(!is_same));
                row(&outcome, if is_same { "the same" } else { "DIFFERENT" })
            }
            Err(error) => format!("not run: {error:#}"),
        };
        writeln!(out, "{size:4}  {:8}  {result}", if nccl { "NCCL" } else { "default" })?;
    }
    ensure!(
        differing == 0,
        "{differing} of the runs gave other log-probabilities than size {largest}"
    );
    ensure!(
        compared > 0,
        "nothing ran to compare size {largest} with; use a larger size or a smaller model"
    );
    Ok(())
}

fn row(Outcome { speeds, .. }: &Outcome, bits: &str) -> String {
    format!("{:15.0}  {:17.1}  {:19.0}  {bits}", speeds[0], speeds[1], speeds[2])
}

fn settings(args: &CheckShardsArgs, size: usize, nccl: bool) -> EngineSettings {
    let is_largest = size == args.tensor_parallel_size.get();
    let listed = args.device.0.iter().copied().take(if is_largest { usize::MAX } else { size });
    EngineSettings {
        device: listed.collect(),
        tensor_parallel_size: NonZeroUsize::new(size),
        disable_custom_all_reduce: nccl,
        gpu_memory_utilization: 0.9,
        deterministic: true,
        dependent_launch: true,
        max_num_seqs: NonZeroU32::new(CROWD),
        paced_prompt_tokens: u32::MAX,
        max_queued_tokens: QUEUED_TOKENS_DEFAULT,
        ..EngineSettings::default()
    }
}

fn load(model: &Model, settings: EngineSettings) -> Result<(Engine, u32)> {
    let loader = Loader::new(settings, &[Placement::default()])?;
    let engine = loader.engines(model, |_| String::new())?.swap_remove(0);
    Ok((engine, model.decoder.vocab_size.try_into()?))
}

/// Each load runs twice, and the second time is timed.
fn measure((mut engine, vocab_size): (Engine, u32)) -> Result<Outcome> {
    let half_context = engine.info().scheduler.max_model_len / 2;
    let (prompt, answer) = (PROMPT_TOKENS.min(half_context), ANSWER_TOKENS.min(half_context));
    let request = |seed: u32, prompt: u32, answer: u32| Request {
        max_tokens: Some(answer),
        sampling: SamplingParams {
            seed: seed.into(),
            logprobs: Some(1),
            ..SamplingParams::default()
        },
        ..Request::new((0..prompt).map(|at| (seed + at * (at + 7)) % vocab_size).collect())
    };
    let loads = [
        (prompt, vec![request(0, prompt, 1)]),
        (answer, vec![request(0, SHORT_PROMPT_TOKENS, answer)]),
        (
            CROWD * answer,
            (0..CROWD).map(|seed| request(seed, SHORT_PROMPT_TOKENS, answer)).collect(),
        ),
    ];
    let (mut speeds, mut answers) = (Vec::new(), Vec::new());
    for (tokens, requests) in loads {
        answers.extend(engine.complete(requests.clone())?);
        let began = Instant::now();
        answers.extend(engine.complete(requests)?);
        speeds.push(f64::from(tokens) / began.elapsed().as_secs_f64());
    }
    Ok(Outcome { device: engine.info().executor.device.clone(), speeds, answers })
}
