//! `baton bench`: load for a gateway or any OpenAI server, and reports of how it was served.

mod flags;
mod output;
mod sweep;
mod values;

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use baton_bench::{Grpc, MetricsPage, OpenAi, Report, Server, Target, Workload};
use tokio::time::{sleep, timeout};

use self::flags::Api;
pub use self::flags::BenchArgs;
use crate::client::printable;
use crate::listen::raise_open_file_limit;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Between attempts to reach a server that is starting.
const RETRY_DELAY: Duration = Duration::from_millis(50);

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
    ensure!(
        args.api == Api::Openai || args.workload.extra_body.is_none(),
        "--extra-body needs --api openai"
    );
    raise_open_file_limit();
    let (servers, model) = (servers(&args)?, args.model.as_deref());
    let metrics = args.metrics.as_ref().map(|url| MetricsPage::new(&server(&args, url)?));
    let metrics = metrics.transpose()?;
    match args.api {
        Api::Grpc => {
            let target = reach(async || Grpc::connect(&servers, model).await, &args).await?;
            sweep::run(target, "gRPC", metrics, &args).await
        }
        Api::Openai => {
            let target = reach(async || OpenAi::connect(&servers, model).await, &args).await?;
            sweep::run(target, "OpenAI's API", metrics, &args).await
        }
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
    let urls = if args.url.is_empty() { &default[..] } else { &args.url };
    urls.iter().map(|url| server(args, url)).collect()
}

fn server(args: &BenchArgs, url: &str) -> Result<Server> {
    let (dialer, address) = args.access.dialer(url)?;
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let path = rest.find('/').map_or("", |start| &rest[start..]);
    Ok(Server { dialer, address, path: path.to_owned() })
}

/// Connects and sends a first request. With `--wait`, it tries until that succeeds.
async fn reach<T: Target>(connect: impl AsyncFn() -> Result<T>, args: &BenchArgs) -> Result<T> {
    let attempt = async || {
        let silent = |_| anyhow!("--url gave no answer in {CONNECT_TIMEOUT:?}");
        let target = timeout(CONNECT_TIMEOUT, connect()).await.map_err(silent)??;
        let embed = args.workload.workload.first().and_then(|named| named.workload.embed);
        let workload = args.workload.resize(Workload { embed, ..Workload::default() });
        let workload = args.workload.fit(workload, target.model().vocab_size);
        baton_bench::probe(&target, &workload).await?;
        Ok(target)
    };
    let Some(patience) = args.wait else { return attempt().await };
    let began = Instant::now();
    loop {
        match attempt().await {
            Ok(target) => {
                output::show(&format!("the server answered after {:.1?}", began.elapsed()));
                return Ok(target);
            }
            Err(error) if began.elapsed() >= patience => return Err(error),
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}
