//! `baton bench`: load for a gateway or any OpenAI server, and reports of how it was served.

mod flags;
mod output;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use baton_bench::{Grpc, Length, OpenAi, Plan, Report, Run, Schedule, Server, Target};
use tokio::time::{sleep, timeout};

use self::flags::Api;
pub use self::flags::BenchArgs;
use crate::client::printable;
use crate::listen::raise_open_file_limit;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(args: BenchArgs) -> Result<()> {
    // Errors quote servers and files.
    bench(args).await.map_err(|error| anyhow!("{}", printable(&format!("{error:#}"))))
}

async fn bench(args: BenchArgs) -> Result<()> {
    args.output.check()?;
    if !args.output.merge.is_empty() {
        let report = merge(&args.output.merge)?;
        args.output.write(&report)?;
        for run in &report.runs {
            output::show_head(run);
            run.levels.iter().for_each(output::show_level);
        }
        return Ok(());
    }
    ensure!(args.api == Api::Grpc || !args.workload.sessions, "--sessions needs --api grpc");
    raise_open_file_limit();
    let (servers, model) = (servers(&args)?, args.model.as_deref());
    match args.api {
        Api::Grpc => sweep(Grpc::connect(&servers, model), "gRPC", &args).await,
        Api::Openai => sweep(OpenAi::connect(&servers, model), "OpenAI's API", &args).await,
    }
}

fn merge(paths: &[PathBuf]) -> Result<Report> {
    paths.iter().try_fold(Report::new(Vec::new()), |merged, path| {
        let add = || merged.merge(Report::from_json(&fs::read(path)?)?);
        add().with_context(|| format!("cannot merge {}", path.display()))
    })
}

fn servers(args: &BenchArgs) -> Result<Vec<Server>> {
    let default = [match args.api {
        Api::Grpc => "127.0.0.1:8001".to_owned(),
        Api::Openai => "127.0.0.1:8000".to_owned(),
    }];
    let server = |url: &String| {
        let (dialer, address) = args.access.dialer(url)?;
        let rest = url.split_once("://").map_or(url.as_str(), |(_, rest)| rest);
        let path = rest.find('/').map_or("", |start| &rest[start..]);
        Ok(Server { dialer, address, path: path.to_owned() })
    };
    if args.url.is_empty() { &default[..] } else { &args.url }.iter().map(server).collect()
}

async fn sweep<T: Target>(
    connect: impl Future<Output = Result<T>>,
    api: &str,
    args: &BenchArgs,
) -> Result<()> {
    let silent = |_| anyhow!("--url gave no answer in {CONNECT_TIMEOUT:?}");
    let target = Arc::new(timeout(CONNECT_TIMEOUT, connect).await.map_err(silent)??);
    let model = target.model();
    let plan = Plan {
        workload: args.workload.workload(model.vocab_size),
        goal: args.goal.goal(),
        schedule: args.load.schedule(),
        // Small enough for any reader of JSON.
        seed: args.load.seed.unwrap_or_else(|| rand::random::<u32>().into()),
    };
    let (context, limit) = (plan.workload.context(), model.max_model_len.unwrap_or(Length::MAX));
    ensure!(
        context <= limit.into(),
        "a conversation grows to {context} tokens, but the context holds {limit}; lower --turns or \
         the lengths"
    );
    baton_bench::probe(&*target, &plan.workload).await?;

    let mut run = Run {
        label: args.output.label.clone().unwrap_or_else(|| model.name.clone()),
        model: model.name.clone(),
        api: api.to_owned(),
        seeds: vec![plan.seed],
        workload: plan.workload.clone(),
        goal: plan.goal,
        levels: Vec::new(),
    };
    output::show_head(&run);
    for (index, load) in args.load.levels().into_iter().enumerate() {
        if let Some(first) = args.load.start_at {
            sleep(until_level(first, index, plan.schedule)?).await;
        }
        let level = baton_bench::measure(target.clone(), &plan, index, load).await;
        output::show_level(&level);
        run.levels.push(level);
        // After each level, so that Ctrl-C loses only the one under way.
        args.output.write(&Report::new(vec![run.clone()]))?;
    }
    ensure!(run.levels.iter().any(|level| level.tally.completed > 0), "no request completed");
    Ok(())
}

/// Each level has a slot that is long enough for all of its grace.
fn until_level(first: u32, index: usize, schedule: Schedule) -> Result<Duration> {
    let slot = schedule.warmup + schedule.duration + schedule.grace;
    let start = UNIX_EPOCH + Duration::from_secs(first.into()) + slot * index as u32;
    match start.duration_since(SystemTime::now()) {
        Err(late) if index == 0 => Err(anyhow!("--start-at was {:.0?} ago", late.duration())),
        wait => Ok(wait.unwrap_or_default()),
    }
}
