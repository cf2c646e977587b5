//! Measures each workload at each level of load.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, ensure};
use baton_bench::{
    Length, Load, MetricsPage, Named, Plan, Report, Run, Schedule, Target, Workload, measure,
};
use tokio::time::sleep;

use super::{BenchArgs, output};

pub async fn run<T: Target>(
    target: T,
    api: &str,
    metrics: Option<MetricsPage>,
    args: &BenchArgs,
) -> Result<()> {
    // Small enough for any reader of JSON.
    let seed = args.load.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let label = args.output.label.clone().unwrap_or_else(|| target.model().name.clone());
    let (target, report) = (Arc::new(target), Report::new(Vec::new()));
    let mut sweep = Sweep { target, api, metrics, args, seed, report, levels_sent: 0 };
    if args.workload.workload.is_empty() {
        sweep.custom(label).await?;
    } else {
        sweep.named(&label).await?;
    }
    ensure!(sweep.report.levels().any(|level| level.tally.completed > 0), "no request completed");
    Ok(())
}

struct Sweep<'a, T> {
    target: Arc<T>,
    api: &'a str,
    metrics: Option<MetricsPage>,
    args: &'a BenchArgs,
    seed: u64,
    report: Report,
    /// Gives each level prompts of its own, so that none finds another's in the cache.
    levels_sent: usize,
}

impl<T: Target> Sweep<'_, T> {
    async fn custom(&mut self, label: String) -> Result<()> {
        let (args, schedule) = (self.args, self.args.load.schedule());
        let workload = self.fit(args.workload.custom(), "lower --turns or the lengths")?;
        self.begin_run(label, &workload);
        for load in args.load.levels() {
            if let Some(first) = args.load.start_at {
                sleep(until_level(first, self.levels_sent, schedule)?).await;
            }
            self.measure(&workload, schedule, load).await?;
        }
        Ok(())
    }

    async fn named(&mut self, label: &str) -> Result<()> {
        let (args, mut fitted) = (self.args, Vec::new());
        for named in &args.workload.workload {
            let remedy = format!("leave {} out of --workload", named.name);
            fitted.push(Named { workload: self.fit(named.workload.clone(), &remedy)?, ..*named });
        }
        for Named { name, workload, clients, rounds } in fitted {
            self.begin_run(format!("{label}: {name}"), &workload);
            for &clients in clients {
                let load = Load::Clients(clients);
                let (plan, index) =
                    self.next_plan(workload.warm_up(), args.load.rounds(clients, 1));
                measure(self.target.clone(), &plan, index, load).await;
                self.measure(&workload, args.load.rounds(clients, rounds), load).await?;
            }
        }
        Ok(())
    }

    fn fit(&self, workload: Workload, remedy: &str) -> Result<Workload> {
        let model = self.target.model();
        let (context, limit) = (workload.context(), model.max_model_len.unwrap_or(Length::MAX));
        // Only the server knows how long the prompts of a file are.
        ensure!(
            context <= limit.into() || workload.prompts.is_some(),
            "a conversation grows to {context} tokens, but the context holds {limit}; {remedy}"
        );
        Ok(self.args.workload.fit(workload, model.vocab_size))
    }

    fn begin_run(&mut self, label: String, workload: &Workload) {
        let run = Run {
            label,
            model: self.target.model().name.clone(),
            api: self.api.to_owned(),
            seeds: vec![self.seed],
            workload: workload.clone(),
            goal: self.args.goal.goal(),
            levels: Vec::new(),
        };
        output::show_head(&run);
        self.report.runs.push(run);
    }

    fn next_plan(&mut self, workload: Workload, schedule: Schedule) -> (Plan, usize) {
        let index = self.levels_sent;
        self.levels_sent += 1;
        (Plan { workload, goal: self.args.goal.goal(), schedule, seed: self.seed }, index)
    }

    /// Adds a level to the latest run.
    async fn measure(&mut self, workload: &Workload, schedule: Schedule, load: Load) -> Result<()> {
        let (plan, index) = self.next_plan(workload.clone(), schedule);
        let work = measure(self.target.clone(), &plan, index, load);
        let level = match &self.metrics {
            None => work.await,
            Some(page) => {
                let (before, mut level) = (page.read().await?, work.await);
                level.counters = Some(page.read().await?.since(&before));
                level
            }
        };
        output::show_level(&level);
        self.report.runs.last_mut().expect("a run has begun").levels.push(level);
        // After each level, so that Ctrl-C loses only the one under way.
        self.args.output.write(&self.report)
    }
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
