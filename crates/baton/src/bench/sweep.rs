//! Measures each workload at each level of load.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, ensure};
use baton_bench::{
    Format, Goal, Length, Level, Load, Loads, MetricsPage, Named, Plan, Report, Run, Schedule,
    Snapshot, Target, Workload, measure,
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
        let (args, schedule) = (self.args, self.args.load.schedule(self.args.load.conversations));
        let workload = args.workload.resize(Workload::default());
        let workload = self.fit(workload, "lower --turns or the lengths")?;
        let levels = self.levels(&args.load.loads(None), &workload)?;
        self.begin_run(label, workload, args.goal.goal(Goal::default()));
        for load in levels {
            if let Some(first) = args.load.start_at {
                sleep(until_level(first, self.levels_sent, schedule)?).await;
            }
            self.measure(schedule, load).await?;
        }
        Ok(())
    }

    async fn named(&mut self, label: &str) -> Result<()> {
        let (args, mut runs) = (self.args, Vec::new());
        for standard in &args.workload.workload {
            let mut named = Named {
                workload: args.workload.resize(standard.workload.clone()),
                loads: args.load.loads(Some(standard)),
                ..*standard
            };
            let is_standard = named == *standard && args.load.conversations.is_none();
            let label =
                format!("{label}: {}{}", named.name, if is_standard { "" } else { ", resized" });
            let remedy = format!("leave {} out of --workload, or lower its lengths", named.name);
            named.workload = self.fit(named.workload, &remedy)?;
            runs.push((label, self.levels(&named.loads, &named.workload)?, named));
        }
        let open = runs.iter().filter(|(.., named)| matches!(named.loads, Loads::Rates(_))).count();
        ensure!(
            open == 0 || open == runs.len(),
            "a closed loop and an open one cannot share a report; run agents on its own"
        );
        for (label, levels, named) in runs {
            self.begin_run(label, named.workload.clone(), args.goal.goal(named.goal));
            for load in levels {
                let (workload, clients) = named.warm_up(load);
                let schedule = args.load.schedule(Some(clients.into()));
                self.send(workload, schedule, Load::Clients(clients)).await;
                let conversations = args.load.conversations.unwrap_or(named.conversations(load));
                self.measure(args.load.schedule(Some(conversations)), load).await?;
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
        let workload = self.args.workload.fit(workload, model.vocab_size);
        let Workload { format, turns, sessions, n, logprobs, .. } = workload;
        let needs_answers =
            format == Format::Chat || turns > 1 || sessions || n.or(logprobs).is_some();
        ensure!(
            workload.embed.is_none() || !needs_answers,
            "embeddings take no chat, image, turns, sessions, --n or --logprobs"
        );
        Ok(workload)
    }

    fn levels(&self, loads: &Loads, workload: &Workload) -> Result<Vec<Load>> {
        let (levels, count) = (loads.levels(workload)?, self.args.load.conversations);
        for &load in &levels {
            ensure!(
                !matches!((load, count), (Load::Clients(n), Some(count)) if count < n.into()),
                "--conversations must be at least {load}, or some clients would have none"
            );
        }
        Ok(levels)
    }

    fn begin_run(&mut self, label: String, workload: Workload, goal: Goal) {
        let run = Run {
            label,
            model: self.target.model().name.clone(),
            api: self.api.to_owned(),
            seeds: vec![self.seed],
            workload,
            goal,
            levels: Vec::new(),
        };
        output::show_head(&run);
        self.report.runs.push(run);
    }

    fn latest_run(&mut self) -> &mut Run {
        self.report.runs.last_mut().expect("a run has begun")
    }

    async fn send(&mut self, workload: Workload, schedule: Schedule, load: Load) -> Level {
        let plan = Plan { workload, goal: self.latest_run().goal, schedule, seed: self.seed };
        let level = measure(self.target.clone(), &plan, self.levels_sent, load).await;
        self.levels_sent += 1;
        level
    }

    async fn read_metrics(&self) -> Result<Option<Snapshot>> {
        let Some(page) = &self.metrics else { return Ok(None) };
        page.read().await.map(Some)
    }

    /// Adds a level to the latest run.
    async fn measure(&mut self, schedule: Schedule, load: Load) -> Result<()> {
        let (workload, before) = (self.latest_run().workload.clone(), self.read_metrics().await?);
        let mut level = self.send(workload, schedule, load).await;
        let after = self.read_metrics().await?;
        level.counters = after.zip(before).map(|(after, before)| after.since(&before));
        output::show_level(&level);
        self.latest_run().levels.push(level);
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
